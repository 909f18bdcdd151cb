"""Works through a large plain call a block of rows at a time, which bounds its temporaries."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import compat, derivatives, rules, shortcuts
from .arithmetic import is_infinite, saturate
from .call import Call
from .definition import Operands, Operator, is_aligned
from .dtypes import cast, wide_dtype
from .rules import promote

#: A call on up to so many elements is not cut, on the CPU and elsewhere.
WHOLE_ON_CPU, WHOLE_ELSEWHERE = 2**22, 2**24
# A shortcut that widens nothing holds as little as torch does, and is faster on the whole.
_LEAN = 32
# Four CPU cores want a block to stay in their cache, and an accelerator wants few launches.
_CPU_BLOCK = 2**19
_LEAST_BLOCK, _MOST_BLOCKS = 2**22, 48


def value_of(op: Operator, call: Call, operands: Operands) -> Tensor:
    """The plain result of one block, with reduced axes kept."""
    if compat.are_ordinary(operands) and shortcuts.apply_to(op, call, operands):
        return shortcuts.value(op, call, operands)[0]
    return rules.value(op, call, operands)[0]


def gradients_of(
    op: Operator, call: Call, wanted: Sequence[int], grad: Any, operands: Operands
) -> list[Tensor]:
    if shortcuts.apply_to(op, call, operands) and compat.are_ordinary((grad, *operands)):
        return shortcuts.gradients(op, call, wanted, grad, operands, shortcuts.find(op, call))
    return derivatives.gradients(op, call, wanted, grad, operands)


def cut(op: Operator, call: Call, operands: Operands, wanted: Sequence[int] = ()) -> Blocks | None:
    """How to cut the call, or None if it runs whole. `wanted` are the inputs to differentiate."""
    x = operands[0]
    # Comparing a symbol would tie a traced graph to one side of the limit.
    if type(elements := x.numel()) is not int or elements <= WHOLE_ON_CPU:
        return None
    if not all(map(compat.is_plain_tensor, operands)) or compat.is_traced_or_transformed():
        return None
    if op.results > 1 or not is_aligned(op, call):
        return None
    limit = WHOLE_ON_CPU if x.is_cpu else WHOLE_ELSEWHERE
    if x.is_cpu and x.dtype is call.compute_dtype and not shortcuts.find(op, call).is_bulky:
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
        adds_up = axis in call.dims and call.compute_dtype is not wide_dtype(x)
        return adds_up or (axis not in call.dims and call.group is None)

    axes = sorted(filter(suits, op.divisible_axes(call, *operands)), key=x.stride, reverse=True)
    if not axes:
        return None
    axis = max(axes, key=lambda axis: min(x.shape[axis], count))
    return Blocks(op, call, operands, axis, math.ceil(x.shape[axis] / count))


def _spans(x: Tensor | None, axis: int) -> bool:
    return x is not None and x.ndim >= -axis and x.shape[axis] > 1


class Blocks:
    """A call, cut along one axis. With a `group` it makes the same collectives as a whole one."""

    def __init__(self, op: Operator, call: Call, operands: Operands, axis: int, step: int) -> None:
        self._op, self._call, self._operands = op, call, operands
        self._axis, self._step, self._length = axis, step, operands[0].shape[axis]
        self._local = call._replace(group=None)

    def value(self) -> tuple[Any, tuple[Tensor, ...]]:
        """The result, with reduced axes kept, and a mean's denominator."""
        op, call = self._op, self._call
        if self._axis not in call.dims:
            result = None
            for part, operands in self._each():
                result = self._put(result, part, value_of(op, self._local, operands))
            return result, ()

        whole = self._denominator()
        block = self._local._replace(dtype=wide_dtype(self._operands[0]), whole=whole)
        total = self._add_up(value_of(op, block, operands) for _, operands in self._each())
        total = saturate(total, unless=is_infinite(total), dtype=call.dtype)
        if whole is None:
            return cast(total, call.dtype), ()
        return cast(torch.where(whole == 0, getattr(op, "fill", 0.0), total), call.dtype), (whole,)

    def gradients(self, wanted: Sequence[int], grad: Tensor, whole: Tensor | None) -> list[Tensor]:
        """`whole` is the denominator, if the forward pass left it."""
        op, block = self._op, self._local
        if self._axis in block.dims:
            block = block._replace(whole=self._denominator() if whole is None else whole)
            grad = derivatives.gathered(op, self._call, grad)
        results: list[Any] = [None] * len(wanted)
        for part, operands in self._each():
            found = gradients_of(op, block, wanted, part(grad), operands)
            results = [self._put(x, part, y) for x, y in zip(results, found, strict=True)]
        return results

    def _each(self) -> Iterator[tuple[Any, Operands]]:
        """For each block: what cuts it out of a tensor, and its operands."""
        for start in range(0, self._length, self._step):

            def part(x: Any, start: int = start) -> Any:
                size = min(self._step, self._length - start)
                return x.narrow(self._axis, start, size) if _spans(x, self._axis) else x

            yield part, [*map(part, self._operands)]

    def _denominator(self) -> Tensor | None:
        call = self._local
        parts = (self._op.denominator(call, *promote(call, block)) for _, block in self._each())
        first = next(parts)
        return None if first is None else self._add_up(itertools.chain([first], parts))

    def _add_up(self, parts: Iterable[Any]) -> Tensor:
        return self._call.sum(functools.reduce(torch.add, parts), dims=())

    def _put(self, result: Tensor | None, part: Any, block: Tensor) -> Tensor:
        if result is None:
            shape = list(block.shape)
            shape[self._axis] = self._length
            first = self._operands[0]
            like = tuple(shape) == first.shape
            result = torch.empty_like(first, dtype=block.dtype) if like else block.new_empty(shape)
        part(result).copy_(block)
        return result
