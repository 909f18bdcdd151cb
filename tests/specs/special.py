from math import inf, pi, sqrt

import mpmath as mp
import numpy as np
import torch
from scipy import special

import safeops as so

from ..floats import largest
from .elementwise_record import ElementwiseSpec, both_signs
from .record import Edge

# From here on mpmath is slow or rounds its argument, and three terms of a series are exact.
_FAR = 1e9


def _exact_log_ndtr(x):
    if x < -_FAR:
        return -(x**2) / 2 - mp.log(-x * mp.sqrt(2 * mp.pi)) - 1 / x**2
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-min(x, 100)))


def _log_ndtr_slope(x):
    return -x - 1 / x + 2 / x**3 if x < -_FAR else mp.npdf(min(x, 100)) / mp.ncdf(min(x, 100))


def _log_ndtr_reference(x):
    return torch.special.log_ndtr(x), sqrt(2 / pi) / torch.special.erfcx(-x / sqrt(2))


def _log_ndtr_idiom(x):
    """The lower tail through erfcx, whose gradient lasts further out."""
    lower = torch.where(x < -1, x, -1)
    tail = (torch.special.erfcx(-lower / sqrt(2)) / 2).log() - lower**2 / 2
    return torch.where(x < -1, tail, torch.special.ndtr(torch.where(x < -1, 0, x)).log())


def _exact_log_i0(x):
    x = abs(x)
    if x > _FAR:
        return x - mp.log(2 * mp.pi * x) / 2 + 1 / (8 * x)
    return x**2 / 4 - x**4 / 64 if x < 1 / _FAR else mp.log(mp.besseli(0, x))


def _log_i0_slope(x):
    size = abs(x)
    if size > _FAR:
        return mp.sign(x) * (1 - 1 / (2 * size) - 1 / (8 * size**2))
    return mp.sign(x) * mp.besseli(1, size) / mp.besseli(0, size)


def _log_i0_reference(x):
    scaled = torch.special.i0e(x)
    value = torch.where(x.abs() < 1e-2, x**2 / 4 - x**4 / 64, x.abs() + scaled.log())
    return value, torch.special.i1e(x) / scaled


SPECS = [
    ElementwiseSpec(
        name="stable_log_ndtr",
        call=so.stable_log_ndtr,
        ranges=((-5, 3),),
        scipy=special.log_ndtr,
        exact=_exact_log_ndtr,
        slopes=lambda x: (_log_ndtr_slope(x),),
        reference=_log_ndtr_reference,
        switches=(-37, 0, 5.5, 13.17, 37.63, *both_signs(8, 20)),
        edges=lambda dtype: [Edge((-inf,), -inf, (largest(dtype),)), Edge((inf,), 0, (0,))],
        naive=torch.special.log_ndtr,
        idiom=_log_ndtr_idiom,
        epsilon=lambda x: (torch.special.ndtr(x) + 1e-8).log(),
    ),
    ElementwiseSpec(
        name="log_i0",
        call=so.log_i0,
        ranges=((-8, 8),),
        scipy=lambda x: abs(x) + np.log(special.i0e(x)),
        exact=_exact_log_i0,
        slopes=lambda x: (_log_i0_slope(x),),
        reference=_log_i0_reference,
        switches=(0, *both_signs(1, 12, 25)),
        edges=lambda dtype: [Edge((-inf,), inf, (-1,)), Edge((inf,), inf, (1,))],
        naive=lambda x: x.i0().log(),
        idiom=lambda x: x.abs() + torch.special.i0e(x).log(),
    ),
]
