"""The IoU losses of object detection."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from .._engine import check, compat
from .._engine.arithmetic import any_of, is_infinite
from .._engine.dtypes import has_headroom
from .._engine.entry import run
from .._engine.public import public
from .._numerics.aggregate import Aggregate
from .._numerics.boxes import Overlap
from .._numerics.product import product
from .pointwise import Reduction, check_reduction

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

BoxKind = Literal["giou", "diou", "ciou", "iou"]


class BoxIouLoss(Aggregate):
    """The inputs are the prediction's four coordinates and the target's."""

    arguments = ("input",) * 4 + ("target",) * 4
    is_loss = True

    kind: str

    def needs_headroom(self) -> bool:
        return True

    def term(self, weight: Tensor, *coordinates: Tensor) -> Tensor:
        return self.term_of(Overlap(self.kind, coordinates), weight, coordinates)

    def term_of(self, overlap: Overlap, weight: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
        total = weight * overlap.loss()
        for low, high in (coordinates[0:3:2], coordinates[1:4:2]):
            # Halves, where the length of an inverted side overflows.
            half = torch.where(is_infinite(low - high), 0.5, torch.ones_like(low))
            total = total + weight * (low * half - high * half).clamp_min(0) / half
        return total

    def term_gradient(self, wrt: int, grad: Tensor, *coordinates: Tensor) -> Tensor:
        return self.gradient_of(Overlap(self.kind, coordinates), wrt, grad, coordinates)

    def gradient_of(
        self, overlap: Overlap, wrt: int, grad: Tensor, coordinates: Sequence[Tensor]
    ) -> Tensor:
        box, index, upper = wrt // 4, wrt % 2, wrt % 4 >= 2
        axis, slope = overlap.axes[index], overlap.slope(box, index, upper)
        if has_headroom(grad):
            result = grad * (slope / axis.unit)
        else:
            result = product(grad, slope * axis.scale, over=(axis.unit,))
        if box:
            return result
        low, high, target_low, target_high = coordinates[index::2]
        collapsed = (high < low) | ((high == low) & (target_high > target_low))
        return result + torch.where(collapsed, -grad if upper else grad, 0)

    def term_outside(self, *coordinates: Tensor) -> Tensor:
        return any_of(coordinates[i + 2] <= coordinates[i] for i in (0, 1, 4, 5))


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
        length, so a slope of 1 leads back; at length 0 it does too, unless the target's side is
        also 0. A mean of nothing is 0.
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
    kind_name = check.choice(name, "kind", kind, ("giou", "diou", "ciou", "iou"))
    # With the input's rank, a single target box still takes part in type promotion.
    target = target[(None,) * (input.ndim - target.ndim)]
    return run(
        BoxIouLoss(reduction == "mean", kind_name),
        *_coordinates(input),
        *_coordinates(target),
        check.mask(name, mask, input.shape[:-1], weights=True),
        dims=() if reduction == "none" else tuple(range(1 - input.ndim, 0)),
        group=group_name,
    )
