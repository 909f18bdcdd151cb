from math import inf, sqrt

import mpmath as mp
import numpy as np
import scipy.linalg
import torch
import torch.nn.functional as F

import safeops as so

from ..floats import largest
from .record import Edge
from .row_record import RowSpec

HALF_ROOT = sqrt(0.5)


def exact_norm(x, p=2):
    """Along the last axis, which stays."""
    if p == inf:
        return abs(x).max(-1, keepdims=True)
    return (abs(x) ** p).sum(-1, keepdims=True) ** (mp.mpf(1) / p)


def not_zero(*vectors):
    return all(np.any(x != 0, -1).all() for x in vectors)


def guarded_root(total):
    return torch.where(total > 0, torch.where(total > 0, total, 1).sqrt(), 0)


def _norm(p, **fields):
    return RowSpec(
        name="safe_norm",
        call=lambda x: so.safe_norm(x, p, -1),
        ranges=((-4, 4),),
        scipy=lambda x: scipy.linalg.norm(x, p, -1),
        exact=lambda x: exact_norm(x, p)[..., 0],
        counterpart=torch.linalg.vector_norm,
        **fields,
    )


def _normalize(p, **fields):
    return RowSpec(
        name="safe_normalize",
        call=lambda x: so.safe_normalize(x, p, -1),
        ranges=((-4, 4),),
        scipy=lambda x: x / scipy.linalg.norm(x, p, -1, keepdims=True),
        exact=lambda x: x / exact_norm(x, p),
        inside=not_zero,
        cancels=True,
        counterpart=lambda x: F.normalize(x, p, -1),
        **fields,
    )


SPECS = [
    _norm(
        2,
        edges=lambda dtype: [
            Edge(([[0, 0], [3, -4]],), [0, 5], ([[0, 0], [0.6, -0.8]],)),
            Edge(([[-inf, 1], [inf, inf]],), inf, ([[-1, 0], [HALF_ROOT] * 2],)),
            Edge(([[largest(dtype)] * 2] * 2,), largest(dtype), (HALF_ROOT,)),
        ],
        naive=lambda x: x.square().sum(-1).sqrt(),
        idiom=lambda x: guarded_root(x.square().sum(-1)),
    ),
    _norm(
        1.5,
        variant="power",
        edges=lambda dtype: [
            Edge(([[0, 0], [0, -4]],), [0, 4], ([[0, 0], [0, -1]],)),
            Edge(([[-inf, 1], [0, inf]],), inf, ([[-1, 0], [0, 1]],)),
        ],
    ),
    _norm(
        inf,
        variant="max",
        edges=lambda dtype: [
            Edge(([[0, 0], [4, -4]],), [0, 4], ([[0, 0], [0.5, -0.5]],)),
            Edge(([[-inf, 1], [inf, inf]],), inf, ([[-1, 0], [0.5, 0.5]],)),
        ],
    ),
    RowSpec(
        name="safe_rms",
        call=lambda x: so.safe_rms(x, -1),
        ranges=((-4, 4),),
        scipy=lambda x: scipy.linalg.norm(x, 2, -1) / sqrt(x.shape[-1]),
        exact=lambda x: exact_norm(x)[..., 0] / mp.sqrt(x.shape[-1]),
        edges=lambda dtype: [
            Edge(([[0, 0], [3, -3]],), [0, 3], ([[0, 0], [0.5, -0.5]],)),
            Edge(([[-inf, 1], [inf, inf]],), inf, ([[-HALF_ROOT, 0], [0.5, 0.5]],)),
            Edge(([[largest(dtype)] * 2] * 2,), largest(dtype), (0.5,)),
        ],
        naive=lambda x: x.square().mean(-1).sqrt(),
        idiom=lambda x: guarded_root(x.square().mean(-1)),
    ),
    _normalize(
        2,
        edges=lambda dtype: [
            Edge(([[0, 0], [0, -4]],), [[0, 0], [0, -1]], ([[0, 0], [0.25, 0]],)),
            Edge(([[-inf, 1], [inf, inf]],), [[-1, 0], [HALF_ROOT] * 2], (0,)),
        ],
        naive=lambda x: x / x.norm(dim=-1, keepdim=True),
        idiom=lambda x: F.normalize(x, dim=-1),
    ),
    _normalize(
        1,
        variant="sum",
        edges=lambda dtype: [
            Edge(([[0, 0], [0, -4]],), [[0, 0], [0, -1]], ([[0, 0], [0.25, 0]],)),
            Edge(([[-inf, 1], [inf, inf]],), [[-1, 0], [0.5, 0.5]], (0,)),
        ],
    ),
    RowSpec(
        name="safe_pairwise_distance",
        call=lambda x, y: so.safe_pairwise_distance(x, y),
        ranges=((-4, 4), (-4, 4)),
        scipy=lambda x, y: np.linalg.norm(x - y, axis=-1),
        exact=lambda x, y: exact_norm(x - y)[..., 0],
        counterpart=F.pairwise_distance,
        edges=lambda dtype: [
            Edge(
                ([[1, 2], [4, 1]], [[1, 2], [1, 5]]),
                [0, 5],
                ([[0, 0], [0.6, -0.8]], [[0, 0], [-0.6, 0.8]]),
            ),
            Edge(([[inf, 1]] * 2, [[1, 2]] * 2), inf, ([1, 0], [-1, 0])),
            Edge(
                ([[largest(dtype), 0]] * 2, [[-largest(dtype), 0]] * 2),
                largest(dtype),
                ([1, 0], [-1, 0]),
            ),
        ],
        naive=lambda x, y: (x - y).square().sum(-1).sqrt(),
        idiom=lambda x, y: guarded_root((x - y).square().sum(-1)),
    ),
]
