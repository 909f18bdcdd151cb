"""What the matrix operators share: their base class, and factorisations that never raise."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._engine.arithmetic import is_finite, is_nan
from .._engine.call import Call
from .._engine.definition import Operator
from .._engine.dtypes import SMALLEST_NORMAL
from .._engine.entry import run
from .._engine.rules import as_tuple
from .exponents import exponent_of, normalised, peak_of

MATRIX = (-2, -1)


class OnMatrices(Operator):
    """Works on whole matrices. An infinite element gives NaN, so every infinity is an overflow."""

    reduces = False
    aligned = False
    fusable = False

    def infinite(self, call: Call, value: Tensor, *operands: Any) -> Tensor:
        return value.new_zeros((), dtype=torch.bool)


class Factorising(OnMatrices):
    """Its statistics are factors from torch, whose own derivatives fail at the edges."""

    def differentiable_gradient(self, call: Call, grad: Any, x: Tensor) -> Tensor:
        """`gradient` for a finite x, built on operators that have the right derivatives."""
        raise NotImplementedError

    def reach(self, call: Call, wrt: int, size: Tensor, x: Tensor, *statistics: Any) -> Tensor:
        return peak_of(size if size.ndim == x.ndim else size.unsqueeze(-2))

    def smooth_gradient(self, call: Call, wrt: int, grad: Any, x: Tensor) -> Tensor:
        reaches = [self.reach(call, wrt, part, x) for part in as_tuple(grad)]
        spoils = ~is_finite(peak_of(x)) & (functools.reduce(torch.maximum, reaches) != 0)
        gradient = self.differentiable_gradient(call, grad, x.nan_to_num(0.0, 0.0, 0.0))
        return gradient * torch.where(spoils, math.nan, x.new_ones(()))


def run_on_matrices(op: Operator, *matrices: Tensor) -> Any:
    # Of several results, some lack an axis.
    return run(op, *matrices, dims=MATRIX if op.results == 1 else ())


def identity_like(x: Tensor) -> Tensor:
    return torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)


def diagonal_of(x: Tensor) -> Tensor:
    """As a row."""
    return x.diagonal(0, -2, -1).unsqueeze(-2)


def plus_transpose(x: Tensor) -> Tensor:
    return x + x.mT


def minus_transpose(x: Tensor) -> Tensor:
    return x - x.mT


def symmetric_part(x: Tensor) -> Tensor:
    """Exactly x where that is symmetric, however large or small."""
    twice = plus_transpose(x)
    return torch.where(is_finite(twice), twice * 0.5, plus_transpose(x * 0.5))


def scaled_eigh(x: Tensor, least_scale: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
    """Of the symmetric part: a row of eigenvalues over 2**e, the eigenvectors, and e.

    For a matrix that is not finite, the values and e are NaN.
    """
    exponent = exponent_of(peak_of(x).clamp_min(least_scale))
    scaled = (x * (-exponent).exp2()).nan_to_num(0.0)
    values, vectors = torch.linalg.eigh(plus_transpose(scaled))
    return nan_where_spoiled(values.unsqueeze(-2), exponent), vectors, exponent - 1


def scaled_svd(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """U, a row of singular values over 2**e, Vh and e, as `scaled_eigh` gives them."""
    scaled, exponent = normalised(x)
    left, values, right = torch.linalg.svd(scaled.nan_to_num(0.0), full_matrices=False)
    return left, nan_where_spoiled(values.unsqueeze(-2), exponent), right, exponent


def nan_where_spoiled(x: Tensor, exponent: Tensor) -> Tensor:
    return x * torch.where(is_nan(exponent), exponent, 1)


def resolution(values: Tensor, rtol: float) -> Tensor:
    """The size up to which a scaled value or gap counts as 0. Anything larger can be divided by."""
    return (peak_of(values) * rtol).clamp_min(SMALLEST_NORMAL[values.dtype])


def without_noise(values: Tensor, rtol: float) -> Tensor:
    return torch.where(values.abs() <= resolution(values, rtol), 0, values)


def reciprocal_unless(skipped: Tensor, x: Tensor) -> Tensor:
    """`1 / x`, and 0 with all its derivatives where `skipped`."""
    return torch.where(skipped, math.inf, x).reciprocal()
