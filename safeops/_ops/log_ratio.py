"""The logarithm of a quotient."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._engine.arithmetic import clamp_finite
from .._engine.call import Call
from .._engine.definition import Elementwise
from .._engine.dtypes import LARGEST, SMALLEST
from .._engine.entry import run
from .._engine.public import public


class LogRatio(Elementwise):
    arguments = ("input", "other")
    counterpart = "log"

    def value(self, call: Call, x: Tensor, y: Tensor) -> Tensor:
        a = torch.where(x <= 0, SMALLEST[call.input_dtypes[0]], x)
        b = torch.where(y <= 0, SMALLEST[call.input_dtypes[1]], y)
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

    def flat(self, call: Call, wrt: int, x: Tensor, y: Tensor) -> Tensor:
        return (y if wrt else x) <= 0

    def outside(self, call: Call, x: Tensor, y: Tensor) -> Tensor:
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
        An argument at or below 0 counts as the smallest positive number of its dtype, and has
        gradient 0. If both are, the value is 0.
    """
    return run(LogRatio(), input, other)
