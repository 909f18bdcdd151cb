"""The running logsumexp."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._engine import check
from .._engine.call import run
from .._engine.compat import detach
from .._engine.dtypes import LARGEST, cast, has_headroom, widen
from .._engine.operator import Operands, Operator
from .._engine.primitives import log1p
from .._engine.quick import distrust_below
from .distribution import UNDERFLOW
from .rows import Rows, one_axis


class Prefixes:
    """Sums over each prefix of the last axis, relative to that prefix's own largest element."""

    def __init__(self, x: Tensor) -> None:
        self._exact = has_headroom(x)
        self.x = widen(x)
        self.peak = detach(self.x).cummax(-1).values

    def ratio(self, low: Tensor, high: Tensor) -> Tensor:
        """exp(low - high), which is 0 if `low` is -inf and 1 if both are +inf."""
        gap = torch.where(low == math.inf, 0, low - high.clamp_min(-LARGEST[high.dtype]))
        if self._exact:
            return gap.exp()
        # exp would magnify the subtraction's rounding error, which Knuth's two-sum recovers.
        a, b, rounded = detach(low), -detach(high), detach(gap)
        part = rounded - a
        error = (a - (rounded - part)) + (b - part)
        return gap.exp() * (1 + torch.where((rounded > -UNDERFLOW) & (rounded < 0), error, 0))

    def scan(self, terms: Tensor, *, reverse: bool = False) -> Tensor:
        """Running sums in log2(n) steps. A term shrinks by as much as the peak grows on its way."""
        step = 1
        while step < terms.shape[-1]:
            size = terms.shape[-1] - step
            shrink = self.ratio(self.peak.narrow(-1, 0, size), self.peak.narrow(-1, step, size))
            carried = terms.narrow(-1, step if reverse else 0, size)
            # A term of 0 stays 0, so that a NaN which nobody uses reaches no earlier element.
            shrink = torch.where((carried == 0) & (shrink != shrink), 0, shrink)
            terms = terms + torch.constant_pad_nd(carried * shrink, _padding(step, reverse))
            step *= 2
        return terms


def _padding(size: int, at_end: bool) -> tuple[int, int]:
    return (0, size) if at_end else (size, 0)


class SafeLogcumsumexp(Operator):
    reduces = False
    fusable = False

    def _along_last(self, x: Tensor) -> Tensor:
        return x.movedim(self.dims[0], -1) if self.dims else x.unsqueeze(-1)

    def _restored(self, x: Tensor) -> Tensor:
        return x.movedim(-1, self.dims[0]) if self.dims else x.squeeze(-1)

    def value(self, x: Tensor) -> Tensor:
        prefixes = Prefixes(self._along_last(x))
        peak = prefixes.peak
        # Each step adds its element to the mass below the peak, or the old peak if it beats that.
        before = torch.constant_pad_nd(peak, (1, 0), -math.inf).narrow(-1, 0, peak.shape[-1])
        rest = prefixes.scan(prefixes.ratio(torch.minimum(prefixes.x, before), peak))
        return self._restored(peak) + self._restored(log1p(rest))

    def gradient(self, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        unit = Rows(self, None).gradient_unit(grad)
        prefixes, grad = Prefixes(self._along_last(x)), self._along_last(widen(grad) / unit)
        mass = prefixes.ratio(prefixes.x, prefixes.peak)
        total = prefixes.scan(mass)
        idle = (total == 0) | ((grad == 0) & (total != total))
        shares = grad / torch.where(idle, 1, total)
        return self._restored(mass * prefixes.scan(shares, reverse=True)) * unit

    def flat(self, wrt: int, x: Tensor) -> Tensor:
        return x == -math.inf

    def reach(self, wrt: int, size: Tensor, operands: Operands) -> Tensor:
        if not self.dims:
            return size
        return size.flip(self.dims).cummax(self.dims[0]).values.flip(self.dims)

    def _quick_masses(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """float64 has the range for one peak per row, and the digits for a plain running sum."""
        peak = widen(self.amax(x))
        masses = widen(x).sub_(peak).exp_()
        totals = masses.cumsum(self.dims[0])
        return masses, distrust_below(totals, totals, 1e-200), peak

    def quick_value(self, x: Tensor) -> Tensor | None:
        if not (self.dims and has_headroom(x)):
            return None
        masses, totals, peak = self._quick_masses(x)
        self.remember(masses, totals, size=x.numel())
        result = cast(totals.log().add_(peak), x.dtype)
        # The first result is its element. Another that is near 0 has lost its tail.
        margin = result.abs()
        margin.narrow(self.dims[0], 0, 1).fill_(1)
        result.narrow(self.dims[0], 0, 1).copy_(x.narrow(self.dims[0], 0, 1))
        return distrust_below(result, margin, 1e-6)

    def quick_gradient(self, wrt: int, grad: Tensor, x: Tensor, *shared: Tensor) -> Tensor | None:
        if not (self.dims and has_headroom(x)):
            return None
        masses, totals = shared or self._quick_masses(x)[:2]
        shares = widen(grad).div_(totals).flip(self.dims).cumsum_(self.dims[0])
        return masses.mul_(shares.flip(self.dims))


def safe_logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """``log(cumsum(exp(input)))``, with a gradient that is right at ``-inf`` and for large inputs.

    torch takes the gradient from the rounded result. It is NaN after a leading ``-inf``, and wrong
    when the inputs are large.

    >>> x = torch.tensor([-torch.inf, 0.0, 0.0], requires_grad=True)
    >>> torch.autograd.grad(x.logcumsumexp(0)[-1], x)
    (tensor([   nan, 0.5000, 0.5000]),)
    >>> torch.autograd.grad(so.safe_logcumsumexp(x, 0)[-1], x)
    (tensor([0.0000, 0.5000, 0.5000]),)

    Args:
        input: The logarithms.
        dim: The axis to run along.

    Edges:
        ``-inf`` gets gradient 0, and a prefix of only ``-inf`` gives ``-inf``. Several ``+inf``
        give ``inf`` and share the gradient.
    """
    name = "safe_logcumsumexp"
    check.tensor(name, "input", input)
    return run(SafeLogcumsumexp(), input, dims=one_axis(name, dim, input.ndim))
