"""The logarithm of the beta function."""

import functools
import math
import operator

import torch
from torch import Tensor

from .._engine import SMALLEST, Call, Elementwise, public, run
from .._engine.arithmetic import clamp_finite
from .._numerics.elementary import compensated_sum, difference_error
from .._numerics.gamma import digamma_rise, lgamma_remainder_drop, log1p_remainder
from .._numerics.product import product


def _inside(call: Call, position: int, x: Tensor) -> Tensor:
    return torch.where(x <= 0, SMALLEST[call.input_dtypes[position]], x)


class LogBeta(Elementwise):
    arguments = ("input", "other")

    def value(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        dtype, a, b = a.dtype, call.widen(_inside(call, 0, a)), call.widen(_inside(call, 1, b))
        largest = torch.maximum(a, b)
        low, high = clamp_finite(torch.minimum(a, b)), clamp_finite(largest)
        # lgamma(low + 1) - lgamma(low + high + 1) + lgamma(high + 1), by Stirling's formula.
        one, y, ratio = low.new_ones(()), 1 / (high + 1), high / (1 + low)
        step = low * y
        rest = lgamma_remainder_drop(low, y, dtype) - lgamma_remainder_drop(low, one, dtype)
        rest = rest + (0.5 * y + (1 - 0.5 * y) * step * log1p_remainder(step))
        terms = [low * rest, -low, -low * ratio.log1p(), 0.5 * low.log1p()]
        # Back from the arguments plus 1.
        terms += [(low / high).log1p(), -low.log()]
        if call.can_widen:
            result = functools.reduce(operator.add, terms)
        else:
            lost = difference_error(one, -low) * (low / (1 + low)) * (ratio / (1 + ratio))
            result = compensated_sum(*terms, lost)
        return torch.where(largest == math.inf, -math.inf, result)

    def gradient(self, call: Call, wrt: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        a, b = _inside(call, 0, a), _inside(call, 1, b)
        factors, divisors = digamma_rise(b, a) if wrt else digamma_rise(a, b)
        return product(call, -grad, *factors, over=divisors)

    def zero_gradient_where(self, call: Call, wrt: int, a: Tensor, b: Tensor) -> Tensor:
        own = b if wrt else a
        return (own <= 0) | (own == math.inf)

    def outside_domain(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        return (a <= 0) | (b <= 0)


@public
def log_beta(input: Tensor | float, other: Tensor | float) -> Tensor:
    """``lgamma(input) + lgamma(other) - lgamma(input + other)``, the beta function's logarithm.

    Written out, two huge terms cancel as soon as one argument is large.

    >>> a, b = torch.tensor([1e8]), torch.tensor([0.5])
    >>> a.lgamma() + b.lgamma() - (a + b).lgamma()
    tensor([0.])
    >>> so.log_beta(a, b)
    tensor([-8.6380])

    Args:
        input: One positive argument.
        other: The other.

    Edges:
        An argument at or below 0 counts as the smallest positive number of its dtype, and has
        gradient 0. An infinite one gives -inf.
    """
    return run(LogBeta(), input, other)
