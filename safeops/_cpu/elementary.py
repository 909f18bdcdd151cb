"""Shortcuts for exponentials, logarithms, roots, and the circular and hyperbolic functions."""

import math

import torch
from torch import Tensor

from .._engine import Call, Operator
from .._engine.backends.shortcuts import Found, register
from .._numerics.edges import LogarithmicPole, gap_below_one
from .._ops.exponentials import Exprel, SafeExp, SafeExpm1
from .._ops.hyperbolic import Logcosh, SafeAcosh, SafeAtanh, StableTanh, TanhLogDet
from .._ops.logarithms import SafeLog, SafeLog1p, SafeLog2, SafeLog10
from .._ops.polar import SafeAbs, SafeAngle
from .._ops.roots import SafeRsqrt, SafeSqrt, Sqrt1pm1
from .._ops.trigonometric import SafeAcos, SafeAsin, StableSinc, sinc_slope
from .guards import nan_below, nan_unless_finite
from .tools import gated, horner, if_small, number, unary, where_positive


def _exp_gradient(op: SafeExp, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
    slope = x.exp() if op.max_slope is None else x.exp().clamp_max_(op.max_slope)
    return nan_below(slope, slope).mul_(grad)


def _exprel_gradient(grad: Tensor, x: Tensor) -> Tensor | None:
    if x.dtype is torch.float64:
        return None
    # float64 has the digits that the plain formula cancels, except next to 0.
    wide = x.double()
    one = number(1, wide)
    slope = wide.exp().mul_(wide - one).add_(one).div_(wide.mul_(wide)).float()
    return nan_below(nan_below(slope, slope), x.abs(), 2.0**-13).mul_(grad)


register((SafeExp, SafeExpm1), gradient=_exp_gradient)
unary(Exprel, lambda x: x.expm1().div_(x), _exprel_gradient)


def past_the_pole(op: LogarithmicPole, call: Call) -> float:
    return op.nearest_value(call.input_dtypes[0]) if op.fill is None else op.fill


def _log(op: LogarithmicPole, call: Call, x: Tensor) -> Tensor:
    return gated(x, op.inside(x), past_the_pole(op, call))


def over_margin(grad: Tensor, margin: Tensor) -> Tensor:
    """The gradient of an operator whose slope is 1 over its margin to the edge."""
    return gated(margin, grad / margin)


def _log2_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
    return gated(x, (grad / x).mul_(number(math.log2(math.e), x)))


def _log10_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
    return over_margin(grad * number(math.log10(math.e), x), x)


register(SafeLog, _log, lambda op, call, wrt, grad, x: over_margin(grad, x))
register(SafeLog2, _log, _log2_gradient)
register(SafeLog10, _log, _log10_gradient)
register(
    SafeLog1p,
    lambda op, call, x: gated(number(1, x) + x, x.log1p(), past_the_pole(op, call)),
    lambda op, call, wrt, grad, x: over_margin(grad, number(1, x) + x),
)


def _sqrt_gradient(op: SafeSqrt, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
    twice = x.relu().sqrt_()
    twice.add_(twice)
    if op.max_slope is None:
        return where_positive(x, torch.div(grad, twice, out=twice))
    return twice.reciprocal_().clamp_max_(op.max_slope).mul_(grad)


def _sqrt1pm1(x: Tensor) -> Tensor:
    x = x.clamp_min(-1)
    return x.div_((x + number(1, x)).sqrt_().add_(number(1, x)))


def _sqrt1pm1_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return over_margin(grad, (x + number(1, x)).relu_().sqrt_().mul_(number(2, x)))


register(SafeSqrt, lambda op, call, x: x.relu().sqrt_(), _sqrt_gradient)
register(
    SafeRsqrt,
    lambda op, call, x: gated(x, x.rsqrt(), op.fill),
    lambda op, call, wrt, grad, x: gated(x, x.rsqrt().mul_(number(-0.5, x)).mul_(grad).div_(x)),
)
unary(Sqrt1pm1, _sqrt1pm1, _sqrt1pm1_gradient)


def _margin_to_one(x: Tensor) -> Tensor:
    one = number(1, x)
    return (one - x).mul_(one + x)


def _asin_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return over_margin(grad, _margin_to_one(x).relu_().sqrt_())


def _half_turn(op: Operator, call: Call, x: Tensor) -> tuple[Tensor, ...]:
    """An angle within ±pi/2, the sign that goes with it, and its sine."""
    turns = x.round()
    angle = (x - turns).mul_(number(math.pi, x))
    sign = number(1, x).sub(turns.mul_(number(0.5, x)).frac_().abs_(), alpha=4)
    return angle, sign, angle.sin()


def _sinc(op: Operator, call: Call, x: Tensor) -> Found:
    _, sign, sine = shared = _half_turn(op, call, x)
    return (sign * sine).div_(x * number(math.pi, x)), if_small(x, shared)


def _sinc_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
    x, angle, sign, sine = operands
    away = angle.cos_().addcdiv_(sine.div_(number(math.pi, x)), x, value=-1).mul_(sign).div_(x)
    near = (grad * x).mul_(horner(sinc_slope, x * x))
    return torch.where(x.abs() < number(0.5, x), near, away.mul_(grad))


unary(SafeAsin, gradient=_asin_gradient)
unary(SafeAcos, gradient=lambda grad, x: _asin_gradient(-grad, x))
register(StableSinc, _sinc, _sinc_gradient, _half_turn)


def _tanh_gradient(grad: Tensor, x: Tensor) -> Tensor:
    tail = x.abs().mul_(number(-2, x)).exp_()
    mean = number(0.5, x).add(tail, alpha=0.5)
    return nan_below(tail, tail).div_(mean.mul_(mean)).mul_(grad)


def _logcosh(x: Tensor) -> Tensor:
    half = (x * number(0.5, x)).sinh_()
    return (half + half).mul_(half).log1p_()


def _atanh(op: Operator, call: Call, x: Tensor) -> Tensor:
    size = x.abs().clamp_max_(1 - gap_below_one(call.input_dtypes[0]))
    half = size.addcdiv_(size * size, number(1, x) - size)
    return half.add_(half).log1p_().mul_(number(0.5, x)).copysign_(x)


def _acosh(x: Tensor) -> Tensor:
    t = (x - number(1, x)).relu_()
    return (t + number(2, x)).mul_(t).sqrt_().add_(t).log1p_()


def _acosh_gradient(grad: Tensor, x: Tensor) -> Tensor:
    t = (x - number(1, x)).relu_()
    divisor = (x + number(1, x)).mul_(t).sqrt_()
    return where_positive(t, nan_unless_finite(grad / divisor, divisor))


unary(StableTanh, gradient=_tanh_gradient, second_over_first=lambda x: x.tanh().mul_(number(-2, x)))
unary(Logcosh, _logcosh)
unary(TanhLogDet, lambda x: _logcosh(x).mul_(number(-2, x)))
unary(SafeAcosh, _acosh, _acosh_gradient)
register(SafeAtanh, _atanh, lambda op, call, wrt, grad, x: over_margin(grad, _margin_to_one(x)))

# `sign` drops a NaN.
unary(SafeAbs, gradient=lambda grad, x: nan_unless_finite(x.sign().mul_(grad), x))
# From torch 2.16 the angle of -0.0 is pi, and adding 0 makes that 0.0.
unary(SafeAngle, lambda x: (x + 0.0).angle(), lambda grad, x: x - x)
