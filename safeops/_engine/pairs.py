"""Runs an operator on two vectors for all pairs of two sets of points, a block at a time.

Derivatives are by the first set.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import compat, derivatives, fusion, private, rules
from .arithmetic import broadcast_shape
from .backends import blocks, fused
from .call import Call
from .definition import Operator
from .dtypes import cast
from .passes import Backward, Forward

# Elements in a block of differences: what the cache holds, or what keeps an accelerator busy.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**18, 2**22
# A kernel holds no differences, so it takes as many as 32-bit indices allow, but it does hold a
# few numbers for each pair.
_FUSED_BLOCK, _FUSED_PAIRS = 2**29, 2**24
_library = torch.library.Library("safeops", "FRAGMENT")


def call_on(x: Tensor) -> Call:
    """The call for one block of float32 or float64 points like x."""
    return Call(x.dtype, x.dtype, (x.dtype, x.dtype), not x.is_mps, rank=x.ndim + 1, dims=(-1,))


def batch_shape(*tensors: Tensor, axes: int = 2) -> list[int]:
    """What the shapes broadcast to, less their last `axes`."""
    return broadcast_shape(*(x.shape[:-axes] for x in tensors))


def in_one_batch(formula: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`formula`, which takes exactly one batch axis, for tensors with any."""
    batch = batch_shape(*tensors)
    result = formula(*(x.expand(*batch, -1, -1).reshape(-1, *x.shape[-2:]) for x in tensors))
    return private.untracked_view(result, (*batch, *result.shape[1:]))


def rows_per_block(batch: Sequence[int], y: Tensor, is_fused: bool = False) -> int:
    budget = _CPU_BLOCK if y.is_cpu else _ACCELERATOR_BLOCK
    if is_fused:
        budget = min(_FUSED_BLOCK, _FUSED_PAIRS * y.shape[-1])
    return max(1, budget // max(1, math.prod((*batch, *y.shape[-2:]))))


def values(op: Operator, x: Tensor, y: Tensor, unfused: Callable[..., Tensor] | None) -> Tensor:
    """`unfused(x, y)`, if given, is a better way than blocks where there is no kernel."""
    call, rows = call_on(x), x.unsqueeze(-2)
    result = _fused(partial(_kernel_value, op, call), y, rows)
    if result is None and unfused:
        return in_one_batch(unfused, x, y)
    if result is None:
        result = _by_rows(lambda *pair: blocks.block_value(op, call, pair), y, rows)
    return private.untracked_view(result.contiguous(), result.shape[:-1])


def values_at_once(op: Operator, x: Tensor, y: Tensor) -> Tensor:
    """With all differences in memory, for a graph that has no way to loop over blocks."""
    return rules.value(op, call_on(x), (x.unsqueeze(-2), y.unsqueeze(-3)))[0].squeeze(-1)


def gradient(
    op: Operator, grad: Tensor, x: Tensor, y: Tensor, unfused: Callable[..., Tensor] | None
) -> Tensor:
    """The gradient of x, with all of `grad`'s batch axes."""
    call, differentiable = call_on(x), compat.is_differentiated()
    rows = grad.unsqueeze(-1), x.expand(*batch_shape(grad, x), -1, -1).unsqueeze(-2)
    result = None if differentiable else _fused(partial(_kernel_gradient, op, call), y, *rows)
    if result is None and unfused and not differentiable:
        return cast(in_one_batch(unfused, grad, x, y), x.dtype)
    if result is None:
        result = _by_rows(partial(blocks.block_gradient, op, call), y, *rows)
    return result.squeeze(-2)


def tangent(op: Operator, incoming: Tensor, x: Tensor, y: Tensor) -> Tensor:
    def block(incoming: Tensor, *pair: Tensor) -> Any:
        own, other = torch.broadcast_tensors(*pair)
        like = own.new_ones(*own.shape[:-1], 1)
        return derivatives.push_forward(op, call_on(x), 0, incoming, like, (own, other))

    return _by_rows(block, y, incoming.unsqueeze(-2), x.unsqueeze(-2)).squeeze(-1)


def as_node(
    schema: str, definition: type[Operator], shape: Callable[..., Sequence[int]]
) -> Callable[..., Tensor]:
    """An operator's value as one torch op, which takes the operands and then the options."""
    name, count = schema.partition("(")[0], len(definition.arguments)

    @torch.no_grad()
    def value(*arguments: Any) -> Tensor:
        x = arguments[0]
        call = call_on(x)._replace(dims=(), rank=x.ndim)
        op = definition.from_options(arguments[count:])
        return blocks.block_value(op, call, arguments[:count]).contiguous()

    _library.define(f"{schema} -> Tensor")
    _library.impl(name, value, "CompositeExplicitAutograd")
    _library.impl(name, lambda *arguments: arguments[0].new_empty(shape(*arguments)), "Meta")
    return getattr(torch.ops.safeops, name).default


def _kernel_value(op: Operator, call: Call, *pair: Tensor) -> Tensor | None:
    done = fused.forward(Forward(op, call, pair, is_ordinary=True))
    return done[0] if done else None


def _kernel_gradient(op: Operator, call: Call, grad: Tensor, *pair: Tensor) -> Tensor | None:
    """The backward kernel needs the statistics, which the forward kernel computes."""
    done = fused.forward(Forward(op, call, pair, is_ordinary=True))
    job = Backward(op, call, pair, is_ordinary=True, wanted=(0,), grad=grad)
    grads = fused.backward(job, done[1]) if done else None
    return grads[0] if grads else None


def _fused(formula: Callable[..., Tensor | None], y: Tensor, *by_row: Tensor) -> Tensor | None:
    """On the CPU a kernel would be slower than a shortcut."""
    has_kernel = fusion.is_gpu(y) and fusion.covers(y) and private.are_ordinary((y, *by_row))
    return _by_rows(formula, y, *by_row, is_fused=True) if has_kernel else None


def _by_rows(
    formula: Callable[..., Any], y: Tensor, *by_row: Tensor, is_fused: bool = False
) -> Any:
    """Joins `formula(*rows, y)` over blocks of rows. Its operands have an axis each for n and m.

    None if a block is, as that of a kernel that failed.
    """
    others = y.unsqueeze(-3)
    step = rows_per_block(batch_shape(others, *by_row, axes=3), y, is_fused)
    if step >= by_row[0].shape[-3]:
        return formula(*by_row, others)
    pieces = zip(*(x.split(step, -3) for x in by_row), strict=True)
    parts = [formula(*rows, others) for rows in pieces]
    return None if any(part is None for part in parts) else torch.cat(parts, -3)
