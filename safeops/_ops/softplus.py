"""Softplus, its logarithm and its inverse."""

import math

import torch
from torch import Tensor

from .._engine import Call, Elementwise, check, public, run
from .._numerics.edges import LogarithmicPole
from .._numerics.elementary import (
    LOG_2_HEAD,
    LOG_2_TAIL,
    atanh_remainder,
    branch,
    expm1,
    log1p_of_fraction,
    magnitude,
    polynomial,
    product_error,
)
from .._numerics.logistic import decay, softplus, times_sigmoid

# Past this, exp(-|x|) is lost beside 1 in any float type.
LINEAR_FROM = 40
# From here on, torch's threshold only keeps the exponential from overflowing.
_THRESHOLD_IGNORED_FROM = 10

# log(e - 1), where log_softplus is 0 and the logarithm of a rounded softplus has no digits left.
_ROOT_HEAD, _ROOT_TAIL = 0.541259765625, 6.508898791810898e-05
_AROUND_ROOT = (-1, 1.5)
# log_softplus(root + d) / d on that interval, from mpmath.chebyfit.
# fmt: off
_OVER_DISTANCE = {
    torch.float32: (
        0.632120559, -0.0835161245, 0.000454218519, 0.00242856869, -0.000200801598,
        -0.000117822844, 2.2721702e-05, 5.95001195e-06, -1.93851322e-06, -3.02915263e-07,
        6.84970189e-08,
    ),
    torch.float64: (
        0.6321205588285577, -0.08351612147944917, 0.0004542263766197378, 0.002428527907750207,
        -0.00020085848659120688, -0.00011767634391497555, 2.2886726072726862e-05,
        5.755120838318867e-06, -2.1552306329263765e-06, -2.1571526738229737e-07,
        1.8417921122740992e-07, -1.297747593974855e-09, -1.4487221514135925e-08,
        1.549656364103943e-09, 1.0361234442321875e-09, -2.3586485626096014e-10,
        -6.72620654160062e-11, 2.7340274623208962e-11, 5.246571991753786e-12,
        -2.2411120669015814e-12, -6.423829501494805e-13, -3.344666039505112e-14,
    ),
}
# fmt: on


class StableSoftplus(Elementwise):
    autocast_like = "softplus"

    # beta is head + tail, so that the rounding of beta * x can be undone. No head stands for 1.
    head: float | None
    tail: float

    def value(self, call: Call, x: Tensor) -> Tensor:
        if self.head is None:
            return softplus(x)
        beta = self.head + self.tail
        z = x * beta
        exp = decay(z, product_error(x, self.head, self.tail))
        log_term = log1p_of_fraction(exp.first)
        if call.can_widen:
            # float32 would round beta as well as the quotient.
            log_term = call.widen(log_term) / self.head
            log_term = log_term - log_term * (self.tail / beta)
        else:
            log_term = log_term / beta
        return torch.where(z < 0, 0, x) + exp.times_rest(log_term)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        if self.head is None:
            return times_sigmoid(grad, x)
        z = x * (self.head + self.tail)
        return times_sigmoid(grad, z, product_error(x, self.head, self.tail))


class SoftplusWithThreshold(StableSoftplus):
    """Jumps to x where `beta * x` is above the threshold, as torch's does."""

    name = "stable_softplus"

    threshold: float

    def is_linear(self, x: Tensor) -> Tensor:
        return (x if self.head is None else x * (self.head + self.tail)) > self.threshold

    def value(self, call: Call, x: Tensor) -> Tensor:
        return torch.where(self.is_linear(x), x, super().value(call, x))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return torch.where(self.is_linear(x), grad, super().gradient(call, wrt, grad, x))


class LogSoftplus(Elementwise):
    def value(self, call: Call, x: Tensor) -> Tensor:
        def near(x: Tensor) -> Tensor:
            distance = (x - _ROOT_HEAD) - _ROOT_TAIL
            return distance * polynomial(distance, _OVER_DISTANCE[x.dtype])

        def away(x: Tensor) -> Tensor:
            return branch(x < -LINEAR_FROM, lambda x: x, lambda x: softplus(x).log(), x)

        return branch((x > _AROUND_ROOT[0]) & (x < _AROUND_ROOT[1]), near, away, x)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        # With log1p(tail) = 2 * s * ratio, the lower tail's 0 / 0 cancels on paper.
        tail = (-magnitude(x)).exp()
        s = tail / (2 + tail)
        ratio = 1 + s * s * atanh_remainder(s * s)
        inverse = branch(
            x < 0,
            lambda x, s, ratio, tail: ratio * (1 + s),
            lambda x, s, ratio, tail: (x + 2 * s * ratio) * (1 + tail),
            *(x, s, ratio, tail),
        )
        return grad / inverse


class InverseSoftplus(LogarithmicPole):
    def inside(self, x: Tensor) -> Tensor:
        return branch(x > LINEAR_FROM, lambda x: x, self.curved, x)

    def curved(self, x: Tensor) -> Tensor:
        # Around the root at log(2), the digits are in expm1(x) - 1 = 2 * expm1(x - log(2)).
        shifted = x > 0.45
        exp = expm1(torch.where(shifted, (x - LOG_2_HEAD) - LOG_2_TAIL, x))
        rounded = 1 + 2 * exp
        logarithm = torch.where(shifted, rounded, exp).log()
        return torch.where(shifted, logarithm + (2 * exp - (rounded - 1)) / rounded, logarithm)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad / -expm1(-x)


@public
def stable_softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """``log(1 + exp(beta * input)) / beta``, exact in both tails.

    Written out, it overflows above and is 0 below. ``F.softplus`` switches to ``input`` at a
    threshold, which costs float64 six digits and makes the second derivative 0.

    >>> x = torch.tensor([-20.0, 100.0])
    >>> torch.log(1 + torch.exp(x))
    tensor([0., inf])
    >>> so.stable_softplus(x)
    tensor([2.0612e-09, 1.0000e+02])

    Args:
        input: Any real numbers.
        beta: The sharpness of the bend, any finite number but 0. As in torch, a negative one
            gives a smooth ``min(input, 0)``.
        threshold: Ignored from 10 up, where it only serves to avoid overflow. Below that it changes
            the function: as in torch, the result is ``input`` where ``beta * input`` is above it.

    Edges:
        None. At -inf the value and the gradient are 0; at inf the value is inf, with slope 1.
    """
    threshold = check.number("stable_softplus", "threshold", threshold)
    beta = check.number("stable_softplus", "beta", beta)
    if not 0 < abs(beta) < math.inf:
        raise ValueError(
            f"stable_softplus: beta must be finite and not 0, got {beta}. "
            "Pass a positive number, or use torch.relu for an infinitely sharp bend."
        )
    head, tail = None, 0.0
    if beta != 1:
        fraction, exponent = math.frexp(beta)
        head = math.ldexp(math.trunc(fraction * 2**12), exponent - 12)
        tail = beta - head
    if threshold < _THRESHOLD_IGNORED_FROM:
        return run(SoftplusWithThreshold(head=head, tail=tail, threshold=threshold), input)
    return run(StableSoftplus(head=head, tail=tail), input)


@public
def log_softplus(input: Tensor) -> Tensor:
    """``log(softplus(input))``, such as the logarithm of a predicted scale or rate.

    Written out, it is -inf once softplus underflows, though the true value is just ``input``.

    >>> x = torch.tensor([0.0, -200.0])
    >>> torch.log(torch.nn.functional.softplus(x))
    tensor([-0.3665,    -inf])
    >>> so.log_softplus(x)
    tensor([  -0.3665, -200.0000])

    Args:
        input: Any real numbers.

    Edges:
        None. At -inf the value is -inf with slope 1; at inf it is inf with slope 0.
    """
    return run(LogSoftplus(), input)


@public
def inverse_softplus(input: Tensor, *, fill: float | None = None) -> Tensor:
    """``log(exp(input) - 1)``: the raw parameter whose softplus is ``input``.

    Written out, it overflows for a large input, and is -inf at 0.

    >>> scale = torch.tensor([1.0, 95.0])
    >>> torch.log(torch.expm1(scale))
    tensor([0.5413,    inf])
    >>> so.inverse_softplus(scale)
    tensor([ 0.5413, 95.0000])

    Args:
        input: Positive numbers.
        fill: The result at and below 0.

    Edges:
        At and below 0 the value is ``fill``, by default that at the smallest positive number of
        the input's dtype, and the gradient is 0.
    """
    return run(InverseSoftplus(fill=check.optional_number("inverse_softplus", "fill", fill)), input)
