"""Converts between a rotation matrix and its axis times its angle."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine import Call, WithStatistics, public, run
from .._numerics import quaternions, shape_checks
from .._numerics.components import (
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
from .._numerics.quaternions import Nearest
from .._numerics.rotations import InSpace, OnRotations, refuse_reflection

# For half an angle, h, up to 1/2 and as functions of h**2: cos(h), and (cos(h) - sinc(h)) / h**2.
_cosine = Series(lambda k: (-1) ** k / math.factorial(2 * k), 6, 9)
_sinc_slope = Series(lambda k: -((-1) ** k) * (2 * k + 2) / math.factorial(2 * k + 3), 5, 9)


class HalfAngle(NamedTuple):
    """The quaternion is (cosine, sine * axis), where `axis` is half the vector over `length`.

    `length` is half the angle, h. Below an angle of 1 it is 1 instead, and `sine` is sin(h) / h.
    """

    cosine: Tensor
    sine: Tensor
    length: Tensor
    #: The derivative of sin(h) / h, times h, or below an angle of 1 over h.
    slope: Tensor


class RotvecToMatrix(WithStatistics[Tensor, HalfAngle], InSpace):
    reduces = False

    def statistics(self, call: Call, x: Tensor) -> HalfAngle:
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
        return HalfAngle(cosine, sine, length, torch.where(is_near, slope, cosine - sine / length))

    def value(self, call: Call, x: Tensor, h: HalfAngle) -> Tensor:
        axis = components(x * 0.5 / h.length)
        return as_matrix(quaternions.matrix_of([h.cosine, *times(axis, h.sine)]))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, h: HalfAngle) -> Tensor:
        (elements, exponent), axis = near_one(components(grad)), components(x * 0.5 / h.length)
        form = quaternions.quadratic_form(elements)
        by_w, *by_v = combined([h.cosine, *times(axis, h.sine)], *form)
        weights = h.sine / h.length, h.slope * dot(axis, by_v) - h.sine * by_w
        return as_row(combined(weights, by_v, axis)) * exponent.exp2()


class Logarithm(NamedTuple):
    #: Its quaternion has w ≥ 0.
    nearest: Nearest
    #: `atan_remainder` of the tangent of a quarter of the angle.
    remainder: Tensor


class MatrixToRotvec(WithStatistics[Tensor, Logarithm], OnRotations):
    def statistics(self, call: Call, x: Tensor) -> Logarithm:
        nearest = quaternions.nearest_quaternion(x)
        q = times(nearest.quaternion, quaternions.sign_of(*nearest.quaternion))
        _, square = _quarter_tangent(q)
        return Logarithm(nearest._replace(quaternion=q), quaternions.atan_remainder(square))

    def value(self, call: Call, x: Tensor, log: Logarithm) -> Tensor:
        (w, *v), (_, square) = log.nearest.quaternion, _quarter_tangent(log.nearest.quaternion)
        return as_row(times(v, 4 * (1 - square * log.remainder) / (1 + w)))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, log: Logarithm) -> Tensor:
        pull, exponent = near_one(components(grad))
        tangent, square = _quarter_tangent(log.nearest.quaternion)
        ratio = 1 - square * log.remainder
        # The transposed inverse of the exponential's Jacobian.
        weights = ratio * (1 - square), (log.remainder + ratio) * dot(tangent, pull), -2 * ratio
        torque = combined(weights, pull, tangent, cross(tangent, pull))
        return quaternions.pull_to_matrix(torque, x, log.nearest) * exponent.exp2()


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
        first component that is not 0 is positive, and the gradient is that side's. A reflection is
        refused. Any other matrix that is no rotation gives some valid vector, and one that holds a
        NaN or inf gives NaN.
    """
    shape_checks.rotation("matrix_to_rotvec", "input", input)
    refuse_reflection("matrix_to_rotvec", "input", input)
    return run(MatrixToRotvec(), input, dims=(-2,))
