from math import inf, log

import mpmath as mp
import numpy as np
import torch
from scipy import special

import safeops as so

from ..floats import smallest
from .elementwise_record import EXP_SPLITS, ElementwiseSpec, exact_exp
from .exponentials import exact_expm1
from .record import Edge
from .sigmoids import exact_sigmoid, exact_softplus, softplus_reference


def _exact_log1mexp(x):
    return mp.log(-mp.expm1(x)) if x > -1 else mp.log1p(-exact_exp(x))


def _two_sided(x):
    """Mächler's two branches, each with a harmless input where it is not chosen."""
    near = x > -log(2)
    upper = (-torch.where(near, x, -1).expm1()).log()
    return torch.where(near, upper, (-torch.where(near, -1, x).exp()).log1p())


def _log1mexp_reference(x):
    x = x.clamp_min(-700)
    exp, rest = x.exp(), x.expm1().neg_()
    return torch.where(exp < 1e-5, -exp * (1 + exp / 2), rest.log()), exp.div_(rest).neg_()


def _logdiffexp_reference(a, b):
    value, slope = _log1mexp_reference(b - a)
    return a + value, 1 - slope, slope


def _logaddexp_reference(a, b):
    value = torch.maximum(a, b) + softplus_reference(-(a - b).abs())
    return value, (a - b).sigmoid(), (b - a).sigmoid()


def _logaddexp_idiom(a, b):
    empty = (a == -inf) & (b == -inf)
    return torch.where(empty, -inf, torch.logaddexp(torch.where(empty, 0, a), b))


SPECS = [
    ElementwiseSpec(
        name="log1mexp",
        call=so.log1mexp,
        ranges=((-5, -0.1),),
        scipy=lambda x: np.log(-special.expm1(x)),
        exact=_exact_log1mexp,
        slopes=lambda x: (-1 / exact_expm1(-x),),
        reference=_log1mexp_reference,
        switches=(-log(2), -0.7, *(-x for x in EXP_SPLITS)),
        inside=lambda x: x < 0,
        edges=lambda dtype: [
            *(Edge((x,), log(smallest(dtype)), (0,)) for x in (0.0, -0.0, 1, inf)),
            Edge((-inf,), 0, (0,)),
        ],
        naive=lambda x: (1 - x.exp()).log(),
        idiom=_two_sided,
        epsilon=lambda x: (1 - x.exp() + 1e-8).log(),
    ),
    ElementwiseSpec(
        name="logdiffexp",
        call=so.logdiffexp,
        ranges=((0.1, 4), (-4, 0)),
        scipy=lambda a, b: a + np.log(-special.expm1(b - a)),
        exact=lambda a, b: a + _exact_log1mexp(b - a),
        slopes=lambda a, b: (-1 / exact_expm1(b - a), -1 / exact_expm1(a - b)),
        reference=_logdiffexp_reference,
        switches=(log(2), 0.7, 2, 30),
        partner=lambda a: a.expm1().log(),
        inside=lambda a, b: a > b,
        edges=lambda dtype: [
            *(Edge((2, b), 2 + log(smallest(dtype)), (0, 0)) for b in (2, 3, inf)),
            Edge((-inf, -inf), -inf, (0, 0)),
            Edge((3, -inf), 3, (1, 0)),
            Edge((inf, 3), inf, (1, 0)),
        ],
        naive=lambda a, b: (a.exp() - b.exp()).log(),
        idiom=lambda a, b: a + _two_sided(b - a),
        epsilon=lambda a, b: (a.exp() - b.exp() + 1e-8).log(),
    ),
    ElementwiseSpec(
        name="safe_logaddexp",
        call=so.safe_logaddexp,
        ranges=((-5, 5), (-5, 5)),
        scipy=np.logaddexp,
        exact=lambda a, b: max(a, b) + exact_softplus(-abs(a - b)),
        slopes=lambda a, b: (exact_sigmoid(a - b), exact_sigmoid(b - a)),
        reference=_logaddexp_reference,
        switches=(-log(2), 0, 1, 30),
        partner=lambda a: (-a.expm1()).log(),
        edges=lambda dtype: [
            Edge((-inf, -inf), -inf, (0, 0)),
            Edge((-inf, torch.finfo(dtype).min), torch.finfo(dtype).min, (0, 1)),
            Edge((3, -inf), 3, (1, 0)),
            Edge((inf, -inf), inf, (1, 0)),
            Edge((inf, inf), inf, (0.5, 0.5)),
        ],
        naive=torch.logaddexp,
        idiom=_logaddexp_idiom,
        epsilon=lambda a, b: (a.exp() + b.exp() + 1e-8).log(),
    ),
]
