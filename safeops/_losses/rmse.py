"""The root of the mean squared error."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._engine import check
from .._engine.call import Call
from .._engine.definition import Operator
from .._engine.dtypes import cast, has_headroom, wide_dtype, widen
from .._engine.entry import run
from .._engine.public import public
from .._numerics.lengths import Lengths, difference, nonzero, shrinkage_of
from .._numerics.rows import kept

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class RmseLoss(Operator):
    """The norm of the differences, each times its weight's root, over the root of the count."""

    arguments = ("input", "target")
    is_loss = True

    def used(self, x: Tensor, y: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if mask is None:
            return x, y
        return torch.where(kept(mask), x, 0), torch.where(kept(mask), y, 0)

    def root_weights(self, call: Call, x: Tensor, mask: Tensor | None) -> Tensor | None:
        if mask is None or not mask.is_floating_point():
            return None
        roots = widen(mask.clamp_min(0)).sqrt().expand_as(x)
        return roots if has_headroom(x) else roots / Lengths(call).peak(roots)

    def errors(
        self, call: Call, x: Tensor, y: Tensor, mask: Tensor | None, shrinkage: Tensor
    ) -> Tensor:
        gap, roots = difference(*self.used(x, y, mask), shrinkage), self.root_weights(call, x, mask)
        return gap if roots is None else gap * roots

    def count(self, call: Call, x: Tensor, mask: Tensor | None) -> Tensor:
        if (roots := self.root_weights(call, x, mask)) is not None:
            return call.sum(roots * roots)
        if mask is not None:
            return call.sum(mask.expand_as(x).to(x.dtype))
        return call.sum(x.new_ones((), dtype=wide_dtype(x)).expand_as(x))

    def statistics(
        self, call: Call, x: Tensor, y: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, ...]:
        shrinkage = shrinkage_of(call, *self.used(x, y, mask))
        return (
            shrinkage,
            *Lengths(call).measure(self.errors(call, x, y, mask, shrinkage)),
            self.count(call, x, mask),
        )

    def value(
        self, call: Call, x: Tensor, y: Tensor, mask: Tensor | None, *statistics: Tensor
    ) -> Tensor:
        shrinkage, scale, total, count = statistics
        return Lengths(call).length(scale, total, count, shrinkage)

    def gradient(
        self,
        call: Call,
        wrt: int,
        grad: Tensor,
        x: Tensor,
        y: Tensor,
        mask: Tensor | None,
        *statistics: Tensor,
    ) -> Tensor:
        shrinkage, scale, total, count = statistics
        slope = Lengths(call).scaled(self.errors(call, x, y, mask, shrinkage), scale)
        if (roots := self.root_weights(call, x, mask)) is not None:
            slope = slope * roots
        result = cast(slope * (nonzero(total).rsqrt() * nonzero(count).rsqrt()) * grad, grad.dtype)
        return -result if wrt else result

    def flat(
        self, call: Call, wrt: int, x: Tensor, y: Tensor, mask: Tensor | None, *stats: Tensor
    ) -> Tensor:
        perfect = stats[2] == 0
        return perfect if mask is None else perfect | ~kept(mask)

    def outside(self, call: Call, *operands: Any) -> Tensor:
        count: Tensor = operands[-1]
        return count == 0


@public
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
