"""Lends a result to its backward pass. The caller may still change it in place."""

from __future__ import annotations

from torch import Tensor

from . import compat
from .operator import Operator


def applies(op: Operator) -> bool:
    """Whether the gradient can use the result, which rounding to a narrower dtype rules out."""
    return op.holds_result and op.dtype is op.compute_dtype


def hold(op: Operator, result: Tensor) -> None:
    if applies(op) and not result.is_inference() and compat.saves_tensors_as_they_are():
        # The result itself would refer back to its own node.
        op.held = result.detach(), compat.version(result)


def take(op: Operator) -> Tensor | None:
    """The result, to read only; None if it was never held, was taken before, or has changed."""
    result, version = op.__dict__.pop("held", (None, 0))
    return result if result is not None and compat.version(result) == version else None
