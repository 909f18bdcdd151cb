from math import inf

import mpmath as mp
import torch
from scipy import special

import safeops as so

from .elementwise_record import ElementwiseSpec
from .record import Edge


def exact_sigmoid(x):
    return 1 / (1 + mp.exp(-x))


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
        edges=lambda dtype: [Edge((-inf,), 0, (0,)), Edge((inf,), 1, (0,))],
        naive=torch.sigmoid,
        idiom=_two_sided_sigmoid,
        counterpart=torch.sigmoid,
    ),
]
