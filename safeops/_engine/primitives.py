"""Elementary functions that are right on every path: torch's own eagerly, mended for Inductor."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .compat import is_recording_graph

# Below this, a function with f(0) = 0 and slope 1 there equals its argument in any float type.
_LINEAR_BELOW = 1e-20
# Past log(2), `exp(x) - 1` cancels at most one bit.
_SERIES_BELOW = 0.7
# Taylor coefficients of (expm1(x) - x) / x**2, as many as that range needs.
_EXPM1_SERIES = {
    dtype: [1 / math.factorial(n) for n in range(2, last + 1)]
    for dtype, last in ((torch.float32, 9), (torch.float64, 16))
}


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """`c[0] + c[1] * x + ...` by Horner's rule, for two coefficients or more."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def keep_subnormals(x: Tensor, result: Tensor) -> Tensor:
    """Mends `result = f(x)`, for an f that is x near 0 and whose Triton code flushes subnormals."""
    if x.is_cpu or not is_recording_graph():
        return result
    return torch.where(x.abs() < _LINEAR_BELOW, x, result)


def log1p(x: Tensor) -> Tensor:
    return keep_subnormals(x, x.log1p())


def expm1(x: Tensor) -> Tensor:
    """For float32 and float64. Inductor's own is `exp(x) - 1` on the CPU."""
    if not is_recording_graph():
        return x.expm1()
    near = x.abs() < _SERIES_BELOW
    small = torch.where(near, x, 0) if torch.is_grad_enabled() else x
    series = small + small * small * polynomial(small, _EXPM1_SERIES[x.dtype])
    return torch.where(near, series, x.exp() - 1)
