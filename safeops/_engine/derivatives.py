"""A definition's gradient under the shared rules, and forward mode as its transpose."""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import collective
from .arithmetic import any_of, detach_where, either, expand_to, is_finite, is_nan, saturate
from .call import Call
from .compat import detach
from .definition import Elementwise, Operator, Tensors, named, operands_broadcast, statistics_of
from .dtypes import cast
from .rules import promote
from .trees import as_tuple, tree_map

# After an overflow, `_add_up` scales the incoming gradient by the first, its terms by the second.
_SHRINK, _SUM_FACTOR = {torch.float32: 2.0**-100, torch.float64: 2.0**-900}, 2.0**-24
#: A gradient, computed again for the incoming one times a factor.
Rescaled = Callable[[float], Tensor] | None


class CustomDerivatives(Operator):
    """For an operator whose `gradient` autograd can't differentiate, such as a factorisation."""

    #: (call, wrt, grad, *operands): `gradient` in a form that autograd can differentiate.
    differentiable_gradient: ClassVar[Callable[..., Tensor]]
    #: (call, wrt, tangent, *operands): the forward-mode derivative; by default, by transposing.
    tangent: ClassVar[Callable[..., Any] | None] = None


def gradients(
    op: Operator,
    call: Call,
    wanted: Sequence[int],
    grad: Any,
    operands: Tensors,
    statistics: Any = None,
    *,
    differentiable: bool = False,
) -> list[Tensor]:
    """The gradients of the `wanted` inputs, saturated and in the inputs' shapes and dtypes."""
    promoted, grad = promote(call, operands), incoming(op, call, grad)
    if not differentiable:
        args = named(op, promoted, statistics_of(op, call, promoted, statistics))
    results, inputs = [], named(op, promoted)
    for wrt in wanted:
        sizes = [op.max_incoming(call, wrt, detach(x).abs(), *inputs) for x in as_tuple(grad)]
        size = functools.reduce(torch.maximum, sizes)
        rescaled = None
        if differentiable:
            gradient = _differentiable_pull_back(op, call, wrt, grad, size, promoted)
        else:
            gradient = _pull_back(op, call, wrt, grad, size, args)
            if op.can_overflow and call.group is None:
                rescaled = partial(_pull_back, op, call, wrt, grad, size, args)
        results.append(_fit(op, call, gradient, size, operands[wrt], rescaled))
    return results


def incoming(op: Operator, call: Call, grad: Any) -> Any:
    """`grad` for the formulas. Every rank holds a copy of a reduced result, so theirs add up."""
    grad = tree_map(lambda x: cast(x, call.compute_dtype), grad)
    return collective.sum_across(grad, call.group) if call.group and op.reduces else grad


def _pull_back(
    op: Operator, call: Call, wrt: int, grad: Any, size: Tensor, args: Tensors, scale: float = 1.0
) -> Tensor:
    """`gradient` of `grad * scale`, with its zeros in place. `size` is `max_incoming`."""
    grad = grad if scale == 1 else tree_map(lambda x: x * scale, grad)
    zero = either(op.zero_gradient_where(call, wrt, *args), size == 0)
    return torch.where(zero, 0, op.gradient(call, wrt, grad, *args))


def _differentiable_pull_back(
    op: Operator, call: Call, wrt: int, grad: Any, size: Tensor, operands: Tensors
) -> Tensor:
    """Where the incoming gradient is 0 there is still a derivative by it, so only NaN becomes 0."""
    if isinstance(op, CustomDerivatives):
        return op.differentiable_gradient(call, wrt, grad, *named(op, operands))
    with torch.no_grad():
        trial = named(op, operands, statistics_of(op, call, operands))
        unused = (size == 0) & is_nan(op.gradient(call, wrt, grad, *trial))
        zero = either(op.zero_gradient_where(call, wrt, *trial), unused)
    # A NaN in the derivative of an element that is set to 0 must not get back to any input.
    inputs = range(len(op.arguments)) if operands_broadcast(op, call) else [wrt]
    detached = [detach_where(x, zero) if i in inputs else x for i, x in enumerate(operands)]
    if operands_broadcast(op, call) and not call.dims:
        grad = tree_map(lambda x: detach_where(x, zero), grad)
    args = named(op, detached, statistics_of(op, call, detached))
    return torch.where(zero, 0, op.gradient(call, wrt, grad, *args))


def _fit(
    op: Operator, call: Call, gradient: Tensor, size: Tensor, x: Tensor, scaled: Rescaled
) -> Tensor:
    """Saturates a gradient and gives it the shape and dtype of its input, x."""
    if not op.can_overflow and gradient.shape == x.shape and call.dtype is x.dtype:
        return cast(gradient, x.dtype)
    # GradScaler must see a float16 gradient overflow.
    limit = math.inf if x.dtype is not torch.float16 else -1.0 if call.under_autocast else 1.0
    may_overflow = ~is_finite(size) if limit == math.inf else ~(size <= limit)

    gradient = expand_to(gradient, x)
    extra = gradient.ndim - x.ndim
    dims = [d for d in range(gradient.ndim) if d < extra or x.shape[d - extra] == 1]
    dims = [d for d in dims if gradient.shape[d] != 1]
    if dims:
        terms, gradient = gradient, _add_up(call, gradient, dims, ~is_finite(size), scaled)
        may_overflow = may_overflow.expand([1] * (terms.ndim - size.ndim) + [*size.shape])
        may_overflow = may_overflow.to(terms.dtype).sum(dims, keepdim=True) > 0
    return cast(saturate(gradient, may_overflow, x.dtype), x.dtype).reshape(x.shape)


def _add_up(
    call: Call, terms: Tensor, dims: list[int], may_overflow: Tensor, scaled: Rescaled
) -> Tensor:
    """Sums the gradient of a broadcast input. Terms of both signs may have overflowed.

    `scaled(factor)` gives them for a smaller incoming gradient, at which they can be compared.
    """
    dtype = call.compute_dtype

    def bounded(terms: Tensor) -> Tensor:
        return call.widen(cast(saturate(terms, may_overflow, dtype), dtype))

    if scaled is None:
        finite = bounded(terms)
        return call.divided_sum(lambda s: (finite * s).sum(dims, keepdim=True), None)
    total, factor = call.widen(cast(terms, dtype)).sum(dims, keepdim=True), _SHRINK[dtype]
    small = (bounded(scaled(factor).expand_as(terms)) * _SUM_FACTOR).sum(dims, keepdim=True)
    return torch.where(is_finite(total), total, small * (1 / _SUM_FACTOR) * (1 / factor))


def push_forward(
    op: Operator, call: Call, wrt: int, tangent: Tensor, like: Any, operands: Tensors
) -> Any:
    """The forward-mode derivative by one input. `like` is ones in the shape of the result."""
    if isinstance(op, CustomDerivatives) and op.tangent:
        return op.tangent(call, wrt, tangent, *named(op, operands))
    if isinstance(op, Elementwise):
        tangent = tangent.expand_as(like)
        return _differentiable_pull_back(op, call, wrt, tangent, tangent, operands)

    def pull(grad: Any) -> Tensor:
        grad, one = incoming(op, call, grad), operands[0].new_ones(())
        return _differentiable_pull_back(op, call, wrt, grad, one, operands)

    pulled, transpose = torch.func.vjp(pull, like)[:2]
    pushed = transpose(tangent.to(pulled.dtype).expand_as(pulled))[0]
    if call.segments is not None or not (op.broadcasts or call.dims):
        return pushed
    is_zero = call.amax(tangent.abs().expand_as(pulled)) == 0
    return tree_map(lambda x: torch.where(is_zero & is_nan(x), 0, x), pushed)


def tangents(
    op: Operator, call: Call, of_inputs: Tensors, shapes: Sequence[Any], operands: Tensors
) -> list[Tensor]:
    """The forward-mode derivative of each result. Their `shapes` have the reduced axes."""
    operands, dtype = promote(call, operands), call.compute_dtype
    ones = tuple([torch.ones(tuple(x), dtype=dtype, device=operands[0].device) for x in shapes])
    like = ones if op.results > 1 else ones[0]
    given = {wrt: cast(t, dtype) for wrt, t in enumerate(of_inputs) if t is not None}
    pushed = [as_tuple(push_forward(op, call, *pair, like, operands)) for pair in given.items()]
    not_finite = [~is_finite(t) for t in given.values()]
    if call.dims or not op.broadcasts:
        not_finite = [flags.any() for flags in not_finite]
    unless, results = any_of(not_finite), []
    for parts in zip(*pushed, strict=True):
        # Each part saturates first, since inf - inf would be NaN.
        total = sum((saturate(part, unless) for part in parts[1:]), saturate(parts[0], unless))
        results.append(cast(saturate(total, unless, call.dtype), call.dtype))
    return results
