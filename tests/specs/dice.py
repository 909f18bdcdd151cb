from math import inf, nan

import numpy as np

import safeops as so

from ..floats import largest
from .record import Edge, Wrong
from .row_record import RowSpec, random_weights


def _losses(x, y, smooth, weights=1):
    """Unlike `1 - score`, it keeps a tiny loss at any precision."""
    return (weights * (x + y - 2 * x * y)).sum(-1) / ((weights * (x + y)).sum(-1) + smooth)


def _textbook(x, y, smooth, weights=1):
    return 1 - (2 * (weights * x * y).sum(-1) + smooth) / ((weights * (x + y)).sum(-1) + smooth)


def _naive(x, y):
    return (1 - (2 * (x * y).sum(-1) + 1) / (x.sum(-1) + y.sum(-1) + 1)).mean()


def _are_probabilities(x, y, *_):
    return (x >= 0) & (x <= 1) & (y >= 0) & (y <= 1) & np.any(x + y > 0, -1, keepdims=True)


def _far_off(dtype):
    top = largest(dtype)
    return [Wrong(([[-top, 0, 1, top, 1]] * 2, [[1, 1, 0, 0, 1]] * 2), [-1, -1, 1, 1, -1])]


SPECS = [
    RowSpec(
        name="dice_loss",
        call=lambda x, y: so.dice_loss(x, y, dim=-1),
        ranges=((0.01, 0.99), (0.01, 0.99)),
        scipy=lambda x, y: _textbook(x, y, 1).mean(),
        exact=lambda x, y: _losses(x, y, 1).mean(),
        inside=_are_probabilities,
        cancels=True,
        edges=lambda dtype: [
            Edge(([[0, 0]] * 2, [[0, 0]] * 2), 0, (0.5, 0.5)),
            Edge(([[-1, 2]] * 2, [[-1, 2]] * 2), 0, (0, 0)),
            Edge(([[-inf, inf]] * 2, [[2, -1]] * 2), 2 / 3, ([-5 / 18, 1 / 18], 0)),
        ],
        wrong=_far_off,
        naive=_naive,
        idiom=lambda x, y: _naive(x.clamp(0, 1), y),
    ),
    RowSpec(
        name="dice_loss",
        variant="weights",
        call=lambda x, y, mask: so.dice_loss(x, y, dim=-1, smooth=0, reduction="none", mask=mask),
        ranges=((0.01, 0.99), (0.01, 0.99)),
        extras=random_weights,
        scipy=lambda x, y, weights: _textbook(x, y, 0, weights),
        exact=lambda x, y, weights: _losses(x, y, 0, weights),
        inside=lambda x, y, weights: _are_probabilities(x * (weights > 0), y * (weights > 0)),
        cancels=True,
        edges=lambda dtype: [
            Edge(([[0, 0], [nan, 1]], [[0, 0], [1, inf]]), 0, (0, 0), ([[1.0, 2.0], [0.0, 0.0]],))
        ],
        wrong=lambda dtype: [Wrong(([[-9, 9, 1]], [[1, 0, 1]]), [-1, 1, -1], ([[1.0, 2.0, 3.0]],))],
    ),
]
