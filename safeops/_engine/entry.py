"""The way into the engine."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import check, function, jagged, promotion
from .definition import Elementwise, Operator


def run(
    op: Operator,
    *operands: Any,
    dims: tuple[int, ...] = (),
    keepdim: bool = False,
    group: str | None = None,
    segments: int | None = None,
) -> Tensor:
    """Runs an operator on its inputs, followed by any other tensors and last a mask or an index.

    `dims` and `group` are what `check.dims` and `check.group` return.
    """
    if isinstance(op, Elementwise) and any(map(jagged.is_jagged, operands)):
        return jagged.on_values(run, op, operands)
    if torch.compiler.is_dynamo_compiling():
        from . import traced

        options = tuple([getattr(op, name) for name in getattr(op, "__match_args__", ())])
        return traced.run(type(op).__name__, options, operands, dims, keepdim, group, segments)
    return function.apply(*promotion.prepare(op, operands, dims, keepdim, group, segments))


def run_masked(
    op: Operator,
    input: Tensor,
    mask: Tensor | None,
    dim: Any,
    keepdim: bool = False,
    *,
    weights: bool = False,
    group: Any = None,
) -> Tensor:
    """Checks the arguments that every masked operator takes, and runs one."""
    check.tensor(op.name, "input", input)
    result: Tensor = run(
        op,
        input,
        check.mask(op.name, mask, input.shape, weights=weights),
        dims=check.dims(op.name, dim, input.ndim),
        keepdim=check.flag(op.name, "keepdim", keepdim),
        group=check.group(op.name, group),
    )
    return result
