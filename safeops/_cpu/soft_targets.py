"""The shortcut for `cross_entropy` on probabilities, as mixup and distillation call it."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._engine.call import Call
from .._engine.dtypes import cast
from .._engine.shortcuts import register
from .._losses.classification import Batch
from .._losses.cross_entropy import SoftCrossEntropy
from .masses import Masses
from .tools import distrust_underflow, distrust_with, where_positive


def _softmax(batch: Batch) -> Masses | None:
    if batch.class_weights is not None or not (dims := batch.class_dims()):
        return None
    return Masses(batch.call._replace(dims=dims), batch.logits, None)


def _surprises(softmax: Masses) -> Tensor:
    log_total = softmax.excess().relu_().log1p_()
    return softmax.gap().neg_().add_(log_total)


def _value(op: SoftCrossEntropy, call: Call, *operands: Any) -> Tensor | None:
    batch = op.batch(call, operands)
    if (softmax := _softmax(batch)) is None:
        return None
    losses = softmax.rows.total(_surprises(softmax).mul_(op.demand(batch)))
    share = op.shares(batch)[1]
    return where_positive(share, losses * share).sum(call.dims, keepdim=True)


def _gradient(
    op: SoftCrossEntropy, call: Call, wrt: int, grad: Tensor, *operands: Any
) -> Tensor | None:
    batch = op.batch(call, operands)
    if (softmax := _softmax(batch)) is None:
        return None
    share = op.shares(batch)[1]
    wide = share * grad * (1 - (op.label_smoothing or 0) if wrt else 1)
    factor = distrust_underflow(cast(wide, grad.dtype), wide)
    if wrt:
        slope = _surprises(softmax)
    else:
        p, rows = softmax.probabilities(), softmax.rows
        slope = distrust_with(rows.balanced(rows.balanced(-op.demand(batch), p), p), softmax.peak)
    return slope.mul_(factor)


register(SoftCrossEntropy, _value, _gradient)
