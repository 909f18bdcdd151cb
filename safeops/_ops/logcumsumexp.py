"""The running logsumexp."""

import math

import torch
from torch import Tensor

from .._engine import LARGEST, Call, Operator, check, compat, public, run
from .._engine.arithmetic import differentiated_as
from .._engine.fusion.hints import HINTS, Hints
from .._numerics.distribution import UNDERFLOW
from .._numerics.elementary import difference_error, log1p
from .._numerics.rows import Rows


class Prefixes:
    """Sums over each prefix of the last axis, relative to that prefix's own largest element."""

    def __init__(self, call: Call, x: Tensor) -> None:
        self._exact = call.can_widen
        self.x = call.widen(_along_last(call, x))
        self.peak = self._running_peak(self.x)

    def _running_peak(self, x: Tensor) -> Tensor:
        return compat.detach(x).cummax(-1).values

    def ratio(self, low: Tensor, high: Tensor) -> Tensor:
        """exp(low - high), which is 0 if `low` is -inf and 1 if both are +inf."""
        gap = torch.where(low == math.inf, 0, low - high.clamp_min(-LARGEST[high.dtype]))
        if self._exact:
            return gap.exp()
        # exp would magnify the subtraction's rounding error.
        rounded, error = compat.detach(gap), difference_error(low, high)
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
            padding = (0, step) if reverse else (step, 0)
            terms = terms + torch.constant_pad_nd(carried * shrink, padding)
            step *= 2
        return terms


class PortablePrefixes(Prefixes):
    """For an exported model: one sequence of ops serves every length, and ONNX has each."""

    def _running_peak(self, x: Tensor) -> Tensor:
        x = compat.detach(x)
        for step in self._steps():
            x = torch.maximum(x, _delayed(x, step, -math.inf))
        return x

    def scan(self, terms: Tensor, *, reverse: bool = False) -> Tensor:
        for step in self._steps():
            shrink = self.ratio(_delayed(self.peak, step, -math.inf), self.peak)
            terms = terms + _delayed(terms, step, 0) * shrink
        return terms

    def _steps(self) -> list[int]:
        length = self.x.shape[-1]
        return [2**k for k in range(length.bit_length() if type(length) is int else 31)]


def _delayed(x: Tensor, step: int, fill: float) -> Tensor:
    sources = torch.arange(x.shape[-1], device=x.device) - step
    return torch.where(sources < 0, fill, x.index_select(-1, sources.clamp_min(0)))


def _along_last(call: Call, x: Tensor) -> Tensor:
    return x.transpose(call.dims[0], -1) if call.dims else x.unsqueeze(-1)


def _restored(call: Call, x: Tensor) -> Tensor:
    return x.transpose(call.dims[0], -1) if call.dims else x.squeeze(-1)


class SafeLogcumsumexp(Operator):
    reduces = False

    def value(self, call: Call, x: Tensor) -> Tensor:
        prefixes = (PortablePrefixes if compat.is_shipping() else Prefixes)(call, x)
        peak = prefixes.peak
        # Each step adds its element to the mass below the peak, or the old peak if it beats that.
        before = torch.constant_pad_nd(peak, (1, 0), -math.inf).narrow(-1, 0, peak.shape[-1])
        added = prefixes.ratio(torch.minimum(prefixes.x, before), peak)
        rest = prefixes.scan(differentiated_as(added, lambda: prefixes.ratio(prefixes.x, peak)))
        return _restored(call, peak) + _restored(call, log1p(rest))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        unit = Rows(call, None).gradient_scale(grad)
        prefixes, grad = Prefixes(call, x), _along_last(call, call.widen(grad) / unit)
        mass = prefixes.ratio(prefixes.x, prefixes.peak)
        total = prefixes.scan(mass)
        idle = (total == 0) | ((grad == 0) & (total != total))
        shares = grad / torch.where(idle, 1, total)
        return _restored(call, mass * prefixes.scan(shares, reverse=True)) * unit

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor) -> Tensor:
        return x == -math.inf

    def max_incoming(self, call: Call, wrt: int, size: Tensor, x: Tensor) -> Tensor:
        if not call.dims:
            return size
        return size.flip(call.dims).cummax(call.dims[0]).values.flip(call.dims)


HINTS[SafeLogcumsumexp] = Hints(fusable=False)


@public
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
    return run(SafeLogcumsumexp(), input, dims=check.one_axis(name, dim, input.ndim))
