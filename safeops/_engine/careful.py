"""An operator's formulas with the shared rules around them. Every path runs or compiles these."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .arithmetic import any_of, clamp_finite, expand_to, is_finite, saturate
from .compat import assert_async, detach
from .dtypes import LARGEST, cast, widen
from .operator import Operands, Operator, divided_sum


def promote(op: Operator, operands: Operands) -> list[Tensor]:
    """The operands with their floats in the dtype that the formulas use."""
    dtype = op.compute_dtype
    promoted = [*operands]
    for position, x in enumerate(operands):
        if x is not None and x.dtype is not dtype and x.is_floating_point():
            promoted[position] = x.to(dtype=dtype)
    return promoted


def assert_valid(op: Operator, operands: Operands) -> None:
    """Refuses wrong values without reading any."""
    for flags, message in op.objections(operands):
        wrong = flags.any()
        # A DTensor has no rule for the assertion, so each rank answers for its own shard.
        wrong = wrong.to_local() if hasattr(wrong, "to_local") else wrong
        assert_async(~wrong, f"{op.name}: {message}")


def value(op: Operator, operands: Operands) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The result, with reduced axes kept, and the statistics."""
    operands = promote(op, operands)
    statistics = op.statistics(*operands)
    result = op.value(*operands, *statistics)
    if op.can_overflow:
        result = saturate(result, unless=op.infinite(result, operands, statistics), dtype=op.dtype)
    return cast(fill_poles(op, result, (*operands, *statistics)), op.dtype), statistics


def fill_poles(op: Operator, result: Tensor, operands: Operands) -> Tensor:
    fill = getattr(op, "fill", None)
    pole = None if fill is None else op.pole(*operands)
    return result if fill is None or pole is None else torch.where(pole, fill, result)


def gradients(
    op: Operator,
    wanted: Sequence[int],
    grad: Tensor,
    operands: Operands,
    statistics: Sequence[Tensor] | None = None,
    *,
    smooth: bool = False,
) -> list[Tensor]:
    """The gradients of the `wanted` inputs. With `smooth`, they can be differentiated."""
    promoted = promote(op, operands)
    grad = op.gather(cast(grad, op.compute_dtype))
    if not smooth:
        promoted += op.statistics(*promoted) if statistics is None else statistics
    pull_back = op.smooth_pull_back if smooth else op.pull_back
    results = []
    for wrt in wanted:
        reach = op.reach(wrt, detach(grad).abs(), promoted)
        results.append(_fit(op, pull_back(wrt, grad, reach, promoted), reach, operands[wrt]))
    return results


def _fit(op: Operator, gradient: Tensor, reach: Tensor, x: Tensor) -> Tensor:
    """Saturates a gradient and gives it the shape and dtype of its input, x."""
    if not op.can_overflow and gradient.shape == x.shape and op.dtype is x.dtype:
        return cast(gradient, x.dtype)
    # GradScaler must see a float16 gradient overflow.
    limit = math.inf if x.dtype is not torch.float16 else -1.0 if op.under_autocast else 1.0
    may_overflow = ~is_finite(reach) if limit == math.inf else ~(reach <= limit)

    gradient = expand_to(gradient, x)
    extra = gradient.ndim - x.ndim
    dims = [d for d in range(gradient.ndim) if d < extra or x.shape[d - extra] == 1]
    dims = [d for d in dims if gradient.shape[d] != 1]
    if dims:
        # Terms far beyond the dtype's range could add up to NaN.
        terms = saturate(gradient, unless=~is_finite(reach), dtype=op.compute_dtype)
        terms = cast(terms, op.compute_dtype)
        gradient = divided_sum(lambda s: (widen(terms) * s).sum(dims, keepdim=True), None, terms)
        may_overflow = may_overflow[(None,) * (terms.ndim - may_overflow.ndim)]
        may_overflow = may_overflow.to(terms.dtype).sum(dims, keepdim=True) > 0
    return cast(saturate(gradient, may_overflow, x.dtype), x.dtype).reshape(x.shape)


def tangent(
    op: Operator, tangents: Sequence[Tensor | None], shape: Sequence[int], operands: Operands
) -> Tensor:
    """The forward-mode derivative of a result whose shape, with reduced axes kept, is `shape`."""
    operands = promote(op, operands)
    like = torch.ones(tuple(shape), dtype=op.compute_dtype, device=operands[0].device)
    given = {wrt: cast(t, op.compute_dtype) for wrt, t in enumerate(tangents) if t is not None}
    parts = [op.push_forward(wrt, t, like, operands) for wrt, t in given.items()]
    not_finite = [~is_finite(t) for t in given.values()]
    if op.dims or not op.aligned:
        not_finite = [flags.any() for flags in not_finite]
    unless = any_of(not_finite)
    # Two overflowing parts of opposite sign must not meet.
    total = sum((saturate(part, unless) for part in parts[1:]), saturate(parts[0], unless))
    return cast(torch.where(unless, total, clamp_finite(total, op.dtype)), op.dtype)


def count_events(op: Operator, operands: Operands) -> int:
    """How many elements lay outside the domain, or were filled or saturated."""
    operands = promote(op, operands)
    statistics = op.statistics(*operands)
    everything = (*operands, *statistics)
    raw = op.value(*everything)
    saturated = (raw.abs() >= LARGEST[op.dtype]) & ~op.infinite(raw, operands, statistics)
    if (pole := op.pole(*everything)) is not None:
        saturated = saturated & ~pole
    return int(saturated.sum() + op.count_outside(everything, raw.shape))
