"""Arranges a call in the user's graph so that its CPU code seldom loads or stores a bool.

Inductor does both one element at a time, and AOTAutograd, which counts only bytes, likes to work
out the gradient's conditions in the forward pass and keep them. No value changes here.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..call import Call
from ..definition import Operands, Operator
from ..dtypes import cast
from ..rules import promote


def takes(operands: Operands) -> bool:
    """Whether these are plain CPU tensors on their way to a compiler."""
    return (
        operands[0].is_cpu
        and compat.is_recording_graph()
        and not (torch.compiler.is_exporting() or compat.transform_is_active())
        and not any(map(compat.wraps_tensors, operands))
    )


def for_forward(operands: Operands) -> Operands:
    return [_by_way_of_floats(x, 0) if _is_mask(x) else x for x in operands]


def for_backward(op: Operator, call: Call, grad: Tensor, operands: Operands) -> tuple[Any, Any]:
    """The operands and their statistics, tied to `grad` so that their users wait for backward."""
    # These merge with the forward pass's own.
    statistics = op.statistics(call, *promote(call, for_forward(operands)))
    zero = grad.unsqueeze(-1)[..., :0].sum()

    def tied(x: Tensor | None) -> Tensor | None:
        if x is not None and x.is_floating_point():
            return x - cast(zero, x.dtype)
        return _by_way_of_floats(x, zero) if x is not None and _is_mask(x) else x

    return [tied(x) for x in operands], [tied(x) for x in statistics]


def _is_mask(x: Tensor | None) -> bool:
    return x is not None and x.dtype is torch.bool


def _by_way_of_floats(mask: Tensor, zero: Tensor | int) -> Tensor:
    floats = mask.float().contiguous()
    # `as_strided` needs memory to look at, so the floats are stored rather than inlined.
    return floats.as_strided(floats.shape, floats.stride()) != zero
