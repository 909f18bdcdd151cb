"""Equal eigenvalues or singular values, and the gradients that they leave undetermined.

For `V f(w) Vᵀ` with incoming gradient G in the eigenvectors' basis, the true gradient within a
group of equal values is `f' G`. Backward is sent `f' diag(G)` for the values, and for the vectors
something that in the same basis is `M = 2 f G`. It can't tell these from the gradients of another
loss, so it can't supply the part off the diagonal. But it can estimate how large that would be.
"""

import math

import torch
from torch import Tensor

from .exponents import exponent_of, peak_of, restored
from .factorisations import Decomposed
from .matrices import MATRIX, diagonal_of, identity_like

# The share of the gradient, by norm, that may be undetermined. A large matrix has a near-tie now
# and then by chance, so where under 1 pair in 500 is tied, more may be.
_SHARE, _SHARE_IF_RARE, _RARE = 0.01, 0.1, 1 / 500
# A sum of squares that is this much smaller than another is its rounding error.
_NEGLIGIBLE = 1e-6


def ties_among(values: Tensor, gap_noise: Tensor) -> Tensor:
    """Which pairs of a row count as equal. Each value is equal to itself."""
    values = values.detach()
    return (values - values.mT).abs() <= gap_noise + gap_noise.mT


def is_undetermined(
    gradient: Tensor,
    stats: Decomposed,
    precision: torch.dtype,
    by_values: Tensor,
    by_vectors: Tensor,
    exponent: Tensor,
) -> Tensor:
    """For each matrix, whether a significant share of its gradient is missing.

    `by_values` is the gradient of the values, and `by_vectors * 2**exponent` is M over their scale.
    """
    values, ties, by_values = stats.values, stats.ties, by_values.unsqueeze(-2)
    scale = exponent_of(peak_of(gradient).to(values.dtype))
    gradient, by_values = (x.to(values.dtype) * (-scale).exp2() for x in (gradient, by_values))
    m = restored(by_vectors.to(values.dtype), exponent - scale)
    missing = _missing(by_values, m, values, ties)
    others = (ties.sum(MATRIX, keepdim=True) - ties.shape[-1]).to(missing.dtype)
    share = torch.where(others <= _RARE * ties.shape[-1] ** 2, _SHARE_IF_RARE, _SHARE)
    # In a half type, any large matrix has so many near-ties that it loses about sqrt(eps).
    share = share.clamp_min(3 * math.sqrt(torch.finfo(precision).eps))
    return missing > share.square() * gradient.square().sum(MATRIX, keepdim=True)


def _missing(by_values: Tensor, m: Tensor, values: Tensor, ties: Tensor) -> Tensor:
    """The squared norm of `f' G` off the diagonal, within the groups."""
    pairs = ties & (identity_like(m) == 0)

    def in_group(x: Tensor) -> Tensor:
        return torch.where(pairs, x, 0).sum(-2, keepdim=True)

    def variation(row: Tensor) -> Tensor:
        return in_group((row - row.mT).square()) / 4

    # A loss on one vector of a group fills one side of M only. It has no gradient to be missed.
    off_diagonal, diagonal = in_group((m * m.mT).abs()), diagonal_of(m)
    on_diagonal = in_group(diagonal.square() + diagonal.mT.square()) / 2
    sizes = torch.where(values == 0, peak_of(values), values).square()

    # (f' / 2f)² is how the values' gradient follows M's diagonal. It is 0 for a loss that sees the
    # group's subspace and a symmetric function of its values. With no evidence, f is taken as w.
    negligible = _NEGLIGIBLE * off_diagonal
    ratio = torch.where(
        on_diagonal > negligible, in_group(by_values**2) / on_diagonal, 0.25 / sizes
    )
    of_values, of_vectors = variation(by_values), variation(diagonal)
    ratio = torch.where(of_vectors > negligible, of_values / of_vectors, ratio)
    missing = torch.where(off_diagonal > 0, ratio * off_diagonal, 0)
    # Where f is 0, as the logarithm is at 1, only the values' gradient shows how large G is.
    is_silent = in_group(m.square()) + on_diagonal <= _NEGLIGIBLE * sizes * of_values
    return torch.where(is_silent, of_values, missing).sum(-1, keepdim=True)
