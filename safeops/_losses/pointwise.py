"""What the losses with one term per element share."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from .._engine import LARGEST, Call, check, run
from .._engine.arithmetic import is_finite
from .._numerics.aggregate import Aggregate
from .checks import check_reduction

Reduction = Literal["mean", "sum", "none"]


class PointwiseLoss(Aggregate):
    arguments: ClassVar[tuple[str, ...]] = ("input", "target")
    is_loss = True


def floored(call: Call, term: Tensor, weight: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A weighted term, kept from overflowing to -inf, which with a +inf would sum to NaN."""
    if call.can_widen:
        return term
    floor = weight * -LARGEST[term.dtype]
    return torch.where((term < floor) & is_finite(x) & is_finite(y), floor, term)


def run_loss(
    op: PointwiseLoss, input: Tensor, target: Tensor, *others: Any, mask: Any, group: Any
) -> Tensor:
    """Checks the arguments that every pointwise loss takes, and runs one."""
    check.target(op.name, input, target)
    group = check_reduction(op.name, op.reduction, group)
    mask = check.mask(op.name, mask, input.shape, weights=True)
    dims = () if op.reduction == "none" else tuple(range(-input.ndim, 0))
    return run(op, input, target, *others, mask, dims=dims, group=group)
