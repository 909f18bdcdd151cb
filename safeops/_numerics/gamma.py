"""Differences of lgamma and of digamma, which keep their digits however small the step is.

Each shifts its argument up by 1, takes Stirling's leading terms apart by hand, and has the
remainder from partial fractions, whose differences can be written without a subtraction.
"""

import functools
import operator

import torch
from torch import Tensor

from .._engine import LARGEST
from .._engine.arithmetic import clamp_finite
from .elementary import atanh_remainder, log1p

EULER = 0.5772156649015329
# Below this, three terms of the series of log1p(u) / u are exact in any float type.
_SERIES_BELOW = 2.0**-20

# The remainders for x = 1 / y from 1 up, as (w, t), from `scripts/fit_coefficients.py`.
# lgamma's is y * sum(w / (1 + t * y**2)), and digamma's is -y**2 times such a sum.
_LGAMMA = {
    torch.float32: [
        (1.0268243431892447e-06, 4.021917169645763),
        (6.789744820236009e-05, 1.5917694792846075),
        (0.001143651496415547, 0.5793585878507606),
        (0.009975143618870237, 0.14756879544903836),
        (0.07214561394550188, 0.007359652416164303),
    ],
    torch.float64: [
        (1.876333517407851e-10, 11.565576464325773),
        (3.238511959621682e-08, 6.3034468748942505),
        (1.161468193269044e-06, 3.581125359155499),
        (1.728194631613765e-05, 2.0249884988504974),
        (0.00014523063321685324, 1.103454547203369),
        (0.000830967928661757, 0.5544844994626529),
        (0.0037076661878712933, 0.23588484135065324),
        (0.014593398354284083, 0.06773165460438908),
        (0.06403759424203699, 0.003972429963016585),
    ],
}
_DIGAMMA = {
    torch.float32: [
        (6.080740776415426e-06, 4.5883801345325175),
        (0.0003113156613836482, 1.8722587178162176),
        (0.003725159787234192, 0.7159500480533975),
        (0.01979190901018245, 0.2037851553237218),
        (0.05949886813375529, 0.017180889952857055),
    ],
    torch.float64: [
        (1.7688808349493057e-09, 12.542935345078112),
        (2.655287504170975e-07, 6.899371666595998),
        (8.154777308400634e-06, 3.9569915269279585),
        (0.00010125483319251146, 2.263188112752639),
        (0.0006850910333280955, 1.2528282213812643),
        (0.003002487700304185, 0.6452838473468279),
        (0.009532934788637351, 0.2869603059946732),
        (0.023565560112383113, 0.09100323958523839),
        (0.04643758279054842, 0.008488332706461746),
    ],
}


def log1p_over(u: Tensor) -> Tensor:
    """`log1p(u) / u`, for a finite u from 0 up."""
    small = u < _SERIES_BELOW
    near, away = torch.where(small, u, 0), torch.where(small, 1, u)
    return torch.where(small, 1 + near * (near / 3 - 0.5), away.log1p() / away)


def log1p_remainder(u: Tensor) -> Tensor:
    """`(u - log1p(u)) / u**2`, for u from 0 to 1."""
    s = u / (2 + u)
    return (1 - (1 - s) * s * atanh_remainder(s * s)) / (2 + u)


def lgamma_remainder_drop(k: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    """How far lgamma's remainder drops from `1 / y` over a step k, by k; exact for `dtype`."""
    z = y / (1 + k * y)
    yy, yz, zz = y * y, y * z, z * z
    terms = ((w - w * t * yz) / ((1 + t * yy) * (1 + t * zz)) for w, t in _LGAMMA[dtype])
    return yz * functools.reduce(operator.add, terms)


def digamma_excess(y: Tensor, z: Tensor, dtype: torch.dtype) -> Tensor:
    """`digamma(1 / z) - digamma(1 / y) - log(y / z)`, over `y - z`. It is exact for `dtype`."""
    yy, zz = y * y, z * z
    terms = (w / ((1 + t * yy) * (1 + t * zz)) for w, t in _DIGAMMA[dtype])
    return 0.5 + (y + z) * functools.reduce(operator.add, terms)


def log_factorial_remainder(k: Tensor, dtype: torch.dtype) -> Tensor:
    """`(lgamma(k + 1) - k * log1p(k) + k) / k`, for a finite k from 0 up."""
    return 0.5 * log1p_over(k) - lgamma_remainder_drop(k, k.new_ones(()), dtype)


def log_rising_remainder(k: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    """`(lgamma(x + k) - lgamma(x) - k * log(x + k) + k) / k`, for `x = 1 / y` from 1 up."""
    return (1 - 0.5 * y) * log1p_over(k * y) - lgamma_remainder_drop(k, y, dtype)


def log_factorial_over(k: Tensor, dtype: torch.dtype) -> Tensor:
    """`lgamma(k + 1) / k`, which doesn't overflow."""
    return log1p(k) - 1 + log_factorial_remainder(k, dtype)


def log_factorial_slope(k: Tensor, dtype: torch.dtype) -> Tensor:
    """`digamma(k + 1)`."""
    z = 1 / (1 + k)
    return log1p(k) + k * z * digamma_excess(z.new_ones(()), z, dtype) - EULER


def digamma_rise(x: Tensor, n: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """`digamma(x + n) - digamma(x)` for positive arguments, as factors and divisors."""
    x, n = clamp_finite(x), clamp_finite(n)
    # Where the sum overflows both are so large that only their ratio counts.
    scale = torch.where(x + n > LARGEST[x.dtype], 0.5, torch.ones_like(x))
    x, n = x * scale, n * scale
    total = x + n
    excess = digamma_excess(1 / (x + 1), 1 / (total + 1), x.dtype)
    later_steps = total * log1p_over(n / (x + 1)) + total / (total + 1) * excess
    return (n, 1 + x / (x + 1) * later_steps), (x, total)
