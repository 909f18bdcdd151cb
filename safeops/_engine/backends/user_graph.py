"""Arranges a call in the user's graph so that its CPU code seldom loads or stores a bool.

Inductor does both one element at a time, and AOTAutograd, which counts only bytes, likes to work
out the gradient's conditions in the forward pass and keep them. No value changes here.
"""

from typing import Any

import torch
from torch import Tensor

from .. import compat, private
from ..call import Call
from ..definition import Operator, Tensors, statistics_of
from ..dtypes import cast
from ..rules import promote
from ..trees import tree_map


def applies_to(operands: Tensors) -> bool:
    """Whether these are plain CPU tensors on their way to a compiler."""
    return (
        operands[0].is_cpu
        and compat.is_recording_graph()
        and not (torch.compiler.is_exporting() or private.transform_is_active())
        and not any(hasattr(x, "__tensor_flatten__") for x in operands)  # such as a DTensor
    )


def for_forward(operands: Tensors) -> Tensors:
    return [x if x is None else _by_way_of_floats(x, 0) for x in operands]


def for_backward(op: Operator, call: Call, grad: Tensor, operands: Tensors, known: Any) -> Any:
    """The operands and their statistics, made to depend on `grad` so that backward uses them."""
    statistics = statistics_of(op, call, promote(call, for_forward(operands)), known)
    zero = grad.unsqueeze(-1)[..., :0].sum()

    def tied(x: Tensor) -> Tensor:
        return x - cast(zero, x.dtype) if x.is_floating_point() else _by_way_of_floats(x, zero)

    return tree_map(tied, operands), tree_map(tied, statistics)


def _by_way_of_floats(mask: Tensor, zero: Tensor | int) -> Tensor:
    if mask.dtype is not torch.bool:
        return mask
    floats = mask.float().contiguous()
    # `as_strided` needs real storage, so the floats are stored rather than inlined.
    return floats.as_strided(floats.shape, floats.stride()) != zero
