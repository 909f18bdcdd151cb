"""The Dice loss of segmentation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._engine import Call, WithStatistics, cast, check, collective, compat, public, run
from .._engine.arithmetic import detach_where, one_if_zero, sum_along
from .._numerics.product import product
from .._numerics.rows import Rows, has_weights, kept
from .checks import check_reduction
from .pointwise import Reduction


class Segmentation(NamedTuple):
    input: Tensor
    target: Tensor
    #: One element for each Dice score. A kernel merges axes, so only this shape tells it which of
    #: them lie within one score.
    regions: Tensor
    mask: Tensor | None


class Scores(NamedTuple):
    #: For each region: `Σx + Σy + smooth`, the Dice score, and 1 less that.
    size: Tensor
    score: Tensor
    loss: Tensor
    #: What the sum of the losses is divided by.
    divisor: Tensor


def _probabilities(call: Call, x: Segmentation, p: Tensor) -> Tensor:
    """The input or target within [0, 1], in the input's shape, and 0 where it is masked out."""
    inside = p.clamp(0, 1)
    if compat.may_run_backward():
        # The slope of `clamp` on its bounds differs between versions of torch.
        inside = torch.where(inside == p, p, compat.detach(inside))
    return Rows(call, x.mask).keep(inside.expand_as(x.input))


class DiceLoss(WithStatistics[Segmentation, Scores]):
    """Two reductions in one operator, so that half types round once."""

    Operands = Segmentation
    arguments = ("input", "target")
    is_loss = True

    smooth: float
    reduction: str
    #: Whether a region spans the batch, and so all ranks of `group`.
    pooled: bool

    def within(self, call: Call, regions: Tensor) -> list[int]:
        return [dim for dim in call.dims if regions.shape[dim] == 1]

    def between(self, call: Call, regions: Tensor) -> list[int]:
        return [dim for dim in call.dims if regions.shape[dim] != 1]

    def region_sum(self, call: Call, x: Tensor, regions: Tensor) -> Tensor:
        total = sum_along(call.widen(x), self.within(call, regions))
        return collective.sum_across(total, call.group) if call.group and self.pooled else total

    def overall_sum(self, call: Call, x: Tensor, regions: Tensor) -> Tensor:
        total = sum_along(x, self.between(call, regions))
        return collective.sum_across(total, call.group) if call.group and not self.pooled else total

    def weights(self, call: Call, x: Segmentation) -> tuple[Tensor | None, Any]:
        """The mask's weights, if it has any, and `smooth` on the same scale."""
        if not has_weights(x.mask):
            return None, self.smooth
        weights = call.widen(x.mask.clamp_min(0))
        if call.can_widen:
            return weights, self.smooth
        # Only weights whose sum could overflow are scaled down.
        excess = (call.amax(weights.expand_as(x.input)) * 2.0**-32).clamp_min(1)
        return weights / excess, excess.reciprocal() * self.smooth

    def statistics(self, call: Call, x: Segmentation) -> Scores:
        p, q = _probabilities(call, x, x.input), _probabilities(call, x, x.target)
        weights, smooth = self.weights(call, x)

        def add_up(terms: Tensor) -> Tensor:
            return self.region_sum(call, terms if weights is None else terms * weights, x.regions)

        size = add_up(p + q) + smooth
        divisor, ones = one_if_zero(size), torch.ones_like(size)
        if call.can_widen:
            score = (2 * add_up(call.widen(p) * q) + smooth) / divisor
        else:
            # The product of two tiny probabilities would underflow.
            share = (p if weights is None else p * weights) / divisor
            score = 2 * self.region_sum(call, share * q, x.regions) + ones * smooth / divisor
        # 1 - score, free of cancellation.
        loss = add_up(p * (1 - q) + q * (1 - p)) / divisor
        if self.reduction != "mean":
            return Scores(size, score, loss, ones)
        return Scores(size, score, loss, one_if_zero(self.overall_sum(call, ones, x.regions)))

    def value(self, call: Call, x: Segmentation, stats: Scores) -> Tensor:
        total = self.overall_sum(call, detach_where(stats.loss, stats.size == 0), x.regions)
        return total / stats.divisor if self.reduction == "mean" else total

    def gradient(self, call: Call, wrt: int, grad: Any, x: Segmentation, stats: Scores) -> Tensor:
        slope = stats.score - 2 * _probabilities(call, x, x.input if wrt else x.target)
        weights, _ = self.weights(call, x)
        slope = slope if weights is None else slope * weights
        if call.can_widen:
            return cast(slope * (grad / (stats.divisor * one_if_zero(stats.size))), grad.dtype)
        return product(call, slope / stats.divisor, grad, over=(one_if_zero(stats.size),))

    def zero_gradient_where(self, call: Call, wrt: int, x: Segmentation, stats: Scores) -> Tensor:
        if wrt:
            beyond = (x.target < 0) | (x.target > 1)
        else:
            # Past an edge the gradient stays only where it leads back.
            rising = stats.score >= 2 * x.target.clamp(0, 1)
            beyond = ((x.input < 0) & rising) | ((x.input > 1) & ~rising)
        return Rows(call, x.mask).or_masked_out(beyond | (stats.size == 0))

    def outside_domain(self, call: Call, x: Segmentation, stats: Scores) -> tuple[Tensor, Tensor]:
        beyond = (x.input < 0) | (x.input > 1) | (x.target < 0) | (x.target > 1)
        return stats.size == 0, beyond if x.mask is None else beyond & kept(x.mask)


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
    op = DiceLoss(smooth=smooth, reduction=reduction, pooled=pooled)
    regions = input.new_zeros(shape, dtype=torch.int32)
    x = Segmentation(input, target, regions, check.mask(name, mask, input.shape, weights=True))
    return run(op, *x, dims=dims if reduction == "none" else axes, group=group_name)
