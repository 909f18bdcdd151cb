"""Shortcuts for norms and angles: sums of squares in the input's dtype, wherever those fit."""

import math
from typing import Any

import torch
from torch import Tensor

from .._engine import SMALLEST_NORMAL, Call, Operator
from .._engine.arithmetic import sum_along
from .._engine.backends.shortcuts import Found, register
from .._ops.angles import AngleBetween, SafeCosineSimilarity
from .._ops.norms import PNorm, SafeNorm, SafeNormalize, SafeRms
from .guards import inf_to_nan, nan_below, nan_unless_finite
from .tools import if_small, in_float32, is_within, lowest, number

# Up to here `acos` magnifies the cosine's error by no more than 1.5.
_WELL_CONDITIONED = 0.75
# Below this sine, the rounding of a projection drowns what is left beside it.
_LEAST_SINE = 2.0**-20
# One in so many rows costs as much to recompute as all of them do in float64.
_FEW_ROWS = 16


def squares(call: Call, x: Tensor) -> Tensor:
    """The sum of squares: inf for a zero vector, NaN where its square could be inexact.

    Dividing by inf gives the 0 that a zero vector has for a gradient.
    """
    total, least = sum_along(x * x, call.dims), math.sqrt(SMALLEST_NORMAL[x.dtype])
    if is_within(total, least, 1 / least):
        return total
    is_zero = total == 0
    total.masked_fill_((total < least) | (total > 1 / least), math.nan)
    if is_zero.any():
        total.masked_fill_(sum_along(x.abs(), call.dims) == 0, math.inf)
    return total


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


def length(op: PNorm, call: Call, x: Tensor) -> tuple[Tensor | None]:
    if op.kind != "square":
        return (None,)
    size = squares(call, x).sqrt_()
    if size.numel() < _FEW_ROWS and in_float32(op, call) and call.dims and math.isnan(lowest(size)):
        wide = torch.linalg.vector_norm(x, dim=call.dims, keepdim=True, dtype=torch.float64)
        narrow = nan_below(inf_to_nan(wide.float()), wide, SMALLEST_NORMAL[x.dtype])
        size = torch.where(size.isnan(), narrow, size)
    return (size,)


def norm(op: PNorm, call: Call, x: Tensor, euclidean: Tensor | None) -> Tensor:
    if euclidean is not None:
        return zero_if_infinite(euclidean)
    return sum_along(x.abs(), call.dims) if op.kind == "sum" else call.amax(x.abs())


def _norm(op: PNorm, call: Call, x: Tensor) -> Found:
    (euclidean,) = shared = length(op, call, x)
    return norm(op, call, x, euclidean), () if euclidean is None else if_small(euclidean, shared)


def norm_gradient(op: PNorm, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    x, euclidean = operands
    if euclidean is not None:
        return x * share_of(grad, euclidean)
    size = x.abs()
    if op.kind == "sum":
        # `sign` drops a NaN.
        return x.sign().mul_(nan_unless_finite(grad.clone(), sum_along(size, call.dims)))
    tied = size.eq_(call.amax(size).clone())
    return x.sign().mul_(tied).mul_(grad / sum_along(tied, call.dims))


def has_plain_power(op: PNorm, call: Call) -> bool:
    return op.kind != "power"


def is_euclidean(op: PNorm, call: Call) -> bool:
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


def _cosines(op: Operator, call: Call, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    """`_products`, the cosine and, if many pairs are nearly parallel, `_across`."""
    dot, _, _, norms = products = _products(op, call, x, y)
    cosine = dot / norms
    if is_within(cosine, -_WELL_CONDITIONED, _WELL_CONDITIONED):
        return *products, cosine
    doubtful = cosine.abs() > _WELL_CONDITIONED
    if in_float32(op, call) and doubtful.sum() * _FEW_ROWS >= cosine.numel():
        return *products, cosine, *_across(call, x, y, *products)
    return *products, cosine.masked_fill_(doubtful, math.nan)


def _across(call: Call, x: Tensor, y: Tensor, *products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The part of y at right angles to x, its length as `squares` would give it, and the sine."""
    dot, x_total, y_total, norms = products
    # Only this step cancels, and in float64 it is exact.
    rest = y.expand(torch.broadcast_tensors(x, y)[0].shape).double()
    rest = rest.addcmul_(x.double(), (dot / x_total).double(), value=-1).float()
    rest.addcmul_(x, sum_along(rest * x, call.dims) / x_total, value=-1)
    size = squares(call, rest).sqrt_()
    sine = zero_if_infinite(size) * y_total.rsqrt()
    unsure = ((sine < _LEAST_SINE) & (size != math.inf)) | ~(norms < math.inf)
    return rest, size.masked_fill_(unsure, math.nan), sine.masked_fill_(unsure, math.nan)


def _angle(op: Operator, call: Call, x: Tensor, y: Tensor) -> Found:
    shared = _cosines(op, call, x, y)
    cosine, *across = shared[4:]
    if across:
        return across[2].atan2(cosine), if_small(across[0], shared)
    return cosine.acos(), if_small(cosine, shared)


def _angle_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
    x, _, _, x_total, y_total, _, cosine, *across = operands
    if not across:
        sine = torch.addcmul(number(1, cosine), cosine, cosine, value=-1).sqrt_()
        return _cosine_gradient(op, call, wrt, grad / sine.neg_(), *operands[:6])
    rest, size, sine = across
    if wrt == 0:
        return (rest / size).mul_(share_of(-grad, x_total.sqrt()))
    opening = (rest * (cosine / size)).addcmul_(x, sine * x_total.rsqrt(), value=-1)
    return opening.mul_(share_of(grad, y_total.sqrt()))


register(SafeCosineSimilarity, _cosine, _cosine_gradient, _products)
register(AngleBetween, _angle, _angle_gradient, _cosines)
