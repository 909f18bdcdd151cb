"""Checks the arguments of the matrix and rotation operators."""

import math
from typing import Any

import torch
from torch import Tensor

from .._engine import check


def matrix(function: str, value: Any) -> None:
    check.tensor(function, "input", value)
    if value.ndim < 2:
        raise ValueError(
            f"{function}: input must have shape (..., rows, columns), got {tuple(value.shape)}. "
            "Pass input.unflatten(-1, (rows, columns)), or input.diag_embed() for a diagonal."
        )


def square(function: str, value: Any) -> None:
    matrix(function, value)
    if value.shape[-1] != value.shape[-2]:
        raise ValueError(
            f"{function}: input must have shape (..., n, n), got {tuple(value.shape)}. Put square "
            "matrices in the last two axes; for samples in rows, pass input.mT @ input."
        )


def vector_in_space(function: str, name: str, value: Any) -> None:
    check.tensor(function, name, value)
    if value.ndim < 1 or value.shape[-1] != 3:
        raise ValueError(
            f"{function}: {name} must have shape (..., 3), got {tuple(value.shape)}. "
            f"Put the three coordinates last, with {name}.movedim(dim, -1) or {name}[..., :3]."
        )


def rotation(function: str, name: str, value: Any) -> None:
    check.tensor(function, name, value)
    if value.ndim < 2 or value.shape[-2] != 3 or value.shape[-1] != 3:
        raise ValueError(
            f"{function}: {name} must have shape (..., 3, 3), got {tuple(value.shape)}. "
            f"Pass {name}[..., :3, :3] for a pose, or {name}.unflatten(-1, (3, 3)) for 9 numbers."
        )


def finite(function: str, name: str, value: Any) -> float:
    number = check.number(function, name, value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{function}: {name} must be finite, got {number}. Pass a finite number.")
    return number


def float_dtype(input: Tensor) -> torch.dtype:
    return input.dtype if input.is_floating_point() else torch.get_default_dtype()


def tolerance(function: str, input: Tensor, rtol: Any) -> dict[str, Any]:
    """The options of a `Truncating` operator."""
    rtol = None if rtol is None else check.number(function, "rtol", rtol, at_least=0, at_most=1)
    return {"rtol": rtol, "precision": float_dtype(input)}
