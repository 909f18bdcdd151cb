"""Works through a large plain call a block of rows at a time, which bounds its temporaries."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import careful, collective, compat, holding
from .arithmetic import is_infinite, saturate
from .dtypes import cast, wide_dtype
from .operator import Operands, Operator

#: A call on up to so many elements is not cut, on the CPU and elsewhere.
WHOLE_ON_CPU, WHOLE_ELSEWHERE = 2**22, 2**24
# A shortcut that widens nothing holds as little as torch does, and is faster on the whole.
_LEAN = 32
# Four CPU cores want a block to stay in their cache, and an accelerator wants few launches.
_CPU_BLOCK = 2**19
_LEAST_BLOCK, _MOST_BLOCKS = 2**22, 48


def cut(op: Operator, operands: Operands, wanted: Sequence[int] = ()) -> Blocks | None:
    """How to cut the call, or None if it runs whole. `wanted` are the inputs to differentiate."""
    x = operands[0]
    if not all(map(compat.is_plain_tensor, operands)) or compat.is_traced_or_transformed():
        return None
    limit = WHOLE_ON_CPU if x.is_cpu else WHOLE_ELSEWHERE
    if x.is_cpu and x.dtype is op.compute_dtype and not op.is_bulky:
        limit *= _LEAN
    if x.numel() <= limit:
        return None
    if x.is_cpu:
        size: float = _CPU_BLOCK * math.ceil(torch.get_num_threads() / 4)
    else:
        size = max(_LEAST_BLOCK, x.numel() / _MOST_BLOCKS)
    count = math.ceil(x.numel() / size)

    def suits(axis: int) -> bool:
        if not all(_spans(operands[wrt], axis) for wrt in (0, *wanted)):
            return False
        # Without a wider dtype the blocks' results could overflow, and their weights be scaled.
        adds_up = axis in op.dims and op.compute_dtype is not wide_dtype(x)
        return adds_up or (axis not in op.dims and op.group is None)

    axes = sorted(filter(suits, op.divisible_axes(operands)), key=x.stride, reverse=True)
    if not axes:
        return None
    axis = max(axes, key=lambda axis: min(x.shape[axis], count))
    return Blocks(op, operands, axis, math.ceil(x.shape[axis] / count))


def _spans(x: Tensor | None, axis: int) -> bool:
    return x is not None and x.ndim >= -axis and x.shape[axis] > 1


class Blocks:
    """A call, cut along one axis. With a `group` it makes the same collectives as a whole one."""

    def __init__(self, op: Operator, operands: Operands, axis: int, step: int) -> None:
        self._op, self._operands, self._axis, self._step = op, operands, axis, step
        self._length = operands[0].shape[axis]

    def value(self, formula: Callable[[Operator, Operands], Tensor]) -> Tensor:
        """`formula` gives a block's result, with reduced axes kept."""
        op = self._op
        if self._axis not in op.dims:
            result = None
            for part, block, operands in self._each(None):
                result = self._put(result, part, formula(block, operands))
            assert result is not None
            if result.is_cpu:
                holding.hold(op, result)
            return result

        whole, total = self._denominator(), None
        for _, block, operands in self._each(whole):
            block.dtype = wide_dtype(operands[0])
            share = formula(block, operands)
            total = share if total is None else total + share
        assert total is not None
        if op.group is not None:
            total = collective.sum_across(total, op.group)
        total = saturate(total, unless=is_infinite(total), dtype=op.dtype)
        if whole is not None:
            total = torch.where(whole == 0, getattr(op, "fill", 0.0), total)
            op.whole = whole
        return cast(total, op.dtype)

    def gradients(
        self, formula: Callable[..., list[Tensor]], wanted: Sequence[int], grad: Tensor
    ) -> list[Tensor]:
        """`formula` is `careful.gradients` or its like."""
        op, whole = self._op, None
        if self._axis in op.dims:
            whole = op.agreed[0] if op.agreed else op.whole
            whole = self._denominator() if whole is None else whole
            grad = op.gather(cast(grad, op.compute_dtype))
        held = holding.take(op)
        results: list[Any] = [None] * len(wanted)
        for part, block, operands in self._each(whole):
            if held is not None:
                holding.hold(block, part(held))
            found = formula(block, wanted, part(grad), operands)
            results = [self._put(x, part, y) for x, y in zip(results, found, strict=True)]
        return results

    def _each(self, whole: Tensor | None) -> Iterator[tuple[Any, Operator, Operands]]:
        """For each block: what cuts it out of a tensor, its operator and its operands."""
        for start in range(0, self._length, self._step):

            def part(x: Any, start: int = start) -> Any:
                size = min(self._step, self._length - start)
                return x.narrow(self._axis, start, size) if _spans(x, self._axis) else x

            block = copy.copy(self._op)
            block.group, block.whole, block.agreed = None, whole, None
            yield part, block, [*map(part, self._operands)]

    def _denominator(self) -> Tensor | None:
        whole = None
        for _, block, operands in self._each(None):
            if (own := block.denominator(*careful.promote(block, operands))) is None:
                return None
            whole = own if whole is None else whole + own
        assert whole is not None
        return whole if self._op.group is None else collective.sum_across(whole, self._op.group)

    def _put(self, result: Tensor | None, part: Any, block: Tensor) -> Tensor:
        if result is None:
            shape = list(block.shape)
            shape[self._axis] = self._length
            first = self._operands[0]
            like = tuple(shape) == first.shape
            result = torch.empty_like(first, dtype=block.dtype) if like else block.new_empty(shape)
        part(result).copy_(block)
        return result
