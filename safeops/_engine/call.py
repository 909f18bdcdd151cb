"""The way in: checks and promotes a call's operands, then hands it to its Function."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from . import check, compat, function
from .dtypes import FLOATS, LARGEST, needs_float64
from .operator import Operator


def run(
    op: Operator,
    *operands: Any,
    dims: tuple[int, ...] = (),
    keepdim: bool = False,
    group: str | None = None,
) -> Tensor:
    """Runs an operator on its inputs, followed by any masks and indices.

    `dims` and `group` are what `check.dims` and `check.group` return.
    """
    if torch.compiler.is_dynamo_compiling():
        from . import traced

        options = tuple([getattr(op, name) for name in getattr(op, "__match_args__", ())])
        return traced.run(type(op).__name__, options, operands, dims, keepdim, group)

    count = len(op.arguments)
    wide, fill = False, None
    for name, option in op.__dict__.items():
        if name == "fill":
            fill = option
        elif type(option) is float and option and needs_float64(option):
            wide = True

    first = operands[0]
    if _are_alike(first, operands, count):
        dtype = first.dtype
        op.rank, op.input_dtypes = first.ndim, (dtype,) * count
    else:
        operands, dtype = _promote(op, operands, count)
        first = operands[0]
    for x in operands:
        wide = wide or (x is not None and x.dtype is torch.float64)

    op.dims, op.keepdim, op.group = dims, keepdim, group
    op.compute_dtype = torch.float64 if wide and not first.is_mps else torch.float32
    autocast = compat.autocast_is_on()
    op.under_autocast = autocast and _autocast_covers(first.device)
    if op.under_autocast and dtype is not torch.float64 and _returns_float32(op, first.device):
        dtype = torch.float32
    op.dtype = dtype
    if fill and LARGEST[dtype] < abs(fill) < math.inf:
        op.__dict__["fill"] = math.copysign(LARGEST[dtype], fill)

    if autocast:
        with compat.autocast_off():
            return function.apply(op, operands)
    return function.apply(op, operands)


def _are_alike(first: Any, operands: tuple[Any, ...], count: int) -> bool:
    """The common case: float inputs of one dtype and shape, and everything on one device."""
    if not isinstance(first, Tensor) or first.dtype not in FLOATS:
        return False
    if not check.is_dense(first):
        return False
    if len(operands) == 1:
        return True
    for x in operands[1:count]:
        if not isinstance(x, Tensor) or x.dtype is not first.dtype or not check.is_dense(x):
            return False
        if x.shape != first.shape:
            return False
    device = first.device
    for x in operands[1:]:  # noqa: SIM110 (a generator costs a microsecond more)
        if x is not None and x.device != device:
            return False
    return True


def _promote(op: Operator, operands: tuple[Any, ...], count: int) -> tuple[Any, torch.dtype]:
    """Float tensors for the inputs, all on one device, and the result's dtype, as in torch."""
    inputs = list(operands[:count])
    for position, name in enumerate(op.arguments):
        if op.takes_numbers and count > 1 and not isinstance(inputs[position], Tensor):
            inputs[position] = check.operand(op.name, name, inputs[position])
        else:
            check.tensor(op.name, name, inputs[position])
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if op.aligned and len(tensors) > 1:
        check.broadcastable(op.name, op.arguments, inputs)
    device = check.one_device(op.name, [*tensors, *(x for x in operands[count:] if x is not None)])

    floats = [x for x in tensors if x.is_floating_point()]
    deciding = [x.dtype for x in floats if x.ndim] or [x.dtype for x in floats]
    dtype = deciding[0] if deciding else torch.get_default_dtype()
    for other in deciding[1:]:
        dtype = torch.promote_types(dtype, other)
    op.rank = max([x.ndim for x in tensors], default=0)
    op.input_dtypes = tuple(
        [x.dtype if isinstance(x, Tensor) and x.is_floating_point() else dtype for x in inputs]
    )

    wide = any(x.dtype is torch.float64 for x in floats) or dtype is torch.float64
    wide = wide or any(type(x) is float and needs_float64(x) for x in inputs)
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
    return results, dtype


def _moved(x: Tensor, device: torch.device) -> Tensor:
    """For a 0-d CPU tensor. A CUDA graph can capture a fill, but not a copy."""
    if check.can_look_at(x) and not x.requires_grad:
        return torch.scalar_tensor(x.item(), dtype=x.dtype, device=device)
    return x.to(device, non_blocking=True)


def _autocast_covers(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def _returns_float32(op: Operator, device: torch.device) -> bool:
    return op.is_loss or (
        op.counterpart is not None and compat.autocast_widens(op.counterpart, device)
    )
