"""Logarithms, alone and times a weight."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from .._engine import Call, Elementwise, check, public, run
from .._engine.arithmetic import detach_where, differentiated_as, is_nan
from .._numerics.edges import LogarithmicPole, gap_below_one, log_of_smallest
from .._numerics.elementary import log1p
from .._numerics.product import product


class SafeLog(LogarithmicPole):
    autocast_like = "log"

    def inside(self, x: Tensor) -> Tensor:
        return x.log()

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad / x


class SafeLog2(LogarithmicPole):
    autocast_like = "log2"

    def nearest_value(self, dtype: torch.dtype) -> float:
        return round(log_of_smallest(dtype) / math.log(2))

    def inside(self, x: Tensor) -> Tensor:
        return x.log2()

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad / x * math.log2(math.e)


class SafeLog10(LogarithmicPole):
    autocast_like = "log10"

    def nearest_value(self, dtype: torch.dtype) -> float:
        return log_of_smallest(dtype) / math.log(10)

    def inside(self, x: Tensor) -> Tensor:
        return x.log10()

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        # A factor below 1 comes first, or the quotient would overflow before the result does.
        return grad * math.log10(math.e) / x


class SafeLog1p(LogarithmicPole):
    autocast_like = "log1p"

    def margin(self, x: Tensor) -> Tensor:
        return 1 + x

    def nearest_value(self, dtype: torch.dtype) -> float:
        return math.log(gap_below_one(dtype))

    def inside(self, x: Tensor) -> Tensor:
        return log1p(x)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad / (1 + x)


class SafeXlogy(Elementwise):
    arguments = ("input", "other")
    logarithm: ClassVar[LogarithmicPole] = SafeLog(fill=None)

    def log(self, call: Call, y: Tensor) -> Tensor:
        return self.logarithm.extended(y, call.input_dtypes[1])

    def value(self, call: Call, x: Tensor, y: Tensor) -> Tensor:
        term = x * self.log(call, y)
        return differentiated_as(torch.where((x == 0) & ~is_nan(y), 0, term), lambda: term)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        if wrt == 1:
            return product(call, grad, x, over=(self.logarithm.margin(y),))
        return grad * self.log(call, detach_where(y, self.logarithm.pole(call, y)))

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor, y: Tensor) -> Tensor | None:
        return self.logarithm.pole(call, y) | (y == math.inf) if wrt == 1 else None

    def outside_domain(self, call: Call, x: Tensor, y: Tensor) -> Tensor:
        margin = self.logarithm.margin(y)
        return (margin < 0) | ((margin == 0) & (x != 0))


class SafeXlog1py(SafeXlogy):
    logarithm = SafeLog1p(fill=None)

    # torch's log1p drops the last bit of a subnormal, which a large weight would magnify.
    def log(self, call: Call, y: Tensor) -> Tensor:
        return torch.where(y.abs() < 1e-20, y, super().log(call, y))


@public
def safe_log(input: Tensor, *, fill: float | None = None) -> Tensor:
    """The natural logarithm, finite at and below 0.

    ``torch.log`` is -inf at 0 and NaN below it, and ``log(x + eps)`` is wrong for every small x.

    >>> x = torch.tensor([1e-12, 0.0, -1.0])
    >>> torch.log(x)
    tensor([-27.6310,     -inf,      nan])
    >>> so.safe_log(x)
    tensor([ -27.6310, -103.2789, -103.2789])

    Args:
        input: The numbers to take the logarithm of.
        fill: The result at and below 0.

    Edges:
        At and below 0 the value is ``fill``, by default the logarithm of the smallest positive
        number of the input's dtype, and the gradient is 0.
    """
    return run(SafeLog(fill=check.optional_number("safe_log", "fill", fill)), input)


@public
def safe_log2(input: Tensor, *, fill: float | None = None) -> Tensor:
    """The logarithm to base 2, finite at and below 0.

    ``torch.log2`` is -inf at 0 and NaN below it.

    >>> x = torch.tensor([8.0, 0.0, -1.0])
    >>> torch.log2(x)
    tensor([3., -inf, nan])
    >>> so.safe_log2(x)
    tensor([   3., -149., -149.])

    Args:
        input: The numbers to take the logarithm of.
        fill: The result at and below 0.

    Edges:
        At and below 0 the value is ``fill``, by default the logarithm of the smallest positive
        number of the input's dtype, and the gradient is 0.
    """
    return run(SafeLog2(fill=check.optional_number("safe_log2", "fill", fill)), input)


@public
def safe_log10(input: Tensor, *, fill: float | None = None) -> Tensor:
    """The logarithm to base 10, finite at and below 0.

    ``torch.log10`` is -inf at 0, so the level of a silent frame in decibels is too.

    >>> power = torch.tensor([100.0, 0.0])
    >>> 10 * torch.log10(power)
    tensor([20., -inf])
    >>> 10 * so.safe_log10(power, fill=-12)
    tensor([  20., -120.])

    Args:
        input: The numbers to take the logarithm of.
        fill: The result at and below 0.

    Edges:
        At and below 0 the value is ``fill``, by default the logarithm of the smallest positive
        number of the input's dtype, and the gradient is 0.
    """
    return run(SafeLog10(fill=check.optional_number("safe_log10", "fill", fill)), input)


@public
def safe_log1p(input: Tensor, *, fill: float | None = None) -> Tensor:
    """``log(1 + input)``, exact near 0, and finite at and below -1.

    ``torch.log1p(-p)`` is -inf once a probability p has been rounded to 1.

    >>> p = torch.tensor([0.5, 1.0])
    >>> torch.log1p(-p)
    tensor([-0.6931,    -inf])
    >>> so.safe_log1p(-p)
    tensor([ -0.6931, -16.6355])

    Args:
        input: The numbers to add to 1.
        fill: The result at and below -1.

    Edges:
        At and below -1 the value is ``fill``, by default that at the first number above -1 of the
        input's dtype, and the gradient is 0.
    """
    return run(SafeLog1p(fill=check.optional_number("safe_log1p", "fill", fill)), input)


@public
def safe_xlogy(input: Tensor | float, other: Tensor | float) -> Tensor:
    """``input * safe_log(other)``, and 0 where ``input`` is 0.

    ``torch.xlogy`` has the value 0 for ``0 * log(0)`` but a NaN gradient, which spoils any entropy
    with a probability of 0 in it.

    >>> q = torch.tensor([0.5, 0.0], requires_grad=True)
    >>> p = torch.tensor([1.0, 0.0])
    >>> torch.autograd.grad(torch.xlogy(p, q).sum(), q)
    (tensor([2., nan]),)
    >>> torch.autograd.grad(so.safe_xlogy(p, q).sum(), q)
    (tensor([2., 0.]),)

    Args:
        input: The weights.
        other: The numbers to take the logarithm of.

    Edges:
        Where ``other`` is at or below 0, its gradient is 0, and that of ``input`` is
        ``safe_log(0)``. Where ``input`` is 0 the value is 0, unless ``other`` is NaN.
    """
    return run(SafeXlogy(), input, other)


@public
def safe_xlog1py(input: Tensor | float, other: Tensor | float) -> Tensor:
    """``input * safe_log1p(other)``, and 0 where ``input`` is 0.

    ``torch.special.xlog1py`` is -inf where ``other`` is -1, and has a NaN gradient there even if
    ``input`` is 0.

    >>> x, y = torch.tensor([0.0, 1.0]), torch.tensor([-1.0, -1.0], requires_grad=True)
    >>> torch.autograd.grad(torch.special.xlog1py(x, y).sum(), y)
    (tensor([nan, inf]),)
    >>> torch.autograd.grad(so.safe_xlog1py(x, y).sum(), y)
    (tensor([0., 0.]),)

    Args:
        input: The weights.
        other: The numbers to add to 1.

    Edges:
        Where ``other`` is at or below -1, its gradient is 0, and that of ``input`` is
        ``safe_log1p(-1)``. Where ``input`` is 0 the value is 0, unless ``other`` is NaN.
    """
    return run(SafeXlog1py(), input, other)
