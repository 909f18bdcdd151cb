"""Powers."""

from __future__ import annotations

import math
from typing import ClassVar

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import clamp_finite, is_finite, is_infinite, is_nan, product
from .._engine.call import run
from .._engine.dtypes import LARGEST, SMALLEST_NORMAL, has_headroom, widen
from .._engine.elementwise import Elementwise
from .._engine.quick import distrust_below, where_positive
from .edges import gated
from .quotients import distrust_underflow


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

    def quick_base(self, x: Tensor, p: Tensor) -> Tensor:
        return x

    def quick_power(self, base: Tensor, p: Tensor) -> Tensor:
        return base.pow(p)

    def quick_value(self, x: Tensor, p: Tensor) -> Tensor:
        base = self.quick_base(x, p)
        # Adding 0 times the operands keeps a NaN that `pow` would drop.
        result = self.quick_power(base, p).add_(x, alpha=0).add_(p, alpha=0)
        return (
            result
            if p.min().item() >= 0
            else gated(base.abs() + p.sign().add_(1), result, self.fill)
        )

    def quick_shared(self, x: Tensor, p: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        """The base's size unless all are positive, the base with 1 for 0, and its power."""
        base = self.quick_base(x, p)
        size = None if base.min().item() > 0 else base.abs()
        base = base if size is None else gated(size, base, 1.0)
        whole = self.quick_power(base, p).add_(p, alpha=0)
        # The margin keeps its product with the logarithm of a base next to 1 from underflowing.
        limit = SMALLEST_NORMAL[x.dtype] / torch.finfo(x.dtype).eps * 2
        return size, base, distrust_below(whole, whole if size is None else whole.abs(), limit)

    def quick_gradient(
        self,
        wrt: int,
        grad: Tensor,
        x: Tensor,
        p: Tensor,
        size: Tensor | None,
        base: Tensor,
        whole: Tensor,
    ) -> Tensor:
        if size is None:
            return (
                base.log() * whole if wrt else distrust_underflow((whole / base).mul_(p), p)
            ).mul_(grad)
        if wrt == 1:
            return gated(size if self.signed else x, (base.abs().log_() * whole).mul_(grad))
        slope = distrust_underflow((whole / base).mul_(p), p)
        # At a base of 0 only the first power has a slope, which is that at 1.
        is_first = (p - 1).abs_().sign_().neg_().add_(1)
        return gated(size + is_first, slope).add_(p, alpha=0).mul_(grad)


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
        square = torch.where(is_finite(grad), grad, 0) * (2 * x)
        return torch.where((x == 0) & (p == p), torch.where(p == 1, grad, square), slope)

    def pole(self, x: Tensor, p: Tensor) -> Tensor:
        return (self.base(x, p) == 0) & (p < 0)

    def flat(self, wrt: int, x: Tensor, p: Tensor) -> Tensor:
        if wrt == 1:
            return (x <= 0) | (is_infinite(x) & (p < 0))
        at_zero = (self.base(x, p) == 0) & (p != 1) & (p != 2) & (p == p)
        return at_zero | (is_infinite(x) & (p < 1))

    def outside(self, x: Tensor, p: Tensor) -> Tensor:
        return ((x < 0) & _is_fractional(p)) | self.pole(x, p)

    def quick_base(self, x: Tensor, p: Tensor) -> Tensor:
        return x if x.min().item() >= 0 else x - where_positive(p.frac().abs_(), x.clamp_max(0))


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

    def quick_power(self, base: Tensor, p: Tensor) -> Tensor:
        return base.abs().pow(p).mul_(base.sign())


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
