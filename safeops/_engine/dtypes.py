"""The float dtypes and their limits."""

import math

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
LARGEST = {dtype: torch.finfo(dtype).max for dtype in FLOATS}
SMALLEST_NORMAL = {dtype: torch.finfo(dtype).tiny for dtype in FLOATS}
SMALLEST = {dtype: torch.finfo(dtype).tiny * torch.finfo(dtype).eps for dtype in FLOATS}
_FLOAT32_TINY = SMALLEST_NORMAL[torch.float32]


def exceeds_float32(number: float) -> bool:
    """Whether a Python number, or its reciprocal, lies outside float32's normal range."""
    size = abs(number)
    return not _FLOAT32_TINY <= size <= 1 / _FLOAT32_TINY and 0 < size < math.inf


def widest_dtype(tensor: Tensor) -> torch.dtype:
    """The widest float that the tensor's device has. Formulas use `Call.wide_dtype` instead."""
    return torch.float32 if tensor.is_mps else torch.float64


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype=dtype)
