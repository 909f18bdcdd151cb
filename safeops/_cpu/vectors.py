"""Shortcuts for norms and angles: sums of squares in the input's dtype, wherever those fit."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._engine.arithmetic import sum_along
from .._engine.call import Call
from .._engine.definition import Operator
from .._engine.dtypes import SMALLEST_NORMAL
from .._engine.shortcuts import Found, register
from .._ops.angles import AngleBetween, SafeCosineSimilarity
from .._ops.norms import SafeNorm, SafeNormalize, SafeRms
from .tools import distrust_beyond, distrust_with, if_small, is_within, lowest, number

# Up to here `acos` magnifies the cosine's error by no more than 1.5.
_WELL_CONDITIONED = 0.75


def squares(call: Call, x: Tensor) -> Tensor:
    """The sum of squares: inf for a zero vector, NaN where its square could be inexact.

    Dividing by inf gives the 0 that a zero vector has for a gradient.
    """
    total, least = sum_along(x * x, call.dims), math.sqrt(SMALLEST_NORMAL[x.dtype])
    if is_within(total, least, 1 / least):
        return total
    total.masked_fill_((total < least) | (total > 1 / least), math.nan)
    return total.masked_fill_(sum_along(x.abs(), call.dims) == 0, math.inf)


def zero_if_infinite(size: Tensor) -> Tensor:
    """A copy of `squares`, or of their roots, with 0 for a zero vector."""
    return size.nan_to_num(math.nan, 0.0)


def share_of(grad: Tensor, divisor: Tensor) -> Tensor:
    """`grad / divisor`, and NaN where that underflows."""
    share = grad / divisor
    size, least = share.abs(), SMALLEST_NORMAL[share.dtype]
    if not lowest(size) >= least:
        share.masked_fill_((size < least) & (grad != 0) & (divisor != math.inf), math.nan)
    return share


def length(op: SafeNorm, call: Call, x: Tensor) -> tuple[Tensor | None]:
    return (squares(call, x).sqrt_() if op.kind == "square" else None,)


def norm(op: SafeNorm, call: Call, x: Tensor, euclidean: Tensor | None) -> Tensor:
    if euclidean is not None:
        return zero_if_infinite(euclidean)
    return sum_along(x.abs(), call.dims) if op.kind == "sum" else call.amax(x.abs())


def _norm(op: SafeNorm, call: Call, x: Tensor) -> Found:
    (euclidean,) = shared = length(op, call, x)
    return norm(op, call, x, euclidean), () if euclidean is None else if_small(euclidean, shared)


def norm_gradient(op: SafeNorm, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    x, euclidean = operands
    if euclidean is not None:
        return x * share_of(grad, euclidean)
    size = x.abs()
    if op.kind == "sum":
        # `sign` drops a NaN.
        return x.sign().mul_(distrust_with(grad.clone(), sum_along(size, call.dims)))
    tied = size.eq_(call.amax(size).clone())
    return x.sign().mul_(tied).mul_(grad / sum_along(tied, call.dims))


def has_plain_power(op: SafeNorm, call: Call) -> bool:
    return op.kind != "power"


def is_euclidean(op: SafeNorm, call: Call) -> bool:
    return op.kind == "square"


def _rms(op: Operator, call: Call, x: Tensor) -> Found:
    total = squares(call, x)
    return zero_if_infinite(total).div_(number(call.size(x), x)).sqrt_(), if_small(total, (total,))


def _rms_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
    x, total = operands
    return x * share_of(grad, total.mul_(number(call.size(x), x)).sqrt_())


def _normalize(op: Operator, call: Call, x: Tensor) -> Found:
    size = squares(call, x).sqrt_()
    return x / size, if_small(size, (size,))


def _normalize_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *rest: Tensor) -> Tensor:
    x, size = rest
    unit = x / size
    along = sum_along(grad * unit, call.dims)
    return torch.addcmul(grad, unit, along, value=-1, out=unit).div_(size)


register(SafeNorm, _norm, norm_gradient, length, when=has_plain_power)
register(SafeRms, _rms, _rms_gradient, lambda op, call, x: (squares(call, x),))
register(SafeNormalize, _normalize, _normalize_gradient, length, when=is_euclidean)


def _products(op: Operator, call: Call, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    """The dot product, both sums of squares, and the product of the norms."""
    if x.shape != y.shape:
        x, y = torch.broadcast_tensors(x, y)
    x_total, y_total = squares(call, x), squares(call, y)
    dot, norms = sum_along(x * y, call.dims), (x_total * y_total).sqrt_()
    # Each product that underflows is off by a subnormal step, which short vectors magnify.
    size, least = dot.abs(), SMALLEST_NORMAL[x.dtype] * call.size(x)
    if not lowest(size) >= least:
        dot.masked_fill_((size < least) & (norms != math.inf), math.nan)
    return dot, x_total, y_total, norms


def _cosine(op: Operator, call: Call, x: Tensor, y: Tensor) -> Found:
    dot, _, _, norms = shared = _products(op, call, x, y)
    return (dot / norms).clamp_(-1, 1), if_small(dot, shared)


def _cosine_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
    x, y, dot, x_total, y_total, norms = operands
    own, other, total = (y, x, y_total) if wrt else (x, y, x_total)
    return torch.addcmul(other, own, dot / total, value=-1).mul_(share_of(grad, norms))


def _usable_cosine(dot: Tensor, norms: Tensor) -> Tensor:
    cosine = dot / norms
    return distrust_beyond(cosine, cosine, _WELL_CONDITIONED)


def _angle(op: Operator, call: Call, x: Tensor, y: Tensor) -> Found:
    dot, _, _, norms = shared = _products(op, call, x, y)
    return _usable_cosine(dot, norms).acos_(), if_small(dot, shared)


def _angle_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
    cosine = _usable_cosine(operands[2], operands[5])
    sine = torch.addcmul(number(1, cosine), cosine, cosine, value=-1).sqrt_()
    return _cosine_gradient(op, call, wrt, grad / sine.neg_(), *operands)


register(SafeCosineSimilarity, _cosine, _cosine_gradient, _products)
register(AngleBetween, _angle, _angle_gradient, _products)
