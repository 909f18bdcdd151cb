"""Powers."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import clamp_finite, is_infinite, is_nan, product
from .._engine.call import run
from .._engine.dtypes import LARGEST, has_headroom, widen
from .._engine.elementwise import Elementwise
from .._engine.quick import distrust_below, where_positive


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


class SafePow(Elementwise):
    arguments = ("input", "exponent")
    counterpart = "pow.Tensor_Tensor"

    fill: float

    def base(self, x: Tensor, p: Tensor) -> Tensor:
        return torch.where((x < 0) & _is_fractional(p), 0, x)

    def value(self, x: Tensor, p: Tensor) -> Tensor:
        x = self.base(x, p)
        return _with_sign(power(x.abs(), p), x, p)

    def gradient(self, wrt: int, grad: Tensor, x: Tensor, p: Tensor) -> Tensor:
        at_zero = x == 0
        base, exponent = clamp_finite(torch.where(at_zero, 1, x)), clamp_finite(p)
        factors = power_factors(base.abs(), exponent)
        if wrt == 1:
            return product(grad, widen(base.abs()).log(), *factors)
        # p * x**p / x, since rounding p - 1 would cost up to log(x) ULP.
        slope = product(_with_sign(grad, x, p), exponent, *factors, over=(base,))
        # Of the whole powers, only x and x**2 have a first or second derivative at 0.
        return torch.where(at_zero & (p == p), grad * torch.where(p == 1, 1, 2 * x), slope)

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
        return x - where_positive(p.frac().abs_(), x.clamp_max(0))

    def quick_value(self, x: Tensor, p: Tensor) -> Tensor:
        x = self.quick_base(x, p)
        # Adding 0 times the operands keeps a NaN that `pow` would drop.
        result = x.pow(p).add_(x, alpha=0).add_(p, alpha=0)
        if p.min().item() >= 0:
            return result
        return where_positive(x.abs().add_(p.sign().add_(1)), result, self.fill)

    def quick_gradient(self, wrt: int, grad: Tensor, x: Tensor, p: Tensor) -> Tensor:
        base = self.quick_base(x, p) if wrt == 0 else x.relu()
        size = base.abs()
        base = where_positive(size, base, 1.0)
        whole = base.pow(p)
        if wrt == 1:
            result = product(grad, whole, base.log())
        else:
            result = product(grad, whole, p, over=(base,))
        result = where_positive(size, result.to(dtype=x.dtype)).add_(p, alpha=0)
        if wrt == 0:
            distrust_below(result, size.add_((p - 1).abs_()))
        return distrust_below(result, whole.abs_())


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
