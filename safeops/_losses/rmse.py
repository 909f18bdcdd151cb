"""The root of the mean squared error."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._engine import check
from .._engine.aggregate import kept
from .._engine.arithmetic import expand_to
from .._engine.call import run
from .._engine.dtypes import cast, has_headroom, wide_dtype, widen
from .._engine.quick import as_weights, number, where_positive
from .._ops.lengths import nonzero, quick_share, zero_if_infinite
from .._ops.norms import Distance

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class RmseLoss(Distance):
    """The norm of the differences, each times its weight's root, over the root of the count."""

    arguments = ("input", "target")
    is_loss = True

    def used(self, x: Tensor, y: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if mask is None:
            return x, y
        return torch.where(kept(mask), x, 0), torch.where(kept(mask), y, 0)

    def root_weights(self, x: Tensor, mask: Tensor | None) -> Tensor | None:
        if mask is None or not mask.is_floating_point():
            return None
        roots = widen(mask.clamp_min(0)).sqrt().expand_as(x)
        return roots if has_headroom(x) else roots / self.peak(roots)

    def errors(self, x: Tensor, y: Tensor, mask: Tensor | None, shrinkage: Tensor) -> Tensor:
        gap, roots = self.difference(*self.used(x, y, mask), shrinkage), self.root_weights(x, mask)
        return gap if roots is None else gap * roots

    def count(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if (roots := self.root_weights(x, mask)) is not None:
            return self.sum(roots * roots)
        if mask is not None:
            return self.sum(mask.expand_as(x).to(x.dtype))
        return self.sum(x.new_ones((), dtype=wide_dtype(x)).expand_as(x))

    def statistics(self, x: Tensor, y: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        shrinkage = self.shrinkage(*self.used(x, y, mask))
        return shrinkage, *self.measure(self.errors(x, y, mask, shrinkage)), self.count(x, mask)

    def value(self, x: Tensor, y: Tensor, mask: Tensor | None, *statistics: Tensor) -> Tensor:
        shrinkage, scale, total, count = statistics
        return self.length(scale, total, count, shrinkage)

    def gradient(
        self, wrt: int, grad: Tensor, x: Tensor, y: Tensor, mask: Tensor | None, *statistics: Tensor
    ) -> Tensor:
        shrinkage, scale, total, count = statistics
        slope = self.scaled(self.errors(x, y, mask, shrinkage), scale)
        if (roots := self.root_weights(x, mask)) is not None:
            slope = slope * roots
        result = cast(slope * (nonzero(total).rsqrt() * nonzero(count).rsqrt()) * grad, grad.dtype)
        return -result if wrt else result

    def flat(self, wrt: int, x: Tensor, y: Tensor, mask: Tensor | None, *stats: Tensor) -> Tensor:
        perfect = stats[2] == 0
        return perfect if mask is None else perfect | ~kept(mask)

    def outside(self, *operands: Any) -> Tensor:
        count: Tensor = operands[-1]
        return count == 0

    def quick_shared(self, x: Tensor, y: Tensor, mask: Tensor | None) -> tuple[Any, ...]:
        """The differences that count, their squares' sum and their number; None with weights."""
        if mask is None:
            gap, count = x - y, number(math.prod([x.shape[dim] for dim in self.dims]), x)
        elif mask.is_floating_point():
            return None, None, None
        else:
            keep = expand_to(as_weights(mask, x.dtype), x)
            gap, count = where_positive(keep, x - y), self.quick_sum(keep).clamp_min(1)
        return gap, self.quick_squares(gap), count

    def quick_value(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Tensor | None:
        _, total, count = shared = self.quick_shared(x, y, mask)
        self.remember(*shared, size=x.numel())
        return None if total is None else zero_if_infinite(total).div_(count).sqrt_()

    def quick_gradient(self, wrt: int, grad: Tensor, *operands: Any) -> Tensor | None:
        gap, total, count = operands[-3:]
        if gap is None:
            return None
        result: Tensor = gap * quick_share(-grad if wrt else grad, (total * count).sqrt_())
        return result


def rmse_loss(
    input: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``sqrt(mean((input - target)**2))``, for errors of any size.

    The root of ``F.mse_loss`` has a NaN gradient at a perfect fit, and its squares overflow.

    >>> x, label = torch.tensor([1.0, 2.0], requires_grad=True), torch.tensor([1.0, 2.0])
    >>> torch.autograd.grad(torch.nn.functional.mse_loss(x, label).sqrt(), x)
    (tensor([nan, nan]),)
    >>> torch.autograd.grad(so.rmse_loss(x, label), x)
    (tensor([0., 0.]),)

    Args:
        input: The predictions.
        target: The labels, which broadcast to the input's shape.
        mask: Which terms count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' terms all count in the mean.

    Edges:
        A perfect fit, or a mean of nothing, gives 0 with gradient 0.
    """
    name = "rmse_loss"
    check.target(name, input, target)
    return run(
        RmseLoss(),
        input,
        target,
        check.mask(name, mask, input.shape, weights=True),
        dims=tuple(range(-input.ndim, 0)),
        group=check.group(name, group),
    )
