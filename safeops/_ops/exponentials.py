"""Exponentials."""

import math

import torch
from torch import Tensor

from .._engine import Call, Elementwise, check, public, run
from .._numerics.elementary import Series, branch, expm1, split_exp

# (exprel(x) - 1) / x for |x| <= 1, and the slope of exprel for |x| <= 1.4.
_exprel_remainder = Series(lambda k: 1 / math.factorial(k + 2), 10, 18)
_exprel_slope = Series(lambda k: (k + 1) / math.factorial(k + 2), 13, 21)
# Below the first, exp(x) is lost beside 1. Above the second, any product with it overflows.
_EXPONENTS = (-60, 2000)


class SafeExp(Elementwise):
    autocast_like = "exp"

    max_slope: float | None

    def value(self, call: Call, x: Tensor) -> Tensor:
        return x.exp()

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        if self.max_slope is None:
            return split_exp(x).times(grad)
        steep = x.exp() > self.max_slope
        gentle = split_exp(torch.where(steep, 0, x)).times(grad)
        return torch.where(steep, grad * self.max_slope, gentle)


class SafeExpm1(SafeExp):
    autocast_like = "expm1"

    def value(self, call: Call, x: Tensor) -> Tensor:
        return expm1(x)


class Exprel(Elementwise):
    def value(self, call: Call, x: Tensor) -> Tensor:
        def away(x: Tensor) -> Tensor:
            bounded = x.clamp(*_EXPONENTS)
            exp = split_exp(bounded)
            return exp.times_rest((exp.first - 1) / torch.minimum(x, bounded))

        return branch(x.abs() < 1, lambda x: 1 + x * _exprel_remainder(x), away, x)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        def away(x: Tensor, grad: Tensor) -> Tensor:
            bounded = x.clamp(*_EXPONENTS)
            exp = split_exp(bounded)
            # Of the slope's 1 / x**2, `grad` meets first whatever could overflow it.
            before, after = torch.where(x < 0, x, bounded * bounded), torch.where(x < 0, x, 1)
            # The scale keeps the numerator finite wherever the exponential is.
            scale = 2.0**-10
            slope = (exp.first * ((bounded - 1) * scale) + scale) / (before * scale)
            return exp.times_rest(grad * slope / after)

        return branch(x.abs() < 1.4, lambda x, grad: grad * _exprel_slope(x), away, x, grad)


@public
def safe_exp(input: Tensor, *, max_slope: float | None = None) -> Tensor:
    """``exp(input)``, which saturates instead of overflowing.

    ``torch.exp`` is inf from 88.7 up in float32, and its gradient there is NaN even if the result
    is never used.

    >>> x = torch.tensor([-1.0, 120.0], requires_grad=True)
    >>> torch.autograd.grad(torch.where(x > 0, x + 1, torch.exp(x)).sum(), x)
    (tensor([0.3679,    nan]),)
    >>> torch.autograd.grad(torch.where(x > 0, x + 1, so.safe_exp(x)).sum(), x)
    (tensor([0.3679, 1.0000]),)

    Args:
        input: The exponents.
        max_slope: Caps the slope, so that one large exponent can't swamp a batch's gradient. The
            value doesn't change.

    Edges:
        A result that doesn't fit is ``finfo.max``, and keeps its gradient. At -inf the value and
        the gradient are 0; at inf the value is inf.
    """
    max_slope = check.optional_number("safe_exp", "max_slope", max_slope, above=0)
    return run(SafeExp(max_slope=max_slope), input)


@public
def safe_expm1(input: Tensor, *, max_slope: float | None = None) -> Tensor:
    """``exp(input) - 1``, exact near 0, which saturates instead of overflowing.

    ``torch.expm1`` overflows, and takes its gradient from the rounded result, so that it is 0 from
    -17.4 down in float32.

    >>> x = torch.tensor([-20.0], requires_grad=True)
    >>> torch.autograd.grad(torch.expm1(x), x)
    (tensor([0.]),)
    >>> torch.autograd.grad(so.safe_expm1(x), x)
    (tensor([2.0612e-09]),)

    Args:
        input: The exponents.
        max_slope: Caps the slope, so that one large exponent can't swamp a batch's gradient. The
            value doesn't change.

    Edges:
        A result that doesn't fit is ``finfo.max``, and keeps its gradient. At -inf the value is -1
        with gradient 0; at inf it is inf.
    """
    max_slope = check.optional_number("safe_expm1", "max_slope", max_slope, above=0)
    return run(SafeExpm1(max_slope=max_slope), input)


@public
def exprel(input: Tensor) -> Tensor:
    """``expm1(input) / input``, and 1 at 0.

    The quotient is NaN at 0, and its gradient cancels to noise near there.

    >>> x = torch.tensor([0.0, 1e-8], requires_grad=True)
    >>> torch.autograd.grad((torch.expm1(x) / x).sum(), x)
    (tensor([nan, 0.]),)
    >>> torch.autograd.grad(so.exprel(x).sum(), x)
    (tensor([0.5000, 0.5000]),)

    Args:
        input: Any real numbers.

    Edges:
        None: the derivatives at 0 are the true ones. At -inf the value and the gradient are 0; at
        inf the value is inf.
    """
    return run(Exprel(), input)
