"""Shortcuts for the likelihoods, and for the functions that they are built from."""

import math

import torch
from torch import Tensor

from .._engine import SMALLEST_NORMAL, Call, Operator, Tensors
from .._engine.backends.shortcuts import register
from .._losses.bernoulli import BinaryCrossEntropy
from .._losses.counts import PoissonNllLoss
from .._losses.gaussian import GaussianNllLoss
from .._numerics.normal import LOG_ROOT_2_PI
from .._ops.log_ratio import LogRatio
from .._ops.normal import LogNdtrDiff, NormalKl
from .guards import nan_below, nan_on_underflow
from .terms import Terms
from .tools import gated, in_float32, lowest, number, rough_exp

# A float64 difference that is this share of its terms still has all of float32's digits.
_CANCELS_BELOW = 2.0**-24


def _normal_exp(x: Tensor) -> Tensor:
    result = x.exp()
    return nan_below(result, result)


def _gaussian_slope(op: Operator, call: Call, x: Tensor, y: Tensor, log_var: Tensor) -> Tensors:
    gap = x - y
    return gap, nan_on_underflow(gap * _normal_exp(-log_var), gap)


def _gaussian(
    op: GaussianNllLoss, x: Tensor, y: Tensor, log_var: Tensor, *shared: Tensor
) -> Tensor:
    term = torch.addcmul(log_var, *shared).mul_(number(0.5, x))
    return term.add_(number(LOG_ROOT_2_PI, x)) if op.full else term


def _gaussian_gradient(op: Operator, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
    gap, slope = operands[-2:]
    if wrt == 2:
        return torch.addcmul(number(0.5, gap), gap, slope, value=-0.5).mul_(grad)
    return slope * (-grad if wrt else grad)


Terms(_gaussian, _gaussian_gradient, _gaussian_slope).register(GaussianNllLoss)


def _poisson_gradient(op: Operator, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if wrt:
        return nan_below((x * -grad).expand_as(x), y, 0)
    return _normal_exp(x).sub_(y.relu()).mul_(grad)


Terms(lambda op, x, y: x.exp().addcmul_(x, y.relu(), value=-1), _poisson_gradient).register(
    PoissonNllLoss, when=lambda op, call: not op.full
)


def _inside_only(result: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """NaN where the probability or the target lies outside [0, 1]."""
    for given in (x, y):
        low, high = given.aminmax()
        if not (low.item() >= 0 and high.item() <= 1):
            result.masked_fill_((given < 0) | (given > 1), math.nan)
    return result


def _bernoulli(op: Operator, x: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
    term = (-x).log1p_().mul_(y - number(1, y)).addcmul_(x.log(), y, value=-1)
    if weight is not None:
        nan_below(term, term).mul_(weight)
    return _inside_only(term, x, y)


def _bernoulli_gradient(
    op: BinaryCrossEntropy, wrt: int, grad: Tensor, x: Tensor, y: Tensor, weight: Tensor | None
) -> Tensor | None:
    if op.max_slope is not None:
        return None
    rest = number(1, x) - x
    slope = (-x).log1p_().sub_(x.log()) if wrt else (x - y).div_(rest.mul_(x))
    if weight is not None:
        slope = nan_on_underflow(slope * weight, slope)
    return _inside_only(slope, x, y).mul_(grad)


Terms(_bernoulli, _bernoulli_gradient).register(BinaryCrossEntropy)


def _log_ratio(op: Operator, call: Call, x: Tensor, y: Tensor) -> Tensor:
    gap, low = x - y, torch.minimum(x, y)
    size = gap.abs().div_(low).log1p_()
    return nan_below(size, low, SMALLEST_NORMAL[x.dtype]).copysign_(gap)


def _log_ratio_gradient(
    op: Operator, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor
) -> Tensor:
    return gated(y, (grad / y).neg_()) if wrt else gated(x, grad / x)


register(LogRatio, _log_ratio, _log_ratio_gradient)


def _kl(op: Operator, call: Call, mean: Tensor, log_var: Tensor) -> Tensor:
    wide = log_var.double()
    spread = wide.expm1().sub_(wide).float()
    if not lowest(spread) > _CANCELS_BELOW**2:
        spread = torch.where(spread > _CANCELS_BELOW**2, spread, log_var * 0.5 * log_var)
    return torch.addcmul(spread, mean, mean).mul_(number(0.5, mean))


def _kl_gradient(
    op: Operator, call: Call, wrt: int, grad: Tensor, mean: Tensor, log_var: Tensor
) -> Tensor:
    return grad * (log_var.expm1().mul_(number(0.5, mean)) if wrt else mean)


register(NormalKl, _kl, _kl_gradient, when=in_float32)


def _twice_the_mass(op: Operator, call: Call, a: Tensor, b: Tensor) -> tuple[Tensor]:
    """In float64, from the tails on the interval's own side of 0."""
    side = number(1, a).copysign(a + b).double().mul_(math.sqrt(0.5))
    near, far = (side * b).erfc_(), (side * a).erfc_()
    size = torch.maximum(near, far).mul_(_CANCELS_BELOW / 4).clamp_min_(1e-280)
    mass = near.sub_(far).mul_(side.sign_())
    return (nan_below(mass, mass - size, 0),)


def _log_mass(op: Operator, call: Call, a: Tensor, b: Tensor) -> Tensor:
    value = _twice_the_mass(op, call, a, b)[0].mul_(0.5).log_().float()
    return nan_below(value, -value, _CANCELS_BELOW)


def _log_mass_gradient(
    op: Operator, call: Call, wrt: int, grad: Tensor, a: Tensor, b: Tensor, mass: Tensor
) -> Tensor:
    end = (b if wrt else a).double()
    density = rough_exp(end.mul_(end).mul_(-0.5), out=end)
    scale = math.sqrt(2 / math.pi)
    return (density / mass).mul_(-scale if wrt else scale).mul_(grad)


register(
    LogNdtrDiff, _log_mass, _log_mass_gradient, _twice_the_mass, when=in_float32, needs_memory=True
)
