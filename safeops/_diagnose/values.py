"""Find the bad elements of tensors."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .torch_internals import strided_parts

HALVES = (torch.float16, torch.bfloat16)
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_FLOATS = frozenset({*HALVES, *_FLOAT8, torch.float8_e8m0fnu, torch.float32, torch.float64})


class Place(NamedTuple):
    """Where a tensor lies in its storage. Unlike the tensor, this keeps no memory alive."""

    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Place":
        return cls(tensor.dtype, tensor.size(), tensor.stride(), int(tensor.storage_offset()))

    def view(self, storage: torch.UntypedStorage) -> Tensor | None:
        """The tensor, or None if the storage has shrunk since, as FSDP's do."""
        last = self.position(tuple(size - 1 for size in self.shape))
        if self.shape.numel() and (last + 1) * self.dtype.itemsize > storage.nbytes():
            return None
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.stride)

    def position(self, index: tuple[int, ...]) -> int:
        """Where an element lies. `index` may be that of a result that this is broadcast to."""
        axes = zip(reversed(index), reversed(self.shape), reversed(self.stride), strict=False)
        return self.offset + sum(i * stride for i, size, stride in axes if size > 1)

    def element_at(self, position: int) -> tuple[int, ...] | None:
        """The element at a position in the storage, if there is one."""
        rest, index = position - self.offset, [0] * len(self.shape)
        for axis in sorted(range(len(index)), key=lambda axis: -self.stride[axis]):
            if self.shape[axis] > 1 and self.stride[axis]:
                index[axis], rest = divmod(rest, self.stride[axis])
        inside = all(0 <= i < size for i, size in zip(index, self.shape, strict=True))
        return tuple(index) if inside and not rest else None


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values` and in the lists and tuples among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def map_nested(kind: type, convert: Callable[[Any], Any], value: Any) -> Any:
    """`value` with each `kind` in its lists, tuples and dicts converted."""
    if isinstance(value, kind):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)(map_nested(kind, convert, item) for item in value)
    if type(value) is dict:
        return {key: map_nested(kind, convert, item) for key, item in value.items()}
    return value


map_tensors = functools.partial(map_nested, Tensor)


def as_floats(tensor: Tensor) -> Tensor | None:
    """A real view of a strided tensor, or None if it has no element that could be NaN."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    if tensor.dtype not in _FLOATS or not tensor.numel():
        return None
    # FSDP frees the storage of its parameters, and reading that would crash the process.
    return tensor if tensor.untyped_storage().nbytes() else None


def readable(tensor: Tensor) -> Tensor:
    """`tensor` in a dtype that has arithmetic, which float8 lacks."""
    return tensor.float() if tensor.itemsize == 1 and tensor.is_floating_point() else tensor


def summed(gradient: Tensor) -> Tensor:
    """A gradient as an optimizer uses it: a sparse one's duplicate entries add up."""
    return gradient.coalesce() if gradient.is_sparse else gradient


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
    lowest, highest = torch.aminmax(readable(tensor))
    return max(-lowest.item(), highest.item())


def signed_peak(tensors: Iterable[Tensor]) -> float:
    """The finite element that is furthest from 0."""
    ends = [0.0]
    for part in map(readable, float_parts(tensors)):
        own = [end.item() for end in torch.aminmax(part)]
        if not all(map(math.isfinite, own)):
            own = [end.item() for end in torch.aminmax(part.nan_to_num(0.0, 0.0, 0.0))]
        ends += own
    return max(ends, key=abs)


def bad_elements(tensor: Tensor, limit: float = math.inf) -> Tensor:
    """A mask of the elements that are NaN, infinite, or beyond `limit` in magnitude."""
    return (readable(tensor).abs() <= min(limit, torch.finfo(tensor.dtype).max)).logical_not_()


def has_bad_elements(tensor: Tensor, limit: float = math.inf) -> bool:
    # A sum is the fastest way to clear a tensor, but it can overflow by itself.
    if limit == math.inf and tensor.itemsize > 2 and math.isfinite(tensor.sum().item()):
        return False
    largest = magnitude(tensor)
    return not math.isfinite(largest) or largest > limit


def any_bad(tensors: Iterable[Tensor]) -> bool:
    return any(map(has_bad_elements, float_parts(tensors)))


def has_nan(tensor: Tensor) -> bool:
    return any(bool(readable(part).isnan().any()) for part in float_parts([tensor]))


def first_index(mask: Tensor) -> tuple[int, ...]:
    """The index of the first true element of `mask`."""
    return unravel(int(mask.flatten().byte().argmax()), mask.shape)


def unravel(flat: int, shape: torch.Size) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))
