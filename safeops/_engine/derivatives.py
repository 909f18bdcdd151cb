"""A definition's gradient under the shared rules, and forward mode as its transpose."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import collective
from .arithmetic import any_of, divided_sum, either, expand_to, freeze, is_finite, is_nan, saturate
from .call import Call
from .compat import detach
from .definition import Elementwise, Operands, Operator, is_aligned
from .dtypes import cast, widen
from .rules import as_tuple, each, promote

# What an incoming gradient can shrink by and keep its digits, and the room for a sum of terms.
_SHRINK, _ROOM = {torch.float32: 2.0**-100, torch.float64: 2.0**-900}, 2.0**-24


def gradients(
    op: Operator,
    call: Call,
    wanted: Sequence[int],
    grad: Any,
    operands: Operands,
    statistics: Sequence[Tensor] = (),
    *,
    smooth: bool = False,
) -> list[Tensor]:
    """The gradients of the `wanted` inputs. With `smooth`, they can be differentiated."""
    promoted = promote(call, operands)
    grad = gathered(op, call, grad)
    if not smooth:
        promoted += statistics or op.statistics(call, *promoted)
    pull_back = _smooth_pull_back if smooth else _pull_back
    results = []
    for wrt in wanted:
        reaches = [op.reach(call, wrt, detach(x).abs(), *promoted) for x in as_tuple(grad)]
        reach = functools.reduce(torch.maximum, reaches)
        gradient = pull_back(op, call, wrt, grad, reach, promoted)
        again = partial(_scaled_pull_back, op, call, wrt, grad, reach, promoted)
        only_once = smooth or call.group is not None or not op.can_overflow
        results.append(_fit(op, call, gradient, reach, operands[wrt], None if only_once else again))
    return results


def gathered(op: Operator, call: Call, grad: Any) -> Any:
    """`grad` for the formulas. Every rank holds a copy of a reduced result, so theirs add up."""
    grad = each(lambda x: cast(x, call.compute_dtype), grad)
    return collective.sum_across(grad, call.group) if call.group and op.reduces else grad


def _pull_back(
    op: Operator, call: Call, wrt: int, grad: Any, reach: Tensor, operands: Operands
) -> Tensor:
    """`gradient` with its zeros in place."""
    zero = either(op.flat(call, wrt, *operands), reach == 0)
    return torch.where(zero, 0, op.gradient(call, wrt, grad, *operands))


def _scaled_pull_back(
    op: Operator, call: Call, wrt: int, grad: Any, reach: Tensor, operands: Operands, scale: float
) -> Tensor:
    return _pull_back(op, call, wrt, each(lambda x: x * scale, grad), reach, operands)


def _smooth_pull_back(
    op: Operator, call: Call, wrt: int, grad: Any, reach: Tensor, operands: Operands
) -> Tensor:
    """`_pull_back` in a form that can be differentiated; `operands` has no statistics.

    A gradient of 0 still has a derivative, so only a NaN is replaced for it.
    """
    if op.smooth_gradient:
        return op.smooth_gradient(call, wrt, grad, *operands)
    with torch.no_grad():
        trial = (*operands, *op.statistics(call, *operands))
        unused = (reach == 0) & is_nan(op.gradient(call, wrt, grad, *trial))
        zero = either(op.flat(call, wrt, *trial), unused)
    alike = len(op.arguments) if is_aligned(op, call) else 0
    frozen = [freeze(x, zero) if i == wrt or i < alike else x for i, x in enumerate(operands)]
    if alike and not call.dims:
        grad = each(lambda x: freeze(x, zero), grad)
    return torch.where(
        zero, 0, op.gradient(call, wrt, grad, *frozen, *op.statistics(call, *frozen))
    )


def _fit(
    op: Operator,
    call: Call,
    gradient: Tensor,
    reach: Tensor,
    x: Tensor,
    scaled: Callable[[float], Tensor] | None,
) -> Tensor:
    """Saturates a gradient and gives it the shape and dtype of its input, x."""
    if not op.can_overflow and gradient.shape == x.shape and call.dtype is x.dtype:
        return cast(gradient, x.dtype)
    # GradScaler must see a float16 gradient overflow.
    limit = math.inf if x.dtype is not torch.float16 else -1.0 if call.under_autocast else 1.0
    may_overflow = ~is_finite(reach) if limit == math.inf else ~(reach <= limit)

    gradient = expand_to(gradient, x)
    extra = gradient.ndim - x.ndim
    dims = [d for d in range(gradient.ndim) if d < extra or x.shape[d - extra] == 1]
    dims = [d for d in dims if gradient.shape[d] != 1]
    if dims:
        terms, gradient = gradient, _add_up(call, gradient, dims, ~is_finite(reach), scaled)
        may_overflow = may_overflow.expand(
            *[1] * (terms.ndim - may_overflow.ndim), *may_overflow.shape
        )
        may_overflow = may_overflow.to(terms.dtype).sum(dims, keepdim=True) > 0
    return cast(saturate(gradient, may_overflow, x.dtype), x.dtype).reshape(x.shape)


def _add_up(
    call: Call,
    terms: Tensor,
    dims: list[int],
    is_wild: Tensor,
    scaled: Callable[[float], Tensor] | None,
) -> Tensor:
    """Sums the gradient of a broadcast input. Terms of both signs may have overflowed.

    `scaled(factor)` gives them for a smaller incoming gradient, at which they can be compared.
    """
    dtype = call.compute_dtype

    def bounded(terms: Tensor) -> Tensor:
        return widen(cast(saturate(terms, is_wild, dtype), dtype))

    if scaled is None:
        finite = bounded(terms)
        return divided_sum(
            lambda s: (finite * s).sum(dims, keepdim=True), None, cast(finite, dtype)
        )
    total, factor = widen(cast(terms, dtype)).sum(dims, keepdim=True), _SHRINK[dtype]
    small = (bounded(scaled(factor).expand_as(terms)) * _ROOM).sum(dims, keepdim=True)
    return torch.where(is_finite(total), total, small * (1 / _ROOM) * (1 / factor))


def push_forward(
    op: Operator, call: Call, wrt: int, tangent: Tensor, like: Any, operands: Operands
) -> Any:
    """The forward-mode derivative by one input. `like` is ones in the shape of the result."""
    if op.tangent:
        return op.tangent(call, wrt, tangent, *operands)
    if isinstance(op, Elementwise):
        tangent = tangent.expand_as(like)
        return _smooth_pull_back(op, call, wrt, tangent, tangent, operands)

    def pull(grad: Any) -> Tensor:
        grad, one = gathered(op, call, grad), operands[0].new_ones(())
        return _smooth_pull_back(op, call, wrt, grad, one, operands)

    pulled, transpose = torch.func.vjp(pull, like)[:2]
    pushed = transpose(tangent.to(pulled.dtype).expand_as(pulled))[0]
    if call.segments is not None or not (op.aligned or call.dims):
        return pushed
    still = call.amax(tangent.abs().expand_as(pulled)) == 0
    return each(lambda x: torch.where(still & is_nan(x), 0, x), pushed)


def tangents(
    op: Operator,
    call: Call,
    incoming: Sequence[Tensor | None],
    shapes: Sequence[Sequence[int]],
    operands: Operands,
) -> list[Tensor]:
    """The forward-mode derivative of each result. Their `shapes` have the reduced axes."""
    operands, dtype = promote(call, operands), call.compute_dtype
    ones = tuple([torch.ones(tuple(x), dtype=dtype, device=operands[0].device) for x in shapes])
    like = ones if op.results > 1 else ones[0]
    given = {wrt: cast(t, dtype) for wrt, t in enumerate(incoming) if t is not None}
    pushed = [as_tuple(push_forward(op, call, *pair, like, operands)) for pair in given.items()]
    not_finite = [~is_finite(t) for t in given.values()]
    if call.dims or not op.aligned:
        not_finite = [flags.any() for flags in not_finite]
    unless, results = any_of(not_finite), []
    for parts in zip(*pushed, strict=True):
        # Two overflowing parts of opposite sign must not meet.
        total = sum((saturate(part, unless) for part in parts[1:]), saturate(parts[0], unless))
        results.append(cast(saturate(total, unless, call.dtype), call.dtype))
    return results
