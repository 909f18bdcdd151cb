from math import inf, log

import numpy as np
import torch

import safeops as so

from .record import Edge
from .row_record import RowSpec
from .softmax import exact_logsumexp, logsumexp_magnitude


def _running(function):
    return lambda x: np.stack([function(x[..., : n + 1]) for n in range(x.shape[-1])], -1)


SPECS = [
    RowSpec(
        name="safe_logcumsumexp",
        call=lambda x: so.safe_logcumsumexp(x, -1),
        ranges=((-4, 4),),
        scipy=lambda x: np.logaddexp.accumulate(x, -1),
        exact=_running(exact_logsumexp),
        magnitude=_running(logsumexp_magnitude),
        edges=lambda dtype: [
            Edge(
                ([[-inf, -inf, 0, 0], [0, -inf, -inf, 0]],),
                [[-inf, -inf, 0, log(2)], [0, 0, 0, log(2)]],
                ([[0, 0, 1.5, 0.5], [3.5, 0, 0, 0.5]],),
            ),
            Edge(([1, inf, 0, inf],), [1, inf, inf, inf], ([1, 2.5, 0, 0.5],)),
        ],
        naive=lambda x: x.logcumsumexp(-1),
        idiom=lambda x: x.clamp_min(torch.finfo(x.dtype).min).logcumsumexp(-1),
        counterpart=lambda x: x.logcumsumexp(-1),
        fused=False,
    ),
]
