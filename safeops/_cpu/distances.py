"""Shortcuts for the distances of paired points, and of all pairs."""

import math
from functools import partial
from typing import Any

from torch import Tensor

from .._engine import Call, Tensors, cast, pairs
from .._engine.backends import blocks
from .._engine.backends.shortcuts import Found, register
from .._ops.cdist import CdistGradient, SafeCdist, SquaredDistance, seen_from
from .._ops.norms import PNorm, SafePairwiseDistance
from . import gram, vectors
from .tools import if_small

# Up to this many differences, a matrix product costs more to set up than it saves.
_FEW = 2**15


def _gaps(op: PNorm, call: Call, x: Tensor, y: Tensor) -> Tensors:
    gap = x - y
    return gap, *vectors.length(op, call, gap)


def _distance(op: PNorm, call: Call, x: Tensor, y: Tensor) -> Found:
    shared = _gaps(op, call, x, y)
    return vectors.norm(op, call, *shared), if_small(shared[0], shared)


def _distance_gradient(op: PNorm, call: Call, wrt: int, grad: Tensor, *rest: Any) -> Tensor | None:
    gap, euclidean = rest[2:]
    if op.kind == "max" and not math.isfinite(gap.sum().item()):
        # Differences that overflow would tie.
        return None
    return vectors.norm_gradient(op, call, 0, -grad if wrt else grad, gap, euclidean)


register(
    SafePairwiseDistance,
    _distance,
    _distance_gradient,
    _gaps,
    when=vectors.has_plain_power,
    antisymmetric=True,
)
register(
    SquaredDistance,
    lambda op, call, x, y: vectors.zero_if_infinite(vectors.squares(call, x - y)),
    lambda op, call, wrt, grad, x, y: (x - y) * (grad * (-2 if wrt else 2)),
    when=vectors.is_euclidean,
)


def _are_many(x: Tensor, y: Tensor) -> bool:
    return max(x.numel() * y.shape[-2], y.numel() * x.shape[-2]) > _FEW


def _cdist(op: SafeCdist, call: Call, x: Tensor, y: Tensor) -> Found:
    if _are_many(x, y):
        return _by_product(op, x, y)
    if op.squared or x.shape[:-2] != y.shape[:-2]:
        return pairs.values(op.paired(), x, y, None)
    gaps, distances = shared = _all_gaps(op, x, y)
    return vectors.zero_if_infinite(distances).squeeze_(-1), if_small(gaps, shared)


def _all_gaps(op: SafeCdist, x: Tensor, y: Tensor) -> Tensors:
    return _gaps(op.paired(), pairs.call_on(x), x.unsqueeze(-2), y.unsqueeze(-3))


def _by_product(op: SafeCdist, x: Tensor, y: Tensor) -> Tensor:
    def direct(*paired: Tensor) -> Tensor:
        return blocks.block_value(op.paired(), pairs.call_on(x), paired)

    return pairs.in_one_batch(partial(gram.distances, squared=op.squared, direct=direct), x, y)


def _cdist_gradient(op: SafeCdist, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    """After the points may come the result, or all differences and their lengths."""
    x, y, *shared = operands
    if _are_many(x, y) or op.squared or x.shape[:-2] != y.shape[:-2]:
        distances = [known.mT if wrt else known for known in shared]
        return _pull_back(op, *seen_from(wrt, grad, x, y), *distances)
    gaps, lengths = shared if len(shared) == 2 else _all_gaps(op, x, y)
    pulls: Tensor = gaps * vectors.share_of(grad.unsqueeze(-1), lengths)
    return pulls.sum(-3).neg_() if wrt else pulls.sum(-2)


def _pull_back(op: SafeCdist, grad: Tensor, x: Tensor, y: Tensor, *known: Tensor) -> Tensor:
    if not (_are_many(x, y) and gram.suits(grad)):
        return pairs.gradient(op.paired(), grad, x, y, None)

    direct = partial(blocks.block_gradient, op.paired(), pairs.call_on(x))
    formula = partial(gram.gradient, squared=op.squared, direct=direct)
    distances = known[0] if known else _by_product(op, x, y)
    return cast(pairs.in_one_batch(formula, grad, distances, x, y), x.dtype)


register(SafeCdist, _cdist, _cdist_gradient, when=vectors.is_euclidean, reads_result=True)
register(
    CdistGradient,
    lambda op, call, *operands: _pull_back(SafeCdist(**vars(op)), *operands),
    when=vectors.is_euclidean,
)
