from math import inf, nan

import numpy as np
import torch

import safeops as so

from .record import Edge
from .row_record import RowSpec, random_mask, random_weights


def _mean(x, weights):
    return (x * weights).sum(-1) / weights.sum(-1)


def _mean_record(**fields):
    return RowSpec(
        name="masked_mean",
        call=lambda x, mask: so.masked_mean(x, mask, -1),
        ranges=((-4, 4),),
        scipy=lambda x, weights: np.average(x, -1, weights),
        exact=_mean,
        magnitude=lambda x, weights: _mean(abs(x), weights),
        **fields,
    )


SPECS = [
    _mean_record(
        core=True,
        extras=random_mask,
        edges=lambda dtype: [
            Edge(
                ([[1, nan, 2], [inf, 5, nan]],),
                [1.5, 0],
                ([[0.5, 0, 0.5], [0, 0, 0]],),
                ([[True, False, True], [False] * 3],),
            ),
            Edge(([[inf, 1], [-inf, 1]],), [inf, -inf], ([[0.5, 0.5]] * 2,)),
        ],
        naive=lambda x, mask: (x * mask).sum(-1) / mask.sum(-1),
        idiom=lambda x, mask: torch.where(mask, x, 0).sum(-1) / mask.sum(-1).clamp_min(1),
    ),
    _mean_record(
        variant="weights",
        extras=random_weights,
        edges=lambda dtype: [
            Edge(
                ([[1, nan, 5], [inf, 5, nan]],),
                [2, 0],
                ([[0.75, 0, 0.25], [0, 0, 0]],),
                ([[3.0, 0.0, 1.0], [0.0] * 3],),
            ),
        ],
    ),
    RowSpec(
        name="masked_sum",
        call=lambda x, mask: so.masked_sum(x, mask, -1),
        ranges=((-4, 4),),
        extras=random_mask,
        scipy=lambda x, mask: np.ma.array(x, mask=~mask).sum(-1).data,
        exact=lambda x, mask: (x * mask).sum(-1),
        magnitude=lambda x, mask: abs(x * mask).sum(-1),
        edges=lambda dtype: [
            Edge(
                ([[1, nan, 2], [inf, 5, nan]],),
                [3, 0],
                ([[1, 0, 1], [0, 0, 0]],),
                ([[True, False, True], [False] * 3],),
            ),
            Edge(([[inf, 1], [-inf, 1]],), [inf, -inf], ([[1, 1]] * 2,)),
        ],
        naive=lambda x, mask: (x * mask).sum(-1),
        idiom=lambda x, mask: torch.where(mask, x, 0).sum(-1),
        counterpart=lambda x: x.sum(-1),
    ),
    RowSpec(
        name="safe_mean",
        call=lambda x: so.safe_mean(x, -1),
        ranges=((-4, 4),),
        scipy=lambda x: x.mean(-1),
        exact=lambda x: x.sum(-1) / x.shape[-1],
        magnitude=lambda x: abs(x).sum(-1) / x.shape[-1],
        edges=lambda dtype: [Edge(([[inf, 1], [-inf, 1]],), [inf, -inf], ([[0.5, 0.5]] * 2,))],
        naive=lambda x: x.mean(-1),
        idiom=lambda x: x.sum(-1) / max(x.shape[-1], 1),
    ),
]
