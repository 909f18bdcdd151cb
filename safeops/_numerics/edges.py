"""Bases for one-argument operators whose domain ends somewhere."""

import math

import torch
from torch import Tensor

from .._engine import SMALLEST, Call, Elementwise


def log_of_smallest(dtype: torch.dtype) -> float:
    return math.log(SMALLEST[dtype])


def gap_below_one(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def margin_to_one(x: Tensor) -> Tensor:
    """1 - x**2, which as written would cancel near ±1."""
    return (1 - x) * (1 + x)


class Bounded(Elementwise):
    """The gradient is 0 on and past the edges."""

    def margin(self, x: Tensor) -> Tensor:
        """Positive inside the domain, 0 on an edge and negative past it."""
        return x

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor) -> Tensor:
        return self.margin(x) <= 0

    def outside_domain(self, call: Call, x: Tensor) -> Tensor:
        return self.margin(x) < 0


class LogarithmicPole(Bounded):
    """On and past the edge the value is `fill`, or else that of the nearest input inside."""

    fill: float | None

    def nearest_value(self, dtype: torch.dtype) -> float:
        return log_of_smallest(dtype)

    def inside(self, x: Tensor) -> Tensor:
        """The value inside the domain."""
        raise NotImplementedError

    def value(self, call: Call, x: Tensor) -> Tensor:
        return self.extended(x, call.input_dtypes[0])

    def extended(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """The value everywhere, for an x that came as `dtype`."""
        return torch.where(self.margin(x) <= 0, self.nearest_value(dtype), self.inside(x))

    def pole(self, call: Call, x: Tensor) -> Tensor:
        return self.margin(x) <= 0

    outside_domain = pole
