"""Division."""

from __future__ import annotations

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import product
from .._engine.call import run
from .._engine.dtypes import SMALLEST_NORMAL
from .._engine.elementwise import Elementwise
from .._engine.quick import distrust_below, gated, lowest, where_positive


def distrust_underflow(result: Tensor, factor: Tensor, margin: int = 1) -> Tensor:
    """For shortcuts: NaN where `result` has lost digits, unless a `factor` of 0 makes it exact."""
    size, limit = result.abs(), SMALLEST_NORMAL[result.dtype] * margin
    if lowest(size) >= limit:
        return result
    return distrust_below(result, size.sub_(factor.sign().abs_().sub_(1)), limit)


def quick_quotient(a: Tensor, b: Tensor) -> Tensor:
    """For shortcuts: `a / b`, and NaN where that underflows before `grad` meets it."""
    return distrust_underflow(a / b, a)


class Quotient(Elementwise):
    """The last input is the denominator."""

    fill: float
    min_abs: float | None

    def divisor(self, b: Tensor) -> Tensor:
        if self.min_abs is None:
            return b
        held = torch.where(b < 0, -self.min_abs, torch.ones_like(b) * self.min_abs)
        return torch.where(b.abs() < self.min_abs, held, b)

    def pole(self, *inputs: Tensor) -> Tensor | None:
        return inputs[-1] == 0 if self.min_abs is None else None

    def flat(self, wrt: int, *inputs: Tensor) -> Tensor | None:
        return self.outside(*inputs) if wrt == len(inputs) - 1 else self.pole(*inputs)

    def outside(self, *inputs: Tensor) -> Tensor:
        return inputs[-1] == 0 if self.min_abs is None else inputs[-1].abs() < self.min_abs


class SafeDiv(Quotient):
    arguments = ("input", "other")

    def value(self, a: Tensor, b: Tensor) -> Tensor:
        return a / self.divisor(b)

    def gradient(self, wrt: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if wrt == 0:
            return grad / self.divisor(b)
        return product(-grad, a, over=(b, b))

    def quick_value(self, a: Tensor, b: Tensor) -> Tensor | None:
        if self.min_abs is not None:
            return None
        (gate,) = self.quick_shared(a, b)
        if gate is not None:
            return where_positive(gate, a / b, self.fill)
        self.remember(gate)
        return a / b

    def quick_shared(self, a: Tensor, b: Tensor) -> tuple[Tensor | None]:
        size = b.abs()
        return (None if lowest(size) > 0 else size,)

    def quick_gradient(
        self, wrt: int, grad: Tensor, a: Tensor, b: Tensor, gate: Tensor | None
    ) -> Tensor | None:
        if self.min_abs is not None:
            return None
        result = distrust_underflow((a / b).div_(b), a).mul_(grad).neg_() if wrt else grad / b
        return result if gate is None else where_positive(gate, result)


class SafeReciprocal(Quotient):
    counterpart = "reciprocal"

    def value(self, x: Tensor) -> Tensor:
        return self.divisor(x).reciprocal()

    def gradient(self, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return -grad / x / x

    def quick_value(self, x: Tensor) -> Tensor | None:
        return gated(x.abs(), x.reciprocal(), self.fill) if self.min_abs is None else None

    def quick_gradient(self, wrt: int, grad: Tensor, x: Tensor) -> Tensor | None:
        return gated(x.abs(), (grad / x).div_(x).neg_()) if self.min_abs is None else None


def safe_div(
    input: Tensor | float,
    other: Tensor | float,
    *,
    fill: float = 0.0,
    min_abs: float | None = None,
) -> Tensor:
    """``input / other``, and ``fill`` where ``other`` is 0.

    A division by 0 gives inf or NaN, and a NaN gradient even where the result is never used.
    torch's gradient for ``other`` also overflows long before the true one does.

    >>> a, b = torch.tensor([1.0, 0.0, 1.0]), torch.tensor([4.0, 0.0, 0.0])
    >>> a / b
    tensor([0.2500,    nan,    inf])
    >>> so.safe_div(a, b)
    tensor([0.2500, 0.0000, 0.0000])

    Args:
        input: The numerator.
        other: The denominator.
        fill: The result where ``other`` is 0, whatever the numerator.
        min_abs: Divides by ``±min_abs`` (``+min_abs`` at 0) where ``other`` is smaller than
            that, which bounds the value near the pole. ``fill`` then has no use.

    Edges:
        Where the result is ``fill``, both gradients are 0. Where ``min_abs`` takes the place of
        ``other``, the gradient of ``other`` is 0.
    """
    fill = check.number("safe_div", "fill", fill)
    min_abs = check.optional_number("safe_div", "min_abs", min_abs, above=0)
    return run(SafeDiv(fill, min_abs), input, other)


def safe_reciprocal(input: Tensor, *, fill: float = 0.0, min_abs: float | None = None) -> Tensor:
    """``1 / input``, and ``fill`` at 0.

    ``torch.reciprocal`` is inf at 0, as for the degree of a node with no neighbours, and its
    gradient there is NaN even if the result is never used.

    >>> degree = torch.tensor([4.0, 0.0])
    >>> torch.reciprocal(degree)
    tensor([0.2500,    inf])
    >>> so.safe_reciprocal(degree)
    tensor([0.2500, 0.0000])

    Args:
        input: The denominator.
        fill: The result at 0.
        min_abs: Divides by ``±min_abs`` (``+min_abs`` at 0) where ``input`` is smaller than
            that, which bounds the value near the pole. ``fill`` then has no use.

    Edges:
        The gradient is 0 where the result is ``fill``, and where ``min_abs`` takes the place of
        ``input``.
    """
    fill = check.number("safe_reciprocal", "fill", fill)
    min_abs = check.optional_number("safe_reciprocal", "min_abs", min_abs, above=0)
    return run(SafeReciprocal(fill, min_abs), input)
