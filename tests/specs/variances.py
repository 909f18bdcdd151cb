from functools import partial
from math import inf, nan, sqrt

import mpmath as mp
import numpy as np
import torch
from scipy import stats

import safeops as so

from .record import Edge
from .row_record import RowSpec, random_mask, random_weights

_sqrt = np.vectorize(mp.sqrt, [object])


def _average(x, weights):
    return (x * weights).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)


def _deviations(x, weights):
    # Taking off the first element, which is always kept, leaves constant data exactly 0.
    return x - x[..., :1] - _average(x - x[..., :1], weights)


def exact_var(x, weights=None, correction=1):
    weights = np.ones(x.shape, object) * mp.mpf(1) * (1 if weights is None else weights)
    divisor = weights.sum(-1) - correction * (weights**2).sum(-1) / weights.sum(-1)
    return (weights * _deviations(x, weights) ** 2).sum(-1) / divisor


def exact_std(*operands, correction=1):
    return _sqrt(exact_var(*operands, correction=correction))


def _std(x, mask):
    return exact_std(x, mask, correction=0)[..., None]


def _over_std(numerator, x, mask, min_std=0):
    std = np.maximum(_std(x, mask), min_std)
    return np.where(std == 0, 0, numerator * mask / np.where(std == 0, 1, std))


def _standardized(x, mask, min_std=0):
    return _over_std(_deviations(x, mask), x, mask, min_std)


def _standardize_gradient_magnitude(wrt, grad, x, mask, min_std=0):
    scores = abs(_standardized(x, mask, min_std))
    terms = abs(grad) + _average(abs(grad), mask) + scores * _average(abs(grad) * scores, mask)
    return _over_std(terms, x, mask, min_std)


def _masked(x, mask):
    return np.ma.array(x, mask=~mask)


def _floored_scores(x, mask):
    kept = _masked(x, mask)
    std = np.maximum(kept.std(-1, keepdims=True), 2)
    return ((kept - kept.mean(-1, keepdims=True)) / std).filled(0)


def _naive_moments(x, mask, correction):
    count = mask.sum(-1, keepdim=True)
    centred = (x - (x * mask).sum(-1, keepdim=True) / count) * mask
    return centred, centred.square().sum(-1, keepdim=True) / (count - correction)


def _idiom_moments(x, mask, correction):
    count = mask.sum(-1, keepdim=True)
    mean = torch.where(mask, x, 0).sum(-1, keepdim=True) / count.clamp_min(1)
    centred = torch.where(mask, x - mean, 0)
    return centred, centred.square().sum(-1, keepdim=True) / (count - correction).clamp_min(1)


def guarded_sqrt(x):
    return torch.where(x > 0, torch.where(x > 0, x, 1).sqrt(), 0)


def _naive_standardize(x, mask):
    centred, variance = _naive_moments(x, mask, 0)
    return centred / variance.sqrt()


def _idiom_standardize(x, mask):
    centred, variance = _idiom_moments(x, mask, 0)
    return centred * (variance + 1e-12).rsqrt()


# Two elements, none, one, and constant data.
_PADDED = ([[1, nan, 3], [inf, 5, nan], [7, inf, 1], [0.1, 0.1, 0.1]],)
_PADDING = ([[True, False, True], [False] * 3, [True, False, False], [True] * 3],)
_CONSTANT = ([[0.1] * 7, [0] * 7],)
_ROOT_HALF = sqrt(0.5)


def _first_row(row):
    return [row, *[[0, 0, 0]] * 3]


def _record(**fields):
    return RowSpec(ranges=((-4, 4),), cancels=True, **fields)


SPECS = [
    _record(
        name="masked_var",
        call=lambda x, mask: so.masked_var(x, mask, -1),
        extras=random_mask,
        scipy=lambda x, mask: _masked(x, mask).var(-1, ddof=1).data,
        exact=exact_var,
        edges=lambda dtype: [Edge(_PADDED, [2, 0, 0, 0], (_first_row([-2, 0, 2]),), _PADDING)],
        naive=lambda x, mask: _naive_moments(x, mask, 1)[1][..., 0],
        idiom=lambda x, mask: _idiom_moments(x, mask, 1)[1][..., 0],
    ),
    _record(
        name="masked_var",
        variant="weights",
        call=lambda x, weights: so.masked_var(x, weights, -1),
        extras=random_weights,
        scipy=lambda x, w: np.array([np.cov(r, aweights=a) for r, a in zip(x, w, strict=True)]),
        exact=exact_var,
        edges=lambda dtype: [
            Edge(
                _PADDED,
                [2, 0, 0, 0],
                (_first_row([-2, 0, 2]),),
                ([[1e-4, 0, 3], [0, 0, 0], [0.3, 0, 0], [0.3, 0.7, 0.9]],),
            )
        ],
    ),
    _record(
        name="masked_std",
        call=lambda x, mask: so.masked_std(x, mask, -1),
        extras=random_mask,
        scipy=lambda x, mask: _masked(x, mask).std(-1, ddof=1).data,
        exact=exact_std,
        edges=lambda dtype: [
            Edge(
                _PADDED, [sqrt(2), 0, 0, 0], (_first_row([-_ROOT_HALF, 0, _ROOT_HALF]),), _PADDING
            ),
            Edge(([[inf, 1], [1, -inf]],), inf, ([[_ROOT_HALF, -_ROOT_HALF]] * 2,)),
        ],
        naive=lambda x, mask: _naive_moments(x, mask, 1)[1][..., 0].sqrt(),
        idiom=lambda x, mask: guarded_sqrt(_idiom_moments(x, mask, 1)[1][..., 0]),
    ),
    _record(
        name="masked_standardize",
        call=lambda x, mask: so.masked_standardize(x, mask, -1),
        extras=random_mask,
        scipy=lambda x, mask: stats.zscore(_masked(x, mask), -1).filled(0),
        exact=_standardized,
        # A score is a difference, in units of the standard deviation.
        magnitude=lambda x, mask: abs(_standardized(x, mask)) + mask,
        gradient_magnitude=_standardize_gradient_magnitude,
        edges=lambda dtype: [Edge(_PADDED, _first_row([-1, 0, 1]), (0,), _PADDING)],
        naive=_naive_standardize,
        idiom=_idiom_standardize,
    ),
    _record(
        name="masked_standardize",
        variant="min_std",
        call=lambda x, mask: so.masked_standardize(x, mask, -1, min_std=2),
        extras=random_mask,
        scipy=_floored_scores,
        exact=partial(_standardized, min_std=2),
        magnitude=lambda x, mask: _over_std(abs(_deviations(x, mask)) + _std(x, mask), x, mask, 2),
        gradient_magnitude=partial(_standardize_gradient_magnitude, min_std=2),
        edges=lambda dtype: [Edge(_PADDED, _first_row([-0.5, 0, 0.5]), (0,), _PADDING)],
    ),
    _record(
        name="safe_var",
        call=lambda x: so.safe_var(x, -1),
        scipy=lambda x: x.var(-1, ddof=1),
        exact=exact_var,
        edges=lambda dtype: [Edge(_CONSTANT, 0, (0,))],
        naive=lambda x: x.var(-1),
        idiom=lambda x: x.var(-1, correction=int(x.shape[-1] > 1)),
    ),
    _record(
        name="safe_std",
        call=lambda x: so.safe_std(x, -1),
        scipy=lambda x: x.std(-1, ddof=1),
        exact=exact_std,
        edges=lambda dtype: [Edge(_CONSTANT, 0, (0,))],
        naive=lambda x: x.std(-1),
        idiom=lambda x: guarded_sqrt(x.var(-1, correction=int(x.shape[-1] > 1))),
    ),
]
