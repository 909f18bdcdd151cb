"""Powers."""

from __future__ import annotations

import math
from typing import ClassVar

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import clamp_finite, is_infinite, is_nan, product
from .._engine.call import run
from .._engine.dtypes import LARGEST, SMALLEST_NORMAL, has_headroom, widen
from .._engine.elementwise import Elementwise
from .._engine.quick import distrust_below, where_positive
from .edges import gated
from .quotients import quick_quotient


def power(x: Tensor, p: Tensor) -> Tensor:
    """x**p for x >= 0, maybe in a wider dtype. NaN in either gives NaN."""
    if has_headroom(x):
        # As fast as `pow`, correctly rounded, and it keeps subnormals on CUDA.
        # The clamps turn the 0 * inf of 0**0, inf**0 and 1**inf into 0.
        result = (clamp_finite(widen(p)) * clamp_finite(widen(x).log())).exp()
    else:
        result = x.pow(p)
    return torch.where(is_nan(x) | is_nan(p), math.nan, result)


def power_factors(x: Tensor, p: Tensor) -> tuple[Tensor, ...]:
    """Factors of x**p for `product`, which stay in range where the power itself doesn't."""
    if has_headroom(x):
        # Beyond these bounds no float32 factor brings the product back into range.
        return ((widen(p) * widen(x).log()).clamp(-450, 450).exp(),)
    far = (p * x.log()).abs() > math.log(LARGEST[x.dtype]) - 2
    first = clamp_finite(power(x, torch.where(far, p / 4, p)))
    rest = torch.where(far, first, 1)
    return first, rest, rest, rest


def _is_fractional(p: Tensor) -> Tensor:
    return p.floor() < p


def _with_sign(size: Tensor, x: Tensor, p: Tensor) -> Tensor:
    return torch.where((x < 0) & _is_fractional(p / 2), -size, size)


def _quick_power(x: Tensor, p: Tensor) -> Tensor:
    """x**p for x > 0. A base of 0 or below, or an input that is not finite, gives NaN."""
    if x.dtype is torch.float64:
        # Adding 0 times these keeps a NaN that `pow` would drop.
        return x.pow(p).add_(x.log(), alpha=0).add_(p, alpha=0)
    exponent = x.double().log_() * p.double()
    return exponent.add_(exponent, alpha=0).exp_().float()


class Power(Elementwise):
    """What the two powers share. They differ in what a negative base gives."""

    arguments = ("input", "exponent")
    counterpart = "pow.Tensor_Tensor"
    #: Whether a negative base is inside the domain for every exponent.
    signed: ClassVar[bool] = False

    fill: float

    def slope(self, wrt: int, grad: Tensor, x: Tensor, p: Tensor) -> Tensor:
        """`grad` times a slope of `abs(x)**p`, for x other than 0."""
        base, exponent = clamp_finite(torch.where(x == 0, 1, x)), clamp_finite(p)
        factors = power_factors(base.abs(), exponent)
        if wrt == 1:
            return product(grad, widen(base.abs()).log(), *factors)
        # p * x**p / x, since rounding p - 1 would cost up to log(x) ULP.
        return product(grad, exponent, *factors, over=(base,))

    def quick_size(self, x: Tensor, p: Tensor) -> tuple[Tensor, Tensor | None]:
        """The size of the base as it counts, and the sign of the result unless that is 1."""
        raise NotImplementedError

    def quick_value(self, x: Tensor, p: Tensor) -> Tensor:
        size, sign = self.quick_size(x, p)
        result = _quick_power(gated(size, size, 1.0), p)
        result = result if sign is None else result.mul_(sign)
        if size.min().item() > 0:
            return result
        # Of the powers of 0, only those with a positive exponent are plain.
        result = where_positive(size, result).add_(p, alpha=0)
        return result if p.min().item() > 0 else distrust_below(result, size + p.relu())

    def quick_shared(self, x: Tensor, p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size, sign = self.quick_size(x, p)
        base = gated(size, size, 1.0)
        whole = _quick_power(base, p)
        # The margin keeps its product with the logarithm of a base next to 1 from underflowing.
        distrust_below(whole, whole, SMALLEST_NORMAL[x.dtype] / torch.finfo(x.dtype).eps * 2)
        return size, base, whole if sign is None else whole.mul_(sign)

    def quick_gradient(
        self,
        wrt: int,
        grad: Tensor,
        x: Tensor,
        p: Tensor,
        size: Tensor,
        base: Tensor,
        whole: Tensor,
    ) -> Tensor:
        if wrt == 1:
            return gated(size if self.signed else x, (base.log() * whole).mul_(grad))
        # An exponent next to 0 would make the numerator underflow.
        slope = distrust_below(quick_quotient(whole * p, x), p.abs(), 2.0**-24).mul_(grad)
        if base is size:
            return slope
        return distrust_below(where_positive(size, slope).add_(p, alpha=0), size + (p - 1).abs_())


class SafePow(Power):
    def base(self, x: Tensor, p: Tensor) -> Tensor:
        return torch.where((x < 0) & _is_fractional(p), 0, x)

    def value(self, x: Tensor, p: Tensor) -> Tensor:
        x = self.base(x, p)
        return _with_sign(power(x.abs(), p), x, p)

    def gradient(self, wrt: int, grad: Tensor, x: Tensor, p: Tensor) -> Tensor:
        if wrt == 1:
            return self.slope(wrt, grad, x, p)
        slope = self.slope(wrt, _with_sign(grad, x, p), x, p)
        # Of the whole powers, only x and x**2 have a first or second derivative at 0.
        return torch.where((x == 0) & (p == p), grad * torch.where(p == 1, 1, 2 * x), slope)

    def pole(self, x: Tensor, p: Tensor) -> Tensor:
        return (self.base(x, p) == 0) & (p < 0)

    def flat(self, wrt: int, x: Tensor, p: Tensor) -> Tensor:
        if wrt == 1:
            return (x <= 0) | (is_infinite(x) & (p < 0))
        at_zero = (self.base(x, p) == 0) & (p != 1) & (p != 2) & (p == p)
        return at_zero | (is_infinite(x) & (p < 1))

    def outside(self, x: Tensor, p: Tensor) -> Tensor:
        return ((x < 0) & _is_fractional(p)) | self.pole(x, p)

    def quick_size(self, x: Tensor, p: Tensor) -> tuple[Tensor, Tensor | None]:
        if x.min().item() > 0:
            return x, None
        # A negative base stays for a whole exponent.
        base = x - where_positive(p.frac().abs_(), x.clamp_max(0))
        return base.abs(), base.sign().clamp_max_(0).mul_((p / 2).frac_().abs_()).mul_(4).add_(1)


class SignedPow(Power):
    signed = True

    def value(self, x: Tensor, p: Tensor) -> Tensor:
        size = torch.where((x == 0) & (p == 0), 0, power(x.abs(), p))
        return torch.where(x < 0, -size, size)

    def gradient(self, wrt: int, grad: Tensor, x: Tensor, p: Tensor) -> Tensor:
        slope = self.slope(wrt, torch.where(x < 0, -grad, grad), x, p)
        return slope if wrt == 1 else torch.where((x == 0) & (p == 1), grad, slope)

    def pole(self, x: Tensor, p: Tensor) -> Tensor:
        return (x == 0) & (p < 0)

    def flat(self, wrt: int, x: Tensor, p: Tensor) -> Tensor:
        if wrt == 1:
            return (x == 0) | (is_infinite(x) & (p < 0))
        return ((x == 0) & (p != 1) & (p == p)) | (is_infinite(x) & (p < 1))

    def quick_size(self, x: Tensor, p: Tensor) -> tuple[Tensor, Tensor | None]:
        return x.abs(), x.sign()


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
    return run(SafePow(check.number("safe_pow", "fill", fill)), input, exponent)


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
    return run(SignedPow(check.number("signed_pow", "fill", fill)), input, exponent)
