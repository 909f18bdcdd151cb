"""Division."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from .._engine import check
from .._engine.call import Call
from .._engine.definition import Elementwise
from .._engine.entry import run
from .._engine.public import public
from .._numerics.product import product


class SafeDiv(Elementwise):
    """The last input is the denominator."""

    arguments: ClassVar[tuple[str, ...]] = ("input", "other")

    fill: float
    min_abs: float | None

    def divisor(self, b: Tensor) -> Tensor:
        if self.min_abs is None:
            return b
        held = torch.where(b < 0, -self.min_abs, torch.ones_like(b) * self.min_abs)
        return torch.where(b.abs() < self.min_abs, held, b)

    def value(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        return a / self.divisor(b)

    def gradient(self, call: Call, wrt: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if wrt == 0:
            return grad / self.divisor(b)
        return product(-grad, a, over=(b, b))

    def pole(self, call: Call, *inputs: Tensor) -> Tensor | None:
        return inputs[-1] == 0 if self.min_abs is None else None

    def flat(self, call: Call, wrt: int, *inputs: Tensor) -> Tensor | None:
        return self.outside(call, *inputs) if wrt == len(inputs) - 1 else self.pole(call, *inputs)

    def outside(self, call: Call, *inputs: Tensor) -> Tensor:
        return inputs[-1] == 0 if self.min_abs is None else inputs[-1].abs() < self.min_abs


class SafeReciprocal(SafeDiv):
    arguments = ("input",)
    counterpart = "reciprocal"

    def value(self, call: Call, *inputs: Tensor) -> Tensor:
        return self.divisor(inputs[0]).reciprocal()

    def gradient(self, call: Call, wrt: int, grad: Tensor, *inputs: Tensor) -> Tensor:
        return -grad / inputs[0] / inputs[0]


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
    return run(SafeDiv(fill, min_abs), input, other)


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
    return run(SafeReciprocal(fill, min_abs), input)
