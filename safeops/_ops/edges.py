"""Bases for one-argument operators whose domain ends somewhere."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._engine.dtypes import SMALLEST
from .._engine.elementwise import Elementwise
from .._engine.quick import gated, number


def log_of_smallest(dtype: torch.dtype) -> float:
    return math.log(SMALLEST[dtype])


def gap_below_one(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


class Bounded(Elementwise):
    """The gradient is 0 on and past the edges."""

    def margin(self, x: Tensor) -> Tensor:
        """Positive inside the domain, 0 on an edge and negative past it."""
        return x

    def quick_margin(self, x: Tensor) -> Tensor:
        return self.margin(x)

    def flat(self, wrt: int, x: Tensor) -> Tensor:
        return self.margin(x) <= 0

    def outside(self, x: Tensor) -> Tensor:
        return self.margin(x) < 0

    def quick_gradient(self, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return gated(self.quick_margin(x), self.gradient(wrt, grad, x))


class WithinOne(Bounded):
    """The domain runs from -1 to 1."""

    def margin(self, x: Tensor) -> Tensor:
        # 1 - x**2 cancels near ±1.
        return (1 - x) * (1 + x)

    def quick_margin(self, x: Tensor) -> Tensor:
        one = number(1, x)
        return (one - x).mul_(one + x)


class LogarithmicPole(Bounded):
    """On and past the edge the value is `fill`, or else that of the nearest input inside."""

    fill: float | None

    def nearest_value(self, dtype: torch.dtype) -> float:
        return log_of_smallest(dtype)

    def inside(self, x: Tensor) -> Tensor:
        """The value inside the domain."""
        raise NotImplementedError

    def quick_inside(self, x: Tensor) -> Tensor:
        return self.inside(x)

    def value(self, x: Tensor) -> Tensor:
        return torch.where(self.pole(x), self.nearest_value(self.input_dtypes[0]), self.inside(x))

    def pole(self, x: Tensor) -> Tensor:
        return self.margin(x) <= 0

    def outside(self, x: Tensor) -> Tensor:
        return self.pole(x)

    def quick_value(self, x: Tensor) -> Tensor:
        fill = self.nearest_value(self.input_dtypes[0]) if self.fill is None else self.fill
        return gated(self.quick_margin(x), self.quick_inside(x), fill)
