"""Unit quaternions (w, x, y, z), through which rotations are converted and compared."""

from typing import NamedTuple

import torch
from torch import Tensor

from .components import Vector, as_matrix, combined, components, cross, dot, times
from .elementary import atan2, atanh_remainder, branch

# tan(t / 4)**2 for an angle t of about 1.
_SERIES_BELOW = 1 / 16


class Nearest(NamedTuple):
    """Of a matrix's nearest rotation: the top eigenvector of K + I, of either sign."""

    quaternion: Vector
    #: It is at least 1.
    eigenvalue: Tensor


def quadratic_form(matrix: Vector, shift: float = 0.0) -> list[Vector]:
    """Davenport's 4 × 4 matrix K, with `shift` on its diagonal.

    qᵀ K q is the inner product of `matrix` with q's rotation. For a rotation, K + I is 4 q qᵀ.
    """
    xx, xy, xz, yx, yy, yz, zx, zy, zz = matrix
    plus, minus = (shift + xx, shift - xx) if shift else (xx, -xx)
    total, excess = yy + zz, yy - zz
    wx, wy, wz = zy - yz, xz - zx, yx - xy
    xy, xz, yz = xy + yx, xz + zx, yz + zy
    return [
        (plus + total, wx, wy, wz),
        (wx, plus - total, xy, xz),
        (wy, xy, minus + excess, yz),
        (wz, xz, yz, minus - excess),
    ]


def matrix_of(q: Vector) -> list[Tensor]:
    w, x, y, z = q
    tx, ty, tz = x + x, y + y, z + z
    xx, yy, zz, xy, xz, yz = tx * x, ty * y, tz * z, tx * y, tx * z, ty * z
    wx, wy, wz = tx * w, ty * w, tz * w
    return [
        *(1 - (yy + zz), xy - wz, xz + wy),
        *(xy + wz, 1 - (xx + zz), yz - wx),
        *(xz - wy, yz + wx, 1 - (xx + yy)),
    ]


def bounded(matrix: Tensor) -> Tensor:
    """Leaves a rotation as it is, keeps any other matrix from overflowing, and makes inf NaN."""
    return matrix.clamp(-2, 2) + (matrix - matrix)


def nearest_quaternion(matrix: Tensor) -> Nearest:
    """The usual four branches, which take the column with the largest diagonal element.

    One step of the power method then makes the result the nearest rotation's to first order.
    """
    form = quadratic_form(components(bounded(matrix)), 1.0)
    w, x, y, z = (form[k][k] for k in range(4))
    # Weights of 0 and 1, since `where` is slow on a CPU for conditions that it can't predict.
    is_w, is_y, is_w_or_x = (
        (a >= b).to(w.dtype)
        for a, b in ((w, x), (y, z), (torch.maximum(w, x), torch.maximum(y, z)))
    )
    weights = *times([is_w, 1 - is_w], is_w_or_x), *times([is_y, 1 - is_y], 1 - is_w_or_x)
    column = combined(weights, *form)
    q = combined(column, *form)
    length = dot(q, q).sqrt()
    return Nearest([part / length for part in q], length / dot(column, column).sqrt())


def pull_to_matrix(torque: Vector, matrix: Tensor, nearest: Nearest) -> Tensor:
    """The gradient of a matrix, given that of a turn of its nearest rotation about its own axes."""
    (w, *v), eigenvalue = nearest.quaternion, nearest.eigenvalue
    across = [torch.addcmul(c, w, t) for c, t in zip(cross(v, torque), torque, strict=True)]
    pull = times([-dot(v, torque), *across], 2 / eigenvalue)
    # Two terms of the series of (eigenvalue - K - I)⁻¹. The second is 0 at a rotation, but its
    # derivative is not.
    further = combined(pull, *quadratic_form(components(bounded(matrix)), 1.0))
    pull = [torch.addcdiv(p, f, eigenvalue) for p, f in zip(pull, further, strict=True)]
    return as_matrix(_slope_of_form(nearest.quaternion, pull))


def _slope_of_form(a: Vector, b: Vector) -> list[Tensor]:
    """The gradient of aᵀ K b by the matrix that K is made of."""
    ww, xx, yy, zz = (x * y for x, y in zip(a, b, strict=True))
    pairs = (0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)
    wx, wy, wz, xy, xz, yz = (torch.addcmul(a[i] * b[j], a[j], b[i]) for i, j in pairs)
    rest, excess = ww - xx, yy - zz
    return [
        *((ww + xx) - (yy + zz), xy - wz, xz + wy),
        *(xy + wz, rest + excess, yz - wx),
        *(xz - wy, yz + wx, rest - excess),
    ]


def relative(a: Vector, b: Vector) -> tuple[Tensor, list[Tensor]]:
    """The quaternion from a to b, with w ≥ 0. Its vector is exactly 0 for equal ones."""
    w = dot(a, b)
    sign = sign_of(w)
    step = [y * sign - x for x, y in zip(a, b, strict=True)]
    parts = zip(a[1:], step[1:], cross(a[1:], step[1:]), strict=True)
    return w * sign, [a[0] * s - step[0] * x - c for x, s, c in parts]


def sign_of(*deciding: Tensor) -> Tensor:
    """-1 if the first of them that is not 0 is negative, and else 1."""
    total = deciding[-1].sign() + 0.5
    for x in reversed(deciding[:-1]):
        total = torch.add(x.sign(), total, alpha=0.5)
    return total.sign()


def atan_remainder(square: Tensor) -> Tensor:
    """(t - atan(t)) / t**3 as a function of t**2, so that it is smooth at 0."""

    def far(square: Tensor) -> Tensor:
        square = square.clamp_min(_SERIES_BELOW / 2)
        t = square.sqrt()
        return (t - atan2(t, torch.ones_like(t))) / (t * square)

    return branch(square < _SERIES_BELOW, lambda square: atanh_remainder(-square), far, square)
