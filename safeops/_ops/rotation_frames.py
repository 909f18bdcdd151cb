"""The rotation whose axes two vectors give, by Gram and Schmidt."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import is_infinite
from .._engine.call import Call
from .._engine.compat import detach
from .._engine.dtypes import cast, has_headroom, widen
from .._engine.entry import run
from .._engine.public import public
from .._numerics import shape_checks
from .._numerics.components import (
    InSpace,
    Vector,
    as_matrix,
    as_row,
    chosen,
    combined,
    components,
    cross,
    dot,
    near_one,
    peak,
    times,
)
from .._numerics.exponents import restored


class Frame(NamedTuple):
    """The columns, and the lengths of x1 and of x1 × x2, and x1 · x2, each over a power of two."""

    first: Vector
    second: Vector
    third: Vector
    length: Tensor
    area: Tensor
    overlap: Tensor

    @classmethod
    def of(cls, x1: Vector, normal: Vector, overlap: Tensor) -> Frame:
        length, area = dot(x1, x1).sqrt(), dot(normal, normal).sqrt()
        first, third = [x / length for x in x1], [x / area for x in normal]
        return cls(first, cross(third, first), third, length, area, overlap)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        # A NaN in x2 spoils the first column too, and its batch axes reach that.
        zero = cast(self.area - self.area, dtype)
        return as_matrix(
            [cast(x, dtype) + zero for row in zip(*self[:3], strict=True) for x in row]
        )

    def roll(self, grad: Vector) -> Tensor:
        """The slope of a turn about the first column, over `area`."""
        return (dot(grad[1::3], self.third) - dot(grad[2::3], self.second)) / self.area

    def tilt(self, grad: Vector) -> list[Tensor]:
        """The gradient of x1, but for the roll that it causes."""
        pitch = dot(grad[0::3], self.third) - dot(grad[2::3], self.first)
        yaw = dot(grad[0::3], self.second) - dot(grad[1::3], self.first)
        return combined([yaw / self.length, pitch / self.length], self.second, self.third)


class RotationFromVectors(InSpace):
    """The statistics: a `Frame`; the exponents of x1, x2 and the area; and each input's weight,
    which is 0 where a constant stands in for it.
    """

    arguments = ("x1", "x2")
    reduces = False

    def needs_headroom(self) -> bool:
        # The cross product of nearly parallel vectors cancels.
        return True

    def statistics(self, call: Call, x1: Tensor, x2: Tensor) -> tuple[Tensor, ...]:
        is_wide = has_headroom(x1)
        (a, a_is_infinite), (b, b_is_infinite) = _direction(x1), _direction(x2)
        is_zero = peak(a) == 0
        a, a_exponent = _in_range([torch.where(is_zero, 1, a[0]), *a[1:]], is_wide)
        b, b_exponent = _in_range(b, is_wide)
        normal = cross(a, b) if is_wide else _exact_cross(a, b)

        is_parallel = peak(normal) == 0
        # The y axis stands in for x2, or the z axis if x1 lies nearest to the former.
        x, y, z = a
        takes_z = y.abs() > peak([x, z])
        other = chosen(takes_z, [y, -x, 0, z], [-z, 0, x, y])
        *normal, overlap = chosen(is_parallel, other, [*normal, dot(a, b)])
        normal, area_exponent = _in_range(normal, is_wide)

        frame = Frame.of(a, normal, overlap)
        stands_in = is_zero | a_is_infinite, is_parallel | b_is_infinite
        weights = [cast(~flags, x1.dtype) for flags in stands_in]
        columns = *frame.first, *frame.second, *frame.third
        return *columns, *frame[3:], a_exponent, b_exponent, area_exponent, *weights

    def value(self, call: Call, x1: Tensor, *rest: Tensor) -> Tensor:
        return _frame(rest[1:]).matrix(x1.dtype)

    def gradient(self, call: Call, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
        frame, exponents = _frame(operands[2:]), operands[-5:-2]
        is_wide = has_headroom(grad)
        elements, exponent = _in_range(components(widen(grad)), is_wide)
        roll = frame.roll(elements) * (frame.length if wrt else -frame.overlap / frame.length)
        if wrt:
            result, area_exponent = times(frame.third, roll), exponents[2]
        else:
            # Only the roll is over the area, so the two parts meet halfway.
            area_exponent = (exponents[2] * 0.5).floor()
            weights = area_exponent.exp2(), roll * (area_exponent - exponents[2]).exp2()
            result = combined(weights, frame.tilt(elements), frame.third)
        row = as_row(result)
        return row if is_wide else restored(row, exponent - exponents[wrt] - area_exponent)

    def flat(self, call: Call, wrt: int, *operands: Tensor) -> Tensor:
        return operands[wrt - 2] == 0

    def outside(self, call: Call, *operands: Tensor) -> Tensor:
        """One element for each rotation."""
        is_first = torch.arange(9, device=operands[0].device).view(3, 3) == 0
        return is_first & (operands[-2] * operands[-1] == 0)


def _frame(statistics: Vector) -> Frame:
    return Frame(statistics[0:3], statistics[3:6], statistics[6:9], *statistics[9:12])


def _direction(x: Tensor) -> tuple[list[Tensor], Tensor]:
    """Finite components, of which the infinite ones were equally large, and whether any was."""
    vector = components(widen(x))
    unbounded = is_infinite(peak(vector))
    limit = [torch.where(is_infinite(part), part.sign(), 0) for part in vector]
    return chosen(unbounded, limit, vector), unbounded


def _in_range(vector: list[Tensor], is_wide: bool) -> tuple[list[Tensor], Tensor]:
    """`near_one`, which widened numbers can do without."""
    return (vector, torch.zeros_like(vector[0])) if is_wide else near_one(vector)


def _exact_cross(a: Vector, b: Vector) -> list[Tensor]:
    """With what rounding takes from each product, by Dekker's method."""
    splitter = 2.0 ** math.ceil((1 - math.log2(torch.finfo(a[0].dtype).eps)) / 2) + 1

    def lost(x: Tensor, y: Tensor) -> Tensor:
        x, y = detach(x), detach(y)
        x_high, y_high = (v * splitter - (v * splitter - v) for v in (x, y))
        x_low, y_low = x - x_high, y - y_high
        return (x_high * y_high - x * y) + x_high * y_low + x_low * y_high + x_low * y_low

    errors = [lost(a[i], b[j]) - lost(a[j], b[i]) for i, j in ((1, 2), (2, 0), (0, 1))]
    return [x + error for x, error in zip(cross(a, b), errors, strict=True)]


@public
def rotation_from_vectors(x1: Tensor, x2: Tensor) -> Tensor:
    """The rotation whose first column lies along ``x1``, and whose second points toward ``x2``.

    This is the 6D form that a network predicts a rotation in. Written with ``F.normalize``, it
    gives no rotation for a zero, short or parallel vector. This one always does.

    >>> x1, x2 = torch.tensor([2.0, 0.0, 0.0]), torch.tensor([3.0, 0.0, 0.0])
    >>> first = torch.nn.functional.normalize(x1, dim=0)
    >>> torch.nn.functional.normalize(x2 - first * (first @ x2), dim=0)
    tensor([0., 0., 0.])
    >>> so.rotation_from_vectors(x1, x2)[:, 1]
    tensor([0., 1., 0.])

    Args:
        x1: Vectors of shape ``(..., 3)``.
        x2: The same. The leading axes broadcast.

    Returns:
        Matrices of shape ``(..., 3, 3)``.

    Edges:
        A zero ``x1`` counts as (1, 0, 0). A zero or parallel ``x2`` counts as (0, 1, 0), or as
        (0, 0, 1) if ``x1`` lies nearest to the y axis. Each then has gradient 0, so start a head's
        bias at the identity; :func:`watch` reports them. The infinite elements of a vector count
        as equally large.
    """
    name = "rotation_from_vectors"
    shape_checks.vector_in_space(name, "x1", x1)
    shape_checks.vector_in_space(name, "x2", x2)
    check.broadcastable(name, ("x1", "x2"), (x1, x2))
    return run(RotationFromVectors(), x1.unsqueeze(-2), x2.unsqueeze(-2), dims=(-2, -1))
