"""Shortcuts for softmax and its relatives. Backward can do without the peaks that they keep."""

import math
from typing import Any

import torch
from torch import Tensor

from .._engine import Call, Operator, Tensors, cast, compat
from .._engine.arithmetic import expand_to
from .._engine.backends.shortcuts import Found, register
from .._engine.fusion.hints import HINTS, Hints
from .._losses.softmax_entropy import SoftmaxEntropy, SoftmaxKl
from .._numerics.distribution import UNDERFLOW, LogSpaceOperator, Summary, softmax_of
from .._numerics.rows import Masked
from .._ops import softmax as ops
from .._ops.logcumsumexp import SafeLogcumsumexp
from .guards import nan_below, nan_unless_finite
from .rows import Masses, QuickRows, quick_rows
from .tools import (
    as_gate,
    if_small,
    in_float32,
    lowest,
    mask_logits,
    number,
    rough_exp,
    where_positive,
)

# A float64 sum of q log(q/p) that is smaller has fewer digits left than float32 holds.
_TRUSTED_FROM = 1e-8
# The same for a float32 sum and a result in a half type.
_TRUSTED_IN_FLOAT32 = {torch.bfloat16: 2.0**-7, torch.float16: 2.0**-4}


def _softmax(op: Operator, call: Call, x: Tensor, mask: Any) -> Tensor:
    return Masses(call, x, mask).probabilities()


def softmax_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    x, mask, p = operands
    rows = quick_rows(call, mask)
    grad = rows.gated(compat.zero_at_or_below(grad, x, -math.inf))
    return rows.subtract_sum(rows.subtract_sum(grad.mul_(p), p), p)


class SoftmaxFromResult(LogSpaceOperator[tuple[Summary, Tensor]]):
    """Softmax's backward for a CPU kernel, which reads the result faster than it computes it."""

    reduces = False
    can_overflow = False

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Masked, stats: Any) -> Tensor:
        summary, result = stats
        softmax = softmax_of(call, x, summary)
        return softmax.softmax_backward(softmax.without_impossible(grad), result)


HINTS[ops.MaskedSoftmax] = Hints(fast_exp=True, row_by_row=True, from_result=SoftmaxFromResult())
HINTS[ops.MaskedLogSoftmax] = Hints(fast_exp=True, row_by_row=True)


def _log_softmax(op: ops.MaskedLogSoftmax, call: Call, x: Tensor, mask: Any) -> Found:
    softmax = Masses(call, x, mask)
    log_total = softmax.excess().relu_().log1p_()
    result = softmax.gap().sub_(log_total)
    result = result if softmax.gate is None else where_positive(softmax.gate, result, op.fill)
    return result, (softmax.peak,)


def _log_softmax_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *rest: Any) -> Tensor:
    softmax = Masses(call, *rest)
    rows, p = softmax.rows, softmax.probabilities()
    grad = compat.zero_at_or_below(grad, softmax.logits, -math.inf)
    return rows.subtract_sum(rows.subtract_sum(grad, p), p)


def _logsumexp(op: ops.MaskedLogsumexp, call: Call, x: Tensor, mask: Any) -> Found:
    softmax = Masses(call, x, mask)
    result = softmax.excess().log1p_().add_(softmax.peak)
    if not softmax.is_unshifted:
        result = torch.where(softmax.rows.size(x) > 0, result, op.fill)
    return result, (softmax.peak,)


register(
    (ops.MaskedSoftmax, ops.SafeSoftmax),
    _softmax,
    softmax_gradient,
    lambda *arguments: (_softmax(*arguments),),
    reads_result=True,
)
register((ops.MaskedLogSoftmax, ops.SafeLogSoftmax), _log_softmax, _log_softmax_gradient)
register(
    (ops.MaskedLogsumexp, ops.SafeLogsumexp),
    _logsumexp,
    lambda op, call, wrt, grad, *rest: Masses(call, *rest).probabilities().mul_(grad),
)


def _entropy(op: Operator, call: Call, x: Tensor, mask: Any) -> Found:
    softmax = Masses(call, x, mask)
    excess = softmax.excess()
    gaps = softmax.rows.total(softmax.gap().clamp_min_(-UNDERFLOW).mul_(softmax.masses))
    total = excess.relu_() + number(1, x)
    return excess.log1p_().addcdiv_(gaps, total, value=-1), (softmax.peak,)


def _entropy_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    softmax = Masses(call, *operands)
    p = softmax.probabilities()
    return softmax.rows.subtract_sum(softmax.gap().clamp_min_(-UNDERFLOW).mul_(p), p).mul_(-grad)


def _compared(x: Tensor, target: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    log_q, ratio = target.log_softmax(dim), x.log_softmax(dim)
    ratio = torch.sub(log_q, ratio, out=ratio)
    if not lowest(log_q) > -math.inf:
        ratio = compat.zero_at_or_below(ratio, log_q, -math.inf)
    q = rough_exp(log_q, out=log_q)
    return q, ratio, (q * ratio).sum(dim, keepdim=True)


def _divergence(op: Operator, call: Call, x: Tensor, target: Tensor, mask: Any) -> Tensors:
    """The logits, q, log(q/p) and the result, by torch's own formulas with digits to spare."""
    target, dims = expand_to(target, x), call.dims
    if mask is not None:
        gate = as_gate(mask, x)
        x, target = mask_logits(gate, x), mask_logits(gate, target)
    if call.dtype in _TRUSTED_IN_FLOAT32 and all(own.itemsize == 2 for own in call.input_dtypes):
        shared = _compared(x, target, dims[0])
        if lowest(shared[-1]) >= _TRUSTED_IN_FLOAT32[call.dtype]:
            return x, *shared
    q, ratio, result = _compared(x.double(), target.double(), dims[0])
    if not lowest(result) >= _TRUSTED_FROM:
        differs = ratio.abs().amax(dims, keepdim=True)
        # Equal rows are exact, unless all that sets them apart is a class that the target masks.
        differs.add_((q == 0).logical_and_(x > -math.inf).any(dims, keepdim=True))
        nan_below(result, where_positive(differs, result, 1.0), _TRUSTED_FROM)
    return x, q, ratio, result


def _kl(op: Operator, call: Call, *operands: Any) -> Found:
    shared = _divergence(op, call, *operands)
    return shared[-1].to(operands[0].dtype, copy=True), if_small(operands[0], shared)


def _kl_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    (x, q, ratio, result), rows = operands[3:], QuickRows(call, None)
    if wrt:
        slope = rows.subtract_sum(ratio.sub_(result).mul_(q), q)
    else:
        slope = cast(x, q.dtype).softmax(call.dims[0]).sub_(q)
        slope = nan_unless_finite(rows.subtract_sum(slope, q), result)
    return cast(slope, grad.dtype).mul_(grad)


def _along_one_axis(op: Operator, call: Call) -> bool:
    return len(call.dims) == 1 and in_float32(op, call)


register(SoftmaxEntropy, _entropy, _entropy_gradient)
register(SoftmaxKl, _kl, _kl_gradient, _divergence, when=_along_one_axis, needs_memory=True)


def _running(op: Operator, call: Call, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """float64 has the range for one peak per row, and the digits for a plain running sum."""
    peak = call.amax(x).double()
    masses = x.double().sub_(peak).exp_()
    totals = masses.cumsum(call.dims[0])
    return masses, nan_below(totals, totals, 1e-200), peak


def _logcumsumexp(op: Operator, call: Call, x: Tensor) -> Found:
    _, totals, peak = shared = _running(op, call, x)
    result = cast(totals.log().add_(peak), x.dtype)
    # The first result is its element. Another that is near 0 has lost its tail.
    margin = result.abs()
    margin.narrow(call.dims[0], 0, 1).fill_(1)
    result.narrow(call.dims[0], 0, 1).copy_(x.narrow(call.dims[0], 0, 1))
    return nan_below(result, margin, 1e-6), if_small(x, shared)


def _logcumsumexp_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *rest: Any) -> Tensor:
    _, masses, totals, _ = rest
    shares = grad.double().div_(totals).flip(call.dims).cumsum_(call.dims[0])
    return shares.flip(call.dims).mul_(masses)


register(SafeLogcumsumexp, _logcumsumexp, _logcumsumexp_gradient, _running, when=_along_one_axis)
