"""Shortcuts for the sigmoids, softplus, and the logarithms of special functions."""

import torch
from torch import Tensor

from .._engine import Call, Operator
from .._engine.backends.shortcuts import register
from .._numerics.edges import LogarithmicPole
from .._ops import special
from .._ops.log_arithmetic import Log1mexp
from .._ops.sigmoids import SafeLogit, StableLogsigmoid, StableSigmoid
from .._ops.softplus import LINEAR_FROM, InverseSoftplus, LogSoftplus, StableSoftplus
from .elementary import over_margin, past_the_pole
from .guards import nan_below, nan_beyond, nan_unless_finite, quotient
from .tools import gated, horner, in_float32, number, unary, where_positive


def _sigmoid(x: Tensor) -> Tensor:
    result = x.sigmoid()
    return nan_below(result, result)


def _sigmoid_gradient(grad: Tensor, x: Tensor) -> Tensor:
    tail = x.abs().neg_().sigmoid_()
    return nan_below(torch.addcmul(tail, tail, tail, value=-1).mul_(grad), tail)


def _logit(x: Tensor) -> Tensor:
    rest, lead = number(1, x) - x, number(-1, x).add(x, alpha=2)
    return lead.abs().div_(torch.minimum(x, rest, out=rest).relu_()).log1p_().copysign_(lead)


unary(
    StableSigmoid,
    _sigmoid,
    _sigmoid_gradient,
    second_over_first=lambda x: (x * number(-0.5, x)).tanh_(),
)
unary(
    StableLogsigmoid,
    torch.nn.functional.logsigmoid,
    lambda grad, x: _sigmoid(-x).mul_(grad),
    second_over_first=lambda x: x.sigmoid().neg_(),
)
unary(SafeLogit, _logit, lambda grad, x: over_margin(grad, (number(1, x) - x).mul_(x)))


def _log_softplus(x: Tensor) -> Tensor | None:
    if x.dtype is torch.float64:
        return None
    # float64 has the digits that the plain formula cancels at its root and in its lower tail.
    exp = x.double().exp_()
    return nan_below(exp.add_(number(1, exp)).log_().log_().float(), x, -16)


def _log_softplus_gradient(grad: Tensor, x: Tensor) -> Tensor:
    exp = x.exp()
    return nan_below((exp / (exp + number(1, x))).div_(exp.log1p()), exp).mul_(grad)


def _inverse_softplus(op: InverseSoftplus, call: Call, x: Tensor) -> Tensor:
    exp = x.double().exp_()
    inside = nan_below(exp.sub_(number(1, exp)).log_().float(), x, 2.0**-20)
    return gated(x, inside, past_the_pole(op, call))


def _log1mexp(op: LogarithmicPole, call: Call, x: Tensor) -> Tensor:
    # Past the edge, `exp` and `log` would take their slow routes for nothing.
    inside = x.clamp_max(0)
    rest = inside.expm1().neg_()
    lost = (number(1, x) - rest).sub_(inside.exp()).div_(rest)
    lost = where_positive(rest - number(0.5, x), lost)
    return gated(-x, rest.log_().add_(lost), past_the_pole(op, call))


def _log1mexp_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
    margin = -x
    inverse = margin.expm1().neg_()
    return where_positive(margin, nan_unless_finite(grad / inverse, inverse))


unary(
    StableSoftplus,
    lambda x: torch.nn.functional.softplus(x, 1, LINEAR_FROM),
    lambda grad, x: _sigmoid(x).mul_(grad),
    when=lambda op, call: op.head is None,
    second_over_first=lambda x: x.neg().sigmoid_(),
)


def _sharpened(op: StableSoftplus, x: Tensor) -> tuple[Tensor, float]:
    """`beta * x` in float64, whose rounding no exponential magnifies enough to matter."""
    beta = (op.head or 0.0) + op.tail
    return x.double().mul_(beta), beta


def _sharp_softplus(op: StableSoftplus, call: Call, x: Tensor) -> Tensor:
    z, beta = _sharpened(op, x)
    return torch.nn.functional.softplus(z, 1, LINEAR_FROM).div_(beta).float()


register(
    StableSoftplus,
    _sharp_softplus,
    lambda op, call, wrt, grad, x: _sharpened(op, x)[0].sigmoid_().mul_(grad).float(),
    when=in_float32,
)
unary(LogSoftplus, _log_softplus, _log_softplus_gradient)
register(
    InverseSoftplus,
    _inverse_softplus,
    lambda op, call, wrt, grad, x: gated(x, op.gradient(call, wrt, grad, x)),
    when=in_float32,
)
register(Log1mexp, _log1mexp, _log1mexp_gradient)


def _log_ndtr(x: Tensor) -> Tensor:
    result = x.double().mul_(-special.ROOT_HALF).erfc_().mul_(0.5).log_().float()
    return nan_below(nan_below(result, -x, -5.5), x, -37)


def _log_ndtr_gradient(grad: Tensor, x: Tensor) -> Tensor:
    t = x.double().mul_(-special.ROOT_HALF)
    slope = (t * t).neg_().exp_().div_(t.erfc_()).mul_(special.ROOT_2_OVER_PI).float()
    return nan_below(nan_below(slope, slope), x, -37).mul_(grad)


def _log_i0(x: Tensor) -> Tensor:
    y = 0.25 * x * x
    excess = y + y * y * horner(special.bessel_excess, y)
    return nan_beyond(excess.log1p_(), x, special.BESSEL_TAIL_FROM[x.dtype])


def _log_i0_gradient(grad: Tensor, x: Tensor) -> Tensor:
    square, levels = x * x, special.BESSEL_LEVELS[x.dtype]
    fraction = torch.full_like(x, 2 * levels + 2)
    for level in range(levels, 0, -1):
        torch.addcdiv(number(2 * level, x), square, fraction, out=fraction)
    return nan_beyond(quotient(x, fraction).mul_(grad), x, special.BESSEL_TAIL_FROM[x.dtype])


unary(special.StableLogNdtr, _log_ndtr, _log_ndtr_gradient, when=in_float32)
unary(special.LogI0, _log_i0, _log_i0_gradient)
