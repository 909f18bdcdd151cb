from math import inf, log

import mpmath as mp
import numpy as np
import torch
from scipy import special

import safeops as so

from ..floats import largest
from .elementwise_record import EXP_SPLITS, ElementwiseSpec, both_signs, exact_exp, guarded
from .record import Edge


def exact_expm1(x):
    return mp.expm1(max(-5000, min(5000, x)))


def _exprel_slope(x):
    return mp.hyp1f1(2, 3, x) / 2 if abs(x) < 1 else (exact_exp(x) * (x - 1) + 1) / x**2


def _exprel_reference(x):
    near = x.abs() < 1e-3
    value = torch.where(near, 1 + x / 2 + x**2 / 6 + x**3 / 24, x.expm1() / x)
    return value, torch.where(near, 0.5 + x / 3 + x**2 / 8, (x.exp() * (x - 1) + 1) / x**2)


def _edges(at_minus_inf):
    return lambda dtype: [
        Edge((-inf,), at_minus_inf, (0,)),
        Edge((2e4,), largest(dtype), (largest(dtype),)),
        Edge((inf,), inf, (largest(dtype),)),
    ]


def _clamped(function):
    return lambda x: function(x.clamp_max(log(torch.finfo(x.dtype).max) - 1))


SPECS = [
    ElementwiseSpec(
        name="safe_exp",
        call=so.safe_exp,
        ranges=((-5, 5),),
        scipy=np.exp,
        exact=exact_exp,
        slopes=lambda x: (exact_exp(x),),
        reference=lambda x: (x.exp(),) * 2,
        switches=both_signs(*EXP_SPLITS),
        edges=_edges(0),
        naive=torch.exp,
        idiom=_clamped(torch.exp),
        counterpart=torch.exp,
    ),
    ElementwiseSpec(
        name="safe_exp",
        variant="max_slope",
        call=lambda x: so.safe_exp(x, max_slope=4),
        ranges=((-5, 1),),
        scipy=np.exp,
        exact=exact_exp,
        slopes=lambda x: (min(4, exact_exp(x)),),
        reference=lambda x: (x.exp(), x.exp().clamp_max(4)),
        switches=(log(4), *both_signs(*EXP_SPLITS)),
        edges=lambda dtype: [
            Edge((-inf,), 0, (0,)),
            Edge((2e4,), largest(dtype), (4,)),
            Edge((inf,), inf, (4,)),
        ],
        counterpart=torch.exp,
    ),
    ElementwiseSpec(
        name="safe_expm1",
        call=so.safe_expm1,
        ranges=((-5, 5),),
        scipy=special.expm1,
        exact=exact_expm1,
        slopes=lambda x: (exact_exp(x),),
        reference=lambda x: (x.expm1(), x.exp()),
        switches=(0, *both_signs(0.7, *EXP_SPLITS)),
        edges=_edges(-1),
        naive=torch.expm1,
        idiom=_clamped(torch.expm1),
        counterpart=torch.expm1,
    ),
    ElementwiseSpec(
        name="exprel",
        call=so.exprel,
        ranges=((-5, 5),),
        scipy=special.exprel,
        exact=lambda x: exact_expm1(x) / x if x else mp.mpf(1),
        slopes=lambda x: (_exprel_slope(x),),
        reference=_exprel_reference,
        switches=(0, -60, *both_signs(2.0**-13, 1, 1.4), *EXP_SPLITS),
        edges=lambda dtype: [Edge((0,), 1, (0.5,)), *_edges(0)(dtype)],
        naive=lambda x: x.expm1() / x,
        idiom=guarded(lambda x: x.expm1() / x, lambda x: x != 0, 1, 1),
        epsilon=lambda x: x.expm1() / (x + 1e-8),
    ),
]
