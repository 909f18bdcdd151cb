"""The shortcut for the box loss: its eight gradients share one `Overlap`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._engine.dtypes import cast
from .._engine.shortcuts import register
from .._losses.boxes import BoxIouLoss
from .._numerics.boxes import Overlap
from .terms import Terms
from .tools import number


def _term(op: BoxIouLoss, *operands: Any) -> Tensor:
    *coordinates, overlap = operands
    return op.term_of(overlap, number(1, overlap.iou), coordinates)


def _term_gradient(op: BoxIouLoss, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    *coordinates, overlap = operands
    return cast(op.gradient_of(overlap, wrt, grad, coordinates), grad.dtype)


_TERMS = Terms(_term, _term_gradient, lambda op, *coordinates: (Overlap(op.kind, coordinates),))
# An `Overlap` is many times the boxes' size, so it is never kept for backward.
register(
    BoxIouLoss,
    lambda *given: _TERMS.value(*given)[0],
    _TERMS.gradient,
    _TERMS.shared,
    is_bulky=True,
)
