"""The plain path on the CPU: try the ordinary formula, and mend only what it got wrong.

An element that the shortcut returns finite is kept whatever its neighbours are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import careful
from .dtypes import cast
from .operator import Operands, Operator


def value(op: Operator, operands: Operands) -> Tensor:
    promoted = careful.promote(op, operands)
    result = op.quick_value(*promoted)
    if result is None:
        promoted += op.statistics(*promoted)
        result = careful.fill_poles(op, op.value(*promoted), promoted)
    result = cast(result, op.dtype)
    if _is_finite(result):
        return result
    return torch.where(result.isfinite(), result, careful.value(op, operands)[0])


def gradients(
    op: Operator, wanted: Sequence[int], grad: Tensor, operands: Operands
) -> list[Tensor]:
    promoted = careful.promote(op, operands)
    grad = cast(grad, op.compute_dtype)
    results = []
    for wrt in wanted:
        x = operands[wrt]
        result = op.quick_gradient(wrt, grad, *promoted)
        if result is None:
            everything = (*promoted, *op.statistics(*promoted))
            result = op.gradient(wrt, grad, *everything)
            if (flat := op.flat(wrt, *everything)) is not None:
                result = torch.where(flat, 0, result)
        if result.shape != x.shape:
            result = result.expand(torch.broadcast_shapes(result.shape, x.shape))
            result = result.sum_to_size(x.shape)
        result = cast(result, x.dtype)
        if not _is_finite(result):
            (mended,) = careful.gradients(op, (wrt,), grad, operands)
            result = torch.where(result.isfinite(), result, mended)
        results.append(result)
    return results


def _is_finite(x: Tensor) -> bool:
    # A sum is the cheapest pass, but finite elements can overflow it.
    return math.isfinite(x.sum().item()) or all(math.isfinite(end.item()) for end in x.aminmax())
