"""A Cholesky factor of any matrix, after the least of a few shifts of its diagonal."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import is_finite
from .exponents import exponent_of, peak_of
from .matrices import diagonal_of, identity_like, symmetric_part

# The shares of the diagonal that are added, in eps.
_RUNGS = (4, 2**7, 2**12, 2**17)


def factorise(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The lower factor of the symmetric part, the row added to its diagonal, and whether one was.

    Every rung is factorised and `info` chooses, so nothing waits. The CPU stops early.
    """
    a = symmetric_part(x)
    peak = peak_of(a)
    factor, failed = _attempt(a)
    jitter = torch.zeros_like(diagonal_of(a))
    is_shifted = failed = failed & is_finite(peak) & (peak != 0)
    if not _is_known_false(failed):
        own = diagonal_of(a)
        sizes = torch.where(own > 0, own, peak)
        # Powers of two bring each row near 1, which changes no digit and lets no shift overflow.
        roots = (exponent_of(torch.maximum(sizes, peak_of(a, (-2,)))) / 2).floor().exp2()
        scaled, squares = a / (roots * roots.mT), roots * roots
        for shift in _shifts(scaled, sizes / squares):
            shifted, fails = _attempt(scaled + identity_like(a) * shift)
            factor = torch.where(failed, shifted * roots.mT, factor)
            jitter = torch.where(failed, shift * squares, jitter)
            if _is_known_false(failed := failed & fails):
                break
    factor = torch.where(is_finite(peak), torch.where(peak == 0, 0, factor), math.nan)
    return factor, torch.where(is_finite(peak), jitter, math.nan), is_shifted


def _attempt(a: Tensor) -> tuple[Tensor, Tensor]:
    factor, info = torch.linalg.cholesky_ex(a)
    # Not every LAPACK takes a pivot that overflowed to NaN for a failure.
    has_overflowed = ~is_finite(peak_of(diagonal_of(factor)))
    return factor, (info != 0)[..., None, None] | has_overflowed


def _shifts(a: Tensor, sizes: Tensor) -> list[Tensor]:
    """The last one makes the matrix diagonally dominant, so it can't fail."""
    eps = torch.finfo(a.dtype).eps
    others = (a.abs() * (1 - identity_like(a))).sum(-2, keepdim=True)
    margin = torch.maximum(sizes, others) * (_RUNGS[-1] * eps)
    dominant = (others - diagonal_of(a)).clamp_min(0) + margin
    return [*(sizes * (rung * eps) for rung in _RUNGS), dominant]


def _is_known_false(flags: Tensor) -> bool:
    return check.can_look_at(flags) and not flags.any()
