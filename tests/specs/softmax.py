from math import inf, log, nan

import mpmath as mp
import numpy as np
import torch
from scipy import special

import safeops as so

from ..floats import largest
from .record import Edge
from .row_record import RowSpec, random_mask

# mpmath is slow far out, where no float can tell the result from 0.
exp = np.vectorize(lambda x: mp.exp(x if x > -3000 else -inf), [object])
_log = np.vectorize(mp.log, [object])
NO_MASK = np.True_


def banned(x, mask):
    return np.where(mask, x, -inf)


def _peak(x, mask):
    return banned(x, mask).max(-1, keepdims=True)


def _log_total(x, mask):
    return _log(exp(banned(x - _peak(x, mask), mask)).sum(-1, keepdims=True))


def exact_logsumexp(x, mask=NO_MASK):
    return (_peak(x, mask) + _log_total(x, mask))[..., 0]


def logsumexp_magnitude(x, mask=NO_MASK):
    return (abs(_peak(x, mask)) + _log_total(x, mask))[..., 0]


def exact_log_softmax(x, mask=NO_MASK):
    """0 where masked out."""
    return np.where(mask, x - _peak(x, mask) - _log_total(x, mask), 0)


def exact_softmax(x, mask=NO_MASK):
    return exp(exact_log_softmax(x, mask)) * mask


def _filled(x, mask, fill=-inf):
    return x.masked_fill(~mask, fill)


def _lowest(x, mask):
    return _filled(x, mask, torch.finfo(x.dtype).min)


def _guarded(function):
    """The usual cure for a row that is all -inf."""

    def idiom(x):
        empty = x.amax(-1, keepdim=True) == -inf
        return function(x.masked_fill(empty, 0), -1, empty)

    return idiom


_PADDED = ([[0, nan, 0], [inf, 5, nan]],)
_PADDING = ([[True, False, True], [False] * 3],)
_INFINITE = ([[-inf, -inf, -inf], [inf, 0, inf], [0, -inf, 0], [inf, 7, -inf]],)
_KEEP_ALL = ([[True] * 3] * 4,)
_SOFTMAX = [[0, 0, 0], [0.5, 0, 0.5], [0.5, 0, 0.5], [1, 0, 0]]
_LOG_SOFTMAX = [[-inf] * 3, [-log(2), -inf, -log(2)], [-log(2), -inf, -log(2)], [0, -inf, -inf]]
_LOG_SOFTMAX_GRADIENT = ([[0, 0, 0], [-0.5, 1, -0.5], [0, 0, 0], [-1, 1, 0]],)
_LOGSUMEXP = [-inf, inf, log(2), inf]

SPECS = [
    RowSpec(
        name="masked_softmax",
        call=lambda x, mask: so.masked_softmax(x, mask),
        ranges=((-4, 4),),
        extras=random_mask,
        scipy=lambda x, mask: special.softmax(banned(x, mask), -1),
        exact=exact_softmax,
        edges=lambda dtype: [
            Edge(_PADDED, [[0.5, 0, 0.5], [0, 0, 0]], (0,), _PADDING),
            Edge(_INFINITE, _SOFTMAX, (0,), _KEEP_ALL),
        ],
        naive=lambda x, mask: _filled(x, mask).softmax(-1),
        idiom=lambda x, mask: _filled(_lowest(x, mask).softmax(-1), mask, 0),
        counterpart=lambda x: x.softmax(-1),
    ),
    RowSpec(
        name="masked_log_softmax",
        call=lambda x, mask: so.masked_log_softmax(x, mask, fill=0),
        ranges=((-4, 4),),
        extras=random_mask,
        scipy=lambda x, mask: np.where(mask, special.log_softmax(banned(x, mask), -1), 0),
        exact=exact_log_softmax,
        edges=lambda dtype: [
            Edge(_PADDED, [[-log(2), 0, -log(2)], [0, 0, 0]], (0,), _PADDING),
            Edge(_INFINITE, _LOG_SOFTMAX, _LOG_SOFTMAX_GRADIENT, _KEEP_ALL),
        ],
        naive=lambda x, mask: _filled(_filled(x, mask).log_softmax(-1), mask, 0),
        idiom=lambda x, mask: _filled(_lowest(x, mask).log_softmax(-1), mask, 0),
        counterpart=lambda x: x.log_softmax(-1),
    ),
    RowSpec(
        name="masked_logsumexp",
        call=lambda x, mask: so.masked_logsumexp(x, mask, -1),
        ranges=((-4, 4),),
        extras=random_mask,
        scipy=lambda x, mask: special.logsumexp(banned(x, mask), -1),
        exact=exact_logsumexp,
        magnitude=logsumexp_magnitude,
        edges=lambda dtype: [
            Edge(_PADDED, [log(2), -largest(dtype)], ([[0.5, 0, 0.5], [0, 0, 0]],), _PADDING),
            Edge(_INFINITE, _LOGSUMEXP, (_SOFTMAX,), _KEEP_ALL),
        ],
        naive=lambda x, mask: _filled(x, mask).logsumexp(-1),
        idiom=lambda x, mask: _lowest(x, mask).logsumexp(-1),
        counterpart=lambda x: x.logsumexp(-1),
    ),
    RowSpec(
        name="safe_softmax",
        call=lambda x: so.safe_softmax(x, -1),
        ranges=((-4, 4),),
        scipy=lambda x: special.softmax(x, -1),
        exact=exact_softmax,
        edges=lambda dtype: [Edge(_INFINITE, _SOFTMAX, (0,))],
        naive=lambda x: x.softmax(-1),
        idiom=_guarded(lambda x, dim, empty: x.softmax(dim).masked_fill(empty, 0)),
        counterpart=lambda x: x.softmax(-1),
    ),
    RowSpec(
        name="safe_log_softmax",
        call=lambda x: so.safe_log_softmax(x, -1),
        ranges=((-4, 4),),
        scipy=lambda x: special.log_softmax(x, -1),
        exact=exact_log_softmax,
        edges=lambda dtype: [
            Edge(_INFINITE, _LOG_SOFTMAX, _LOG_SOFTMAX_GRADIENT),
            Edge(
                ([[largest(dtype), -largest(dtype)]] * 2,),
                [[0, -largest(dtype)]] * 2,
                ([[-1, 1]] * 2,),
            ),
        ],
        naive=lambda x: x.log_softmax(-1),
        idiom=_guarded(lambda x, dim, empty: x.log_softmax(dim).masked_fill(empty, -inf)),
        counterpart=lambda x: x.log_softmax(-1),
    ),
    RowSpec(
        name="safe_logsumexp",
        call=lambda x: so.safe_logsumexp(x, -1),
        ranges=((-4, 4),),
        scipy=lambda x: special.logsumexp(x, -1),
        exact=exact_logsumexp,
        magnitude=logsumexp_magnitude,
        edges=lambda dtype: [
            Edge(_INFINITE, _LOGSUMEXP, (_SOFTMAX,)),
            Edge(([[largest(dtype)] * 2] * 2,), largest(dtype), (0.5,)),
        ],
        naive=lambda x: x.logsumexp(-1),
        idiom=_guarded(lambda x, dim, empty: x.logsumexp(dim).masked_fill(empty[..., 0], -inf)),
        counterpart=lambda x: x.logsumexp(-1),
    ),
]
