"""Short vectors as lists of their components, so that a formula on them is elementwise.

A kernel then has one loop, over the batch. Each component keeps the two last axes, of size 1.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine.compat import detach
from .exponents import exponent_of

Vector = Sequence[Tensor] | Tensor
#: For each component of a cross product, the two that make it.
AXES = (1, 2), (2, 0), (0, 1)


def components(x: Tensor) -> list[Tensor]:
    """Row by row."""
    return [part for row in x.split(1, -2) for part in row.split(1, -1)]


def as_row(vector: Vector) -> Tensor:
    return torch.cat(list(vector), -1)


def as_matrix(elements: Vector) -> Tensor:
    return torch.cat([as_row(elements[start : start + 3]) for start in (0, 3, 6)], -2)


def dot(a: Vector, b: Vector) -> Tensor:
    total = a[0] * b[0]
    for x, y in zip(a[1:], b[1:], strict=True):
        total = torch.addcmul(total, x, y)
    return total


def cross(a: Vector, b: Vector) -> list[Tensor]:
    return [a[i] * b[j] - a[j] * b[i] for i, j in AXES]


def times(vector: Vector, factor: Tensor | float) -> list[Tensor]:
    return [x * factor for x in vector]


def combined(weights: Vector, *vectors: Vector) -> list[Tensor]:
    """The sum of the vectors, each times its weight."""
    return [dot(weights, parts) for parts in zip(*vectors, strict=True)]


def chosen(condition: Tensor, if_true: Sequence[Any], if_false: Sequence[Any]) -> list[Tensor]:
    return [torch.where(condition, x, y) for x, y in zip(if_true, if_false, strict=True)]


def peak(vector: Vector) -> Tensor:
    """The largest magnitude, with no derivative."""
    return functools.reduce(torch.maximum, [detach(x).abs() for x in vector])


def near_one(vector: Vector) -> tuple[list[Tensor], Tensor]:
    """(y, e) with vector = y * 2**e, as `exponents.normalised` gives them."""
    exponent = exponent_of(peak(vector))
    return times(vector, (-exponent).exp2()), exponent
