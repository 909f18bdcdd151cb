"""The logarithm of a quotient."""

import math

import torch
from torch import Tensor

from .._engine import LARGEST, SMALLEST, Call, Elementwise, public, run
from .._engine.arithmetic import clamp_finite


def _positive(call: Call, x: Tensor, other: Tensor) -> Tensor:
    """x, with a number in place of 0 that is not above `other`, or the sign would be wrong."""
    smallest = min(SMALLEST[dtype] for dtype in call.input_dtypes)
    result = torch.where(x <= 0, smallest, x)
    if smallest <= SMALLEST[x.dtype]:
        return result
    # A Python number may be smaller than any that the tensor's dtype holds.
    return torch.where((x <= 0) & (other < smallest), SMALLEST[x.dtype], result)


class LogRatio(Elementwise):
    arguments = ("input", "other")
    autocast_like = "log"

    def value(self, call: Call, x: Tensor, y: Tensor) -> Tensor:
        a, b = _positive(call, x, y), _positive(call, y, x)
        high, low = torch.where(a < b, b, a), torch.where(a < b, a, b)
        # Moving both by this many bits brings any quotient that overflows back into range.
        bits = round(0.6 * math.log2(LARGEST[x.dtype]))
        far = high * (256 / LARGEST[x.dtype]) > low
        above = torch.where(far, high * 2.0**-bits, high - low)
        excess = above / torch.where(far, clamp_finite(low * 2.0**bits), low)
        quotient = torch.where(far, excess, 1 + excess)
        # Next to 1 the quotient has lost digits, which one term of the series puts back.
        lost = (excess - (quotient - 1)) / quotient
        size = quotient.log() + torch.where(far, 2 * bits * math.log(2), lost)
        return torch.where((x <= 0) & (y <= 0), 0, torch.where(a < b, -size, size))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return -grad / y if wrt else grad / x

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor, y: Tensor) -> Tensor:
        return (y if wrt else x) <= 0

    def outside_domain(self, call: Call, x: Tensor, y: Tensor) -> Tensor:
        return (x <= 0) | (y <= 0)


@public
def log_ratio(input: Tensor | float, other: Tensor | float) -> Tensor:
    """``log(input / other)``, as in a signal-to-noise ratio.

    The quotient overflows or loses its digits next to 1, and is inf for a perfect estimate.
    :func:`safe_div` makes that 0, whose logarithm would score it as the worst.

    >>> signal, noise = torch.tensor([2.0, 0.0]), torch.zeros(2)
    >>> torch.log(signal / noise)
    tensor([inf, nan])
    >>> so.log_ratio(signal, noise)
    tensor([103.9721,   0.0000])

    Args:
        input: The numerators.
        other: The denominators.

    Edges:
        An argument at or below 0 counts as the smallest positive number that either argument's
        dtype holds, and has gradient 0. If both are, the value is 0.
    """
    return run(LogRatio(), input, other)
