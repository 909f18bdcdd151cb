"""Converts between a rotation matrix and its axis times its angle."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._engine.call import Call
from .._engine.entry import run
from .._engine.public import public
from .._numerics import quaternions, shape_checks
from .._numerics.components import (
    InSpace,
    Vector,
    as_matrix,
    as_row,
    combined,
    components,
    cross,
    dot,
    near_one,
    peak,
    times,
)
from .._numerics.elementary import Series

# For half an angle, h, up to 1/2 and as functions of h**2: cos(h), and (cos(h) - sinc(h)) / h**2.
_cosine = Series(lambda k: (-1) ** k / math.factorial(2 * k), 6, 9)
_sinc_slope = Series(lambda k: -((-1) ** k) * (2 * k + 2) / math.factorial(2 * k + 3), 5, 9)


class RotvecToMatrix(InSpace):
    """The quaternion is (cosine, sine * axis), where `axis` is half the vector over `length`.

    `length` is half the angle, h. Below an angle of 1 it is 1 instead, and `sine` is sin(h) / h.
    """

    reduces = False

    def statistics(self, call: Call, x: Tensor) -> tuple[Tensor, ...]:
        half = components(x * 0.5)
        scale = peak(half).clamp_min(1)
        shrunk = [part / scale for part in half]
        square = dot(shrunk, shrunk)
        is_near = square < 0.25
        angle = square.clamp_min(0.125).sqrt() * scale
        square = square.clamp_max(1)
        cosine = torch.where(is_near, _cosine(square), angle.cos())
        slope = _sinc_slope(square)
        sine = torch.where(is_near, cosine - square * slope, angle.sin())
        length = torch.where(is_near, 1, angle)
        return cosine, sine, length, torch.where(is_near, slope, cosine - sine / length)

    def value(self, call: Call, x: Tensor, *statistics: Tensor) -> Tensor:
        cosine, sine, length, _ = statistics
        axis = components(x * 0.5 / length)
        return as_matrix(quaternions.matrix_of([cosine, *times(axis, sine)]))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, *stats: Tensor) -> Tensor:
        elements, exponent = near_one(components(grad))
        return self.pull_back(elements, x, *stats) * exponent.exp2()

    def pull_back(self, grad: Vector, x: Tensor, *statistics: Tensor) -> Tensor:
        cosine, sine, length, slope = statistics
        axis = components(x * 0.5 / length)
        by_w, *by_v = combined([cosine, *times(axis, sine)], *quaternions.quadratic_form(grad))
        return as_row(combined([sine / length, slope * dot(axis, by_v) - sine * by_w], by_v, axis))


class MatrixToRotvec(InSpace):
    """The statistics are the quaternion with w ≥ 0, its eigenvalue, and `atan_remainder`."""

    def statistics(self, call: Call, x: Tensor) -> tuple[Tensor, ...]:
        return self.measure(*quaternions.nearest_quaternion(components(quaternions.bounded(x))))

    def measure(self, q: Vector, eigenvalue: Tensor) -> tuple[Tensor, ...]:
        q = times(q, quaternions.sign_of(*q))
        return *q, eigenvalue, quaternions.atan_remainder(_quarter_tangent(q)[1])

    def value(self, call: Call, x: Tensor, *statistics: Tensor) -> Tensor:
        *q, _, remainder = statistics
        square = _quarter_tangent(q)[1]
        return as_row(times(q[1:], 4 * (1 - square * remainder) / (1 + q[0])))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, *stats: Tensor) -> Tensor:
        elements, exponent = near_one(components(grad))
        return self.pull_back(elements, quaternions.bounded(x), *stats) * exponent.exp2()

    def pull_back(self, grad: Vector, x: Tensor, *statistics: Tensor) -> Tensor:
        *q, eigenvalue, remainder = statistics
        tangent, square = _quarter_tangent(q)
        ratio = 1 - square * remainder
        # The transposed inverse of the exponential's Jacobian.
        weights = ratio * (1 - square), (remainder + ratio) * dot(tangent, grad), -2 * ratio
        torque = combined(weights, grad, tangent, cross(tangent, grad))
        return as_matrix(quaternions.pull_to_matrix(torque, components(x), q, eigenvalue))


def _quarter_tangent(q: Vector) -> tuple[list[Tensor], Tensor]:
    """The axis times the tangent of a quarter of the angle, and its square."""
    tangent = times(q[1:], (1 + q[0]).reciprocal())
    return tangent, dot(tangent, tangent)


@public
def rotvec_to_matrix(input: Tensor) -> Tensor:
    """The rotation about a vector by its length, in radians: Rodrigues' formula.

    As usually written, that divides by the angle, so it is NaN at the zero vector, where most
    poses start. This has true first and second derivatives there.

    >>> v = torch.zeros(3, requires_grad=True)
    >>> v / v.norm() * v.norm().sin()
    tensor([nan, nan, nan], grad_fn=<MulBackward0>)
    >>> torch.autograd.grad(so.rotvec_to_matrix(v)[2, 1], v)
    (tensor([1., 0., 0.]),)

    Args:
        input: Vectors of shape ``(..., 3)``, of any length.

    Returns:
        Matrices of shape ``(..., 3, 3)``, which act on columns.

    Edges:
        A vector that holds a NaN or inf gives NaN.
    """
    shape_checks.vector_in_space("rotvec_to_matrix", "input", input)
    return run(RotvecToMatrix(), input.unsqueeze(-2), dims=(-2, -1))


@public
def matrix_to_rotvec(input: Tensor) -> Tensor:
    """The axis of a rotation times its angle, which is in [0, π].

    The usual formula takes ``acos`` of the trace and divides by the sine. It is NaN at the
    identity and at a half turn, and loses its digits next to both.

    >>> r = torch.tensor([1.0, -1.0, -1.0]).diag()
    >>> angle = ((r.trace() - 1) / 2).acos()
    >>> (r[2, 1] - r[1, 2]) * angle / (2 * angle.sin())
    tensor(-0.)
    >>> so.matrix_to_rotvec(r)
    tensor([3.1416, 0.0000, 0.0000])

    Args:
        input: Matrices of shape ``(..., 3, 3)`` that are rotations up to rounding. Pass any other
            through :func:`nearest_rotation` first.

    Returns:
        Vectors of shape ``(..., 3)``.

    Edges:
        First and second derivatives are those of the nearest rotation's vector. At a half turn the
        first component that is not 0 is positive, and the gradient is that side's. A matrix that is
        no rotation gives some valid vector, and one that holds a NaN or inf gives NaN.
    """
    shape_checks.rotation("matrix_to_rotvec", "input", input)
    return run(MatrixToRotvec(), input, dims=(-2,))
