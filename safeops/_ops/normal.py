"""Normal distributions: the mass on an interval, and the divergence of two."""

import math

import torch
from torch import Tensor

from .._engine import LARGEST, Call, Elementwise, cast, check, public, run
from .._engine.arithmetic import detach_where, is_infinite
from .._numerics.edges import log_of_smallest
from .._numerics.elementary import Series, branch, difference_error, exp_remainder, split_exp
from .._numerics.normal import Interval, Residual
from .._numerics.product import times_exp

# Past this, exp(r) - 1 - r cancels about one bit.
_SERIES_BELOW = 1.5
# (exp(r) - 1 - r) / (2 * r**2) up to there.
_half_exp_remainder = Series(lambda k: 0.5 / math.factorial(k + 2), 11, 19)


class LogNdtrDiff(Elementwise):
    arguments = ("input", "other")

    fill: float | None

    def needs_float64(self) -> bool:
        return True

    def value(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        empty = a <= b
        high = torch.where(empty, -a.abs(), a)
        mass = Interval(call, high, torch.where(empty, -math.inf, b)).log_mass()
        mass = torch.where(high == -math.inf, high, mass)
        return torch.where(empty, mass + log_of_smallest(call.dtype), mass)

    def infinite_where(self, call: Call, value: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return is_infinite(a) & self.pole(call, a, b)

    def gradient(self, call: Call, wrt: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        interval = Interval(call, a, b)
        at_high = interval.mirrored if wrt else ~interval.mirrored
        exponent, factor, divisors = interval.density_over_mass(at_high)
        result = times_exp(call, exponent, -grad if wrt else grad, factor, over=divisors)
        return cast(result, grad.dtype)

    def pole(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        return a <= b


def _spread(r: Tensor, half: Tensor) -> Tensor:
    """`(exp(r) - 1 - r) / 2`. `half` is r / 2, which may fit where r doesn't."""
    away = split_exp(r).times(r.new_full((), 0.5)) - (0.5 + half.clamp_max(1e4))
    is_near = r.abs() < _SERIES_BELOW
    r = detach_where(r, ~is_near)
    return torch.where(is_near, r * _half_exp_remainder(r) * r, away)


def _spread_gradient(grad: Tensor, r: Tensor) -> Tensor:
    def near(grad: Tensor, r: Tensor) -> Tensor:
        return grad * (0.5 * (r + r * r * exp_remainder(r)))

    def away(grad: Tensor, r: Tensor) -> Tensor:
        # It is split only upwards, where its first factor swallows the 1.
        exp = split_exp(r.clamp_min(3 - math.log(LARGEST[r.dtype])))
        return exp.times_rest(grad * (0.5 * exp.first - 0.5))

    return branch(r.abs() < 0.7, near, away, grad, r)


class NormalKl(Elementwise):
    """From the standard normal, which needs none of `Residual`'s care."""

    arguments = ("mean", "log_var")

    def value(self, call: Call, mean: Tensor, log_var: Tensor) -> Tensor:
        return _spread(log_var, log_var * 0.5) + mean * 0.5 * mean

    def gradient(self, call: Call, wrt: int, grad: Tensor, mean: Tensor, log_var: Tensor) -> Tensor:
        return _spread_gradient(grad, log_var) if wrt else grad * mean


def _rounding_factor(log_var: Tensor, prior_log_var: Tensor) -> Tensor:
    """What the spread and its slope lack, where `exp` magnifies the rounding of their r."""
    error = difference_error(log_var, prior_log_var).clamp(-0.5, 0.5)
    return 1 + torch.where(log_var - prior_log_var > 2, error, 0)


class NormalKlFromPrior(Elementwise):
    name = "normal_kl"
    arguments = ("mean", "log_var", "prior_mean", "prior_log_var")

    def value(
        self, call: Call, mu: Tensor, log_var: Tensor, mu0: Tensor, log_var0: Tensor
    ) -> Tensor:
        spread = _spread(log_var - log_var0, log_var * 0.5 - log_var0 * 0.5)
        misfit = Residual(call, mu, mu0, log_var0).half_square(spread.new_ones(()))
        return spread * _rounding_factor(log_var, log_var0) + misfit

    def gradient(
        self,
        call: Call,
        wrt: int,
        grad: Tensor,
        mu: Tensor,
        log_var: Tensor,
        mu0: Tensor,
        log_var0: Tensor,
    ) -> Tensor:
        residual = Residual(call, mu, mu0, log_var0)
        if wrt in (0, 2):
            return residual.slope(-grad if wrt else grad)
        by_spread = _spread_gradient(grad, log_var - log_var0)
        by_spread = by_spread * _rounding_factor(log_var, log_var0)
        return by_spread if wrt == 1 else -(by_spread + residual.half_square(grad))


def _is_zero(argument: Tensor | float) -> bool:
    return type(argument) is float and argument == 0


@public
def log_ndtr_diff(
    input: Tensor | float, other: Tensor | float, *, fill: float | None = None
) -> Tensor:
    """``log(ndtr(input) - ndtr(other))``: the log-probability of a standard normal interval.

    Written out, the difference is 0 for a bin in either tail, and cancels for a narrow one.

    >>> upper, lower = torch.tensor([41.0, torch.inf]), torch.tensor([40.0, 10.0])
    >>> torch.log(torch.special.ndtr(upper) - torch.special.ndtr(lower))
    tensor([-inf, -inf])
    >>> so.log_ndtr_diff(upper, lower)
    tensor([-804.6085,  -53.2313])

    Args:
        input: The upper ends, as standard scores. They may be inf.
        other: The lower ends, which may be -inf.
        fill: The result where ``input`` is not above ``other``.

    Edges:
        Where ``input`` is not above ``other``, the value is ``fill``, by default
        ``stable_log_ndtr(-abs(input)) + log1mexp(0)``, and both gradients are 0. An infinite end
        has gradient 0.
    """
    return run(LogNdtrDiff(fill=check.optional_number("log_ndtr_diff", "fill", fill)), input, other)


@public
def normal_kl(
    mean: Tensor | float,
    log_var: Tensor | float,
    prior_mean: Tensor | float = 0.0,
    prior_log_var: Tensor | float = 0.0,
) -> Tensor:
    """The KL divergence of a normal distribution from a normal prior, for each element.

    It is ``(exp(r) - 1 - r + (mean - prior_mean)**2 / exp(prior_log_var)) / 2`` with
    ``r = log_var - prior_log_var``. Written out, it is noise of either sign next to the prior, and
    by way of a standard deviation it is inf once that underflows.

    >>> mean, log_var = torch.zeros(2), torch.tensor([1e-5, -220.0])
    >>> variance = log_var.exp()
    >>> (variance - 1 - variance.log() + mean.square()).isfinite()
    tensor([ True, False])
    >>> so.normal_kl(mean, log_var)
    tensor([2.5000e-11, 1.0950e+02])

    Args:
        mean: The distribution's means.
        log_var: The logarithms of its variances.
        prior_mean: The prior's means.
        prior_log_var: The logarithms of the prior's variances.

    Edges:
        None, and it is never negative. A result that doesn't fit saturates and keeps its gradient.
    """
    if _is_zero(prior_mean) and _is_zero(prior_log_var):
        return run(NormalKl(), mean, log_var)
    return run(NormalKlFromPrior(), mean, log_var, prior_mean, prior_log_var)
