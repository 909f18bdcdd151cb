from math import atanh, inf, log

import mpmath as mp
import numpy as np
import torch
from torch.nn.functional import softplus

import safeops as so

from .elementwise_record import EXP_SPLITS, ElementwiseSpec, both_signs, exact_exp, guarded
from .record import Edge

_LOGCOSH_SWITCHES = (0, *both_signs(0.55, 1.3, 10))


def exact_logcosh(x):
    if abs(x) < 1:
        return mp.log1p(2 * mp.sinh(x / 2) ** 2)
    return abs(x) - mp.ln2 + mp.log1p(exact_exp(-2 * abs(x)))


def _logcosh_reference(x):
    return torch.where(x.abs() < 20, (2 * (x / 2).sinh() ** 2).log1p(), x.abs() - log(2))


def _atanh_edges(dtype):
    nearest = atanh(1 - torch.finfo(dtype).eps / 2)
    return [Edge((x,), np.sign(x) * nearest, (0,)) for x in both_signs(1, 2, inf)]


def _clamped_atanh(x):
    return x.clamp(-1 + 1e-6, 1 - 1e-6).atanh()


def _two_sided_tanh(x):
    tail = (-2 * x.abs()).exp()
    return x.sign() * (1 - tail) / (1 + tail)


SPECS = [
    ElementwiseSpec(
        name="stable_tanh",
        call=so.stable_tanh,
        ranges=((-3, 3),),
        scipy=np.tanh,
        exact=mp.tanh,
        slopes=lambda x: (4 / (exact_exp(x) + exact_exp(-x)) ** 2,),
        reference=lambda x: (x.tanh(), 1 / x.cosh() ** 2),
        switches=(0, *both_signs(0.55, *(x / 2 for x in EXP_SPLITS))),
        edges=lambda dtype: [Edge((-inf,), -1, (0,)), Edge((inf,), 1, (0,))],
        naive=torch.tanh,
        idiom=_two_sided_tanh,
        counterpart=torch.tanh,
    ),
    ElementwiseSpec(
        name="logcosh",
        call=so.logcosh,
        ranges=((-5, 5),),
        scipy=lambda x: np.logaddexp(x, -x) - log(2),
        exact=exact_logcosh,
        slopes=lambda x: (mp.tanh(x),),
        reference=lambda x: (_logcosh_reference(x), x.tanh()),
        switches=_LOGCOSH_SWITCHES,
        edges=lambda dtype: [Edge((-inf,), inf, (-1,)), Edge((inf,), inf, (1,))],
        naive=lambda x: x.cosh().log(),
        idiom=lambda x: x + softplus(-2 * x) - log(2),
    ),
    ElementwiseSpec(
        name="tanh_log_det",
        call=so.tanh_log_det,
        ranges=((-3, 3),),
        scipy=lambda x: 2 * (log(2) - np.logaddexp(x, -x)),
        exact=lambda x: -2 * exact_logcosh(x),
        slopes=lambda x: (-2 * mp.tanh(x),),
        reference=lambda x: (-2 * _logcosh_reference(x), -2 * x.tanh()),
        switches=_LOGCOSH_SWITCHES,
        edges=lambda dtype: [Edge((-inf,), -inf, (2,)), Edge((inf,), -inf, (-2,))],
        naive=lambda x: (1 - x.tanh() ** 2).log(),
        idiom=lambda x: 2 * (log(2) - x - softplus(-2 * x)),
        epsilon=lambda x: (1 - x.tanh() ** 2 + 1e-6).log(),
    ),
    ElementwiseSpec(
        name="safe_atanh",
        call=so.safe_atanh,
        ranges=((-0.9, 0.9),),
        scipy=np.arctanh,
        exact=mp.atanh,
        slopes=lambda x: (1 / (1 - x**2),),
        reference=lambda x: (x.atanh(), 1 / (1 - x**2)),
        switches=(0,),
        inside=lambda x: abs(x) < 1,
        edges=_atanh_edges,
        naive=torch.atanh,
        idiom=_clamped_atanh,
        epsilon=_clamped_atanh,
    ),
    ElementwiseSpec(
        name="safe_acosh",
        call=so.safe_acosh,
        ranges=((1.1, 5),),
        scipy=np.arccosh,
        exact=mp.acosh,
        slopes=lambda x: (1 / mp.sqrt(x**2 - 1),),
        reference=lambda x: (x.acosh(), (x**2 - 1).rsqrt()),
        switches=(1e9,),
        inside=lambda x: x > 1,
        edges=lambda dtype: [
            *(Edge((x,), 0, (0,)) for x in (1, 0.5, -3, -inf)),
            Edge((inf,), inf, (0,)),
        ],
        naive=torch.acosh,
        idiom=guarded(torch.acosh, lambda x: x > 1, 2),
        epsilon=lambda x: x.clamp_min(1 + 1e-7).acosh(),
    ),
]
