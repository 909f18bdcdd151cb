"""Powers."""

import math

import torch
from torch import Tensor

from .._engine import LARGEST, Call, Elementwise, check, public, run
from .._engine.arithmetic import (
    clamp_finite,
    detach_where,
    differentiated_as,
    is_finite,
    is_infinite,
    is_nan,
)
from .._numerics.product import product


def power(call: Call, x: Tensor, p: Tensor) -> Tensor:
    """x**p for x >= 0. NaN in either gives NaN."""
    x = detach_where(x, x == 0)
    if call.can_widen:
        # As fast as `pow`, correctly rounded, and it keeps subnormals on CUDA.
        # The clamps turn the 0 * inf of 0**0, inf**0 and 1**inf into 0.
        result = (call.widen(clamp_finite(p)) * clamp_finite(call.widen(x).log())).exp().to(x.dtype)
    else:
        result = x.pow(p)
    return torch.where(is_nan(x) | is_nan(p), math.nan, result)


def power_factors(call: Call, x: Tensor, p: Tensor) -> tuple[Tensor, ...]:
    """Factors of x**p for `product`, which stay in range where the power itself doesn't."""
    if call.can_widen:
        # Beyond these bounds no float32 factor brings the product back into range.
        return ((call.widen(p) * call.widen(x).log()).clamp(-450, 450).exp(),)
    far = (p * x.log()).abs() > math.log(LARGEST[x.dtype]) - 2
    first = clamp_finite(power(call, x, torch.where(far, p / 4, p)))
    rest = torch.where(far, first, 1)
    return first, rest, rest, rest


def _is_fractional(p: Tensor) -> Tensor:
    return p.floor() < p


def _with_sign(size: Tensor, x: Tensor, p: Tensor) -> Tensor:
    return torch.where((x < 0) & _is_fractional(p / 2), -size, size)


def _with_slope_at_zero(value: Tensor, x: Tensor, p: Tensor) -> Tensor:
    return differentiated_as(value, lambda: torch.where((x == 0) & (p == 1), x, value))


def _slope(call: Call, wrt: int, grad: Tensor, x: Tensor, p: Tensor) -> Tensor:
    """`grad` times a slope of `abs(x)**p`, for x other than 0."""
    base, exponent = clamp_finite(torch.where(x == 0, 1, x)), clamp_finite(p)
    factors = power_factors(call, base.abs(), exponent)
    # Narrowed at once, since selecting among float64s is slow in a kernel.
    if wrt == 1:
        return product(call, grad, call.widen(base.abs()).log(), *factors).to(x.dtype)
    # p * x**p / x, since rounding p - 1 would cost up to log(x) ULP.
    return product(call, grad, exponent, *factors, over=(base,)).to(x.dtype)


class SafePow(Elementwise):
    arguments = ("input", "exponent")
    autocast_like = "pow.Tensor_Tensor"

    fill: float
    #: The exponent, if it is the Python number 2 or 3. Those are common, and plain products.
    degree: int | None = None

    def base(self, x: Tensor, p: Tensor) -> Tensor:
        return x if self.degree else torch.where((x < 0) & _is_fractional(p), 0, x)

    def times_lower_power(self, factor: Tensor, x: Tensor) -> Tensor:
        return factor * x if self.degree == 2 else factor * x * x

    def value(self, call: Call, x: Tensor, p: Tensor) -> Tensor:
        if self.degree:
            return self.times_lower_power(x, x)
        x = self.base(x, p)
        return _with_slope_at_zero(_with_sign(power(call, x.abs(), p), x, p), x, p)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, p: Tensor) -> Tensor:
        if wrt == 1:
            return _slope(call, wrt, grad, x, p)
        # A slope of 0 at 0 stops any gradient, yet keeps the second derivative.
        harmless = torch.where((x != 0) | is_finite(grad), grad, 0)
        if self.degree:
            return self.times_lower_power(harmless, x) * self.degree
        slope = _slope(call, wrt, _with_sign(grad, x, p), x, p)
        # Of the integer powers, only x and x**2 have a first or second derivative at 0.
        at_zero = torch.where(p == 1, grad, harmless * torch.where(x == 0, 2 * x, 0))
        return torch.where((x == 0) & (p == p), at_zero, slope)

    def pole(self, call: Call, x: Tensor, p: Tensor) -> Tensor:
        return (self.base(x, p) == 0) & (p < 0)

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor, p: Tensor) -> Tensor | None:
        if self.degree:
            return None
        if wrt == 1:
            return (x <= 0) | (is_infinite(x) & (p < 0))
        at_zero = (self.base(x, p) == 0) & (p != 1) & (p != 2) & (p == p)
        return at_zero | (is_infinite(x) & (p < 1))

    def outside_domain(self, call: Call, x: Tensor, p: Tensor) -> Tensor:
        return ((x < 0) & _is_fractional(p)) | self.pole(call, x, p)


class SignedPow(Elementwise):
    arguments = ("input", "exponent")
    autocast_like = "pow.Tensor_Tensor"

    fill: float

    def value(self, call: Call, x: Tensor, p: Tensor) -> Tensor:
        size = torch.where((x == 0) & (p == 0), 0, power(call, x.abs(), p))
        return _with_slope_at_zero(torch.where(x < 0, -size, size), x, p)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, p: Tensor) -> Tensor:
        slope = _slope(call, wrt, torch.where(x < 0, -grad, grad), x, p)
        return slope if wrt == 1 else torch.where((x == 0) & (p == 1), grad, slope)

    def pole(self, call: Call, x: Tensor, p: Tensor) -> Tensor:
        return (x == 0) & (p < 0)

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor, p: Tensor) -> Tensor:
        if wrt == 1:
            return (x == 0) | (is_infinite(x) & (p < 0))
        return ((x == 0) & (p != 1) & (p == p)) | (is_infinite(x) & (p < 1))


@public
def safe_pow(input: Tensor | float, exponent: Tensor | float, *, fill: float = 0.0) -> Tensor:
    """``input ** exponent``, finite at 0 and for a negative base.

    ``torch.pow`` has slope inf at 0 for an exponent below 1, is NaN for a negative base with a
    fractional exponent, and overflows.

    >>> x = torch.tensor([8.0, 0.0, -0.001], requires_grad=True)
    >>> torch.autograd.grad((x ** (1 / 3)).sum(), x)
    (tensor([0.0833,    inf,    nan]),)
    >>> torch.autograd.grad(so.safe_pow(x, 1 / 3).sum(), x)
    (tensor([0.0833, 0.0000, 0.0000]),)

    Args:
        input: The base. A negative one is exact for a whole exponent, and else counts as 0.
        exponent: The exponent.
        fill: The result of 0 to a negative power.

    Edges:
        ``0**0`` is 1. At a base of 0 the slope is 1 for exponent 1, and else 0. The exponent's
        gradient is 0 for a base at or below 0. ``NaN**0`` and ``1**NaN`` are NaN.
    """
    fill, degree = check.number("safe_pow", "fill", fill), None
    if type(exponent) in (int, float) and exponent in (2, 3):
        degree = 2 if exponent == 2 else 3
    return run(SafePow(fill=fill, degree=degree), input, exponent)


@public
def signed_pow(input: Tensor | float, exponent: Tensor | float, *, fill: float = 0.0) -> Tensor:
    """``sign(input) * abs(input) ** exponent``, such as a cube root or a signed square root.

    Written out, it has a NaN gradient at 0 for an exponent below 1, and slope 0 there for 1.

    >>> x = torch.tensor([-8.0, 0.0], requires_grad=True)
    >>> torch.autograd.grad((x.sign() * x.abs() ** (1 / 3)).sum(), x)
    (tensor([0.0833,    nan]),)
    >>> torch.autograd.grad(so.signed_pow(x, 1 / 3).sum(), x)
    (tensor([0.0833, 0.0000]),)

    Args:
        input: The base, of either sign.
        exponent: The exponent.
        fill: The result of 0 to a negative power.

    Edges:
        At a base of 0 the value is 0 for an exponent from 0 up. The slope there is 1 for
        exponent 1, and else 0; the exponent's gradient is 0.
    """
    return run(SignedPow(fill=check.number("signed_pow", "fill", fill)), input, exponent)
