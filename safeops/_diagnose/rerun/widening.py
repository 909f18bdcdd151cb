"""Run torch calls in a wider dtype."""

from typing import Any

import torch
from torch import Tensor

_SHORTHANDS = {"half", "bfloat16", "float"}


def is_narrower(dtype: torch.dtype, wide: torch.dtype) -> bool:
    return (
        dtype.is_floating_point or dtype.is_complex
    ) and dtype.to_real().itemsize < wide.itemsize


def widen(tensor: Tensor, wide: torch.dtype = torch.float64) -> Tensor:
    if not is_narrower(tensor.dtype, wide):
        return tensor
    return tensor.to(wide.to_complex() if tensor.is_complex() else wide)


def call_widely(func: Any, args: Any, kwargs: dict[str, Any], wide: torch.dtype) -> Any:
    """Call `func` on tensors that are wide already, and don't let it narrow them."""

    def keep_wide(value: Any) -> Any:
        if isinstance(value, torch.dtype) and is_narrower(value, wide):
            return wide.to_complex() if value.is_complex else wide
        return value

    if getattr(func, "__name__", "") in _SHORTHANDS:
        return args[0].to(wide)
    return func(*map(keep_wide, args), **{name: keep_wide(v) for name, v in kwargs.items()})
