"""Shortcuts for the segment operators, which take one scatter in float64 where they can."""

import math
from typing import Any

import torch
from torch import Tensor

from .._engine import Call, Operator, Tensors, cast
from .._engine.backends.shortcuts import Found, register
from .._ops.segments import SegmentLogsumexp, SegmentMean, SegmentSoftmax, SegmentStd
from .guards import inf_to_nan, nan_below, nan_unless_finite
from .rows import QuickSegments
from .softmax import softmax_gradient
from .tools import gated, in_float32, is_within, number, rough_exp
from .variances import STD

# Below this, the deviations would be subnormal in float32.
_LEAST_SQUARES = 2.0**-180
# Nearer to 0 a logsumexp has lost its tail, and further out float64 the digits of its terms.
_LEAST_LOG, _LARGEST_LOG = 1e-8, 460.0


def _counts(op: Operator, call: Call, x: Tensor, index: Tensor) -> tuple[QuickSegments, Tensor]:
    rows = QuickSegments(call, index)
    return rows, rows.count(x)


def _mean(op: SegmentMean, call: Call, x: Tensor, index: Tensor) -> Found:
    rows, count = shared = _counts(op, call, x, index)
    return gated(count, rows.sum(x).div_(count), op.fill), shared


def _mean_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    rows, count = operands[2:]
    return rows.broadcast(grad / cast(count, grad.dtype))


def _moments(op: SegmentStd, call: Call, x: Tensor, index: Tensor) -> Tensors:
    """The rows, their means, sums of squared deviations and divisors."""
    rows, count = _counts(op, call, x, index)
    total = rows.sum(x)
    raw, mean = rows.sum(x, lambda wide: wide.mul_(wide)), total / count
    squares = torch.addcmul(raw, mean, total, value=-1)
    # Each addition may have rounded by 2**-53 of the raw sum.
    margin = torch.addcmul(squares, raw, count, value=-(2.0**-28), out=raw)
    nan_below(squares, margin, _LEAST_SQUARES)
    return rows, mean, squares, count - number(op.correction, count)


def _std(op: SegmentStd, call: Call, x: Tensor, index: Tensor) -> Found:
    *_, squares, divisor = shared = _moments(op, call, x, index)
    return gated(divisor, (squares / divisor).sqrt_(), op.fill), shared


def _std_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    x, _, rows, mean, squares, divisor = operands
    slope = gated(divisor, squares.mul_(divisor).rsqrt_().mul_(grad))
    rounded = mean.float()
    deviations = (x - rows.broadcast(rounded)).sub_(rows.broadcast(mean.sub_(rounded).float()))
    return rows.gated(deviations).mul_(rows.broadcast_float32(slope))


def _totals(op: Operator, call: Call, x: Tensor, index: Tensor) -> tuple[QuickSegments, Tensor]:
    """The rows and their sums of exp(x), for which float64 needs no slow maximum."""
    rows = QuickSegments(call, index)
    return rows, rows.sum(x, lambda wide: rough_exp(wide, out=wide))


def _logsumexp(op: SegmentLogsumexp, call: Call, x: Tensor, index: Tensor) -> Found:
    rows, total = shared = _totals(op, call, x, index)
    result = total.log()
    if not is_within(size := result.abs(), _LEAST_LOG, _LARGEST_LOG):
        result.masked_fill_((size < _LEAST_LOG) | (size > _LARGEST_LOG), math.nan)
        result = torch.where(rows.count(x) > 0, result, op.fill)
    return result, shared


def _logsumexp_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    x, _, rows, total = operands
    share = rows.broadcast_float32(nan_unless_finite(grad.double().div_(total), total))
    return rows.gated(rows.checked_masses(x.exp(), x, total).mul_(share))


def _softmax(op: Operator, call: Call, x: Tensor, index: Tensor) -> Tensor:
    rows, masses = QuickSegments(call, index), x.exp()
    total = inf_to_nan(rows.total(masses))
    return rows.gated(rows.checked_masses(masses, x, total).div_(rows.broadcast(total)))


register(SegmentMean, _mean, _mean_gradient, _counts)
register(SegmentStd, _std, _std_gradient, _moments, when=in_float32)
register(SegmentStd, *STD)
register(SegmentLogsumexp, _logsumexp, _logsumexp_gradient, _totals, when=in_float32)
register(
    SegmentSoftmax,
    _softmax,
    softmax_gradient,
    lambda *arguments: (_softmax(*arguments),),
    reads_result=True,
)
