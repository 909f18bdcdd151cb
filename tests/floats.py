"""Floats by bit pattern, and errors in units in the last place (ULP)."""

import math

import mpmath as mp
import numpy as np
import torch

mp.mp.dps = 60
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def largest(dtype):
    return torch.finfo(dtype).max


def smallest(dtype):
    return torch.finfo(dtype).tiny * torch.finfo(dtype).eps


def is_half(dtype):
    return dtype.itemsize == 2


def special_values(dtype):
    """±0, subnormals, ±1 and its neighbours, ±max and some in between; all finite."""
    info = torch.finfo(dtype)
    sizes = [0, smallest(dtype), info.tiny / 4, info.tiny, math.sqrt(info.tiny), info.eps, 0.5]
    sizes += [1 - info.eps / 2, 1, 1 + info.eps, 2, 3, 100, math.sqrt(info.max) * 2, info.max]
    return torch.tensor([sign * x for x in sizes for sign in (1.0, -1.0)], dtype=dtype)


def random_floats(shape, dtype, generator):
    """Finite floats with uniformly random bits, so that every exponent is as likely."""
    integer = INTEGERS[dtype.itemsize]
    limits = torch.iinfo(integer)
    x = torch.randint(limits.min, limits.max, shape, dtype=integer, generator=generator).view(dtype)
    return torch.where(x.isfinite(), x, 1)


def neighbours(x):
    """The floats just below and just above."""
    return [x.nextafter(torch.full_like(x, limit)) for limit in (-math.inf, math.inf)]


def to_mp(tensor):
    """A NumPy array of mpmath numbers."""
    values = tensor.detach().cpu().double()
    return np.array([mp.mpf(v) for v in values.flatten().tolist()], object).reshape(values.shape)


def saturated(exact, dtype):
    return max(-largest(dtype), min(largest(dtype), exact))


def ulp(value, dtype):
    """The spacing of the dtype's floats around a number."""
    info = torch.finfo(dtype)
    size = max(info.tiny, float(min(abs(value), info.max)))
    return math.ldexp(info.eps, math.frexp(size)[1] - 1)


def ulp_error(got, exact, dtype, scale=None):
    """The error in ULP of `scale`, by default of the exact result, which saturates."""
    if not math.isfinite(got):
        return math.inf
    # A Python float has digits to spare for the narrower types, and is much quicker.
    number = mp.mpf if dtype == torch.float64 else float
    exact = saturated(number(exact), dtype)
    return float(abs(got - number(exact)) / ulp(exact if scale is None else scale, dtype))


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
