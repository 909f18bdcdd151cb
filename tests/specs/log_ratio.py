from math import inf, log

import mpmath as mp
import numpy as np
import torch

import safeops as so

from ..floats import smallest
from .elementwise_record import ElementwiseSpec
from .record import Edge


def _edges(dtype):
    floor = log(smallest(dtype))
    return [
        *(Edge((2, b), log(2) - floor, (0.5, 0)) for b in (0, -1, -inf)),
        *(Edge((a, 2), floor - log(2), (0, -0.5)) for a in (0, -1)),
        *(Edge(pair, 0, (0, 0)) for pair in ((0, 0), (-1, 0), (-1, -2))),
        Edge((inf, 2), inf, (0, -0.5)),
        Edge((2, inf), -inf, (0.5, 0)),
    ]


def _idiom(a, b):
    tiny = torch.finfo(a.dtype).tiny
    return a.clamp_min(tiny).log() - b.clamp_min(tiny).log()


SPECS = [
    ElementwiseSpec(
        name="log_ratio",
        call=so.log_ratio,
        ranges=((0.1, 4), (0.1, 4)),
        scipy=lambda a, b: np.log(a / b),
        exact=lambda a, b: mp.log(a / b),
        slopes=lambda a, b: (1 / a, -1 / b),
        reference=lambda a, b: ((a / b).log(), 1 / a, -1 / b),
        partner=lambda a: 2 * a,
        inside=lambda a, b: (a > 0) & (b > 0),
        edges=_edges,
        naive=lambda a, b: (a / b).log(),
        idiom=_idiom,
        epsilon=lambda a, b: (a / (b + 1e-8) + 1e-8).log(),
        counterpart=lambda a, b: a.log(),
    )
]
