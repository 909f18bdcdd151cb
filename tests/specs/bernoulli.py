from math import inf, log

import mpmath as mp
import torch
import torch.nn.functional as F
from scipy import special

import safeops as so

from ..floats import largest, smallest
from .likelihood_record import LikelihoodSpec, mean_of
from .record import Edge, Wrong


def exact_bernoulli(p, y):
    return -y * mp.log(p) - (1 - y) * mp.log1p(-p)


def _edges(dtype):
    at_0, at_1 = -log(smallest(dtype)), -log(torch.finfo(dtype).eps / 2)
    by_target = [at_0 / 2, -at_1 / 2]
    return [
        Edge(([0, 1], [1, 0]), (at_0 + at_1) / 2, ([-0.5, 0.5], by_target)),
        Edge(([-2, 5], [2, -1]), (at_0 + at_1) / 2 + 3, ([-0.5, 0.5], 0)),
        Edge(([0, 1], [0, 1]), 0, ([0.5, -0.5], by_target)),
        Edge(([-2, inf], [-1, 2]), 0, (0, 0)),
    ]


SPECS = [
    LikelihoodSpec(
        name="binary_cross_entropy",
        call=so.binary_cross_entropy,
        ranges=((0.02, 0.98), (0.01, 0.99)),
        factors=((1, 1), (1e-3, 1), (1e-3, 1e-2)),
        scipy=lambda p, y: -(special.xlogy(y, p) + special.xlog1py(1 - y, -p)).mean(),
        exact=mean_of(exact_bernoulli),
        inside=lambda p, y: (p > 0) & (p < 1) & (y >= 0) & (y <= 1),
        # The target's slope is the difference of two logarithms, each about 1 where they cancel.
        gradient_magnitude=lambda wrt, grad, p, y: abs(grad) * wrt / p.size,
        edges=_edges,
        wrong=lambda dtype: [
            Wrong(([-inf, -largest(dtype), 0, smallest(dtype)], [1, 0.5, 1, 1]), -1),
            Wrong(([inf, largest(dtype), 1, 0.99], [0, 0.5, 0, 0]), 1),
        ],
        naive=lambda p, y: -(y * p.log() + (1 - y) * (1 - p).log()).mean(),
        idiom=lambda p, y: F.binary_cross_entropy(p.clamp(0, 1), y),
    )
]
