"""torch's own factor and its gradient, for a batch that needs no shift and no rescaling."""

from __future__ import annotations

import torch
from torch import Tensor

from .._engine.call import Call
from .._engine.mending import is_finite_throughout
from .._engine.shortcuts import register
from .._numerics.exponents import peak_of
from .._numerics.matrices import diagonal_of, plus_transpose
from .._ops.cholesky import SafeCholesky, twice_pulled_back

# Within these sizes of the pivots and of the incoming gradient, nothing underflows on the way.
_SMALL, _LARGE, _FAINT = 2.0**-20, 2.0**20, 2.0**-50


def _value(op: SafeCholesky, call: Call, x: Tensor) -> Tensor | None:
    factor, info = torch.linalg.cholesky_ex(plus_transpose(x).mul_(0.5))
    return None if info.any() or not is_finite_throughout(diagonal_of(factor)) else factor


def _factor(op: SafeCholesky, call: Call, x: Tensor) -> tuple[Tensor] | None:
    return None if (factor := _value(op, call, x)) is None else (factor,)


def _gradient(
    op: SafeCholesky, call: Call, wrt: int, grad: Tensor, x: Tensor, factor: Tensor
) -> Tensor | None:
    grad = grad.tril()
    (lowest, highest), peak = diagonal_of(factor).aminmax(), peak_of(grad)
    if lowest < _SMALL or highest > _LARGE or ((peak < _FAINT) & (peak > 0)).any():
        return None
    result = twice_pulled_back(factor, grad).mul_(0.5)
    return result if is_finite_throughout(result) else None


register(
    SafeCholesky,
    _value,
    _gradient,
    _factor,
    when=lambda op, call: not op.upper,
    reads_result=True,
    is_bulky=True,
)
