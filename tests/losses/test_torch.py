"""On ordinary input each loss agrees with torch, or with its textbook form, for every option."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import safeops as so

from ..floats import assert_identical
from ..vectors.support import assert_agree, rand, randn

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
REDUCTIONS = ["mean", "sum", "none"]
SHAPES = [(), (5,), (3, 4), (2, 3, 4)]


def reduced(terms, reduction):
    return terms if reduction == "none" else getattr(terms, reduction)()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_regression(reduction, shape, device):
    x, y = 2 * randn(2, *shape, device=device)
    for name, options in [
        ("mse_loss", {}),
        ("l1_loss", {}),
        ("huber_loss", {}),
        ("huber_loss", {"delta": 0.3}),
    ]:
        ours, theirs = (partial(getattr(m, name), reduction=reduction, **options) for m in (so, F))
        assert_agree(ours, theirs, x, y)
    logcosh = partial(so.logcosh_loss, reduction=reduction)
    assert_agree(logcosh, lambda x, y: reduced((x - y).cosh().log(), reduction), x, y)
    assert_agree(so.rmse_loss, lambda x, y: F.mse_loss(x, y).sqrt(), x, y)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("soft", [False, True])
def test_binary_cross_entropy(reduction, soft, device):
    x, y = 3 * randn(2, 3, 4, device=device), rand(2, 3, 4, device=device)
    factors = [None, *(3 * rand(*shape, device=device) for shape in [(), (4,), (3, 1), (2, 3, 4)])]
    for weight, pos_weight in itertools.product(factors, repeat=2):
        options = {"weight": weight, "pos_weight": pos_weight, "reduction": reduction}
        ours, theirs = (partial(m.binary_cross_entropy_with_logits, **options) for m in (so, F))
        assert_agree(ours, theirs, x, y if soft else y.round())


@pytest.mark.parametrize("reduction", [*REDUCTIONS, "batchmean"])
@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_kl_div(reduction, log_target, shape, device):
    x, y = rand(2, *shape, device=device)
    ours, theirs = (partial(m.kl_div, reduction=reduction, log_target=log_target) for m in (so, F))
    assert_agree(ours, theirs, x.log(), y.log() if log_target else y)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("alpha", [None, 0, 0.25, 1])
@pytest.mark.parametrize("gamma", [0, 0.5, 1, 2, 5])
def test_sigmoid_focal_loss(reduction, alpha, gamma, device):
    def textbook(x, y):
        p = x.sigmoid()
        terms = F.binary_cross_entropy_with_logits(x, y, reduction="none")
        terms = terms * (1 - (p * y + (1 - p) * (1 - y))) ** gamma
        return reduced(
            terms if alpha is None else terms * (alpha * y + (1 - alpha) * (1 - y)), reduction
        )

    x, y = 2 * randn(3, 4, device=device), rand(3, 4, device=device)
    ours = partial(so.sigmoid_focal_loss, alpha=alpha, gamma=gamma, reduction=reduction)
    assert_agree(ours, textbook, x, y)
    assert_agree(ours, textbook, x, y.round())


def textbook_dice(x, y, dim, smooth, reduction, weights=1):
    overlap, size = (weights * x * y).sum(dim), (weights * (x + y)).sum(dim)
    return reduced(1 - (2 * overlap + smooth) / (size + smooth), reduction)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dim", [None, -1, 0, (2, 3), (0, -1, 2), [1, 2, 3]], ids=str)
@pytest.mark.parametrize("smooth", [0, 1])
def test_dice_loss(reduction, dim, smooth, device):
    x, y = rand(2, 2, 3, 1, 4, device=device)
    options = {"dim": dim, "smooth": smooth, "reduction": reduction}
    assert_agree(partial(so.dice_loss, **options), partial(textbook_dice, **options), x, y)
    for mask in (rand(2, 1, 1, 4, device=device), torch.arange(4, device=device).view(1, 1, 1, 4)):
        weights = mask if mask.is_floating_point() else mask != 0
        if weights.all() or smooth:
            peer = partial(textbook_dice, weights=weights, **options)
            assert_agree(partial(so.dice_loss, mask=mask, **options), peer, x, y)


@pytest.mark.parametrize("dim", [None, (0, 2, 3)], ids=str)
def test_dice_regions_survive_the_merging_of_axes(dim, path, device):
    x, y = rand(2, 2, 3, 4, 5, device=device)
    peer = partial(textbook_dice, dim=dim, smooth=1, reduction="mean")
    assert_agree(partial(so.dice_loss, dim=dim), peer, x, y)


def test_batchmean_compiles_once_for_any_shape():
    torch.compiler.reset()
    ours, theirs = (partial(m.kl_div, reduction="batchmean") for m in (so, F))
    traced = torch.compile(
        lambda x, y: ours(x, y), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert_agree(traced, theirs, rand(3, 5).log(), rand(3, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_agree(traced, theirs, rand(4, 7).log(), rand(4, 7))


@pytest.mark.parametrize("labels", [torch.bool, torch.uint8, torch.int64, torch.float16], ids=str)
def test_labels_of_any_type(labels, device):
    x, y = torch.rand(2, 3, 4, device=device)
    for loss in (so.binary_cross_entropy_with_logits, so.sigmoid_focal_loss, so.dice_loss):
        assert_identical(loss(x, y.round().to(labels)), loss(x, y.round()))


def test_options_as_people_pass_them():
    x, y = torch.rand(2, 3, 4)
    bce = partial(so.binary_cross_entropy_with_logits, x, y)
    assert_identical(bce(pos_weight=torch.tensor([3])), bce(pos_weight=torch.tensor(3.0)))
    assert bce(weight=rand(4)).dtype == torch.float32
    assert_identical(so.huber_loss(x, y, delta=np.float32(0.25)), so.huber_loss(x, y, delta=0.25))
    assert_identical(so.sigmoid_focal_loss(x, y, gamma=np.int64(2)), so.sigmoid_focal_loss(x, y))
    assert_identical(so.dice_loss(x, y, dim=np.int64(1)), so.dice_loss(x, y, dim=-1))
    assert_identical(so.kl_div(x, y, log_target=np.True_), so.kl_div(x, y, log_target=True))
