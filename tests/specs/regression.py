from math import inf, log, nan, sqrt

import mpmath as mp
import numpy as np
import scipy.special
import torch
import torch.nn.functional as F

import safeops as so

from ..floats import largest
from .norms import guarded_root
from .record import Edge, Wrong
from .row_record import RowSpec, random_mask, random_weights

KEEP_FIRST = ([True, False],)


def far_off(dtype):
    """Predictions on the wrong side of their targets, as far as can be."""
    top = largest(dtype)
    return [Wrong(([-top, top, -1, 3], [top, -top, 1, 2]), [-1, 1, -1, 1], ([True] * 4,))]


def weighted_mean(terms, weights):
    return (terms * weights).sum() / weights.sum()


def naive_mean(loss):
    return lambda x, y, mask: (loss(x, y) * mask).sum() / mask.sum()


def guarded_mean(loss):
    """The target is replaced too, or its NaN would reach the gradient."""

    def idiom(x, y, mask):
        terms = loss(x, torch.where(mask, y, 0))
        return torch.where(mask, terms, 0).sum() / mask.sum().clamp_min(1)

    return idiom


def unreduced(loss, **options):
    return lambda x, y: loss(x, y, reduction="none", **options)


def _record(function, scipy_term, exact_term, torch_term, *, infinite_slope, **options):
    def at_infinity(dtype):
        slope = infinite_slope or largest(dtype)
        return Edge(([inf, 0], [1, 1]), inf, ([slope, 0], [-slope, 0]), KEEP_FIRST)

    return RowSpec(
        name=function.__name__,
        call=lambda x, y, mask: function(x, y, mask=mask, **options),
        ranges=((-4, 4), (-4, 4)),
        extras=random_mask,
        scipy=lambda x, y, mask: np.ma.array(scipy_term(x - y), mask=~mask).mean(),
        exact=lambda x, y, mask: np.vectorize(exact_term, [object])(x - y)[mask].mean(),
        edges=lambda dtype: [
            Edge(([2, inf], [2, nan]), 0, (0, 0), KEEP_FIRST),
            Edge(([2, nan], [1, 1]), 0, (0, 0), ([False, False],)),
            at_infinity(dtype),
        ],
        wrong=far_off,
        naive=naive_mean(torch_term),
        idiom=guarded_mean(torch_term),
    )


def _huber(d):
    return d * d / 2 if abs(d) <= 1.5 else 1.5 * (abs(d) - 0.75)


def _rmse(extras, **fields):
    return RowSpec(
        name="rmse_loss",
        call=lambda x, y, mask: so.rmse_loss(x, y, mask=mask),
        ranges=((-4, 4), (-4, 4)),
        extras=extras,
        scipy=lambda x, y, weights: np.sqrt(np.average((x - y) ** 2, weights=weights)),
        exact=lambda x, y, weights: mp.sqrt(weighted_mean((x - y) ** 2, weights)),
        **fields,
    )


_squares = unreduced(F.mse_loss)
_logcosh = _record(
    so.logcosh_loss,
    lambda d: np.logaddexp(d, -d) - log(2),
    lambda d: mp.log1p(2 * mp.sinh(d / 2) ** 2) if abs(d) < 1e4 else abs(d) - mp.log(2),
    lambda x, y: (x - y).cosh().log(),
    infinite_slope=1,
)
_logcosh.idiom = guarded_mean(lambda x, y: (d := x - y) + F.softplus(-2 * d) - log(2))

SPECS = [
    _record(so.mse_loss, np.square, lambda d: d * d, _squares, infinite_slope=None),
    _record(so.l1_loss, np.abs, abs, unreduced(F.l1_loss), infinite_slope=1),
    _record(
        so.huber_loss,
        lambda d: scipy.special.huber(1.5, d),
        _huber,
        unreduced(F.huber_loss, delta=1.5),
        infinite_slope=1.5,
        delta=1.5,
    ),
    _logcosh,
    RowSpec(
        name="mse_loss",
        variant="weights",
        call=lambda x, y, weights: so.mse_loss(x, y, mask=weights, reduction="sum"),
        ranges=((-4, 4), (-4, 4)),
        extras=random_weights,
        scipy=lambda x, y, weights: (weights * (x - y) ** 2).sum(),
        exact=lambda x, y, weights: (weights * (x - y) ** 2).sum(),
        wrong=lambda dtype: [Wrong(([-5, 9], [1, 1]), [-1, 1])],
    ),
    _rmse(
        random_mask,
        edges=lambda dtype: [
            Edge(([2, inf], [2, nan]), 0, (0, 0), KEEP_FIRST),
            Edge(([2, nan], [1, 1]), 0, (0, 0), ([False, False],)),
            Edge(([inf, 0], [1, 1]), inf, ([sqrt(0.5), 0], [-sqrt(0.5), 0]), ([True, True],)),
        ],
        wrong=lambda dtype: [
            Wrong(([-largest(dtype), largest(dtype)], [largest(dtype), 0]), [-1, 1])
        ],
        naive=lambda x, y, mask: naive_mean(_squares)(x, y, mask).sqrt(),
        idiom=lambda x, y, mask: guarded_root(guarded_mean(_squares)(x, y, mask)),
    ),
    _rmse(
        random_weights,
        variant="weights",
        edges=lambda dtype: [
            Edge(([3, 1, nan], [1, 1, 0]), 1, ([0.5, 0, 0], [-0.5, 0, 0]), ([1.0, 3.0, 0.0],))
        ],
        wrong=lambda dtype: [Wrong(([-5, 9], [1, 1]), [-1, 1])],
    ),
]
