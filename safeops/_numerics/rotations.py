"""The bases of the rotation operators. They refuse a reflection, whose quaternion could be any."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from .._engine import Call, Splittable, check
from .._engine.arithmetic import any_of
from .._engine.fusion.hints import HINTS, Hints
from .._engine.trees import as_tuple
from .components import components, cross, dot, peak
from .lengths import Pair

# How far a product of two rows may be from 0 or 1. A few products in bfloat16 stay within this.
_ORTHOGONAL_WITHIN = 1 / 16


def is_reflection(matrix: Tensor) -> Tensor:
    """Whether each 3 × 3 matrix is orthogonal up to rounding, with determinant -1."""
    elements = components(matrix.float())
    rows = elements[:3], elements[3:6], elements[6:]
    errors = [dot(row, row) - 1 for row in rows]
    errors += [dot(*pair) for pair in itertools.combinations(rows, 2)]
    return (peak(errors) < _ORTHOGONAL_WITHIN) & (dot(rows[0], cross(*rows[1:])) < 0)


def _message(name: str) -> str:
    return (
        f"{name} must be a rotation, got a reflection (determinant -1). Negate one of its axes if "
        "it has the other handedness, or pass it through so.nearest_rotation."
    )


def refuse_reflection(function: str, name: str, matrix: Tensor) -> None:
    """Raises where values can be read. Elsewhere `OnRotations` asserts."""
    if not check.can_read(matrix):
        return
    matrix = matrix.detach().float()
    elements = components(matrix)
    # The determinant alone clears a batch of rotations, in a few ops.
    suspects = dot(elements[:3], cross(elements[3:6], elements[6:]))[..., 0, 0] < 0
    if suspects.any() and is_reflection(matrix[suspects]).any():
        raise ValueError(f"{function}: {_message(name)}")


class InSpace(Splittable):
    """Works on 3 × 3 matrices and on vectors, which come and go as rows of shape (..., 1, 3)."""

    def infinite_where(self, call: Call, value: Tensor, *args: Any) -> Tensor:
        return value.new_zeros((), dtype=torch.bool)

    def max_incoming(self, call: Call, wrt: int, size: Tensor, *operands: Any) -> Tensor:
        return functools.reduce(torch.maximum, components(size))

    def split_axes(self, call: Call, x: Tensor | Pair) -> list[int]:
        return list(range(-(x.x1 if isinstance(x, Pair) else x).ndim, -2))


HINTS[InSpace] = Hints(fixed_sizes=(3, 3))


class OnRotations(InSpace):
    """Its inputs are rotation matrices."""

    def validate(self, call: Call, matrices: Tensor | Pair) -> list[tuple[Tensor, str]]:
        # One assertion for all, since each costs a GPU several launches.
        name = "each argument" if isinstance(matrices, Pair) else "input"
        return [(any_of(map(is_reflection, as_tuple(matrices))), _message(name))]
