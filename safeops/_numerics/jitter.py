"""A Cholesky factor of any matrix, after adding little more to its diagonal than it needs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine import Call, cast, compat, private
from .._engine.arithmetic import clamp_finite, is_finite
from .exponents import exponent_of, normalised, peak_of, restored
from .factorisations import element_error
from .matrices import diagonal_of, identity_like
from .refusals import read_any

#: The least power of two that works can leave a pivot next to 0, so this much more is added.
MARGIN = 1.5
# The search finds a share among 2**6 powers of two.
_BISECTIONS = 6


class Jittered(NamedTuple):
    """The lower factor of `a + diag(own_share * diag(a) + peak_share * peak)`, with both in rows.

    The peak is the largest diagonal element, or for a plainly indefinite matrix the largest of all.
    """

    factor: Tensor
    own_share: Tensor
    peak_share: Tensor

    def is_shifted(self) -> Tensor:
        return self.own_share + self.peak_share > 0

    def shift(self, a: Tensor) -> Tensor:
        return self.own_share * diagonal_of(a) + self.peak_share * _peak(a)

    def through_shift(self, gradient: Tensor, a: Tensor) -> Tensor:
        """The gradient of `a`, given that of the shifted matrix. The shares are constants."""
        by_shift, exponent = normalised(clamp_finite(diagonal_of(gradient)))
        is_peak = a.abs() == (peak := _peak(a))
        is_peak = is_peak & ((identity_like(a) == 1) | (diagonal_of(a) < peak).all(-1, True))
        peak_slope = a.detach().sign() * is_peak / is_peak.sum((-2, -1), True).clamp_min(1)
        by_peak = (self.peak_share * by_shift).sum(-1, keepdim=True)
        extra = identity_like(a) * (self.own_share * by_shift) + peak_slope * by_peak
        return gradient + clamp_finite(restored(extra, exponent))


def factorise(call: Call, a: Tensor, precision: torch.dtype) -> Jittered:
    """For a symmetric matrix that was rounded to `precision`."""
    if compat.is_recording_graph() and not (compat.is_shipping() or private.transform_is_active()):
        return Jittered(*_factorise_when_run(a.detach(), precision, call.wide_dtype))
    return _factorise(a, precision, call.wide_dtype)


@torch.library.custom_op("safeops::jittered_cholesky", mutates_args=())
def _factorise_when_run(
    a: Tensor, precision: torch.dtype, wide: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """One node of a compiled graph, so that a healthy matrix is factorised once there too."""
    factor, own_share, peak_share = (x.contiguous() for x in _factorise(a, precision, wide))
    return factor, own_share, peak_share


@_factorise_when_run.register_fake
def _(a: Tensor, precision: torch.dtype, wide: torch.dtype) -> tuple[Tensor, ...]:
    row = (*a.shape[:-2], 1, a.shape[-1])
    return a.new_empty(a.shape), a.new_empty(row), a.new_empty(row)


def _factorise(a: Tensor, precision: torch.dtype, wide: torch.dtype) -> Jittered:
    """Where no value can be read, as in a captured CUDA graph, every step of the search runs."""
    peak = peak_of(a)
    factor, works = _attempt(a)
    own_share, peak_share = torch.zeros_like(diagonal_of(a)), torch.zeros_like(diagonal_of(a))
    failed = ~works & is_finite(peak) & (peak != 0)
    if read_any(failed) is not False:
        found = _search(a, precision, wide, failed)
        factor, own_share, peak_share = (
            torch.where(failed, cast(new, a.dtype), old)
            for new, old in zip(found, (factor, own_share, peak_share), strict=True)
        )
    factor = torch.where(is_finite(peak), torch.where(peak == 0, 0, factor), math.nan)
    return Jittered(factor, own_share, peak_share)


def _search(a: Tensor, precision: torch.dtype, wide: torch.dtype, failed: Tensor) -> Jittered:
    """Bisects for the least share that works: of each diagonal element, or else of the peak.

    It runs in the widest float, where the result is the factor of the shifted matrix and not of
    rounding errors as large as the shift.
    """
    # After a smaller share, rounding the gradient's huge elements would leave it few digits.
    least_own = math.log2(4 * torch.finfo(a.dtype).eps)
    root = (exponent_of(cast(peak_of(a), wide)) / 2).floor().exp2()
    a = a / root / root
    diagonal, peak = diagonal_of(a), _peak(a)
    size = torch.ones_like(diagonal).sum(-1, keepdim=True).clamp_min(1)

    def attempt(share: Tensor, is_own: Tensor) -> tuple[Tensor, Tensor]:
        return _attempt(a + identity_like(a) * (share * torch.where(is_own, diagonal, peak)))

    # A share of each element suits mixed units, but only as far as rounding can explain the need.
    most_own = (element_error(precision, sums=16) * size.sqrt()).log2().ceil()
    factor, own_works = attempt(most_own.exp2(), diagonal > 0)
    is_own = own_works & (diagonal > 0)
    # 4 n peaks make any matrix diagonally dominant.
    high = torch.where(own_works, most_own, (4 * size).log2().ceil())
    low = torch.where(own_works, least_own - 1, high - 2**_BISECTIONS)
    for _ in range(_BISECTIONS):
        if read_any(is_open := failed & (high - low > 1)) is False:
            break
        middle = ((low + high) / 2).ceil()
        trial, works = attempt(middle.exp2(), is_own)
        factor = torch.where(is_open & works, trial, factor)
        low, high = torch.where(works, low, middle), torch.where(works, middle, high)
    trial, works = attempt(MARGIN * high.exp2(), is_own)
    share = torch.where(works, MARGIN * high.exp2(), high.exp2())
    factor = torch.where(works, trial, factor) * root
    return Jittered(factor, share * is_own, share * ~is_own)


def _attempt(a: Tensor) -> tuple[Tensor, Tensor]:
    factor, info = torch.linalg.cholesky_ex(a)
    # Not every LAPACK takes a pivot that overflowed to NaN for a failure.
    return factor, (info == 0)[..., None, None] & is_finite(peak_of(diagonal_of(factor)))


def _peak(a: Tensor) -> Tensor:
    of_all, of_diagonal = peak_of(a), peak_of(diagonal_of(a).clamp_min(0))
    return torch.where(of_diagonal >= of_all / 2, of_diagonal, of_all)
