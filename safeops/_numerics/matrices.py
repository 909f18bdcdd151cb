"""Small pieces of matrix algebra."""

import math

import torch
from torch import Tensor

from .._engine.arithmetic import is_finite

MATRIX = (-2, -1)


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


def reciprocal_unless(skipped: Tensor, x: Tensor) -> Tensor:
    """`1 / x`, and 0 with all its derivatives where `skipped`."""
    return torch.where(skipped, math.inf, x).reciprocal()
