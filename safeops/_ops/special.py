"""Logarithms of special functions: the normal distribution and the Bessel function I0."""

import math

import torch
from torch import Tensor

from .._engine import Call, Elementwise, public, run
from .._engine.arithmetic import clamp_finite, detach_where
from .._engine.compat import detach
from .._numerics.elementary import (
    Series,
    branch,
    log1p,
    log1p_of_fraction,
    magnitude,
    product_error,
    split_exp,
)
from .._numerics.normal import LOG_ROOT_2_PI

ROOT_2_OVER_PI = math.sqrt(2 / math.pi)
_ROOT_HALF_HEAD, _ROOT_HALF_TAIL = 0.70703125, 7.55311865475244e-05
ROOT_HALF = _ROOT_HALF_HEAD + _ROOT_HALF_TAIL

# From here on, the asymptotic series below are exact in each dtype.
_NORMAL_TAIL_FROM = {torch.float32: 8, torch.float64: 20}
BESSEL_TAIL_FROM = {torch.float32: 12, torch.float64: 25}
# Up to there, this many levels of the continued fraction of I1 / I0 are.
BESSEL_LEVELS = {torch.float32: 17, torch.float64: 35}


def _bessel_ratio_coefficients(count: int) -> list[float]:
    """Of r = I1 / I0 in powers of 1 / x, from r' = 1 - r / x - r**2."""
    found = [1.0]
    for k in range(1, count):
        square = math.fsum(found[i] * found[k - i] for i in range(1, k))
        found.append(((k - 2) * found[k - 1] - square) / 2)
    return found


_RATIO = _bessel_ratio_coefficients(22)
# x * ndtr(-x) / density(x), as a function of 1 / x**2.
_mills_tail = Series(lambda k: (-1.0) ** k * math.prod(range(1, 2 * k, 2)), 8, 11)
# As functions of 1 / x: I1 / I0, and x times the integral of its terms from the third on.
_bessel_ratio_tail = Series(_RATIO.__getitem__, 10, 22)
_log_bessel_tail = Series(lambda k: -_RATIO[k + 2] / (k + 1), 6, 16)
# (I0(x) - 1 - y) / y**2, as a function of y = x**2 / 4.
bessel_excess = Series(lambda k: 1 / math.factorial(k + 2) ** 2, 17, 39)


class StableLogNdtr(Elementwise):
    def value(self, call: Call, x: Tensor) -> Tensor:
        size = magnitude(x)
        far = size > _NORMAL_TAIL_FROM[x.dtype]
        t = detach_where(size, far) * ROOT_HALF
        rounded = 0.5 * t.erfc()
        # erfc magnifies the rounding of t by about this much.
        steepness = t + (t * t + 4 / math.pi).sqrt()
        near = rounded - rounded * steepness * product_error(size, _ROOT_HALF_HEAD, _ROOT_HALF_TAIL)
        # Far out, the smaller of the two probabilities is `factor * exp(exponent)`.
        size = detach_where(size, ~far)
        factor = _mills_tail(1 / (size * size)) * (ROOT_2_OVER_PI / 2) / size
        exponent = -0.5 * size * size
        lower = torch.where(far, factor, near).log() + torch.where(far, exponent, 0)
        upper = log1p_of_fraction(-torch.where(far, factor * exponent.exp(), near))
        return torch.where(x < 0, lower, upper)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        def lower_tail(x: Tensor, grad: Tensor) -> Tensor:
            return grad * -x / _mills_tail(1 / (x * x))

        def elsewhere(x: Tensor, grad: Tensor) -> Tensor:
            t = x.clamp_max(100) * -ROOT_HALF
            # Below 0 the density must be that of the rounded t, so its square is split exactly.
            coarse = (detach(t) * 64).round() / 64
            density = split_exp(torch.where(x < 0, -coarse * coarse, -0.5 * x * x))
            fine = torch.where(x < 0, (coarse - t) * (coarse + t), 0).exp()
            return density.times_rest(grad * (density.first * fine * ROOT_2_OVER_PI / t.erfc()))

        return branch(x < -_NORMAL_TAIL_FROM[x.dtype], lower_tail, elsewhere, x, grad)


class LogI0(Elementwise):
    def value(self, call: Call, x: Tensor) -> Tensor:
        size = x.abs()
        far = size > BESSEL_TAIL_FROM[x.dtype]
        y = detach_where(0.25 * x * x, far)
        logarithm = log1p(torch.where(far, clamp_finite(size) - 1, y + y * y * bessel_excess(y)))
        inverse = 1 / detach_where(size, ~far)
        tail = size + (inverse * _log_bessel_tail(inverse) - LOG_ROOT_2_PI - 0.5 * logarithm)
        return torch.where(far, tail, logarithm)

    def fraction(self, x: Tensor) -> Tensor:
        """x * I0 / I1 short of the tail, by a continued fraction, in which errors die out."""
        square, levels = x * x, BESSEL_LEVELS[x.dtype]
        result = square / (2 * levels + 2) + 2 * levels
        for level in range(levels - 1, 0, -1):
            result = square / result + 2 * level
        return result

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        def tail(x: Tensor, grad: Tensor) -> Tensor:
            return torch.where(x < 0, -grad, grad) * _bessel_ratio_tail(1 / x.abs())

        def centre(x: Tensor, grad: Tensor) -> Tensor:
            # A small x meets `grad` before it can underflow, and a large one after it has shrunk.
            small, denominator = x.abs() < 1, self.fraction(x)
            return torch.where(small, grad * x / denominator, grad * (x / denominator))

        return branch(x.abs() > BESSEL_TAIL_FROM[x.dtype], tail, centre, x, grad)


@public
def stable_log_ndtr(input: Tensor) -> Tensor:
    """The logarithm of the standard normal distribution function, with its gradient exact far out.

    The gradient of ``torch.special.log_ndtr`` subtracts two huge logarithms, so in the lower tail
    it loses all its digits.

    >>> x = torch.tensor([-1e5], requires_grad=True)
    >>> torch.autograd.grad(torch.special.log_ndtr(x), x)
    (tensor([0.3989]),)
    >>> torch.autograd.grad(so.stable_log_ndtr(x), x)
    (tensor([100000.]),)

    Args:
        input: Standard scores.

    Edges:
        None. At -inf the value is -inf, with the largest finite slope; at inf the value and the
        gradient are 0.
    """
    return run(StableLogNdtr(), input)


@public
def log_i0(input: Tensor) -> Tensor:
    """The logarithm of the Bessel function I0, which normalises the von Mises distribution.

    ``log(torch.i0(x))`` is 0 for a small concentration and overflows for a large one.

    >>> kappa = torch.tensor([1e-4, 100.0])
    >>> torch.log(torch.i0(kappa)).isfinite()
    tensor([ True, False])
    >>> so.log_i0(kappa)
    tensor([2.5000e-09, 9.6780e+01])

    Args:
        input: Any real numbers.

    Edges:
        None. At ±inf the value is inf, with slope ±1.
    """
    return run(LogI0(), input)
