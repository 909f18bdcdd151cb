from math import inf, log, nan

import numpy as np
import torch
import torch.nn.functional as F
from scipy import special

import safeops as so

from ..floats import largest
from .record import Edge, Wrong
from .row_record import RowSpec
from .softmax import exact_log_softmax, exact_softmax, exp


def _labels(shape, generator):
    return (torch.randint(shape[-1], shape[:-1], generator=generator),)


def _picked(values, labels):
    return np.take_along_axis(values, labels[..., None], -1)


def _mean(terms):
    return terms.sum() / len(terms)


def _smoothed(log_p, labels):
    return _mean(-0.75 * _picked(log_p, labels) - 0.25 * log_p.mean(-1, keepdims=True))


def _scipy_focal(x, labels):
    log_p = _picked(special.log_softmax(x, -1), labels)
    return _mean(-(special.expm1(log_p) ** 2) * log_p)


def _exact_focal(x, labels):
    log_p = _picked(exact_log_softmax(x), labels)
    return _mean(-((1 - exp(log_p)) ** 2) * log_p)


def _labelled_mean(terms, labels):
    return terms.sum() / (labels != -100).sum().clamp_min(1)


def _focal_terms(x, labels, floor=None):
    surprise = F.cross_entropy(x, labels, reduction="none")
    miss = 1 - (-surprise).exp()
    return (miss if floor is None else miss.clamp_min(floor)) ** 2 * surprise


def _on_probabilities(x, target):
    """An integer target would be read as class indices."""
    is_integer = getattr(target, "dtype", None) is torch.int64
    return so.cross_entropy(x, target.float() if is_integer else target)


def _soft_gradient_magnitude(wrt, grad, x, target):
    demand = abs(target)
    return (
        abs(grad) * (exact_softmax(x) * demand.sum(-1, keepdims=True) + demand) / len(x) * (not wrt)
    )


def _wrong(dtype):
    far = largest(dtype)
    return [Wrong(([[-far, far], [inf, 0], [-inf, 0]],), [[-1, 1], [1, -1], [-1, 1]], ([0, 1, 0],))]


def _edges(focus, slope):
    """At p = 1/2 the loss is `focus` times the cross-entropy, and `slope` times as steep."""
    return lambda dtype: [
        Edge(
            ([[0, -inf, 0], [nan, inf, 1]],),
            focus * log(2),
            ([[slope / 2, 0, -slope / 2], [0, 0, 0]],),
            ([2, -100],),
        ),
        Edge(([[1, 2], [3, 4]],), 0, (0,), ([-100, -100],)),
        Edge(([[inf, 2], [-inf, 4]],), 0, (0,), ([0, 1],)),
        Edge(([[-inf, 2], [-inf, -inf]],), inf, ([[-0.5, 0.5], [0, -0.5]],), ([0, 1],)),
    ]


SPECS = [
    RowSpec(
        name="cross_entropy",
        call=so.cross_entropy,
        ranges=((-4, 4),),
        extras=_labels,
        scipy=lambda x, labels: -_mean(_picked(special.log_softmax(x, -1), labels)),
        exact=lambda x, labels: -_mean(_picked(exact_log_softmax(x), labels)),
        edges=_edges(1, 1),
        wrong=_wrong,
        naive=F.cross_entropy,
        idiom=lambda x, labels: _labelled_mean(F.cross_entropy(x, labels, reduction="sum"), labels),
    ),
    RowSpec(
        name="cross_entropy",
        variant="smoothing",
        node="SmoothedCrossEntropy",
        call=lambda x, labels: so.cross_entropy(x, labels, label_smoothing=0.25),
        ranges=((-4, 4),),
        extras=_labels,
        scipy=lambda x, labels: _smoothed(special.log_softmax(x, -1), labels),
        exact=lambda x, labels: _smoothed(exact_log_softmax(x), labels),
        cancels=True,
        edges=lambda dtype: [
            Edge(([[0, 0], [nan, inf]],), log(2), ([[-0.375, 0.375], [0, 0]],), ([0, -100],)),
            Edge(([[0, -inf], [1, 1]],), inf, ([[0.125, -0.125], [0, 0]],), ([0, -100],)),
        ],
        wrong=_wrong,
    ),
    RowSpec(
        name="cross_entropy",
        variant="probabilities",
        node="SoftCrossEntropy",
        call=_on_probabilities,
        ranges=((-4, 4), (0, 0.4)),
        scipy=lambda x, target: -_mean(target * special.log_softmax(x, -1)),
        exact=lambda x, target: -_mean(target * exact_log_softmax(x)),
        magnitude=lambda x, target: _mean(abs(target * exact_log_softmax(x))),
        inside=lambda x, target: target >= 0,
        gradient_magnitude=_soft_gradient_magnitude,
        edges=lambda dtype: [
            Edge(
                ([[0, 0]] * 2, [[1, 0], [0, 0]]), log(2) / 2, ([[-0.25, 0.25], [0, 0]], log(2) / 2)
            )
        ],
        wrong=lambda dtype: [
            Wrong(([[-largest(dtype), 0], [-inf, 0]], [[1, 0]] * 2), [[-1, 1]] * 2),
        ],
    ),
    RowSpec(
        name="softmax_focal_loss",
        call=so.softmax_focal_loss,
        ranges=((-4, 4),),
        extras=_labels,
        scipy=_scipy_focal,
        exact=_exact_focal,
        edges=_edges(0.25, 0.25 + log(2) / 2),
        wrong=_wrong,
        naive=lambda x, labels: _focal_terms(x, labels).mean(),
        idiom=lambda x, labels: _labelled_mean(_focal_terms(x, labels, 1e-12), labels),
    ),
]
