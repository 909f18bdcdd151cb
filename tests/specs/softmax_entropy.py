from math import inf, log

import torch
from scipy import special, stats

import safeops as so

from ..floats import largest
from .record import Edge, Wrong
from .row_record import RowSpec
from .softmax import exact_log_softmax, exact_softmax


def _entropy(x):
    return -(exact_softmax(x) * exact_log_softmax(x)).sum(-1)


def _entropy_gradient_magnitude(wrt, grad, x):
    gap, p = x.max(-1, keepdims=True) - x, exact_softmax(x)
    return abs(grad[..., None]) * p * (gap + (p * gap).sum(-1, keepdims=True))


def _kl(x, target):
    return (exact_softmax(target) * (exact_log_softmax(target) - exact_log_softmax(x))).sum(-1)


def _kl_terms(x, target):
    return -exact_softmax(target) * (exact_log_softmax(target) + exact_log_softmax(x))


def _kl_gradient_magnitude(wrt, grad, x, target):
    q, terms = exact_softmax(target), _kl_terms(x, target)
    size = terms + q * terms.sum(-1, keepdims=True) if wrt else exact_softmax(x) + q
    return abs(grad[..., None]) * size


def _idiom_entropy(x):
    log_p = x.log_softmax(-1)
    return -(log_p.exp() * log_p.clamp_min(torch.finfo(x.dtype).min)).sum(-1)


def _idiom_kl(x, target):
    log_q = target.log_softmax(-1)
    q = log_q.exp()
    return (q * torch.where(q > 0, log_q - x.log_softmax(-1), 0)).sum(-1)


SPECS = [
    RowSpec(
        name="softmax_entropy",
        call=so.softmax_entropy,
        ranges=((-4, 4),),
        scipy=lambda x: stats.entropy(special.softmax(x, -1), axis=-1),
        exact=_entropy,
        gradient_magnitude=_entropy_gradient_magnitude,
        edges=lambda dtype: [
            Edge(([[0, -inf, 0], [-inf] * 3, [inf, 0, inf]],), [log(2), 0, log(2)], (0,)),
            Edge(([[largest(dtype), -largest(dtype)]] * 2,), 0, (0,)),
        ],
        wrong=lambda dtype: [Wrong(([[0, 9], [9, 0]],), [[1, -1], [-1, 1]])],
        naive=lambda x: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1),
        idiom=_idiom_entropy,
    ),
    RowSpec(
        name="softmax_kl",
        call=so.softmax_kl,
        ranges=((-4, 4), (-4, 4)),
        scipy=lambda x, y: stats.entropy(special.softmax(y, -1), special.softmax(x, -1), axis=-1),
        exact=_kl,
        magnitude=lambda x, target: _kl_terms(x, target).sum(-1),
        gradient_magnitude=_kl_gradient_magnitude,
        edges=lambda dtype: [
            Edge(
                ([[0, 0, -inf], [1, 2, 3], [1, 2, 3]], [[5, -inf, -inf], [-inf] * 3, [1, 2, 3]]),
                [log(2), 0, 0],
                ([[-0.5, 0.5, 0], [0, 0, 0], [0, 0, 0]], 0),
            ),
            Edge(([[-inf, 0], [0, inf]], [[0, -inf]] * 2), inf, ([[-1, 1]] * 2, 0)),
        ],
        wrong=lambda dtype: [
            Wrong(([[-largest(dtype), largest(dtype)], [-inf, 0]], [[0, 0]] * 2), [[-1, 1]] * 2)
        ],
        naive=lambda x, y: (y.softmax(-1) * (y.log_softmax(-1) - x.log_softmax(-1))).sum(-1),
        idiom=_idiom_kl,
    ),
]
