"""`eigh` and the SVD that never raise, and how much of each value is rounding noise.

No share of the largest value tells noise from signal. A covariance in mixed units has true
eigenvalues far below 1 eps of it, and rounding to bfloat16 makes false ones at 1e-3. Rounding is
relative to each element, so each value is judged by the elements that its own vectors touch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine import SMALLEST_NORMAL, Call, S, cast
from .exponents import exponent_of, normalised, peak_of, propagate_nan
from .matrices import identity_like, plus_transpose
from .matrix_operators import Factorising


class Tolerance(NamedTuple):
    #: The caller's own cut-off, as a share of the largest value.
    rtol: float | None
    #: The dtype that the matrix was rounded to.
    precision: torch.dtype


class Truncating(Factorising[S]):
    """An operator for which a small value or gap counts as 0. Its options are a `Tolerance`."""

    rtol: float | None
    precision: torch.dtype

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.rtol, self.precision)


class Factors(NamedTuple):
    """The matrix is `left * values @ right.mT * 2**exponent`.

    The vectors have the matrix's dtype, and the rest is in the widest float, in rows. For a matrix
    that is not finite, the values and the exponent are NaN.
    """

    left: Tensor
    values: Tensor
    right: Tensor
    exponent: Tensor
    #: The size up to which each value counts as 0. Anything larger can be divided by.
    noise: Tensor
    #: Two values are equal if their gap is at most the sum of these.
    gap_noise: Tensor

    def without_noise(self) -> Tensor:
        # Subtracted, so that in an exported model it keeps its derivative.
        return self.values - torch.where(self.values.abs() <= self.noise, self.values.detach(), 0)

    def ordered(self, descending: bool) -> Factors:
        """With noise set to 0, which may move it past a true value in smaller units."""
        values, order = self.without_noise().sort(dim=-1, descending=descending, stable=True)

        def pick(x: Tensor) -> Tensor:
            return x.gather(-1, order.expand_as(x))

        left = pick(self.left)
        right = left if self.right is self.left else pick(self.right)
        return Factors(left, values, right, self.exponent, pick(self.noise), pick(self.gap_noise))


class Decomposed(NamedTuple):
    """Sorted `Factors` as statistics: the matrix is `u * values @ vh * 2**exponent`."""

    u: Tensor
    values: Tensor
    vh: Tensor
    exponent: Tensor
    #: The pairs of values whose vectors may be turned into each other with no effect.
    ties: Tensor


def eigh(call: Call, x: Tensor, tolerance: Tolerance, least_scale: float = 0.0) -> Factors:
    """Of the symmetric part. The scale is large enough for a value of `least_scale` too."""
    exponent = exponent_of(call.widen(peak_of(x)).clamp_min(least_scale))
    scaled = plus_transpose((x * (-exponent).exp2()).nan_to_num(0.0))
    values, vectors = torch.linalg.eigh(scaled)
    values, exponent = values.unsqueeze(-2), exponent - 1
    noise = _noise(scaled, vectors, values, vectors, exponent, tolerance)
    if x.dtype is torch.float64:  # no rounding follows, so make them orthogonal to the last bit
        vectors = vectors + vectors @ (identity_like(x) - vectors.mT @ vectors) / 2
    vectors = cast(vectors, x.dtype)
    return Factors(vectors, propagate_nan(values, exponent), vectors, exponent, *noise)


def svd(call: Call, x: Tensor, tolerance: Tolerance) -> Factors:
    scaled, exponent = normalised(call.widen(x))
    scaled = scaled.nan_to_num(0.0)
    u, values, vh = torch.linalg.svd(scaled, full_matrices=False)
    values = values.unsqueeze(-2)
    noise = _noise(scaled, u, values, vh.mT, exponent, tolerance)
    left, right = cast(u, x.dtype), cast(vh.mT, x.dtype)
    return Factors(left, propagate_nan(values, exponent), right, exponent, *noise)


def element_error(precision: torch.dtype, roundings: int = 2, sums: float = 3.5) -> float:
    """The relative error of an element: from its own dtype, and from the sums that made it.

    `x.mT @ x / n` is rounded twice. Summing some hundreds of products adds up to 3.5 eps of
    float32, in which the half types are summed too.
    """
    summed = torch.promote_types(precision, torch.float32)
    return roundings / 2 * torch.finfo(precision).eps + sums * torch.finfo(summed).eps


def _noise(
    matrix: Tensor, u: Tensor, values: Tensor, v: Tensor, exponent: Tensor, tolerance: Tolerance
) -> tuple[Tensor, Tensor]:
    """`Factors.noise` and `gap_noise`. An error E in the matrix moves a value by uᵀ E v."""
    smallest = SMALLEST_NORMAL[values.dtype]
    if tolerance.rtol is not None:
        noise = (peak_of(values) * tolerance.rtol).clamp_min(smallest).expand_as(values)
        return noise, noise / 2
    is_symmetric = u is v
    matrix, u, values = matrix.detach(), u.detach(), values.detach()
    v = u if is_symmetric else v.detach()
    # This bounds the factorisation's own error, which matters if there was no wider float.
    residual = (matrix @ v - u * values).square().sum(-2, keepdim=True).sqrt()
    floor = (2 * residual).clamp_min(smallest)

    sizes = matrix.abs()
    if tolerance.precision is torch.float16:
        # Its subnormals begin at 6e-5, and are as uncertain as that number is.
        sizes = sizes.maximum(SMALLEST_NORMAL[torch.float16] * (-exponent).exp2())
    # Per unit of relative error: if all errors push one way, and if they are independent.
    narrow = torch.promote_types(tolerance.precision, torch.float32)
    worst = _diagonal_form(u, sizes, v, lambda x: cast(x, narrow).abs())
    typical = _diagonal_form(u, sizes, v, torch.square).sqrt()

    # Independent errors spread a group of m equal values by sqrt(m) times what they move one.
    largest_group = values.new_ones(()) * max(matrix.shape[-2:])
    noise = worst.minimum(typical * largest_group.sqrt()) * element_error(tolerance.precision)
    group = ((values - values.mT).abs() <= noise).sum(-2, keepdim=True, dtype=values.dtype)
    spread = worst.minimum(typical * group.sqrt()).maximum(values.abs())
    gap_noise = spread * element_error(tolerance.precision, roundings=1)
    if is_symmetric:
        noise = torch.where(_has_ridge(values, noise), 0, noise)
    return noise + floor, gap_noise + floor


def _diagonal_form(u: Tensor, a: Tensor, v: Tensor, size: Callable[[Tensor], Tensor]) -> Tensor:
    """The diagonal of `uᵀ a v`, with each element replaced by its `size`, as a row."""
    left = size(u)
    return (left * (size(a) @ (left if v is u else size(v)))).sum(-2, keepdim=True)


def _has_ridge(values: Tensor, noise: Tensor) -> Tensor:
    """Whether small eigenvalues cluster above 0, as after adding c * I. Noise has both signs."""
    is_crowded = ((values - values.mT).abs() <= values / 3).sum(-2, keepdim=True) >= 3
    is_definite = (values > noise / 16).all(-1, keepdim=True)
    return is_definite & (is_crowded & (values <= noise)).any(-1, keepdim=True)
