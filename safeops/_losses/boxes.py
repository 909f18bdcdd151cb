"""The IoU losses of object detection."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._engine import Call, check, compat, public, run
from .._engine.arithmetic import any_of, clamp_finite, is_infinite
from .._numerics.aggregate import Aggregate
from .._numerics.boxes import Ends, Overlap, by_axis
from .._numerics.product import product
from .checks import check_reduction
from .pointwise import Reduction

BoxKind = Literal["giou", "diou", "ciou", "iou"]
_KINDS = get_args(BoxKind)


class BoxIouLoss(Aggregate):
    """The inputs are the prediction's four coordinates and the target's."""

    arguments = ("input",) * 4 + ("target",) * 4
    is_loss = True

    kind: str

    def needs_float64(self) -> bool:
        return True

    def term(self, call: Call, weight: Tensor, *coordinates: Tensor) -> Tensor:
        return term_of(Overlap(call, self.kind, coordinates), weight)

    def term_gradient(self, call: Call, wrt: int, grad: Tensor, *coordinates: Tensor) -> Tensor:
        return gradient_of(Overlap(call, self.kind, coordinates), wrt, grad)

    def term_outside_domain(self, *coordinates: Tensor) -> Tensor:
        axes = by_axis(*coordinates)
        return any_of((x.high <= x.low) | (x.target_high <= x.target_low) for x in axes)


def term_of(overlap: Overlap, weight: Tensor) -> Tensor:
    total = weight * overlap.loss()
    for ends in (axis.ends for axis in overlap.axes):
        # Halves, where the length of an inverted side overflows.
        half = torch.where(is_infinite(ends.low - ends.high), 0.5, torch.ones_like(ends.low))
        length = torch.where(_is_collapsed(ends), ends.low * half - ends.high * half, 0)
        total = total + overlap.over_diagonal(weight, length, half.reciprocal())
    return total


def gradient_of(overlap: Overlap, wrt: int, grad: Tensor) -> Tensor:
    box, index, upper = wrt // 4, wrt % 2, wrt % 4 >= 2
    axis, slope = overlap.axes[index], overlap.slope(box, index, upper)
    if overlap.call.can_widen:
        result = grad * (slope / axis.unit)
    else:
        result = product(overlap.call, grad, slope * axis.scale, over=(axis.unit,))
    if box:
        return result
    # Finite, since the other part may overflow the other way.
    pull = clamp_finite(overlap.over_diagonal(-grad if upper else grad))
    return result + torch.where(_is_collapsed(axis.ends), pull, 0)


def _is_collapsed(x: Ends) -> Tensor:
    """Whether a predicted side is inverted, or has length 0 where the target's has more."""
    return (x.high < x.low) | ((x.high == x.low) & (x.target_high > x.target_low))


def _coordinates(boxes: Tensor) -> Sequence[Tensor]:
    # A DTensor can't be unbound along an axis on which it is sharded.
    return [boxes[..., i] for i in range(4)] if compat.is_distributed(boxes) else boxes.unbind(-1)


@public
def box_iou_loss(
    input: Tensor,
    target: Tensor,
    *,
    kind: BoxKind = "giou",
    reduction: Reduction = "mean",
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``1 - IoU`` of pairs of boxes, plus the penalty of GIoU, DIoU or CIoU.

    Written out, an area overflows float16 from 256 pixels a side, a box with no area is 0/0, and
    a box that is inverted along both axes has a positive area, which is rewarded.

    >>> box = torch.tensor([0.0, 0.0, 400.0, 300.0], dtype=torch.float16)
    >>> area = (box[2:] - box[:2]).prod()
    >>> 1 - area / (area + area - area)
    tensor(nan, dtype=torch.float16)
    >>> so.box_iou_loss(box, box)
    tensor(0., dtype=torch.float16)

    Args:
        input: The predicted boxes, with ``(x1, y1, x2, y2)`` in the last dimension.
        target: The true boxes, which broadcast to the input's shape.
        kind: ``"giou"`` adds the share of the enclosing box that neither covers, and ``"diou"``
            the centres' squared distance over its squared diagonal. ``"ciou"`` adds to that a term
            for the aspect ratios, whose weight is held constant. ``"iou"`` adds nothing, and so is
            flat for boxes that don't meet.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``, over the boxes.
        mask: Which boxes count, or their weights, as in :func:`masked_mean`. It has no dimension
            for the coordinates.
        group: A process group whose ranks' boxes all count in the mean.

    Edges:
        Equal boxes have IoU 1, even with no area; any other 0/0 is 0, as is the aspect term of a
        point. An inverted side counts as length 0 at its midpoint. A predicted one also adds its
        length over the target's diagonal (held constant, and 1 for a point), so the loss is the
        same in pixels and in fractions. That slope leads back, from length 0 on unless the target's
        side is also 0. A mean of nothing is 0.
    """
    name = "box_iou_loss"
    for argument, boxes in (("input", input), ("target", target)):
        check.tensor(name, argument, boxes)
        if not boxes.ndim or boxes.shape[-1] != 4:
            raise ValueError(
                f"{name}: {argument} must have 4 coordinates in its last dimension, got shape "
                f"{tuple(boxes.shape)}. Pass (x1, y1, x2, y2) for each box."
            )
    check.target(name, input, target)
    group_name = check_reduction(name, reduction, group)
    op = BoxIouLoss(reduction=reduction, kind=check.choice(name, "kind", kind, _KINDS))
    # With the input's rank, a single target box still takes part in type promotion.
    target = target[(None,) * (input.ndim - target.ndim)]
    mask = check.mask(name, mask, input.shape[:-1], weights=True)
    dims = () if reduction == "none" else tuple(range(1 - input.ndim, 0))
    return run(op, *_coordinates(input), *_coordinates(target), mask, dims=dims, group=group_name)
