from math import inf, pi

import mpmath as mp
import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial import distance

import safeops as so

from .norms import exact_norm, not_zero
from .record import Edge
from .row_record import RowSpec


def _cosine(x, y):
    return (x * y / (exact_norm(x) * exact_norm(y))).sum(-1)


def _scipy_cosine(x, y):
    return np.array([1 - distance.cosine(u, v) for u, v in zip(x, y, strict=True)])


def _angle(x, y):
    """From Lagrange's identity, whose products mpmath holds exactly."""
    wedge = x[..., None] * y[..., None, :]
    area = ((wedge - wedge.swapaxes(-1, -2)) ** 2).sum((-1, -2)) / 2
    return np.vectorize(lambda a, dot: mp.atan2(mp.sqrt(a), dot), [object])(area, (x * y).sum(-1))


def _naive_cosine(x, y):
    return (x * y).sum(-1) / (x.norm(dim=-1) * y.norm(dim=-1))


def _well_apart(x, y):
    """In float64 a smaller angle is only as accurate as 1 ULP of the input allows."""
    if not not_zero(x, y):
        return False
    x, y = (v / abs(v).max(-1, keepdims=True) for v in (x, y))
    return abs(_scipy_cosine(x, y)) < 0.99


SPECS = [
    RowSpec(
        name="safe_cosine_similarity",
        call=lambda x, y: so.safe_cosine_similarity(x, y, -1),
        ranges=((-4, 4), (-4, 4)),
        scipy=_scipy_cosine,
        exact=_cosine,
        magnitude=lambda x, y: _cosine(abs(x), abs(y)),
        inside=not_zero,
        cancels=True,
        counterpart=F.cosine_similarity,
        edges=lambda dtype: [
            Edge(([[0, 0], [1, 2]], [[1, 2], [0, 0]]), 0, (0, 0)),
            Edge(([[3, 7], [3, 7]], [[3, 7], [-3, -7]]), [1, -1], (0, 0)),
            Edge(([[inf, 1]] * 2, [[0, 2]] * 2), 0, (0, [0.5, 0])),
        ],
        naive=_naive_cosine,
        idiom=lambda x, y: F.cosine_similarity(x, y, -1),
    ),
    RowSpec(
        name="angle_between",
        call=lambda x, y: so.angle_between(x, y),
        ranges=((-4, 4), (-4, 4)),
        scipy=lambda x, y: np.arccos(_scipy_cosine(x, y)),
        exact=_angle,
        inside=_well_apart,
        cancels=True,
        edges=lambda dtype: [
            Edge(([[3, 7], [3, 7]], [[9, 21], [-15, -35]]), [0, pi], (0, 0)),
            Edge(([[0, 0], [1, 2]], [[1, 2], [0, 0]]), pi / 2, (0, 0)),
            Edge(([[0, 0]] * 2, [[0, 0]] * 2), pi / 2, (0, 0)),
            Edge(([[inf, 1]] * 2, [[0, 2]] * 2), pi / 2, (0, [-0.5, 0])),
        ],
        naive=lambda x, y: _naive_cosine(x, y).acos(),
        idiom=lambda x, y: torch.acos(F.cosine_similarity(x, y, -1).clamp(-1 + 1e-7, 1 - 1e-7)),
    ),
]
