"""Shortcuts for the elementwise operators of two arguments."""

from typing import Any

import torch
from torch import Tensor

from .._engine import LARGEST, SMALLEST_NORMAL, Call, Operator, Tensors
from .._engine.backends.shortcuts import Found, register
from .._ops.log_arithmetic import Logdiffexp, SafeLogaddexp
from .._ops.logarithms import SafeXlog1py, SafeXlogy
from .._ops.polar import SafeAtan2, SafeComplexAbs, SafeComplexAngle, SafeHypot
from .._ops.powers import SafePow, SignedPow
from .._ops.products import SafeMul
from .._ops.quotients import SafeDiv, SafeReciprocal
from .guards import inf_to_nan, nan_below, nan_on_underflow, nan_unless_finite, quotient
from .tools import gated, if_small, in_float32, is_within, lowest, number, where_positive


def _logdiffexp(op: Operator, call: Call, a: Tensor, b: Tensor) -> Tensor:
    wide = a.double()
    rest = (b.double() - wide).exp_().neg_().add_(number(1, wide))
    result = nan_below(rest.log(), rest, 2.0**-20).add_(wide).float()
    return nan_below(result, result.abs(), 2.0**-20)


def _minus_slope_of_b(op: Operator, call: Call, a: Tensor, b: Tensor) -> tuple[Tensor]:
    gap = a.double() - b.double()
    slope = nan_below(gap.exp().sub_(number(1, gap)), gap, 2.0**-20).reciprocal_().float()
    return (nan_below(slope, slope),)


def _logdiffexp_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *rest: Tensor) -> Tensor:
    return (grad * rest[-1]).neg_() if wrt else torch.addcmul(grad, grad, rest[-1])


def _logaddexp(op: Operator, call: Call, a: Tensor, b: Tensor) -> Tensor:
    larger = torch.maximum(a, b).double()
    result = torch.minimum(a, b).double().sub_(larger).exp_().add_(number(1, larger)).log_()
    result = result.add_(larger).float()
    return nan_below(result, result.abs(), 2.0**-24)


def _odds_of_a(op: Operator, call: Call, a: Tensor, b: Tensor) -> tuple[Tensor]:
    odds = inf_to_nan((a.double() - b.double()).exp_().float())
    return (nan_below(odds, odds),)


def _logaddexp_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *rest: Tensor) -> Tensor:
    total = rest[-1] + number(1, grad)
    return grad / total if wrt else torch.div(rest[-1], total, out=total).mul_(grad)


register(Logdiffexp, _logdiffexp, _logdiffexp_gradient, _minus_slope_of_b, when=in_float32)
register(SafeLogaddexp, _logaddexp, _logaddexp_gradient, _odds_of_a, when=in_float32)


def _logarithm(op: SafeXlogy, call: Call, y: Tensor) -> Tensor:
    nearest = op.logarithm.nearest_value(call.input_dtypes[1])
    log = gated(op.logarithm.margin(y), op.logarithm.inside(y), nearest)
    return nan_on_underflow(log, y, margin=4) if type(op) is SafeXlog1py else log


def _xlogy(op: SafeXlogy, call: Call, x: Tensor, y: Tensor) -> Found:
    log = _logarithm(op, call, y)
    return x * log, if_small(y, (log,))


def _xlogy_gradient(op: SafeXlogy, call: Call, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
    x, y, *log = operands
    if wrt == 0:
        return grad * (log[0] if log else _logarithm(op, call, y))
    margin = op.logarithm.margin(y)
    return gated(margin, quotient(x, margin).mul_(grad))


register((SafeXlogy, SafeXlog1py), _xlogy, _xlogy_gradient)


def _square(op: Operator, call: Call, a: Tensor, b: Tensor) -> tuple[Tensor]:
    """`a**2 + b**2`; NaN where that leaves the range, and 1 at the origin for gradients of 0."""
    square, limit = torch.addcmul(a * a, b, b), SMALLEST_NORMAL[a.dtype] * 4
    if not is_within(square, limit, LARGEST[a.dtype]):
        square.sub_((a.abs() + b.abs()).sign_().sub_(1))
        nan_below(inf_to_nan(square), square, limit)
    return (square,)


def _atan2_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
    result = quotient(operands[1 - wrt], operands[2]).mul_(grad)
    return result.neg_() if wrt else result


register(
    (SafeHypot, SafeComplexAbs),
    lambda op, call, a, b: torch.hypot(a, b),
    lambda op, call, wrt, grad, a, b, length: quotient(b if wrt else a, length).mul_(grad),
    lambda *arguments: (_square(*arguments)[0].sqrt_(),),
)
register(
    (SafeAtan2, SafeComplexAngle),
    lambda op, call, y, x: gated(y.abs() + x.abs(), torch.atan2(y, x)),
    _atan2_gradient,
    _square,
)


def _base(op: Operator, x: Tensor, p: Tensor) -> Tensor:
    if type(op) is SignedPow or lowest(x) >= 0:
        return x
    # An infinite exponent counts as an integer.
    return x - where_positive(p.frac().abs_().nan_to_num_(0), x.clamp_max(0))


def _raised(op: Operator, base: Tensor, p: Tensor) -> Tensor:
    result = base.abs().pow(p).mul_(base.sign()) if type(op) is SignedPow else base.pow(p)
    # `pow` drops the NaN of 1**NaN.
    return nan_unless_finite(result, p)


def _power(op: SafePow | SignedPow, call: Call, x: Tensor, p: Tensor) -> Tensor:
    if getattr(op, "degree", None):
        return op.value(call, x, p)
    base = _base(op, x, p)
    result = nan_unless_finite(_raised(op, base, p), x)
    return result if lowest(p) >= 0 else gated(base.abs() + p.sign().add_(1), result, op.fill)


def _power_parts(op: Operator, call: Call, x: Tensor, p: Tensor) -> Tensors:
    """The base's size unless all are positive, the base with 1 for 0, and its power."""
    if getattr(op, "degree", None):
        return ()
    base = _base(op, x, p)
    size = None if lowest(base) > 0 else base.abs()
    if size is not None:
        base = torch.eq(base, 0, out=torch.empty_like(base)).add_(base)
    power = _raised(op, base, p)
    # The margin keeps its product with the logarithm of a base next to 1 from underflowing.
    limit = SMALLEST_NORMAL[x.dtype] / torch.finfo(x.dtype).eps * 2
    return size, base, nan_below(power, power if size is None else power.abs(), limit)


def _power_gradient(op: Any, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    x, p, *parts = operands
    if not parts:
        return op.times_lower_power(grad, x).mul_(op.degree)
    size, base, power = parts
    if wrt == 1:
        result = ((base.log() if size is None else base.abs().log_()) * power).mul_(grad)
        gate = size if type(op) is SignedPow else x
        return result if size is None else where_positive(gate, result)
    slope = nan_on_underflow((power / base).mul_(p), p)
    if size is None:
        return slope.mul_(grad)
    # At a base of 0 only the first power has a slope, which is that at 1.
    is_first = torch.eq(p.expand_as(slope), 1, out=torch.empty_like(slope))
    return nan_unless_finite(where_positive(is_first.add_(size), slope), p).mul_(grad)


register((SafePow, SignedPow), _power, _power_gradient, _power_parts)


def _gate(op: Operator, call: Call, a: Tensor, b: Tensor) -> tuple[Tensor | None]:
    size = b.abs()
    return (None if lowest(size) > 0 else size,)


def _div(op: SafeDiv, call: Call, a: Tensor, b: Tensor) -> Found:
    (gate,) = shared = _gate(op, call, a, b)
    return (a / b, shared) if gate is None else where_positive(gate, a / b, op.fill)


def _div_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    a, b, gate = operands
    result = nan_on_underflow((a / b).div_(b), a).mul_(grad).neg_() if wrt else grad / b
    return result if gate is None else where_positive(gate, result)


register(SafeDiv, _div, _div_gradient, _gate, when=lambda op, call: op.min_abs is None)
register(
    SafeReciprocal,
    lambda op, call, x: gated(x.abs(), x.reciprocal(), op.fill),
    lambda op, call, wrt, grad, x: gated(x.abs(), (grad / x).div_(x).neg_()),
    when=lambda op, call: op.min_abs is None,
)
register(SafeMul, lambda op, call, a, b: a * b, SafeMul.gradient)
