"""The plain path on the CPU: try the ordinary formula, and mend only what it got wrong.

An element that the shortcut returns finite is kept whatever its neighbours are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from . import careful, holding
from .arithmetic import expand_to
from .dtypes import cast
from .elementwise import Elementwise
from .operator import Operands, Operator
from .quick import number

# Picking elements out pays from this size on.
_WORTH_PICKING = 4096
# torch computes a tail that doesn't fill its vectors with other code, and other last bits.
_VECTOR = 64


def value(op: Operator, operands: Operands) -> Tensor:
    """The result with reduced axes kept, in a tensor of its own."""
    promoted = careful.promote(op, operands)
    result = op.quick_value(*promoted)
    if result is None:
        promoted += op.statistics(*promoted)
        result = careful.fill_poles(op, op.value(*promoted), promoted)
    result = cast(result, op.dtype)
    if not _is_finite(result):
        return _mend(op, result, operands, lambda *picked: careful.value(op, picked)[0])
    if op.holds_result:
        holding.hold(op, result)
    return result


def gradients(
    op: Operator,
    wanted: Sequence[int],
    grad: Tensor,
    operands: Operands,
    shared: Operands = (),
) -> list[Tensor]:
    """`shared` is what the forward pass remembered, if anything."""
    promoted = careful.promote(op, operands)
    grad = cast(grad, op.compute_dtype)
    shared = shared or op.quick_shared(*promoted)
    everything: Operands = ()
    results: list[Tensor] = []
    for wrt in wanted:
        x = operands[wrt]
        if results and op.antisymmetric and _are_alike(x, results[0]):
            # Unlike `neg`, this makes no -0.
            results.append(number(0, x) - results[0])
            continue
        result = op.quick_gradient(wrt, grad, *promoted, *shared)
        if result is None:
            everything = everything or (*promoted, *op.statistics(*promoted))
            result = op.gradient(wrt, grad, *everything)
            if (flat := op.flat(wrt, *everything)) is not None:
                result = torch.where(flat, 0, result)
        if result.shape != x.shape:
            result = expand_to(result, x).sum_to_size(x.shape)
        result = cast(result, x.dtype)
        if not _is_finite(result):
            result = _mend(op, result, (grad, *operands), partial(_careful_gradient, op, wrt))
        results.append(result)
    return results


def _are_alike(x: Tensor, y: Tensor) -> bool:
    return x.dtype is y.dtype and x.shape == y.shape


def _careful_gradient(op: Operator, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
    return careful.gradients(op, (wrt,), grad, operands)[0]


def _is_finite(x: Tensor) -> bool:
    size = x.numel()
    # A sum is the cheapest pass and `dot` the cheapest call, but finite elements can overflow them.
    total = x if size == 1 else x.dot(x) if size < _WORTH_PICKING and x.ndim == 1 else x.sum()
    return math.isfinite(total.item()) or all(math.isfinite(end.item()) for end in x.aminmax())


def _mend(op: Operator, result: Tensor, given: Operands, formula: Callable[..., Tensor]) -> Tensor:
    """`result`, with `formula(*given)` where it is not finite."""
    shape = result.shape
    if (
        isinstance(op, Elementwise)
        and result.numel() >= _WORTH_PICKING
        and torch.broadcast_tensors(*given)[0].shape == shape
    ):
        places = (result - result).nonzero()
        wrong = torch.cat([places, places[:1].expand(-len(places) % _VECTOR, -1)]).unbind(1)
        return result.clone().index_put_(wrong, formula(*(x.expand(shape)[wrong] for x in given)))
    return torch.where(result.isfinite(), result, formula(*given))
