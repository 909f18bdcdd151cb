"""Checks and promotes a call's operands, as torch would, and describes the call."""

import math
from typing import Any

import torch
from torch import Tensor

from . import check, compat
from .call import Call
from .definition import Elementwise, Operator, Tensors
from .dtypes import FLOATS, LARGEST, exceeds_float32


def prepare(
    op: Operator,
    operands: Tensors,
    dims: tuple[int, ...],
    keepdim: bool,
    group: str | None,
    segments: int | None,
) -> tuple[Operator, Call, Tensors]:
    count, first = len(op.arguments), operands[0]
    # Comparing sizes that need not match would tie them together in an exported model.
    if (op.broadcasts or count == 1) and _are_alike(first, operands, count):
        dtype, rank, given = first.dtype, first.ndim, (first.dtype,) * count
    else:
        operands, dtype, given = _promote(op, operands, count)
        first, rank = operands[0], max([x.ndim for x in operands[:count]])

    wide, options = False, op.__dict__
    for name, option in options.items():
        wide = wide or (type(option) is float and name != "fill" and exceeds_float32(option))
    for x in operands:
        wide = wide or (x is not None and x.dtype is torch.float64)
    has_float64 = not first.is_mps
    compute = torch.float64 if wide and has_float64 else torch.float32

    autocast = compat.autocast_is_on() and _autocast_covers(first.device)
    widens = op.returns_float32 or (autocast and _returns_float32(op, first.device))
    if widens and dtype is not torch.float64:
        dtype = torch.float32
    if (fill := options.get("fill")) and LARGEST[dtype] < abs(fill) < math.inf:
        op = op.replace(fill=math.copysign(LARGEST[dtype], fill))
    dropped = dims if op.reduces and not keepdim else ()
    call = Call(dtype, compute, given, has_float64, rank, dims, dropped, group, segments, autocast)
    return op, call, operands


def _are_alike(first: Any, operands: Tensors, count: int) -> bool:
    """The common case: float inputs of one dtype and shape, and everything on one device."""
    if not (isinstance(first, Tensor) and first.dtype in FLOATS and check.is_dense(first)):
        return False
    if len(operands) == 1:
        return True
    for x in operands[1:count]:
        if not isinstance(x, Tensor) or x.dtype is not first.dtype or not check.is_dense(x):
            return False
        if x.shape != first.shape:
            return False
    return len({x.device for x in operands if x is not None}) == 1


def _promote(op: Operator, operands: Tensors, count: int) -> tuple[Any, torch.dtype, Any]:
    """Float tensors for the inputs, all on one device; the result's dtype; and the inputs' own."""
    inputs = list(operands[:count])
    for position, name in enumerate(op.arguments):
        if isinstance(op, Elementwise) and count > 1 and not isinstance(inputs[position], Tensor):
            inputs[position] = check.operand(op.name, name, inputs[position])
        else:
            check.tensor(op.name, name, inputs[position])
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if op.broadcasts and len(tensors) > 1:
        check.broadcastable(op.name, op.arguments, inputs)
    device = check.one_device(op.name, [*tensors, *(x for x in operands[count:] if x is not None)])

    floats = [x for x in tensors if x.is_floating_point()]
    deciding = [x.dtype for x in floats if x.ndim] or [x.dtype for x in floats]
    dtype = deciding[0] if deciding else torch.get_default_dtype()
    for other in deciding[1:]:
        dtype = torch.promote_types(dtype, other)
    own = tuple(
        [x.dtype if isinstance(x, Tensor) and x.is_floating_point() else dtype for x in inputs]
    )

    wide = any(x.dtype is torch.float64 for x in floats) or dtype is torch.float64
    wide = wide or any(type(x) is float and exceeds_float32(x) for x in inputs)
    exact = torch.float64 if wide and device.type != "mps" else torch.float32
    results = []
    for position, x in enumerate((*inputs, *operands[count:])):
        if isinstance(x, Tensor):
            if position < count and not x.is_floating_point():
                x = x.to(exact)
            if x.device != device:
                x = _moved(x, device)
        elif x is not None:
            x = torch.scalar_tensor(x, dtype=exact, device=device)
        results.append(x)
    return results, dtype, own


def _moved(x: Tensor, device: torch.device) -> Tensor:
    """For a 0-d CPU tensor. A CUDA graph can capture a fill, but not a copy."""
    if check.can_read(x) and not x.requires_grad:
        return torch.scalar_tensor(x.item(), dtype=x.dtype, device=device)
    return x.to(device, non_blocking=True)


def _autocast_covers(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def _returns_float32(op: Operator, device: torch.device) -> bool:
    return op.is_loss or bool(op.autocast_like and compat.autocast_widens(op.autocast_like, device))
