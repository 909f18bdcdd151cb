from math import inf

import torch
from scipy.spatial import distance

import safeops as so

from .norms import exact_norm
from .record import Edge
from .row_record import RowSpec


def _exact(x, y):
    return exact_norm(x[:, None] - y)[..., 0]


def _record(squared, **fields):
    return RowSpec(
        name="safe_cdist",
        call=lambda x, y: so.safe_cdist(x, y, squared=squared),
        ranges=((-4, 4), (-4, 4)),
        scipy=lambda x, y: distance.cdist(x, y, "sqeuclidean" if squared else "euclidean"),
        exact=lambda x, y: _exact(x, y) ** (1 + squared),
        counterpart=torch.cdist,
        fused=False,
        **fields,
    )


SPECS = [
    _record(
        False,
        edges=lambda dtype: [
            Edge(([[1, 2]], [[1, 2], [4, 6]]), [[0, 5]], ([[-0.6, -0.8]], [[0, 0], [0.6, 0.8]])),
            Edge(([[inf, 2]], [[1, 2], [4, 6]]), inf, ([[2, 0]], [-1, 0])),
        ],
        naive=torch.cdist,
        idiom=lambda x, y: torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist"),
    ),
    _record(
        True,
        variant="squared",
        edges=lambda dtype: [
            Edge(([[1, 2]], [[1, 2], [4, 6]]), [[0, 25]], ([[-6, -8]], [[0, 0], [6, 8]]))
        ],
    ),
]
