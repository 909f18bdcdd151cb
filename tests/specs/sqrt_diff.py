from math import inf, nan

import mpmath as mp
import numpy as np
import torch

import safeops as so

from ..floats import largest, smallest
from .elementwise_record import ElementwiseSpec
from .record import Edge, Wrong
from .row_record import RowSpec, random_mask


def _term(d):
    return d**2 + 10 * d**4


def _exact_term(x, y):
    return _term(mp.sqrt(x) - mp.sqrt(y))


def _slopes(x, y, cap=inf):
    d = mp.sqrt(x) - mp.sqrt(y)
    slopes = (d + 20 * d**3) / mp.sqrt(x), -(d + 20 * d**3) / mp.sqrt(y)
    return tuple(max(-cap, min(cap, slope)) for slope in slopes)


def _root(x):
    return torch.where(x > 0, torch.where(x > 0, x, 1).sqrt(), 0)


def _terms_record(cap, **fields):
    return ElementwiseSpec(
        name="sqrt_diff_loss",
        call=lambda x, y: so.sqrt_diff_loss(x, y, quartic=10, max_slope=cap, reduction="none"),
        ranges=((0.5, 2), (0.5, 2)),
        scipy=lambda x, y: _term(np.sqrt(x) - np.sqrt(y)),
        exact=_exact_term,
        slopes=lambda x, y: _slopes(x, y, cap or inf),
        inside=lambda x, y: (x > 0) & (y > 0),
        value_ulp=16,
        gradient_ulp=16,
        wrong=lambda dtype: [
            *(Wrong((x, 1), -1) for x in (-largest(dtype), -1, 0, smallest(dtype))),
            *(Wrong((largest(dtype), y), 1) for y in (-1, 0, 1)),
            Wrong((-1, 0), -1),
        ],
        **fields,
    )


SPECS = [
    RowSpec(
        name="sqrt_diff_loss",
        core=True,
        call=lambda x, y: so.sqrt_diff_loss(x, y, quartic=10),
        ranges=((0.1, 4), (0.1, 4)),
        scipy=lambda x, y: _term(np.sqrt(x) - np.sqrt(y)).mean(),
        exact=lambda x, y: np.vectorize(_exact_term)(x, y).mean(),
        inside=lambda x, y: (x > 0) & (y > 0),
        edges=lambda dtype: [Edge(([0, 0.25], [1, -1]), 5.9375, ([-0.5, 3], [10.5, 0]))],
        wrong=lambda dtype: [Wrong(([-5, 0, 9], [1, 1, 1]), [-1, -1, 1])],
        naive=lambda x, y: _term((y + 1e-10).sqrt() - (x + 1e-10).sqrt()).mean(),
        idiom=lambda x, y: _term(_root(y) - _root(x)).mean(),
    ),
    RowSpec(
        name="sqrt_diff_loss",
        variant="masked_sum",
        call=lambda x, y, mask: so.sqrt_diff_loss(x, y, quartic=10, reduction="sum", mask=mask),
        ranges=((0.1, 4), (0.1, 4)),
        extras=random_mask,
        scipy=lambda x, y, mask: _term(np.sqrt(x) - np.sqrt(y))[mask].sum(),
        exact=lambda x, y, mask: np.vectorize(_exact_term)(x, y)[mask].sum(),
        inside=lambda x, y, mask: (x > 0) & (y > 0),
        edges=lambda dtype: [Edge(([0, inf], [1, nan]), 11, ([-1, 0], [21, 0]), ([True, False],))],
        wrong=lambda dtype: [Wrong(([-5, 9], [1, 1]), [-1, 1])],
    ),
    _terms_record(
        None,
        variant="terms",
        edges=lambda dtype: [
            Edge((0, 1), 11, (-1, 21)),
            Edge((-2, 1), 13, (-1, 21)),
            *(Edge((0, y), 0, (0, 0)) for y in (0, -1, -inf)),
            *(Edge((-2, y), 2, (-1, 0)) for y in (0, -1)),
            Edge((0.25, -1), 0.875, (6, 0)),
            Edge((-inf, 1), inf, (-1, 21)),
        ],
    ),
    _terms_record(
        32,
        variant="max_slope",
        edges=lambda dtype: [Edge((0, 4), 164, (-1, 32)), Edge((4, -1), 164, (32, 0))],
    ),
]
