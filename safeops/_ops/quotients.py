"""Division."""

from __future__ import annotations

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import product
from .._engine.call import run
from .._engine.elementwise import Elementwise
from .._engine.quick import where_positive


class SafeDiv(Elementwise):
    arguments = ("input", "other")

    fill: float
    min_abs: float | None

    def divisor(self, b: Tensor) -> Tensor:
        if self.min_abs is None:
            return b
        return torch.where(b < 0, b.clamp_max(-self.min_abs), b.clamp_min(self.min_abs))

    def value(self, a: Tensor, b: Tensor) -> Tensor:
        return a / self.divisor(b)

    def gradient(self, wrt: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if wrt == 0:
            return grad / self.divisor(b)
        return product(-grad, a, over=(b, b))

    def pole(self, a: Tensor, b: Tensor) -> Tensor | None:
        return b == 0 if self.min_abs is None else None

    def flat(self, wrt: int, a: Tensor, b: Tensor) -> Tensor | None:
        return self.outside(a, b) if wrt == 1 else self.pole(a, b)

    def outside(self, a: Tensor, b: Tensor) -> Tensor:
        return b == 0 if self.min_abs is None else b.abs() < self.min_abs

    def quick_value(self, a: Tensor, b: Tensor) -> Tensor | None:
        return where_positive(b.abs(), a / b, self.fill) if self.min_abs is None else None

    def quick_gradient(self, wrt: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
        if self.min_abs is not None:
            return None
        return where_positive(b.abs(), self.gradient(wrt, grad, a, b).to(dtype=b.dtype))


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
