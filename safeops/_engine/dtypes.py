"""Which dtype an operator returns, computes in and accumulates in."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
LARGEST = {dtype: torch.finfo(dtype).max for dtype in FLOATS}
SMALLEST_NORMAL = {dtype: torch.finfo(dtype).tiny for dtype in FLOATS}
SMALLEST = {dtype: torch.finfo(dtype).tiny * torch.finfo(dtype).eps for dtype in FLOATS}
_FLOAT32_TINY = SMALLEST_NORMAL[torch.float32]


def needs_float64(number: float) -> bool:
    """Whether a Python number, or its reciprocal, lies outside float32's normal range."""
    size = abs(number)
    return not _FLOAT32_TINY <= size <= 1 / _FLOAT32_TINY and 0 < size < math.inf


class _Widest(threading.local):
    dtype = torch.float64


_widest = _Widest()


@contextlib.contextmanager
def without_headroom(narrow: bool = True) -> Iterator[None]:
    """Has this thread's float32 formulas rescale, as float64's do, where they would widen.

    That is for GPU kernels, since most GPUs run float64 at 1/64 of float32's rate.
    """
    previous, _widest.dtype = _widest.dtype, torch.float32 if narrow else torch.float64
    try:
        yield
    finally:
        _widest.dtype = previous


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The widest float that formulas may use on the tensor's device."""
    return torch.float32 if tensor.is_mps else _widest.dtype


def has_headroom(tensor: Tensor) -> bool:
    """Whether `widen` gives this tensor room for any product or sum of a few like it."""
    return tensor.dtype != wide_dtype(tensor)


def widen(tensor: Tensor) -> Tensor:
    return cast(tensor, wide_dtype(tensor))


def widen_always(tensor: Tensor) -> Tensor:
    """`widen`, also in a GPU kernel, for a step that no rescaling can stand in for."""
    return cast(tensor, torch.float32 if tensor.is_mps else torch.float64)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype=dtype)
