"""A definition's value under the rules that all operators share. Every path runs this code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .arithmetic import saturate
from .call import Call
from .check import MASK_CONVERSIONS, NEGATIVE_WEIGHTS
from .compat import assert_async, must_stand_alone
from .definition import Operands, Operator
from .dtypes import cast


def promote(call: Call, operands: Operands) -> list[Tensor]:
    """The operands with their floats in the dtype that the formulas use."""
    dtype = call.compute_dtype
    promoted = [*operands]
    for position, x in enumerate(operands):
        if x is not None and x.dtype is not dtype and x.is_floating_point():
            promoted[position] = x.to(dtype=dtype)
    return promoted


def each(function: Callable[[Any], Any], results: Any) -> Any:
    """`function` of an operator's result, or of each of several."""
    return tuple(map(function, results)) if isinstance(results, tuple) else function(results)


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def value(op: Operator, call: Call, operands: Operands) -> tuple[Any, tuple[Tensor, ...]]:
    """The result, with reduced axes kept, and the statistics."""
    operands = promote(call, operands)
    statistics = op.statistics(call, *operands)
    operands += statistics

    def finish(result: Tensor) -> Tensor:
        if op.can_overflow:
            result = saturate(result, op.infinite(call, result, *operands), call.dtype)
        return cast(fill_poles(op, call, result, operands), call.dtype)

    return each(finish, op.value(call, *operands)), statistics


def fill_poles(op: Operator, call: Call, result: Tensor, operands: Operands) -> Tensor:
    fill = getattr(op, "fill", None)
    pole = None if fill is None else op.pole(call, *operands)
    return result if fill is None or pole is None else torch.where(pole, fill, result)


def weights_of(op: Operator, operands: Operands) -> list[Tensor]:
    return [x for x in operands[len(op.arguments) :] if x is not None and x.is_floating_point()]


def needs_headroom(op: Operator, call: Call, operands: Operands) -> bool:
    """Whether a GPU kernel on float32 or half inputs must still work in float64."""
    # A weight times a term can leave float32's range either way, ranks must exchange the same sums
    # on every path, and a scatter adds its terms one after the other.
    shared = call.group is not None or call.segments is not None
    return shared or bool(weights_of(op, operands)) or op.needs_headroom()


def assert_valid(op: Operator, call: Call, operands: Operands) -> None:
    """Refuses wrong values without reading any."""
    if must_stand_alone():
        return
    objections, mask = op.objections(call, *operands), operands[-1]
    if any(x is mask for x in weights_of(op, operands)) and mask.numel():
        objections.insert(0, (mask.min() <= -1, f"{NEGATIVE_WEIGHTS}. {MASK_CONVERSIONS}"))
    for flags, message in objections:
        wrong = flags.any()
        # A DTensor has no rule for the assertion, so each rank answers for its own shard.
        wrong = wrong.to_local() if hasattr(wrong, "to_local") else wrong
        assert_async(~wrong, f"{op.name}: {message}")
