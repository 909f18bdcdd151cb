"""A definition's value under the rules that all operators share. Every backend runs this code."""

import math
from typing import Any

import torch
from torch import Tensor

from . import compat
from .arithmetic import any_of, detach_where, differentiated_as, saturate
from .call import Call
from .check import MASK_CONVERSIONS, NEGATIVE_WEIGHTS
from .compat import is_shipping, must_stand_alone
from .definition import Operator, Tensors, named, statistics_of
from .dtypes import cast
from .private import assert_async
from .trees import tree_map


def promote(call: Call, operands: Tensors) -> list[Tensor]:
    """The operands with their floats in the dtype that the formulas use."""
    dtype = call.compute_dtype
    promoted = [*operands]
    for position, x in enumerate(operands):
        if x is not None and x.dtype is not dtype and x.is_floating_point():
            promoted[position] = x.to(dtype=dtype)
    return promoted


def value(op: Operator, call: Call, operands: Tensors) -> tuple[Any, Any]:
    """The result, with reduced axes kept, and the statistics."""
    operands = promote(call, operands)
    statistics = statistics_of(op, call, operands)
    args = named(op, operands, statistics)

    def finish(raw: Tensor) -> Tensor:
        result = raw
        if op.can_overflow:
            result = saturate(raw, op.infinite_where(call, raw, *args), call.dtype)
            result = result if raw.dtype is call.dtype else differentiated_as(result, lambda: raw)
        return cast(fill_poles(op, call, result, args), call.dtype)

    return tree_map(finish, op.value(call, *args)), statistics


def detach_zero_gradients(op: Operator, call: Call, operands: Tensors) -> list[Tensor]:
    """An elementwise operator's inputs, each detached where its gradient is 0 by rule."""
    operands = promote(call, operands)
    pairs = [(x, op.zero_gradient_where(call, wrt, *operands)) for wrt, x in enumerate(operands)]
    return [x if zero is None else detach_where(x, zero) for x, zero in pairs]


def fill_poles(op: Operator, call: Call, result: Tensor, args: Tensors) -> Tensor:
    fill = getattr(op, "fill", None)
    pole = None if fill is None else op.pole(call, *args)
    return result if fill is None or pole is None else torch.where(pole, fill, result)


def weights_of(op: Operator, operands: Tensors) -> list[Tensor]:
    return [x for x in operands[len(op.arguments) :] if x is not None and x.is_floating_point()]


def needs_float64(op: Operator, call: Call, operands: Tensors) -> bool:
    """Whether a GPU kernel must be allowed float64."""
    # A weight times a term can leave float32's range either way, ranks must exchange the same sums
    # on every backend, and a scatter adds its terms one after the other.
    shared = call.group is not None or call.segments is not None
    is_double = call.compute_dtype is torch.float64
    return is_double or shared or bool(weights_of(op, operands)) or op.needs_float64()


def _checks(op: Operator, call: Call, operands: Tensors) -> list[tuple[Tensor, str]]:
    checks, mask = op.validate(call, *named(op, operands)), operands[-1]
    if any(x is mask for x in weights_of(op, operands)) and mask.numel():
        # An exported model may later meet an empty batch, which has no minimum.
        lowest = mask if is_shipping() else mask.min()
        checks.insert(0, (lowest <= -1, f"{NEGATIVE_WEIGHTS}. {MASK_CONVERSIONS}"))
    return checks


def nan_unless_valid(op: Operator, call: Call, operands: Tensors, results: Any) -> Any:
    """For a device or a model format with no assertion: a wrong value makes every result NaN."""
    if not (wrong := [flags.any() for flags, _ in _checks(op, call, operands)]):
        return results
    # A factor, so that the gradient is NaN too.
    return tree_map(lambda x: x * torch.where(any_of(wrong), math.nan, x.new_ones(())), results)


def assert_valid(op: Operator, call: Call, operands: Tensors) -> None:
    """Asserts on wrong values asynchronously, so with no device sync."""
    if must_stand_alone() or not compat.has_assertions(operands[0]):
        return
    for flags, message in _checks(op, call, operands):
        wrong = flags.any()
        # A DTensor has no rule for the assertion, so each rank answers for its own shard.
        wrong = wrong.to_local() if hasattr(wrong, "to_local") else wrong
        assert_async(~wrong, f"{op.name}: {message}")
