"""Keeps a power of two apart from the numbers that it scales, so that neither leaves the range."""

import math

import torch
from torch import Tensor

from .._engine import LARGEST, cast
from .._engine.arithmetic import is_finite, is_nan
from .._engine.compat import detach


def _limit(x: Tensor) -> int:
    """The largest e for which 2**e and 2**-e are normal numbers."""
    return math.frexp(LARGEST[x.dtype])[1] - 2


def peak_of(x: Tensor, dims: tuple[int, ...] = (-2, -1)) -> Tensor:
    """The largest magnitude, and 0 for nothing, with no derivative."""
    sizes = detach(x).abs()
    if any(x.shape[dim] == 0 for dim in dims):
        return sizes.sum(dims, keepdim=True)
    return sizes.amax(dims, keepdim=True)


def exponent_of(size: Tensor) -> Tensor:
    """An integer e with 2**e about as large as `size`. 0 for 0, and NaN if that is not finite."""
    limit = _limit(size)
    exponent = torch.where(size == 0, 1, size).log2().floor().clamp(-limit, limit)
    return torch.where(is_finite(size), exponent, math.nan)


def normalised(x: Tensor, dims: tuple[int, ...] = (-2, -1)) -> tuple[Tensor, Tensor]:
    """(y, e) with x = y * 2**e and y below 4. Both are all NaN where x holds a NaN or inf."""
    exponent = exponent_of(peak_of(x, dims))
    return x * (-exponent).exp2(), exponent


def restored(x: Tensor, exponent: Tensor) -> Tensor:
    """`x * 2**exponent` for any integer exponent. It leaves the range only if the result does."""
    limit = _limit(x)
    exponent = cast(exponent.clamp(-3 * limit, 3 * limit), x.dtype)
    third = (exponent / 3).trunc()
    step = third.exp2()
    return x * step * step * (exponent - 2 * third).exp2()


def propagate_nan(x: Tensor, exponent: Tensor) -> Tensor:
    """x, with NaN where the exponent is, which marks an input that was not finite."""
    return x * torch.where(is_nan(exponent), math.nan, x.new_ones(()))
