"""Elementary functions that are accurate when compiled too. Eagerly, they are torch's own.

All take float32 or float64, and keep their derivatives accurate in the tails.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine import LARGEST
from .._engine.arithmetic import detach_where, is_finite
from .._engine.compat import detach, is_differentiated, is_recording_graph, may_run_backward

# Below this, a function with f(0) = 0 and slope 1 there equals its argument in any float type.
_LINEAR_BELOW = 1e-20
Formula = Callable[..., Tensor]
# log(2), in a part whose small multiples are exact and the rest.
LOG_2_HEAD, LOG_2_TAIL = 0.693145751953125, 1.4286068203094173e-06


def branch(condition: Tensor, if_true: Formula, if_false: Formula, *operands: Tensor) -> Tensor:
    """`where` over two formulas, of which the unchosen adds nothing to any derivative."""
    if not may_run_backward():
        return torch.where(condition, if_true(*operands), if_false(*operands))
    chosen = if_true(*(detach_where(x, ~condition) for x in operands))
    return torch.where(condition, chosen, if_false(*(detach_where(x, condition) for x in operands)))


def magnitude(x: Tensor) -> Tensor:
    """`abs` with slope 1 at 0, so that a smooth even function of it keeps its derivatives."""
    return torch.where(x < 0, -x, x) if is_differentiated() else x.abs()


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """`c[0] + c[1] * x + ...` by Horner's rule, for two coefficients or more."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


class Series:
    """The power series with these coefficients, cut off after so many terms in each precision."""

    def __init__(self, coefficient: Callable[[int], float], single: int, double: int) -> None:
        terms = [coefficient(k) for k in range(double)]
        self.terms = {torch.float32: terms[:single], torch.float64: terms}

    def __call__(self, x: Tensor) -> Tensor:
        return polynomial(x, self.terms[x.dtype])


def _tanh_coefficients(count: int) -> list[float]:
    """Of x, x**3 and so on, from tanh' = 1 - tanh**2."""
    found = [1.0]
    for k in range(1, count):
        found.append(-math.fsum(found[i] * found[k - 1 - i] for i in range(k)) / (2 * k + 1))
    return found


#: (exp(x) - 1 - x) / x**2, for |x| <= 0.7.
exp_remainder = Series(lambda k: 1 / math.factorial(k + 2), 8, 15)
#: (atanh(s) - s) / s**3 as a function of s**2, for |s| <= 1/3.
atanh_remainder = Series(lambda k: 1 / (2 * k + 3), 7, 16)
# (tanh(x) - x) / x**3 as a function of x**2, for |x| <= 0.55.
_tanh_remainder = Series(_tanh_coefficients(19)[1:].__getitem__, 8, 18)
# Up to here cosh(x) - 1 stays below 1. Past it, |x| - log(2) cancels less than a bit.
_COSH_SERIES_BELOW = 1.3
# (cosh(x) - 1 - x**2 / 2) / x**4, as a function of x**2.
_cosh_remainder = Series(lambda k: 1 / math.factorial(2 * k + 4), 5, 9)


def _may_flush_subnormals(x: Tensor) -> bool:
    return not x.is_cpu and is_recording_graph()


def keep_subnormals(x: Tensor, result: Tensor) -> Tensor:
    """Fixes `result = f(x)`, for an f that is x near 0 and whose Triton code flushes subnormals."""
    return torch.where(x.abs() < _LINEAR_BELOW, x, result) if _may_flush_subnormals(x) else result


def log1p(x: Tensor) -> Tensor:
    return keep_subnormals(x, x.log1p())


def log1p_of_fraction(x: Tensor) -> Tensor:
    """`log1p` for x from -0.5 to 1, which a kernel computes several times faster."""
    if not is_recording_graph():
        return x.log1p()
    # log1p(x) is 2 * atanh(s), and 2 * s is x - s * x.
    s = x / (2 + x)
    square = s * s
    return x - s * (x - 2 * square * atanh_remainder(square))


def expm1(x: Tensor) -> Tensor:
    """Inductor's own is `exp(x) - 1` on the CPU, and torch's has no slope in the lower tail."""
    if not (is_recording_graph() or is_differentiated()):
        return x.expm1()

    def near_zero(x: Tensor) -> Tensor:
        return x + x * x * exp_remainder(x) if is_recording_graph() else x.expm1()

    # Past log(2), the subtraction cancels at most one bit.
    return branch(x.abs() < 0.7, near_zero, lambda x: x.exp() - 1, x)


def tanh(x: Tensor) -> Tensor:
    """Inductor's own is slow or flushes subnormals, and torch's has no slope in the tails."""
    if not (is_recording_graph() or is_differentiated()):
        return x.tanh()

    def near_zero(x: Tensor) -> Tensor:
        square = x * x
        return x + x * square * _tanh_remainder(square) if is_recording_graph() else x.tanh()

    def near_one(x: Tensor) -> Tensor:
        tail = (-2 * x.abs()).exp()
        size = 1 - 2 * tail / (1 + tail)
        return torch.where(x < 0, -size, size)

    return branch(x.abs() < 0.55, near_zero, near_one, x)


def log_cosh(x: Tensor) -> Tensor:
    size = x.abs()
    near = size < _COSH_SERIES_BELOW
    square = detach_where(x * x, ~near)
    excess = square * (0.5 + square * _cosh_remainder(square))
    logarithm = log1p_of_fraction(torch.where(near, excess, (-2 * size).exp()))
    return torch.where(near, logarithm, size + (logarithm - math.log(2)))


def root(x: Tensor) -> Tensor:
    """The square root, and 0 with all derivatives 0 at and below 0."""
    return torch.where(x <= 0, 0, torch.where(x <= 0, 1, x).sqrt())


def atan2(y: Tensor, x: Tensor) -> Tensor:
    if not _may_flush_subnormals(y):
        return torch.atan2(y, x)
    small = torch.maximum(y.abs(), x.abs()) < 1
    y, x = (torch.where(small, side * 2.0**100, side) for side in (y, x))
    return torch.where(y.abs() < _LINEAR_BELOW * x, y / x, torch.atan2(y, x))


class SplitExp(NamedTuple):
    """An exponential as `first * rest**3`, factors that stay in range where it doesn't.

    `rest` is 1 wherever the exponential is a normal number.
    """

    first: Tensor
    rest: Tensor

    def times(self, factor: Tensor) -> Tensor:
        """The product with the exponential, which leaves the range only if it must."""
        return self.times_rest(factor * self.first)

    def times_rest(self, factor: Tensor) -> Tensor:
        return factor * self.rest * self.rest * self.rest

    def value(self) -> Tensor:
        return self.times_rest(self.first)


def split_exp(x: Tensor, error: Tensor | None = None) -> SplitExp:
    """`exp(x + error)`, where `error` is what rounding took from x."""
    far = x.abs() > math.log(LARGEST[x.dtype]) - 2
    first = detach(torch.where(far, x * 0.25, x)).exp()
    rest = torch.where(far, first, 1)
    if is_differentiated():
        # One factor carries the whole derivative, since the sum of four could overflow.
        first = first * torch.where(is_finite(x), x - detach(x), 0).exp()
    return SplitExp(first if error is None else first + first * error, rest)


def product_error(x: Tensor, head: Tensor | float, tail: Tensor | float) -> Tensor:
    """What rounding takes from `x * (head + tail)`, for a `head` of at most 12 bits."""
    x = detach(x)
    # Veltkamp's split, after which both products with `head` are exact.
    spread = x * 4097
    high = spread - (spread - x)
    return _finite_or_0((high * head - x * (head + tail)) + (x - high) * head + x * tail)


def difference_error(a: Tensor, b: Tensor) -> Tensor:
    """What rounding takes from `a - b`, by Knuth's two-sum."""
    a, b = detach(a), detach(b)
    difference = a - b
    taken = a - difference
    return _finite_or_0((a - (difference + taken)) + (taken - b))


def compensated_sum(first: Tensor, second: Tensor, *others: Tensor) -> Tensor:
    """A sum that is rounded about once."""
    total, lost = first + second, difference_error(first, -second)
    for term in others:
        total, lost = total + term, lost + difference_error(total, -term)
    return total + lost


def _finite_or_0(x: Tensor) -> Tensor:
    return torch.where(is_finite(x), x, 0)
