"""The Dice loss of segmentation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._engine import check, collective
from .._engine.arithmetic import sum_along
from .._engine.call import Call
from .._engine.compat import detach
from .._engine.definition import Operator
from .._engine.dtypes import cast, has_headroom, widen
from .._engine.entry import run
from .._engine.public import public
from .._numerics.lengths import nonzero
from .._numerics.product import product
from .._numerics.rows import kept
from .pointwise import Reduction, check_reduction

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def _as_probability(x: Tensor) -> Tensor:
    """x within [0, 1], with slope 1 even beyond, so that second derivatives match the first."""
    inside = x.clamp(0, 1)
    return torch.where(inside == x, x, detach(inside)) if torch.is_grad_enabled() else inside


class DiceLoss(Operator):
    """Two reductions in one operator, so that half types round once.

    The operands are input, target, `regions` and mask. `regions` has one element per Dice score.
    Its shape tells a kernel, in which axes merge, the axes of one score from the others.
    """

    arguments = ("input", "target")
    is_loss = True

    smooth: float
    mean: bool
    #: Whether a region spans the batch, and so all ranks of `group`.
    pooled: bool

    def within(self, call: Call, regions: Tensor) -> list[int]:
        return [dim for dim in call.dims if regions.shape[dim] == 1]

    def between(self, call: Call, regions: Tensor) -> list[int]:
        return [dim for dim in call.dims if regions.shape[dim] != 1]

    def region_sum(self, call: Call, x: Tensor, regions: Tensor) -> Tensor:
        total = sum_along(widen(x), self.within(call, regions))
        return collective.sum_across(total, call.group) if call.group and self.pooled else total

    def overall_sum(self, call: Call, x: Tensor, regions: Tensor) -> Tensor:
        total = sum_along(x, self.between(call, regions))
        return collective.sum_across(total, call.group) if call.group and not self.pooled else total

    def unpack(self, call: Call, x: Tensor, y: Tensor, mask: Tensor | None) -> tuple[Any, ...]:
        """The probabilities, with 0 where they are masked out, their weights, and `smooth`."""
        x, y = _as_probability(x), _as_probability(y).expand_as(x)
        if mask is None:
            return x, y, None, self.smooth
        x, y = torch.where(kept(mask), x, 0), torch.where(kept(mask), y, 0)
        if not mask.is_floating_point():
            return x, y, None, self.smooth
        weights = widen(mask.clamp_min(0))
        if has_headroom(x):
            return x, y, weights, self.smooth
        # Only weights whose sum could overflow are scaled down.
        excess = (call.amax(weights.expand_as(x)) * 2.0**-32).clamp_min(1)
        return x, y, weights / excess, excess.reciprocal() * self.smooth

    def statistics(
        self, call: Call, x: Tensor, y: Tensor, regions: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Each region's denominator, its score and its loss; and what their sum is divided by."""
        x, y, weights, smooth = self.unpack(call, x, y, mask)

        def add_up(terms: Tensor) -> Tensor:
            return self.region_sum(call, terms if weights is None else terms * weights, regions)

        size = add_up(x + y) + smooth
        divisor = nonzero(size)
        if has_headroom(x):
            score = (2 * add_up(widen(x) * y) + smooth) / divisor
        else:
            # The product of two faint probabilities would underflow.
            share = (x if weights is None else x * weights) / divisor
            score = (
                2 * self.region_sum(call, share * y, regions)
                + torch.ones_like(size) * smooth / divisor
            )
        # 1 - score, free of cancellation.
        loss = add_up(x * (1 - y) + y * (1 - x)) / divisor
        ones = torch.ones_like(size)
        return (
            size,
            score,
            loss,
            nonzero(self.overall_sum(call, ones, regions)) if self.mean else ones,
        )

    def value(self, call: Call, *operands: Any) -> Tensor:
        _, _, regions, _, _, _, loss, number = operands
        total = self.overall_sum(call, loss, regions)
        return total / number if self.mean else total

    def gradient(self, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
        x, y, _, mask, size, score, _, number = operands
        x, y, weights, _ = self.unpack(call, x, y, mask)
        slope = score - 2 * (x if wrt else y)
        if weights is not None:
            slope = slope * weights
        if has_headroom(x):
            return cast(slope * (grad / (number * nonzero(size))), grad.dtype)
        return product(slope / number, grad, over=(nonzero(size),))

    def flat(self, call: Call, wrt: int, x: Tensor, y: Tensor, *rest: Tensor) -> Tensor:
        _, mask, size, score, *_ = rest
        if wrt:
            beyond = (y < 0) | (y > 1)
        else:
            # Past an edge the gradient stays only where it leads back.
            rising = score >= 2 * y.clamp(0, 1)
            beyond = ((x < 0) & rising) | ((x > 1) & ~rising)
        flat = beyond | (size == 0)
        return flat if mask is None else flat | ~kept(mask)

    def outside(self, call: Call, x: Tensor, y: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        _, mask, size, *_ = rest
        beyond = (x < 0) | (x > 1) | (y < 0) | (y > 1)
        return size == 0, beyond if mask is None else beyond & kept(mask)


@public
def dice_loss(
    input: Tensor,
    target: Tensor,
    *,
    dim: int | Sequence[int] | None = None,
    smooth: float = 1.0,
    reduction: Reduction = "mean",
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``1 - (2 * sum(input * target) + smooth) / (sum(input) + sum(target) + smooth)``.

    Written out, the sums over an image overflow in float16, an empty region is 0/0 without
    ``smooth``, and the loss of a good prediction cancels.

    >>> x = torch.ones(256, 256, dtype=torch.float16)
    >>> 1 - (2 * (x * x).sum() + 1) / (x.sum() + x.sum() + 1)
    tensor(nan, dtype=torch.float16)
    >>> so.dice_loss(x, x)
    tensor(0., dtype=torch.float16)

    Args:
        input: The predicted probabilities, not logits.
        target: The true probabilities or 0/1 labels, which broadcast to the input's shape.
        dim: The axes that the sums run over, by default all. Each position along the others is a
            region with a loss of its own.
        smooth: Added to the numerator and the denominator.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``, over the regions.
        mask: Which elements of the input count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks each hold a part of the first axis.

    Edges:
        A region whose ratio is 0/0, or that is all masked out, has loss 0 and gradient 0, and
        still counts in the mean. A probability outside [0, 1] counts as 0 or 1; an input there
        keeps its gradient if that leads back, and a target has gradient 0. With ``smooth=0`` and
        a target that is all 0, any other prediction has loss 1 and so no gradient.
    """
    name = "dice_loss"
    check.target(name, input, target)
    group_name = check_reduction(name, reduction, group)
    dims, axes = check.dims(name, dim, input.ndim), tuple(range(-input.ndim, 0))
    shape = [1 if axis in dims else input.shape[axis] for axis in axes]
    smooth = check.number(name, "smooth", smooth, at_least=0)
    if torch.jit.is_tracing() and reduction != "none" and group is None:
        # A trace of a batch of 1 would take that axis for one of `dims`.
        losses = dice_loss(input, target, dim=dim, smooth=smooth, reduction="none", mask=mask)
        return losses.mean() if reduction == "mean" else losses.sum()
    pooled = group_name is not None and (not axes or axes[0] in dims)
    return run(
        DiceLoss(smooth, reduction == "mean", pooled),
        input,
        target,
        input.new_zeros(shape, dtype=torch.int32),
        check.mask(name, mask, input.shape, weights=True),
        dims=dims if reduction == "none" else axes,
        group=group_name,
    )
