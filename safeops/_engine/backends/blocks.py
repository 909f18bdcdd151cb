"""The backend that splits a large call into blocks of rows, which bounds its temporaries."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import compat, derivatives, passes, private, rules
from ..arithmetic import is_infinite, saturate
from ..call import Call
from ..definition import Operator, Tensors, operands_broadcast
from ..dtypes import cast
from ..passes import Backend, Backward, Forward, Saved
from . import formulas, shortcuts, splitting

#: A call on up to so many elements is not split, on the CPU and elsewhere.
MAX_UNSPLIT_ON_CPU, MAX_UNSPLIT_ELSEWHERE = 2**22, 2**24
# A shortcut with few temporaries needs no more memory than torch, so its limit is this many times.
_SHORTCUT_ALLOWANCE = 32
# Four CPU cores want a block to stay in their cache, and an accelerator wants few launches.
_CPU_BLOCK = 2**19
_LEAST_BLOCK, _MOST_BLOCKS = 2**22, 48
_WITHIN_A_BLOCK: tuple[Backend, ...] = (shortcuts, formulas)


def forward(job: Forward) -> tuple[Tensor, Saved] | None:
    if not (blocks := _split(job.op, job.call, job.operands)):
        return None
    if not job.is_validated:
        rules.assert_valid(job.op, job.call, job.operands)
    result, denominator = blocks.value()
    return job.call.drop_axes(result), Saved(tensors=() if denominator is None else (denominator,))


def backward(job: Backward, saved: Saved | None) -> list[Tensor] | None:
    call = job.call
    if saved and saved.tensors:
        call = call._replace(denominator=saved.tensors[0])
    if blocks := _split(job.op, call, job.operands, job.wanted):
        if call.group is not None and job.statistics is not None:
            # Computing it again would start a collective that the other ranks don't join.
            call = call._replace(denominator=job.statistics.denominator)
        return blocks.gradients(job, call.denominator)
    # The gradient of a broadcast input may rule out the axis along which forward was split.
    return None if saved is None else passes.backward(_WITHIN_A_BLOCK, replace(job, call=call))


def block_value(op: Operator, call: Call, operands: Tensors) -> Tensor:
    job = Forward(op, call, operands, private.are_ordinary(operands))
    return passes.forward(_WITHIN_A_BLOCK, job)[0]


def block_gradient(op: Operator, call: Call, grad: Tensor, *operands: Tensor) -> Tensor:
    """The gradient of the first input, for a block that the caller has made."""
    job = Backward(op, call, operands, private.are_ordinary((grad, *operands)), (0,), grad)
    return passes.backward((formulas,) if torch.is_grad_enabled() else _WITHIN_A_BLOCK, job)[0]


def _split(
    op: Operator, call: Call, operands: Tensors, wanted: Sequence[int] = ()
) -> Blocks | None:
    """None if the call is small or can't be split. `wanted` are the inputs to differentiate."""
    x = operands[0]
    # Comparing a symbolic size would tie a traced graph to one side of the limit.
    if type(elements := x.numel()) is not int or elements <= MAX_UNSPLIT_ON_CPU:
        return None
    if not all(map(compat.is_plain_tensor, operands)) or compat.is_traced_or_transformed():
        return None
    if op.results > 1 or not operands_broadcast(op, call):
        return None
    limit = MAX_UNSPLIT_ON_CPU if x.is_cpu else MAX_UNSPLIT_ELSEWHERE
    if x.is_cpu and x.dtype is call.compute_dtype and not shortcuts.find(op, call).needs_memory:
        limit *= _SHORTCUT_ALLOWANCE
    if elements <= limit:
        return None
    if x.is_cpu:
        size: float = _CPU_BLOCK * math.ceil(torch.get_num_threads() / 4)
    else:
        size = max(_LEAST_BLOCK, elements / _MOST_BLOCKS)
    count = math.ceil(elements / size)

    def suits(axis: int) -> bool:
        if not all(_spans(operands[wrt], axis) for wrt in (0, *wanted)):
            return False
        # Partial sums along `dims` need a wider dtype, or they could overflow when added up.
        return call.can_widen if axis in call.dims else call.group is None

    axes = filter(suits, splitting.split_axes(op, call, operands))
    if not (outermost_first := sorted(axes, key=x.stride, reverse=True)):
        return None
    axis = max(outermost_first, key=lambda axis: min(x.shape[axis], count))
    return Blocks(op, call, operands, axis, math.ceil(x.shape[axis] / count))


def _spans(x: Tensor | None, axis: int) -> bool:
    return x is not None and x.ndim >= -axis and x.shape[axis] > 1


class Blocks:
    """A call, split along one axis. With a `group` it makes the collectives of an unsplit one."""

    def __init__(self, op: Operator, call: Call, operands: Tensors, axis: int, step: int) -> None:
        self._op, self._call, self._operands = op, call, operands
        self._axis, self._step, self._length = axis, step, operands[0].shape[axis]
        self._block_call = call._replace(group=None, dropped=())

    def value(self) -> tuple[Any, Tensor | None]:
        """The result, with reduced axes kept, and a mean's denominator."""
        op, call = self._op, self._call
        if self._axis not in call.dims:
            result = None
            for block_of, operands in self._each():
                result = self._put(result, block_of, block_value(op, self._block_call, operands))
            return result, None

        denominator = self._denominator()
        block = self._block_call._replace(dtype=call.wide_dtype, denominator=denominator)
        total = self._add_up(block_value(op, block, operands) for _, operands in self._each())
        total = saturate(total, unless=is_infinite(total), dtype=call.dtype)
        if denominator is not None:
            total = torch.where(denominator == 0, getattr(op, "fill", 0.0), total)
        return cast(total, call.dtype), denominator

    def gradients(self, job: Backward, denominator: Tensor | None) -> list[Tensor]:
        """`denominator` is computed again if the forward pass left none."""
        op, block, grad = self._op, self._block_call, job.call.restore_axes(job.grad)
        if self._axis in block.dims:
            denominator = self._denominator() if denominator is None else denominator
            block = block._replace(denominator=denominator)
            grad = derivatives.incoming(op, self._call, grad)
        results: list[Any] = [None] * len(job.wanted)
        for block_of, operands in self._each():
            part = Backward(op, block, operands, job.is_ordinary, job.wanted, block_of(grad))
            grads = passes.backward(_WITHIN_A_BLOCK, part)
            results = [self._put(x, block_of, y) for x, y in zip(results, grads, strict=True)]
        return results

    def _each(self) -> Iterator[tuple[Callable[[Any], Any], Tensors]]:
        """For each block: a function that slices it out of a tensor, and its operands."""
        for start in range(0, self._length, self._step):

            def block_of(x: Any, start: int = start) -> Any:
                size = min(self._step, self._length - start)
                return x.narrow(self._axis, start, size) if _spans(x, self._axis) else x

            yield block_of, [*map(block_of, self._operands)]

    def _denominator(self) -> Tensor | None:
        parts = (splitting.denominator(self._op, self._block_call, xs) for _, xs in self._each())
        first = next(parts)
        return None if first is None else self._add_up(itertools.chain([first], parts))

    def _add_up(self, parts: Iterable[Any]) -> Tensor:
        return self._call.sum(functools.reduce(torch.add, parts), dims=())

    def _put(self, result: Tensor | None, block_of: Callable[[Any], Any], block: Tensor) -> Tensor:
        if result is None:
            shape = list(block.shape)
            shape[self._axis] = self._length
            first = self._operands[0]
            like = tuple(shape) == first.shape
            result = torch.empty_like(first, dtype=block.dtype) if like else block.new_empty(shape)
        block_of(result).copy_(block)
        return result
