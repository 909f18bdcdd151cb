"""Refuses wrong values in the matrix operators, which may wait for a device to read a flag."""

import torch
from torch import Tensor

from .._engine import compat, private
from .exponents import normalised, restored
from .matrices import MATRIX, minus_transpose

# How much of a matrix, by norm, its difference from its transpose may be. Products in bfloat16
# reach 0.5%, and a float32 filter drifts. `gradcheck` moves a float64 matrix by 1e-6.
_ASYMMETRY, _FLOAT64_ASYMMETRY, _GRADCHECK_STEP = 0.02, 1e-4, 2.000001e-6
_FID = (
    " For the trace of sqrtm(a @ b), as in FID, write root = safe_sqrtm(a) and then "
    "safe_sqrtm(root @ b @ root).trace()."
)


def read_any(flags: Tensor) -> bool | None:
    """Whether any flag is set, in the whole batch of a `vmap`. None if they have no values yet."""
    if compat.is_recording_graph() or compat.is_shipping() or compat.is_capturing_cuda_graph():
        return None
    flags = torch.func.debug_unwrap(flags)
    return bool(flags.any()) if compat.holds_values(flags) else None


def refuse(flags: Tensor, error: type[Exception], message: str) -> None:
    """Raises if a flag is set. In a graph, that becomes an assertion."""
    if (is_wrong := read_any(flags)) is not None:
        if is_wrong:
            raise error(message)
    elif compat.has_assertions(flags) and not (
        compat.must_stand_alone() or private.is_legacy_batch(flags)
    ):
        private.assert_async(~torch.func.debug_unwrap(flags).any(), message)


def require_symmetric(function: str, x: Tensor, precision: torch.dtype) -> None:
    scaled, exponent = normalised(x.detach())
    size, skew = (a.square().sum(MATRIX, True).sqrt() for a in (scaled, minus_transpose(scaled)))
    limit = _FLOAT64_ASYMMETRY if precision is torch.float64 else _ASYMMETRY
    is_wrong = skew > limit * size
    if precision is torch.float64:
        is_wrong = is_wrong & (restored(skew, exponent) > _GRADCHECK_STEP)
    refuse(
        is_wrong,
        ValueError,
        f"{function}: input must be symmetric, got a matrix A whose A - A.mT is above {limit:.2%} "
        "of it by norm. If rounding did that, pass (A + A.mT) / 2."
        + (_FID if function in ("safe_sqrtm", "safe_powm", "matrix_function") else ""),
    )
