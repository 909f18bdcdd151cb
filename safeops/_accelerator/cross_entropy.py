"""A large cross-entropy in a few passes over the logits, with no kernel and no wait for the device.

The loss sees only two numbers of a row: the target's logit, and the logsumexp of all the others. So
the definition runs on those two classes, and the others share the gradient of the second.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine import LARGEST, Call, cast, derivatives, fusion, rules
from .._engine.arithmetic import is_finite, is_nan, one_if_zero, saturate
from .._engine.passes import Backward, Forward, Saved
from .._losses.cross_entropy import Batch, CrossEntropy, SoftmaxFocalLoss
from .._losses.tokens import TokenLogProbs
from .._numerics.distribution import exact_shift

_SERVED = (CrossEntropy, SoftmaxFocalLoss, TokenLogProbs)
#: With fewer elements, launches cost more than the bytes that this saves.
LEAST_ELEMENTS = 2**20
# The logits are worked through in so many parts, each with one temporary in float32.
_PARTS = 16
# More exponentials than this could add up to more than float32 holds.
_MOST_CLASSES = 2**20


class _Rows(NamedTuple):
    """Values per row. The masses are exp(logit - shift)."""

    #: Class 0 where a row doesn't count.
    target: Tensor
    shift: Tensor
    #: The sum of the masses, but for the target's.
    others: Tensor


def _class_dim(job: Forward | Backward) -> int | None:
    """None for a call that this can't run."""
    if type(job.op) not in _SERVED or not job.is_ordinary:
        return None
    x, call = Batch(*job.operands), job.call
    if not fusion.is_gpu(x.logits) or x.logits.numel() < LEAST_ELEMENTS:
        return None
    dims = x.class_dims(call)
    is_simple = call.can_widen and call.group is None and not rules.weights_of(job.op, job.operands)
    return dims[0] if is_simple and dims and x.classes.numel() <= _MOST_CLASSES else None


def _parts(dim: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    first = tensors[0]
    axis = max(range(-first.ndim, 0), key=lambda axis: first.shape[axis] * (axis != dim))
    return zip(*(x.chunk(_PARTS if axis != dim else 1, axis) for x in tensors), strict=True)


def _masses(logits: Tensor, shift: Tensor) -> Tensor:
    # inf - inf is the peak itself. A row with a NaN shows in its shift.
    return (logits - shift).nan_to_num_(0).exp_()


def _summarise(op: CrossEntropy, x: Batch, dim: int) -> _Rows:
    target = torch.where(op.is_used(x), x.target, 0).clamp(0, x.classes.numel() - 1)
    shift = exact_shift(x.logits.amax(dim, True).float().clamp_min(-LARGEST[torch.float32]))
    rows = _Rows(target, shift, torch.empty_like(shift))
    for logits, target, shift, others in _parts(dim, x.logits, *rows):
        others.copy_(_masses(logits, shift).scatter_(dim, target, 0).sum(dim, True))
    return rows


def _two_classes(
    op: CrossEntropy, call: Call, x: Batch, dim: int, rows: _Rows
) -> tuple[CrossEntropy, Call, Batch]:
    own = x.logits.gather(dim, rows.target).double()
    own = torch.where(own == math.inf, 0, own - rows.shift)
    logits = torch.cat([own, rows.others.double().log()], dim)
    logits = torch.where(is_nan(rows.shift), math.nan, logits)
    batch = Batch(
        logits, torch.zeros_like(x.target), x.classes.narrow(dim, 0, 2), None, op.is_used(x)
    )
    return op.replace(ignore_index=-1), call._replace(compute_dtype=torch.float64), batch


def forward(job: Forward) -> tuple[Tensor, Saved] | None:
    if (dim := _class_dim(job)) is None:
        return None
    op, call, x = job.op, job.call, Batch(*job.operands)
    assert isinstance(op, CrossEntropy)
    rules.assert_valid(op, call, x)
    rows = _summarise(op, x, dim)
    result = rules.value(*_two_classes(op, call, x, dim, rows))[0]
    return call.drop_axes(result), Saved(tensors=rows)


def backward(job: Backward, saved: Saved | None) -> list[Tensor] | None:
    if (dim := _class_dim(job)) is None:
        return None
    op, x = job.op, Batch(*job.operands)
    assert isinstance(op, CrossEntropy)
    rows = _Rows(*saved.tensors) if saved and saved.tensors else _summarise(op, x, dim)
    op, call, pair = _two_classes(op, job.call, x, dim, rows)
    (slopes,) = derivatives.gradients(op, call, (0,), call.restore_axes(job.grad), pair)
    # A float16 one overflows only for an incoming gradient above 1, and then it must.
    if x.logits.dtype is not torch.float16:
        slopes = saturate(slopes, ~is_finite(slopes), x.logits.dtype)
    own, shared = cast(slopes, torch.float32).chunk(2, dim)
    result = torch.empty_like(x.logits)
    parts = _parts(dim, x.logits, rows.shift, one_if_zero(rows.others), shared, result)
    for logits, shift, others, slope, out in parts:
        torch.mul(_masses(logits, shift).div_(others), slope, out=out)
    return [result.scatter_(dim, rows.target, cast(own, result.dtype))]
