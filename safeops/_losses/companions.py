"""Checks of the tensors that a loss takes by keyword, beside its input and target."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._engine import check


def fitting(function: str, name: str, value: Any, input: Tensor) -> Tensor:
    """A tensor that broadcasts to the input's shape and no further."""
    check.tensor(function, "input", input)
    check.tensor(function, name, value)
    if not check.broadcasts_to(value.shape, input.shape):
        raise ValueError(
            f"{function}: {name} must broadcast to the input's shape {tuple(input.shape)}, got "
            f"{tuple(value.shape)}. Axes line up from the end: for one value per row, pass "
            f"{name}.unsqueeze(-1), and for the channels of an (N, C, H, W) input, "
            f"{name}.view(-1, 1, 1)."
        )
    checked: Tensor = value
    return checked


def parameter(function: str, name: str, value: Any, input: Tensor) -> Tensor:
    """A distribution's second parameter, which may be a Python number."""
    if isinstance(value, Tensor):
        return fitting(function, name, value, input)
    check.tensor(function, "input", input)
    dtype = torch.promote_types(input.dtype, torch.float32)
    return input.new_full((), check.operand(function, name, value), dtype=dtype)
