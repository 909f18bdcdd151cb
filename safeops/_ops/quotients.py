"""Division."""

import torch
from torch import Tensor

from .._engine import Call, Elementwise, check, public, run
from .._numerics.product import product


class Quotient(Elementwise):
    fill: float
    min_abs: float | None

    def divisor(self, b: Tensor) -> Tensor:
        if self.min_abs is None:
            return b
        held = torch.where(b < 0, -self.min_abs, torch.ones_like(b) * self.min_abs)
        return torch.where(b.abs() < self.min_abs, held, b)

    def is_zero(self, b: Tensor) -> Tensor | None:
        return b == 0 if self.min_abs is None else None

    def is_too_small(self, b: Tensor) -> Tensor:
        return b == 0 if self.min_abs is None else b.abs() < self.min_abs


class SafeDiv(Quotient):
    arguments = ("input", "other")

    def value(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        return a / self.divisor(b)

    def gradient(self, call: Call, wrt: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return product(call, -grad, a, over=(b, b)) if wrt else grad / self.divisor(b)

    def pole(self, call: Call, a: Tensor, b: Tensor) -> Tensor | None:
        return self.is_zero(b)

    def zero_gradient_where(self, call: Call, wrt: int, a: Tensor, b: Tensor) -> Tensor | None:
        return self.is_too_small(b) if wrt else self.is_zero(b)

    def outside_domain(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        return self.is_too_small(b)


class SafeReciprocal(Quotient):
    autocast_like = "reciprocal"

    def value(self, call: Call, x: Tensor) -> Tensor:
        return self.divisor(x).reciprocal()

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return -grad / x / x

    def pole(self, call: Call, x: Tensor) -> Tensor | None:
        return self.is_zero(x)

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor) -> Tensor:
        return self.is_too_small(x)

    def outside_domain(self, call: Call, x: Tensor) -> Tensor:
        return self.is_too_small(x)


@public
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
    return run(SafeDiv(fill=fill, min_abs=min_abs), input, other)


@public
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
    return run(SafeReciprocal(fill=fill, min_abs=min_abs), input)
