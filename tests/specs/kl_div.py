from math import inf, log

import mpmath as mp
import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import xlogy

import safeops as so

from ..floats import largest
from .record import Edge, Wrong
from .row_record import RowSpec

_log, _exp = np.vectorize(mp.log, [object]), np.vectorize(mp.exp, [object])


def _idiom(x, y):
    positive = y > 0
    ratio = torch.where(positive, y, 1).log() - torch.where(positive, x, 0)
    return (y * ratio).sum() / len(x)


def _far_off(target):
    return lambda dtype: [Wrong(([[-inf, -largest(dtype), -5]] * 2, [[target] * 3] * 2), -1)]


SPECS = [
    RowSpec(
        name="kl_div",
        call=lambda x, y: so.kl_div(x, y, reduction="batchmean"),
        ranges=((-4, 0), (0.01, 1)),
        scipy=lambda x, y: (xlogy(y, y) - y * x).sum() / len(x),
        exact=lambda x, y: (y * (_log(y) - x)).sum() / len(x),
        magnitude=lambda x, y: abs(y * (_log(y) - x)).sum() / len(x),
        # Terms that overflow float64 both ways have no sum there.
        inside=lambda x, y: (y > 0) & (y < 1e300) & (abs(x) < 1e300 / np.maximum(y, 1)),
        cancels=True,
        edges=lambda dtype: [
            Edge(([[-inf, -2]], [[0, 1]]), 2, ([[0, -1]], [[0, 3]])),
            Edge(([[-1, -2]], [[0, 1]]), 2, ([[0, -1]], [[0, 3]])),
            Edge(([[-1, -2]], [[-1, 1]]), 2, ([[0, -1]], [[0, 3]])),
        ],
        wrong=_far_off(0.25),
        naive=lambda x, y: F.kl_div(x, y, reduction="batchmean"),
        idiom=_idiom,
    ),
    RowSpec(
        name="kl_div",
        variant="log_target",
        call=lambda x, y: so.kl_div(x, y, reduction="sum", log_target=True),
        ranges=((-4, 0), (-4, 0)),
        scipy=lambda x, y: (np.exp(y) * (y - x)).sum(),
        exact=lambda x, y: (_exp(y) * (y - x)).sum(),
        magnitude=lambda x, y: abs(_exp(y) * (y - x)).sum(),
        inside=lambda x, y: (y < 1) & (y > -1e4) & (abs(x) < 1e300),
        cancels=True,
        edges=lambda dtype: [
            Edge(([-inf, -2], [-inf, 0]), 2, ([0, -1], [0, 3])),
            Edge(([-1, -2], [-inf, 0]), 2, ([0, -1], [0, 3])),
        ],
        wrong=_far_off(log(0.25)),
    ),
]
