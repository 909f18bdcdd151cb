"""The shortcut for the angle between matrices that are rotations to their last digits."""

import torch
from torch import Tensor

from .._engine import Call, Tensors
from .._engine.backends.shortcuts import Found, register
from .._numerics.components import AXES, cross, dot
from .._ops.rotation_angle import RotationAngle
from .guards import nan_below, nan_beyond, nan_unless_finite

# In units of eps. A matrix that is further off must first be taken to its nearest rotation.
_ROTATION_WITHIN = 10


def _elements(x: Tensor) -> Tensor:
    """With the batch innermost, where each element of the matrices is one dense tensor."""
    return x.movedim((-2, -1), (0, 1)).contiguous()


def _turn(op: RotationAngle, call: Call, x1: Tensor, x2: Tensor) -> Tensors:
    """The result, and the axis of the turn times half the result's slope by the angle."""
    a, b = map(_elements, torch.broadcast_tensors(x1, x2))
    step, rounding = b - a, _ROTATION_WITHIN * torch.finfo(a.dtype).eps
    # Twice the sine times the axis: the skew part of aᵀ b, without the symmetric aᵀ a.
    spin = [dot(step[:, i], a[:, j]).sub_(dot(step[:, j], a[:, i])) for i, j in AXES]
    sine = dot(spin, spin).sqrt_()
    angle = torch.atan2(sine, step.square_().sum((0, 1)).mul_(-0.5).add_(2))
    # a + b turns that into the outer frame, and removes what rounding adds to it near a half turn.
    axis = dot(torch.add(a, b, out=step).unbind(1), spin)
    axis.mul_((angle if op.squared else 0.5) / dot(axis, axis).sqrt_())
    for x, y, z in a, b:
        for error in (dot(x, x) - 1, dot(y, y) - 1, dot(x, y), *map(torch.sub, cross(x, y), z)):
            nan_beyond(angle, error, rounding)
    nan_unless_finite(axis, nan_below(angle, sine, 8 * rounding))
    return (angle.square_() if op.squared else angle).unsqueeze_(-1).unsqueeze_(-1), axis


def _value(op: RotationAngle, call: Call, x1: Tensor, x2: Tensor) -> Found:
    result, axis = _turn(op, call, x1, x2)
    return result, (axis,)


def _gradient(op: RotationAngle, call: Call, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
    torque = operands[-1] * (grad if wrt else -grad)[..., 0, 0]
    x = _elements(operands[wrt].expand(*torque.shape[1:], 3, 3))
    result = torch.empty_like(x)
    for row, (i, j) in zip(result, AXES, strict=True):
        torch.mul(torque[i], x[j], out=row).addcmul_(torque[j], x[i], value=-1)
    return result.movedim((0, 1), (-2, -1)).contiguous()


def _has_all_digits(op: RotationAngle, call: Call) -> bool:
    return all(dtype is call.compute_dtype for dtype in call.input_dtypes)


register(RotationAngle, _value, _gradient, lambda *given: _turn(*given)[1:], when=_has_all_digits)
