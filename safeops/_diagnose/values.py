"""Find the bad elements of tensors."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .torch_internals import strided_parts

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = frozenset({*_HALVES, torch.float32, torch.float64})


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values` and in the lists and tuples among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def as_floats(tensor: Tensor) -> Tensor | None:
    """A real view of a strided tensor, or None if it has no element that could be NaN."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor if tensor.dtype in _FLOATS and tensor.numel() else None


def float_parts(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Real, strided views of all the floating-point data in `tensors`."""
    parts = (as_floats(part) for tensor in tensors for part in strided_parts(tensor))
    return [part for part in parts if part is not None]


def fills_storage(tensor: Tensor) -> bool:
    """Whether `tensor` shows every element of its storage."""
    if tensor.nbytes != tensor.untyped_storage().nbytes():
        return False
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def magnitude(tensor: Tensor) -> float:
    """The largest absolute value in `tensor`; NaN if it holds one."""
    if not tensor.is_contiguous() and fills_storage(tensor):
        tensor = tensor.as_strided((tensor.numel(),), (1,))  # many times faster to reduce
    lowest, highest = torch.aminmax(tensor)
    return max(-lowest.item(), highest.item())


def bad_elements(tensor: Tensor, limit: float = math.inf) -> Tensor:
    """A mask of the elements that are NaN, infinite, or beyond `limit` in magnitude."""
    return (tensor.abs() <= min(limit, torch.finfo(tensor.dtype).max)).logical_not_()


def has_bad_elements(tensor: Tensor, limit: float = math.inf) -> bool:
    # A sum is the fastest way to clear a tensor, but it can overflow by itself.
    if limit == math.inf and tensor.dtype not in _HALVES and math.isfinite(tensor.sum().item()):
        return False
    largest = magnitude(tensor)
    return not math.isfinite(largest) or largest > limit


def first_index(mask: Tensor) -> tuple[int, ...]:
    """The index of the first true element of `mask`."""
    flat, index = int(mask.flatten().byte().argmax()), []
    for size in reversed(mask.shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))
