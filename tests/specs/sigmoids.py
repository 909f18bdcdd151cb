from math import inf, log

import mpmath as mp
import torch
from scipy import special

import safeops as so

from ..floats import smallest
from .elementwise_record import EXP_SPLITS, ElementwiseSpec, both_signs, exact_exp
from .record import Edge


def exact_sigmoid(x):
    return 1 / (1 + exact_exp(-x))


def exact_softplus(x):
    return max(x, 0) + mp.log1p(exact_exp(-abs(x)))


def softplus_reference(x):
    return x.relu() + (-x.abs()).exp().log1p()


def _sigmoid_reference(x):
    odds = (-x).clamp_(-700, 700).exp_()
    value = (1 + odds).reciprocal_()
    return value, odds.mul_(value).mul_(value)


def _logit_edges(dtype):
    lowest, highest = log(smallest(dtype)), log(2 / torch.finfo(dtype).eps - 1)
    below = [Edge((x,), lowest, (0,)) for x in (0.0, -0.0, -1, -inf)]
    return below + [Edge((x,), highest, (0,)) for x in (1, 2, inf)]


def _clamped_logit(x):
    return torch.logit(x, eps=1e-6)


def _two_sided_sigmoid(x):
    upper = 1 / (1 + torch.where(x >= 0, -x, 0).exp())
    lower = torch.where(x >= 0, 0, x).exp()
    return torch.where(x >= 0, upper, lower / (1 + lower))


SPECS = [
    ElementwiseSpec(
        name="stable_sigmoid",
        core=True,
        call=so.stable_sigmoid,
        ranges=((-5, 5),),
        scipy=special.expit,
        exact=exact_sigmoid,
        slopes=lambda x: (exact_sigmoid(x) * exact_sigmoid(-x),),
        reference=_sigmoid_reference,
        switches=(0, *both_signs(*EXP_SPLITS)),
        edges=lambda dtype: [Edge((-inf,), 0, (0,)), Edge((inf,), 1, (0,))],
        naive=torch.sigmoid,
        idiom=_two_sided_sigmoid,
        counterpart=torch.sigmoid,
    ),
    ElementwiseSpec(
        name="stable_logsigmoid",
        call=so.stable_logsigmoid,
        ranges=((-5, 5),),
        scipy=special.log_expit,
        exact=lambda x: -exact_softplus(-x),
        slopes=lambda x: (exact_sigmoid(-x),),
        reference=lambda x: (-softplus_reference(-x), (-x).sigmoid()),
        switches=(0, *both_signs(*EXP_SPLITS)),
        edges=lambda dtype: [Edge((-inf,), -inf, (1,)), Edge((inf,), 0, (0,))],
        naive=lambda x: x.sigmoid().log(),
        idiom=torch.nn.functional.logsigmoid,
        epsilon=lambda x: (x.sigmoid() + 1e-8).log(),
    ),
    ElementwiseSpec(
        name="safe_logit",
        call=so.safe_logit,
        ranges=((0.05, 0.95),),
        scipy=special.logit,
        exact=lambda x: mp.log(x / (1 - x)),
        slopes=lambda x: (1 / (x * (1 - x)),),
        reference=lambda x: ((x / (1 - x)).log(), 1 / (x * (1 - x))),
        switches=(2.0**-120, 0.5),
        inside=lambda x: (x > 0) & (x < 1),
        edges=_logit_edges,
        naive=torch.logit,
        idiom=_clamped_logit,
        epsilon=_clamped_logit,
    ),
]
