"""The distance between two rotations."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._engine import check
from .._engine.call import Call
from .._engine.entry import run
from .._engine.public import public
from .._numerics import quaternions, shape_checks
from .._numerics.components import (
    InSpace,
    Vector,
    as_matrix,
    components,
    dot,
    near_one,
    peak,
    times,
)
from .._numerics.elementary import atan2, root
from .._numerics.exponents import exponent_of
from .._numerics.lengths import nonzero


class RotationAngle(InSpace):
    """The statistics: each input's quaternion and eigenvalue; the result's slope by a turn of x2
    about its own axes, which is minus that for x1; the result; and the cosine of half the angle.
    """

    arguments = ("x1", "x2")

    squared: bool

    def statistics(self, call: Call, *pair: Tensor) -> tuple[Tensor, ...]:
        return self.measure(
            *(quaternions.nearest_quaternion(components(quaternions.bounded(x))) for x in pair)
        )

    def measure(self, *nearest: tuple[Vector, Tensor]) -> tuple[Tensor, ...]:
        (a, first), (b, second) = nearest
        cosine, vector = quaternions.relative(a, b)
        slope, result = (_square if self.squared else _angle)(cosine, vector)
        return *a, first, *b, second, *slope, result, cosine

    def value(self, call: Call, *operands: Tensor) -> Tensor:
        return operands[-2].clamp_max(math.pi**2 if self.squared else math.pi)

    def gradient(self, call: Call, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
        unit = exponent_of(peak([grad])).exp2()
        x = quaternions.bounded(operands[wrt])
        return self.pull_back(wrt, grad / unit, x, *operands[2:]) * unit

    def pull_back(self, wrt: int, grad: Tensor, x: Tensor, *statistics: Tensor) -> Tensor:
        *q, eigenvalue = statistics[5 * wrt : 5 * wrt + 5]
        torque = times(statistics[10:13], grad if wrt else -grad)
        return as_matrix(quaternions.pull_to_matrix(torque, components(x), q, eigenvalue))

    def flat(self, call: Call, wrt: int, *operands: Tensor) -> Tensor:
        result, cosine = operands[-2:]
        # Within one unit in the last place of π, rounding would choose the side.
        at_half_turn = cosine <= torch.finfo(cosine.dtype).eps
        return at_half_turn if self.squared else at_half_turn | (result == 0)


def _angle(cosine: Tensor, vector: Vector) -> tuple[Vector, Tensor]:
    vector, exponent = near_one(vector)
    length = root(dot(vector, vector))
    return times(vector, nonzero(length).reciprocal()), 2 * atan2(length * exponent.exp2(), cosine)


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
        derivatives at 0 are the true ones. A matrix that holds a NaN or inf gives NaN.
    """
    name = "rotation_angle"
    shape_checks.rotation(name, "x1", x1)
    shape_checks.rotation(name, "x2", x2)
    return run(RotationAngle(check.flag(name, "squared", squared)), x1, x2, dims=(-2, -1))
