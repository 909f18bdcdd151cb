"""The rotation whose axes two vectors give, by Gram and Schmidt."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._engine import Call, WithStatistics, cast, check, compat, public, run
from .._engine.arithmetic import is_infinite
from .._numerics import shape_checks
from .._numerics.components import (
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
from .._numerics.lengths import Pair
from .._numerics.rotations import InSpace


class Frame(NamedTuple):
    """The columns, and the lengths of x1 and of x1 × x2, and x1 · x2, each over a power of two."""

    first: Vector
    second: Vector
    third: Vector
    length: Tensor
    area: Tensor
    overlap: Tensor

    @classmethod
    def of(cls, x1: Vector, normal: Vector, overlap: Tensor) -> Self:
        length, area = dot(x1, x1).sqrt(), dot(normal, normal).sqrt()
        first, third = [x / length for x in x1], [x / area for x in normal]
        return cls(first, cross(third, first), third, length, area, overlap)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        # Adding this gives the first column x2's NaN, and its batch axes.
        zero = cast(self.area - self.area, dtype)
        rows = zip(self.first, self.second, self.third, strict=True)
        return as_matrix([cast(x, dtype) + zero for row in rows for x in row])

    def roll(self, grad: Vector) -> Tensor:
        """The slope of a turn about the first column, over `area`."""
        return (dot(grad[1::3], self.third) - dot(grad[2::3], self.second)) / self.area

    def tilt(self, grad: Vector) -> list[Tensor]:
        """The gradient of x1, but for the roll that it causes."""
        pitch = dot(grad[0::3], self.third) - dot(grad[2::3], self.first)
        yaw = dot(grad[0::3], self.second) - dot(grad[1::3], self.first)
        return combined([yaw / self.length, pitch / self.length], self.second, self.third)


class Basis(NamedTuple):
    frame: Frame
    #: The powers of two that were taken out of x1, x2 and the area.
    x1_exponent: Tensor
    x2_exponent: Tensor
    area_exponent: Tensor
    #: 1, or 0 where a constant stands in for that input.
    uses_x1: Tensor
    uses_x2: Tensor


class RotationFromVectors(WithStatistics[Pair, Basis], InSpace):
    Operands = Pair
    arguments = ("x1", "x2")
    reduces = False

    def needs_float64(self) -> bool:
        # The cross product of nearly parallel vectors cancels.
        return True

    def statistics(self, call: Call, pair: Pair) -> Basis:
        (a, a_is_infinite), (b, b_is_infinite) = (_direction(call.widen(x)) for x in pair)
        is_zero = peak(a) == 0
        a, a_exponent = _in_range(call, chosen(is_zero, [1, 0, 0], a))
        b, b_exponent = _in_range(call, b)
        normal = cross(a, b) if call.can_widen else _exact_cross(a, b)

        is_parallel = peak(normal) == 0
        # The y axis stands in for x2, or the z axis if x1 lies nearest to the former.
        x, y, z = a
        takes_z = y.abs() > peak([x, z])
        other = chosen(takes_z, [y, -x, 0, z], [-z, 0, x, y])
        *normal, overlap = chosen(is_parallel, other, [*normal, dot(a, b)])
        normal, area_exponent = _in_range(call, normal)

        uses_x1 = cast(~(is_zero | a_is_infinite), call.compute_dtype)
        uses_x2 = cast(~(is_parallel | b_is_infinite), call.compute_dtype)
        frame = Frame.of(a, normal, overlap)
        return Basis(frame, a_exponent, b_exponent, area_exponent, uses_x1, uses_x2)

    def value(self, call: Call, pair: Pair, stats: Basis) -> Tensor:
        return stats.frame.matrix(call.compute_dtype)

    def gradient(self, call: Call, wrt: int, grad: Tensor, pair: Pair, stats: Basis) -> Tensor:
        frame, (elements, exponent) = stats.frame, _in_range(call, components(call.widen(grad)))
        roll = frame.roll(elements) * (frame.length if wrt else -frame.overlap / frame.length)
        if wrt:
            own, area = stats.x2_exponent, stats.area_exponent
            row = as_row(times(frame.third, roll))
        else:
            # Only the roll is over the area, so the two parts meet halfway.
            own, area = stats.x1_exponent, (stats.area_exponent * 0.5).floor()
            weights = area.exp2(), roll * (area - stats.area_exponent).exp2()
            row = as_row(combined(weights, frame.tilt(elements), frame.third))
        return row if call.can_widen else restored(row, exponent - own - area)

    def zero_gradient_where(self, call: Call, wrt: int, pair: Pair, stats: Basis) -> Tensor:
        return (stats.uses_x2 if wrt else stats.uses_x1) == 0

    def outside_domain(self, call: Call, pair: Pair, stats: Basis) -> Tensor:
        """One element for each rotation."""
        is_first = torch.arange(9, device=pair.x1.device).view(3, 3) == 0
        return is_first & (stats.uses_x1 * stats.uses_x2 == 0)


def _direction(x: Tensor) -> tuple[list[Tensor], Tensor]:
    """Finite components, of which the infinite ones were equally large, and whether any was."""
    vector = components(x)
    unbounded = is_infinite(peak(vector))
    limit = [torch.where(is_infinite(part), part.sign(), 0) for part in vector]
    return chosen(unbounded, limit, vector), unbounded


def _in_range(call: Call, vector: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """`near_one`, which widened numbers can do without."""
    return (vector, torch.zeros_like(vector[0])) if call.can_widen else near_one(vector)


def _exact_cross(a: Vector, b: Vector) -> list[Tensor]:
    """With what rounding takes from each product, by Dekker's method."""
    splitter = 2.0 ** math.ceil((1 - math.log2(torch.finfo(a[0].dtype).eps)) / 2) + 1

    def lost(x: Tensor, y: Tensor) -> Tensor:
        x, y = compat.detach(x), compat.detach(y)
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
