"""Sums and differences of numbers that are held as logarithms."""

import math

import torch
from torch import Tensor

from .._engine import Call, Elementwise, check, public, run
from .._engine.arithmetic import detach_where, is_infinite
from .._engine.compat import detach
from .._numerics.edges import LogarithmicPole, log_of_smallest
from .._numerics.elementary import (
    LOG_2_HEAD,
    LOG_2_TAIL,
    difference_error,
    exp_remainder,
    expm1,
    log1p_of_fraction,
    split_exp,
)
from .._numerics.logistic import times_sigmoid


def _log_complement(x: Tensor) -> Tensor:
    """log(1 - exp(x)) for x < 0."""
    rest = -expm1(x)
    # Next to 1, `rest` has lost digits of exp(x), which one term of the series puts back.
    return rest.log() + detach(torch.where(rest > 0.5, ((1 - rest) - x.exp()) / rest, 0))


def _times_log_complement_slope(grad: Tensor, x: Tensor, error: Tensor | None = None) -> Tensor:
    return split_exp(x, error).times(grad) / expm1(x)


def _exp_in_parts(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Three terms that add up to exp(x). The first two are exact, and the third is small."""
    doublings = (x * math.log2(math.e)).round()
    head, tail = x - doublings * LOG_2_HEAD, doublings * -LOG_2_TAIL
    reduced, scale = head + tail, doublings.exp2()
    return scale, scale * head, scale * (tail + reduced * reduced * exp_remainder(reduced))


def _excess_over_one(a: Tensor, b: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    """`exp(a) + sign * exp(b) - 1` for a >= b, and where its log1p is the better formula.

    That is where the result is near 0, so that `a + log1p(sign * exp(b - a))` cancels.
    """
    moderate = (a < 2) & (b > -40)
    first, second = (_exp_in_parts(detach_where(x, ~moderate)) for x in (a, b))
    scales, heads = first[0] - 1 + sign * second[0], (first[1], sign * second[1])
    excess = scales + heads[0] + heads[1] + (first[2] + sign * second[2])
    cancels = (excess.abs() < 0.4) & moderate
    return detach_where(excess, ~cancels), cancels


class Log1mexp(LogarithmicPole):
    name = "log1mexp"

    def margin(self, x: Tensor) -> Tensor:
        return -x

    def inside(self, x: Tensor) -> Tensor:
        return _log_complement(x)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return _times_log_complement_slope(grad, x)


class Logdiffexp(Elementwise):
    arguments = ("input", "other")

    fill: float | None

    def value(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        excess, cancels = _excess_over_one(a, b, -1)
        inside = torch.where(cancels, log1p_of_fraction(excess), a + _log_complement(b - a))
        return torch.where(a <= b, a + log_of_smallest(call.dtype), inside)

    def gradient(self, call: Call, wrt: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if wrt == 0:
            return grad / -expm1(b - a)
        return _times_log_complement_slope(grad, b - a, difference_error(b, a))

    def pole(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        return a <= b


class SafeLogaddexp(Elementwise):
    arguments = ("input", "other")

    def gap(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.where((a == b) & is_infinite(a), 0, a - b)

    def value(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        a, b = torch.maximum(a, b), torch.minimum(a, b)
        excess, cancels = _excess_over_one(a, b, 1)
        logarithm = log1p_of_fraction(torch.where(cancels, excess, self.gap(b, a).exp()))
        return torch.where(cancels, logarithm, a + logarithm)

    def gradient(self, call: Call, wrt: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        gap, error = self.gap(a, b), difference_error(a, b)
        return times_sigmoid(grad, gap, error, mirrored=wrt == 1)

    def zero_gradient_where(self, call: Call, wrt: int, a: Tensor, b: Tensor) -> Tensor:
        return (a == -math.inf) & (b == -math.inf)


@public
def log1mexp(input: Tensor, *, fill: float | None = None) -> Tensor:
    """``log(1 - exp(input))``: the log-probability that an event does not happen.

    Written out, it is -inf for an input just below 0, and 0 for a very negative one.

    >>> log_p = torch.tensor([-1e-10, -30.0])
    >>> torch.log(1 - torch.exp(log_p))
    tensor([-inf, 0.])
    >>> so.log1mexp(log_p)
    tensor([-2.3026e+01, -9.3576e-14])

    Args:
        input: Log-probabilities, below 0.
        fill: The result at and above 0.

    Edges:
        At and above 0 the value is ``fill``, by default that at the first number below 0 of the
        input's dtype, and the gradient is 0. At -inf the value and the gradient are 0.
    """
    return run(Log1mexp(fill=check.optional_number("log1mexp", "fill", fill)), input)


@public
def logdiffexp(
    input: Tensor | float, other: Tensor | float, *, fill: float | None = None
) -> Tensor:
    """``log(exp(input) - exp(other))``, such as the log-probability between two log-CDFs.

    Written out, the exponentials overflow or underflow, and their difference cancels.

    >>> a, b = torch.tensor([-200.0]), torch.tensor([-201.0])
    >>> torch.log(a.exp() - b.exp())
    tensor([-inf])
    >>> so.logdiffexp(a, b)
    tensor([-200.4587])

    Args:
        input: The larger logarithm.
        other: The smaller one.
        fill: The result where ``input`` is not above ``other``.

    Edges:
        Where ``input`` is not above ``other``, the value is ``fill``, by default
        ``input + log1mexp(0)``, and both gradients are 0.
    """
    return run(Logdiffexp(fill=check.optional_number("logdiffexp", "fill", fill)), input, other)


@public
def safe_logaddexp(input: Tensor | float, other: Tensor | float) -> Tensor:
    """``log(exp(input) + exp(other))``, where -inf is a probability of 0.

    ``torch.logaddexp`` has a NaN gradient for two -inf, which every dynamic program in log space
    starts with.

    >>> a = torch.tensor([0.0, -torch.inf], requires_grad=True)
    >>> torch.autograd.grad(torch.logaddexp(a, a.detach()).sum(), a)
    (tensor([0.5000,    nan]),)
    >>> torch.autograd.grad(so.safe_logaddexp(a, a.detach()).sum(), a)
    (tensor([0.5000, 0.0000]),)

    Args:
        input: One logarithm.
        other: The other.

    Edges:
        Two -inf give -inf, with both gradients 0. Two inf give inf, and share the gradient.
    """
    return run(SafeLogaddexp(), input, other)
