from math import e, inf, log

import mpmath as mp
import numpy as np
import torch
from scipy import special
from torch.nn.functional import softplus

import safeops as so

from ..floats import smallest
from .elementwise_record import EXP_SPLITS, ElementwiseSpec, both_signs, guarded
from .exponentials import exact_expm1
from .record import Edge
from .sigmoids import exact_sigmoid, exact_softplus, softplus_reference

# Neither a float32 number nor near a power of 2, so that beta * x is rounded as badly as can be.
BETA = 1.1


def _log_softplus_reference(x):
    above = x.clamp_min(-100)
    value = softplus_reference(above)
    return torch.where(x < -100, x, value.log()), above.sigmoid() / value


def _log_softplus_idiom(x):
    return torch.where(x < -20, x, softplus(torch.where(x < -20, 0, x)).log())


def _inverse(x):
    return x + (-(-x).expm1()).log()


SPECS = [
    ElementwiseSpec(
        name="stable_softplus",
        call=so.stable_softplus,
        ranges=((-5, 5),),
        scipy=special.softplus,
        exact=exact_softplus,
        slopes=lambda x: (exact_sigmoid(x),),
        reference=lambda x: (softplus_reference(x), x.sigmoid()),
        switches=(0, *both_signs(*EXP_SPLITS)),
        edges=lambda dtype: [Edge((-inf,), 0, (0,)), Edge((inf,), inf, (1,))],
        naive=lambda x: (1 + x.exp()).log(),
        idiom=softplus,
        counterpart=softplus,
    ),
    ElementwiseSpec(
        name="stable_softplus",
        variant="beta",
        call=lambda x: so.stable_softplus(x, BETA),
        ranges=((-5, 5),),
        scipy=lambda x: special.softplus(BETA * x) / BETA,
        exact=lambda x: exact_softplus(BETA * x) / BETA,
        slopes=lambda x: (exact_sigmoid(BETA * x),),
        reference=lambda x: (softplus_reference(BETA * x) / BETA, (BETA * x).sigmoid()),
        switches=(0, *both_signs(*(x / BETA for x in EXP_SPLITS))),
        edges=lambda dtype: [Edge((-inf,), 0, (0,)), Edge((inf,), inf, (1,))],
        naive=lambda x: softplus(x, BETA),
        counterpart=softplus,
    ),
    ElementwiseSpec(
        name="log_softplus",
        call=so.log_softplus,
        ranges=((-5, 5),),
        scipy=lambda x: np.log(special.softplus(x)),
        exact=lambda x: x if x < -200 else mp.log(exact_softplus(x)),
        slopes=lambda x: (exact_sigmoid(x) / exact_softplus(x),),
        reference=_log_softplus_reference,
        switches=(-40, -16, -1, 0, log(e - 1), 1.5),
        edges=lambda dtype: [Edge((-inf,), -inf, (1,)), Edge((inf,), inf, (0,))],
        naive=lambda x: softplus(x).log(),
        idiom=_log_softplus_idiom,
        epsilon=lambda x: (softplus(x) + 1e-8).log(),
    ),
    ElementwiseSpec(
        name="inverse_softplus",
        call=so.inverse_softplus,
        ranges=((0.1, 5),),
        scipy=lambda x: np.log(special.expm1(x)),
        exact=lambda x: x + mp.log(-exact_expm1(-x)),
        slopes=lambda x: (-1 / exact_expm1(-x),),
        reference=lambda x: (_inverse(x), -1 / (-x).expm1()),
        switches=(2.0**-20, 0.45, log(2), 0.7, 0.7 + log(2), 40),
        inside=lambda x: x > 0,
        edges=lambda dtype: [
            *(Edge((x,), log(smallest(dtype)), (0,)) for x in (0.0, -0.0, -1, -inf)),
            Edge((inf,), inf, (1,)),
        ],
        naive=lambda x: x.expm1().log(),
        idiom=guarded(_inverse, lambda x: x > 0, 1),
        epsilon=lambda x: (x.expm1() + 1e-8).log(),
    ),
]
