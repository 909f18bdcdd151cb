"""torch's own factor and its gradient, for a batch that needs no shift and no rescaling."""

import torch
from torch import Tensor

from .._engine import Call
from .._engine.backends.recompute import all_finite
from .._engine.backends.shortcuts import register
from .._numerics.exponents import peak_of
from .._numerics.matrices import diagonal_of
from .._ops.cholesky import SafeCholesky, twice_pulled_back

# Within these sizes of the pivots and of the incoming gradient, nothing underflows on the way.
_SMALL, _LARGE, _TINY = 2.0**-20, 2.0**20, 2.0**-50


def _value(op: SafeCholesky, call: Call, x: Tensor) -> Tensor | None:
    factor, info = torch.linalg.cholesky_ex(x)
    is_finite = all_finite(x) and all_finite(diagonal_of(factor))
    return factor if is_finite and not info.any() else None


def _factor(op: SafeCholesky, call: Call, x: Tensor) -> tuple[Tensor] | None:
    return None if (factor := _value(op, call, x)) is None else (factor,)


def _gradient(
    op: SafeCholesky, call: Call, wrt: int, grad: Tensor, x: Tensor, factor: Tensor
) -> Tensor | None:
    grad = grad.tril()
    (lowest, highest), peak = diagonal_of(factor).aminmax(), peak_of(grad)
    if lowest < _SMALL or highest > _LARGE or ((peak < _TINY) & (peak > 0)).any():
        return None
    result = twice_pulled_back(factor, grad).mul_(0.5)
    return result if all_finite(result) else None


register(
    SafeCholesky,
    _value,
    _gradient,
    _factor,
    when=lambda op, call: not op.upper,
    reads_result=True,
    needs_memory=True,
)
