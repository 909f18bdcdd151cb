"""The four kinds of box loss, beside their textbook formulas and on boxes that are none."""

import math
from functools import partial

import pytest
import torch

import safeops as so

from ..floats import assert_identical, random_floats, special_values
from ..specs.boxes import BOX, DIAGONAL, random_boxes
from ..vectors.support import assert_agree, assert_relative, evaluate
from .support import both_paths

T = torch.tensor
every_kind = pytest.mark.parametrize("kind", ["iou", "giou", "diou", "ciou"])


def textbook(a, b, kind):
    sizes = a[..., 2:] - a[..., :2], b[..., 2:] - b[..., :2]
    common = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).relu().prod(-1)
    union = sizes[0].prod(-1) + sizes[1].prod(-1) - common
    hull, iou = a[..., 2:].maximum(b[..., 2:]) - a[..., :2].minimum(b[..., :2]), common / union
    if kind in ("iou", "giou"):
        return 1 - iou + (kind == "giou") * (1 - union / hull.prod(-1))
    offset = (a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2
    loss = 1 - iou + offset.square().sum(-1) / hull.square().sum(-1)
    first, second = ((size[..., 0] / size[..., 1]).atan() for size in sizes)
    aspect = 4 / math.pi**2 * (first - second).square()
    return loss + (kind == "ciou") * (aspect / (1 - iou + aspect)).detach() * aspect


def pairs(count, device="cpu"):
    return [random_boxes(count, torch.Generator().manual_seed(i)).to(device) for i in range(2)]


@every_kind
def test_it_is_the_textbook_loss(kind, device):
    a, b = pairs(60, device)
    ours, theirs = partial(so.box_iou_loss, kind=kind), partial(textbook, kind=kind)
    assert_agree(partial(ours, reduction="none"), theirs, a.view(3, 20, 4), b.view(3, 20, 4))
    assert_agree(partial(ours, reduction="sum"), lambda a, b: theirs(a, b).sum(), a, b[0])
    assert_agree(ours, theirs, a[0], b[0])


@every_kind
def test_the_scale_drops_out(kind, dtype, device):
    loss = partial(so.box_iou_loss, kind=kind, reduction="none")
    a, b = (x.to(dtype) for x in pairs(20, device))
    scale = 2.0 ** (math.frexp(torch.finfo(dtype).max)[1] - 3)
    assert_relative(loss(a * scale, b * scale), loss(a.double(), b.double()))


@every_kind
def test_any_finite_boxes_give_finite_results(kind, dtype, device):
    generator, values = torch.Generator().manual_seed(0), special_values(dtype)
    special = values[torch.randint(len(values), (2, 1500, 4), generator=generator)]
    a, b = torch.cat([special, random_floats((2, 500, 4), dtype, generator)], 1).to(device)
    loss = partial(so.box_iou_loss, kind=kind, reduction="none")
    value, *gradients = evaluate(loss, a, b)
    assert all(x.isfinite().all() for x in (value, *gradients))
    assert (value >= 0).all()
    upright = torch.cat([a[:, :2].minimum(a[:, 2:]), a[:, :2].maximum(a[:, 2:])], 1)
    assert not loss(upright, upright).any()


@both_paths
def test_an_area_that_overflows_float16(path, device):
    a, b = T([[400.0, 200, 1200, 800], [0, 0, 800, 400]], device=device)
    got = evaluate(so.box_iou_loss, a.half(), b.half())
    want = evaluate(partial(textbook, kind="giou"), a.double(), b.double())
    for pair in zip(got, want, strict=True):
        assert_relative(*pair)


@every_kind
@both_paths
def test_a_collapsed_prediction_grows_back(kind, path, device):
    boxes = T([[1, 0.5, 1, 0.5], [3, 2.5, -1, -1.5]], device=device)
    loss = partial(so.box_iou_loss, target=T(BOX, device=device), kind=kind, reduction="none")
    value, gradient = evaluate(loss, boxes)
    assert_relative(value, [1, 1 + 8 / DIAGONAL])
    assert_relative(gradient, T([[1.0, 1, -1, -1]] * 2).double() / DIAGONAL)


def test_an_inverted_side_costs_the_same_in_any_unit(dtype, device):
    """The target's diagonal is 5 units, and at the largest its sides overflow."""
    box, target = T([[1.5, 1, -1.5, -1], [-1.5, -2, 1.5, 2]], dtype=torch.float64)
    top = math.frexp(torch.finfo(dtype).max)[1]
    for unit in (1, 512, 2.0 ** (8 - top), 2.0 ** (top - 2) * 1.5):
        inputs = [(x * unit).to(device, dtype) for x in (box, target)]
        value, gradient, by_target = evaluate(partial(so.box_iou_loss, kind="iou"), *inputs)
        assert_relative(value, 2)
        assert_relative(gradient, T([0.2, 0.2, -0.2, -0.2], dtype=torch.float64) / unit)
        assert not by_target.any()


def test_a_point_as_the_target_has_a_diagonal_of_1():
    loss = partial(so.box_iou_loss, target=torch.ones(4), kind="iou")
    value, gradient = evaluate(loss, T([3.0, 0, 0, 2]))
    assert (value, gradient.tolist()) == (4, [1, 0, -1, 0])


def test_padding_has_no_effect(device):
    a, b = pairs(6, device)
    keep = T([True, False, True, True, False, True], device=device)
    padded = [x.masked_fill(~keep[:, None], torch.nan) for x in (a, b)]
    masked = partial(so.box_iou_loss, mask=keep)
    assert_agree(masked, lambda a, b: so.box_iou_loss(a[keep], b[keep]), a, b)
    assert_identical(evaluate(masked, *padded), evaluate(masked, a, b))
    assert so.box_iou_loss(*padded, mask=torch.zeros_like(keep)) == 0


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        (((3, 5), (3, 5)), {}, r"input must have 4 coordinates .* \(3, 5\)"),
        (((3, 4), ()), {}, r"target must have 4 coordinates"),
        (((3, 1, 4), (3, 4)), {}, r"target must broadcast"),
        (((3, 4), (3, 4)), {"kind": "eiou"}, r"kind must be one of"),
        (((3, 4), (3, 4)), {"mask": torch.ones(3, 4)}, r"mask must be 0-d or have 1 dim"),
    ],
)
def test_a_wrong_call(shapes, options, message):
    with pytest.raises(ValueError, match=f"^box_iou_loss: {message}"):
        so.box_iou_loss(*map(torch.ones, shapes), **options)
