from math import inf, pi

import mpmath as mp
import numpy as np
import torch
from scipy import special

import safeops as so

from .elementwise_record import ElementwiseSpec, both_signs, guarded
from .record import Edge


def _inverse_record(name, function, scipy, exact, sign):
    return ElementwiseSpec(
        name=name,
        call=getattr(so, name),
        ranges=((-0.9, 0.9),),
        scipy=scipy,
        exact=exact,
        slopes=lambda x: (sign / mp.sqrt(1 - x**2),),
        reference=lambda x: (function(x), sign * (1 - x**2).rsqrt()),
        switches=(0, *both_signs(0.5)),
        inside=lambda x: abs(x) < 1,
        edges=lambda dtype: [
            Edge((x,), float(exact(np.sign(x))), (0,)) for x in both_signs(1, 1.5, inf)
        ],
        naive=function,
        idiom=lambda x: torch.where(
            x.abs() < 1,
            function(torch.where(x.abs() < 1, x, 0)),
            function(x.detach().sign()),
        ),
        epsilon=lambda x: function(x.clamp(-1 + 1e-7, 1 - 1e-7)),
        counterpart=function,
    )


def _sinc_slope(x):
    if abs(x) < 1e-15:
        return -(mp.pi**2) * x / 3 + mp.pi**4 * x**3 / 30
    return (mp.cospi(x) - mp.sincpi(x)) / x


def _sinc_reference(x):
    turns = x.round()
    angle, sign = pi * (x - turns), 1 - 2 * (turns % 2)
    value = torch.where(x == 0, 1, sign * angle.sin() / (pi * x))
    series = -(pi**2) * x / 3 + pi**4 * x**3 / 30
    return value, torch.where(x.abs() < 1e-3, series, (sign * angle.cos() - value) / x)


SPECS = [
    _inverse_record("safe_acos", torch.acos, np.arccos, mp.acos, -1),
    _inverse_record("safe_asin", torch.asin, np.arcsin, mp.asin, 1),
    ElementwiseSpec(
        name="stable_sinc",
        call=so.stable_sinc,
        ranges=((-4, 4),),
        scipy=special.sinc,
        exact=mp.sincpi,
        slopes=lambda x: (_sinc_slope(x),),
        reference=_sinc_reference,
        switches=(0, *both_signs(1e-10, 0.5, 1, 1.4302966531242027, 1.5)),
        edges=lambda dtype: [Edge((0,), 1, (0,)), *(Edge((x,), 0, (0,)) for x in (inf, -inf))],
        naive=torch.sinc,
        idiom=guarded(lambda x: (pi * x).sin() / (pi * x), lambda x: x != 0, 1, 1),
        epsilon=lambda x: (pi * x).sin() / (pi * x + 1e-8),
    ),
]
