import math
from math import inf, log

import mpmath as mp
import numpy as np
import torch
from scipy import special

import safeops as so

from ..floats import largest, smallest
from .elementwise_record import EXP_SPLITS, ElementwiseSpec, both_signs, exact_exp
from .exponentials import exact_expm1
from .record import Edge

_ROOT_2_PI = math.sqrt(2 * math.pi)


def _density(x):
    return exact_exp(-x * x / 2) / mp.sqrt(2 * mp.pi)


def _mills(t):
    """The mass beyond t over the density there."""
    if t < 50:
        return mp.ncdf(-t) / mp.npdf(t)
    return mp.fsum(mp.fac2(2 * k - 1) * (-t * t) ** -k for k in range(25)) / t


def _exact_interval(a, b):
    """The logarithm of the mass from b to a, and its two slopes."""
    if a + b > 0:
        value, by_high, by_low = _exact_interval(-b, -a)
        return value, -by_low, -by_high
    if a < -1:
        drop = exact_exp((a - b) * (a + b) / 2)
        body = _mills(-a) - _mills(-b) * drop
        return mp.log(body / mp.sqrt(2 * mp.pi)) - a * a / 2, 1 / body, -drop / body
    if a > 1:
        tails = _density(a) * _mills(a) + _density(b) * _mills(-b)
        value, mass = mp.log1p(-tails), 1 - tails
    else:
        mass = (mp.erf(a / mp.sqrt(2)) - mp.erf(max(b, -50) / mp.sqrt(2))) / 2
        value = mp.log(mass)
    return value, _density(a) / mass, -_density(b) / mass


def _interval_reference(a, b):
    mirrored = a + b > 0
    high, low = torch.where(mirrored, -b, a), torch.where(mirrored, -a, b)
    width, middle = high - low, (high + low) / 2

    def mills(t):
        return torch.special.erfcx(t / math.sqrt(2)) * (_ROOT_2_PI / 2)

    # Each case has its mass as a multiple of the density at one point.
    narrow, across = width * middle.abs().clamp_min(1) < 1e-3, high > 0
    tails = (torch.erfc(high / math.sqrt(2)) + torch.erfc(-low / math.sqrt(2))) / 2
    tail = mills(-high) - mills(-low) * (width * middle).exp()
    multiple = torch.where(across, (1 - tails) * _ROOT_2_PI, tail)
    multiple = torch.where(narrow, width * (1 + width**2 * (middle**2 - 1) / 24), multiple)
    point = torch.where(narrow, middle, torch.where(across, 0, high))
    value = (multiple / _ROOT_2_PI).log() - point**2 / 2
    by_high, by_low = (((point - x) * (point + x) / 2).exp() / multiple for x in (high, low))
    return (
        torch.where(across & ~narrow, (-tails).log1p(), value),
        torch.where(mirrored, by_low, by_high),
        -torch.where(mirrored, by_high, by_low),
    )


def _interval_edges(dtype):
    floor, tail = log(smallest(dtype)), special.log_ndtr(-10)
    hazard = float(mp.npdf(10) / mp.ncdf(-10))
    return [
        *(Edge((a, b), special.log_ndtr(-2) + floor, (0, 0)) for a, b in ((2, 2), (-2, inf))),
        Edge((inf, 10), tail, (0, -hazard)),
        Edge((-10, -inf), tail, (hazard, 0)),
        Edge((inf, -inf), 0, (0, 0)),
        *(Edge((x, x), -inf, (0, 0)) for x in (inf, -inf)),
    ]


def _interval_idiom(a, b):
    mirrored = a + b > 0
    high = torch.special.log_ndtr(torch.where(mirrored, -b, a))
    low = torch.special.log_ndtr(torch.where(mirrored, -a, b))
    return high + (-(low - high).expm1()).log()


def exact_kl(mean, log_var, prior_mean=0, prior_log_var=0):
    r = log_var - prior_log_var
    spread = r * r / 2 * (1 + r / 3) if abs(r) < 1e-20 else exact_expm1(r) - min(r, 5000)
    return (spread + (mean - prior_mean) ** 2 * exact_exp(-prior_log_var)) / 2


def _kl_reference(mean, r):
    series = r * r / 2 * (1 + r / 3 + r * r / 12)
    spread = torch.where(r.abs() < 1e-3, series, r.expm1() - r)
    return (spread + mean * mean) / 2, mean, r.expm1() / 2


def _prior_reference(mean, log_var):
    value, by_mean, by_log_var = _kl_reference((mean - 1) * math.e, log_var + 2)
    return value, by_mean * math.e, by_log_var


SPECS = [
    ElementwiseSpec(
        name="log_ndtr_diff",
        call=so.log_ndtr_diff,
        ranges=((-0.9, 3), (-3, -1)),
        scipy=lambda a, b: np.log(special.ndtr(a) - special.ndtr(b)),
        exact=lambda a, b: _exact_interval(a, b)[0],
        slopes=lambda a, b: _exact_interval(a, b)[1:],
        reference=_interval_reference,
        switches=(0, *both_signs(0.75, 1.5)),
        # Where a narrow interval ends.
        partner=lambda a: a - 1.5 / a.abs().clamp_min(1),
        inside=lambda a, b: a > b,
        edges=_interval_edges,
        naive=lambda a, b: (torch.special.ndtr(a) - torch.special.ndtr(b)).log(),
        idiom=_interval_idiom,
        epsilon=lambda a, b: (torch.special.ndtr(a) - torch.special.ndtr(b) + 1e-9).log(),
    ),
    ElementwiseSpec(
        name="normal_kl",
        call=so.normal_kl,
        ranges=((-3, 3), (-4, 3)),
        scipy=lambda mean, r: (special.expm1(r) - r + mean**2) / 2,
        exact=exact_kl,
        slopes=lambda mean, r: (mean, exact_expm1(r) / 2),
        reference=_kl_reference,
        switches=(0, *both_signs(1.5, *EXP_SPLITS)),
        partner=lambda mean: mean,
        edges=lambda dtype: [
            Edge((0, 0), 0, (0, 0)),
            Edge((1, -inf), inf, (1, -0.5)),
            Edge((1, 2e4), largest(dtype), (1, largest(dtype))),
            Edge((1, inf), inf, (1, largest(dtype))),
        ],
        naive=lambda mean, r: 0.5 * (mean.square() + r.exp() - 1 - r),
        idiom=lambda mean, r: 0.5 * (mean.square() + r.clamp(-30, 20).expm1() - r),
    ),
    ElementwiseSpec(
        name="normal_kl",
        variant="prior",
        call=lambda mean, log_var: so.normal_kl(mean, log_var, 1.0, -2.0),
        ranges=((-3, 3), (-4, 3)),
        scipy=lambda mean, v: (special.expm1(v + 2) - (v + 2) + (mean - 1) ** 2 * np.exp(2)) / 2,
        exact=lambda mean, log_var: exact_kl(mean, log_var, 1, -2),
        slopes=lambda mean, log_var: ((mean - 1) * mp.exp(2), exact_expm1(log_var + 2) / 2),
        reference=_prior_reference,
        switches=(1,),
        partner=lambda mean: -2 * mean,
        edges=lambda dtype: [
            Edge((1, -2), 0, (0, 0)),
            Edge((1, -inf), inf, (0, -0.5)),
            Edge((1, 2e4), largest(dtype), (0, largest(dtype))),
        ],
        node="NormalKlFromPrior",
    ),
]
