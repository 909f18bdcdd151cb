"""The shortcut for the box loss: its eight gradients share one `Overlap`."""

from typing import Any

from torch import Tensor

from .._engine import cast
from .._engine.backends.shortcuts import register
from .._losses.boxes import BoxIouLoss, gradient_of, term_of
from .._numerics.boxes import Overlap
from .terms import Terms
from .tools import number


def _term(op: BoxIouLoss, *operands: Any) -> Tensor:
    return term_of(operands[-1], number(1, operands[-1].iou))


def _term_gradient(op: BoxIouLoss, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    return cast(gradient_of(operands[-1], wrt, grad), grad.dtype)


_TERMS = Terms(_term, _term_gradient, lambda op, call, *xs: (Overlap(call, op.kind, xs),))
# An `Overlap` is many times the boxes' size, so it is never kept for backward.
register(
    BoxIouLoss,
    lambda *given: _TERMS.value(*given)[0],
    _TERMS.gradient,
    _TERMS.shared,
    needs_memory=True,
)
