"""The distance between two rotations."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine import Call, WithStatistics, check, public, run
from .._engine.arithmetic import detach_where, one_if_zero
from .._numerics import quaternions, shape_checks
from .._numerics.components import Vector, dot, near_one, peak, times
from .._numerics.elementary import atan2, root
from .._numerics.exponents import exponent_of
from .._numerics.lengths import Pair
from .._numerics.quaternions import Nearest
from .._numerics.rotations import OnRotations, refuse_reflection


class Turn(NamedTuple):
    """From the rotation x1 to x2."""

    x1: Nearest
    x2: Nearest
    #: Of the result, by a turn of x2 about its own axes. For x1 it is minus this.
    slope: Vector
    result: Tensor
    #: Of half the angle.
    cosine: Tensor


class RotationAngle(WithStatistics[Pair, Turn], OnRotations):
    arguments = ("x1", "x2")
    Operands = Pair

    squared: bool

    def statistics(self, call: Call, pair: Pair) -> Turn:
        x1, x2 = map(quaternions.nearest_quaternion, pair)
        cosine, vector = quaternions.relative(x1.quaternion, x2.quaternion)
        slope, result = (_square if self.squared else _angle)(cosine, vector)
        return Turn(x1, x2, slope, result, cosine)

    def value(self, call: Call, pair: Pair, turn: Turn) -> Tensor:
        result = detach_where(turn.result, self.zero_gradient_where(call, 0, pair, turn))
        return result.clamp_max(math.pi**2 if self.squared else math.pi)

    def gradient(self, call: Call, wrt: int, grad: Tensor, pair: Pair, turn: Turn) -> Tensor:
        unit = exponent_of(peak([grad])).exp2()
        torque = times(turn.slope, grad / unit if wrt else -(grad / unit))
        matrix, nearest = (pair.x2, turn.x2) if wrt else (pair.x1, turn.x1)
        return quaternions.pull_to_matrix(torque, matrix, nearest) * unit

    def zero_gradient_where(self, call: Call, wrt: int, pair: Pair, turn: Turn) -> Tensor:
        # Within one unit in the last place of π, rounding would choose the side.
        at_half_turn = turn.cosine <= torch.finfo(turn.cosine.dtype).eps
        return at_half_turn if self.squared else at_half_turn | (turn.result == 0)


def _angle(cosine: Tensor, vector: Vector) -> tuple[Vector, Tensor]:
    vector, exponent = near_one(vector)
    length = root(dot(vector, vector))
    return times(vector, one_if_zero(length).reciprocal()), 2 * atan2(
        length * exponent.exp2(), cosine
    )


def _square(cosine: Tensor, vector: Vector) -> tuple[Vector, Tensor]:
    """Takes no root next to 0, which would cost the second derivative."""
    tangent = times(vector, (1 + cosine).reciprocal())
    square = dot(tangent, tangent)
    rotvec = times(tangent, 4 * (1 - square * quaternions.atan_remainder(square)))
    return times(rotvec, 2), dot(rotvec, rotvec)


@public
def rotation_angle(x1: Tensor, x2: Tensor, *, squared: bool = False) -> Tensor:
    """The angle of the rotation that takes ``x1`` to ``x2``, in [0, π]: their geodesic distance.

    ``acos((trace(x1.mT @ x2) - 1) / 2)`` has an infinite slope at a perfect fit, is NaN if
    rounding takes the cosine past 1, and in float32 can't tell an angle of 3e-4 from 0.

    >>> r = so.rotvec_to_matrix(torch.tensor([0.0, 0.0, 1e-6]))
    >>> ((r.trace() - 1) / 2).acos()
    tensor(0.)
    >>> so.rotation_angle(r, torch.eye(3))
    tensor(1.0000e-06)

    Args:
        x1: Matrices of shape ``(..., 3, 3)`` that are rotations up to rounding.
        x2: The same. The leading axes broadcast.
        squared: Whether to return the angle's square, which is smooth at 0.

    Returns:
        A tensor of shape ``(...)``.

    Edges:
        Equal matrices give exactly 0. First and second derivatives are those of the nearest
        rotations' angle. The gradient is 0 at 0, and within rounding of π; with ``squared``, second
        derivatives at 0 are the true ones. A reflection is refused. A matrix that holds a NaN or
        inf gives NaN.
    """
    name = "rotation_angle"
    for argument, matrix in (("x1", x1), ("x2", x2)):
        shape_checks.rotation(name, argument, matrix)
        refuse_reflection(name, argument, matrix)
    return run(RotationAngle(squared=check.flag(name, "squared", squared)), x1, x2, dims=(-2, -1))
