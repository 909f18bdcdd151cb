from math import inf, log, nan, sqrt

import numpy as np
import torch
from scipy import special

import safeops as so

from ..floats import largest
from .record import Edge
from .row_record import RowSpec
from .softmax import exact_logsumexp, exact_softmax, logsumexp_magnitude
from .variances import exact_std, guarded_sqrt


def _count(size):
    return size // 8 + 2


def _index(shape, generator):
    return (torch.randperm(shape[-1], generator=generator) % _count(shape[-1]),)


def _per_group(function):
    def oracle(x, index):
        return np.stack([function(x[..., index == k]) for k in range(_count(len(index)))], -1)

    return oracle


def _within_groups(function):
    def oracle(x, index):
        result = np.zeros_like(x)
        for k in range(_count(len(index))):
            result[..., index == k] = function(x[..., index == k])
        return result

    return oracle


def _sum(x, index):
    return x.new_zeros(*x.shape[:-1], _count(len(index))).index_add(-1, index, x)


def _size(x, index):
    return _sum(x.new_ones(len(index)), index)


def _amax(x, index, start=-inf, include_self=True):
    bins = x.new_full((*x.shape[:-1], _count(len(index))), start)
    return bins.scatter_reduce(-1, index.expand_as(x), x, "amax", include_self=include_self)


def _naive_std(x, index):
    size = _size(x, index)
    return ((_sum(x * x, index) - _sum(x, index) ** 2 / size) / (size - 1)).sqrt()


def _idiom_std(x, index):
    size = _size(x, index)
    centred = x - (_sum(x, index) / size.clamp_min(1)).index_select(-1, index)
    return guarded_sqrt(_sum(centred.square(), index) / (size - 1).clamp_min(1))


def _masses(x, index):
    peak = _amax(x.detach(), index, 0, include_self=False)
    return (x - peak.index_select(-1, index)).exp(), peak


def _idiom_logsumexp(x, index):
    masses, peak = _masses(x, index)
    return (_sum(masses, index) + 1e-16).log() + peak


def _normalised(masses, index, epsilon=0):
    return masses / (_sum(masses, index) + epsilon).index_select(-1, index)


def _record(name, **fields):
    function = getattr(so, name)
    return RowSpec(
        name=name,
        call=lambda x, index: function(x, index, _count(index.size(-1)), dim=-1),
        ranges=((-4, 4),),
        extras=_index,
        fused=False,
        fused_on_gpu=True,
        **fields,
    )


# Padding, and a group with no members.
_INDEX = ([1, -1, 1],)
_ROOT_HALF = sqrt(0.5)

SPECS = [
    _record(
        "segment_mean",
        scipy=_per_group(lambda x: x.mean(-1)),
        exact=_per_group(lambda x: x.sum(-1) / x.shape[-1]),
        magnitude=_per_group(lambda x: abs(x).sum(-1) / x.shape[-1]),
        edges=lambda dtype: [
            Edge(([1, nan, 3],), [0, 2], ([0.5, 0, 0.5],), _INDEX),
            Edge(([1, -inf, inf],), [0, inf], ([0.5, 0, 0.5],), _INDEX),
        ],
        naive=lambda x, index: _sum(x, index) / _size(x, index),
        idiom=lambda x, index: _sum(x, index) / _size(x, index).clamp_min(1),
    ),
    _record(
        "segment_amax",
        scipy=_per_group(lambda x: x.max(-1)),
        exact=_per_group(lambda x: x.max(-1)),
        edges=lambda dtype: [
            Edge(([-1, nan, -1],), [0, -1], ([0.5, 0, 0.5],), _INDEX),
            Edge(([-inf, -inf, -inf],), [0, -inf], ([0.5, 0, 0.5],), _INDEX),
        ],
        naive=_amax,
        idiom=lambda x, index: _amax(x, index, 0, include_self=False),
    ),
    _record(
        "segment_std",
        scipy=_per_group(lambda x: x.std(-1, ddof=int(x.shape[-1] > 1))),
        exact=_per_group(lambda x: exact_std(x, correction=int(x.shape[-1] > 1))),
        cancels=True,
        edges=lambda dtype: [
            Edge(([1, nan, 3],), [0, sqrt(2)], ([-_ROOT_HALF, 0, _ROOT_HALF],), _INDEX),
            Edge(([0.1, 5, 0.1, 0.1],), 0, (0,), ([1, 0, 1, 1],)),
        ],
        naive=_naive_std,
        idiom=_idiom_std,
    ),
    _record(
        "segment_logsumexp",
        scipy=_per_group(lambda x: special.logsumexp(x, -1)),
        exact=_per_group(exact_logsumexp),
        magnitude=_per_group(logsumexp_magnitude),
        edges=lambda dtype: [
            Edge(([0, nan, 0],), [-largest(dtype), log(2)], ([0.5, 0, 0.5],), _INDEX),
            Edge(([inf, -inf, inf, 1],), [-inf, inf], ([0.5, 0, 0.5, 0],), ([1, 0, 1, 1],)),
        ],
        naive=lambda x, index: _sum(x.exp(), index).log(),
        idiom=_idiom_logsumexp,
    ),
    _record(
        "segment_softmax",
        scipy=_within_groups(lambda x: special.softmax(x, -1)),
        exact=_within_groups(exact_softmax),
        edges=lambda dtype: [
            Edge(([0, nan, 0],), [0.5, 0, 0.5], (0,), _INDEX),
            Edge(([inf, -inf, inf, 1],), [0.5, 0, 0.5, 0], (0,), ([1, 0, 1, 1],)),
        ],
        naive=lambda x, index: _normalised(x.exp(), index),
        idiom=lambda x, index: _normalised(_masses(x, index)[0], index, 1e-16),
    ),
]
