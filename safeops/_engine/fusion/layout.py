"""Reduces the shapes and strides of a call to one of the few forms that kernels are built for.

Axes go in memory order, those of size 1 are left out, and neighbours that every operand treats
alike merge into a block. An elementwise call on equal shapes is then one block, whatever its rank.
A gap, as in `logits[:, :-1]`, starts a new block, so that the tensor is read where it lies.
"""

import copy
import enum
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .. import fusion, private
from .tiling import HUGE


class Extent(enum.Enum):
    """How a tensor lies along an axis or a block."""

    ONE = enum.auto()
    EXPANDED = enum.auto()
    FULL = enum.auto()
    #: Full, with a gap after each step. The kernel reads the stride, its pitch, from the tensor.
    SPACED = enum.auto()


class Form(NamedTuple):
    """All that a kernel knows of one tensor. A 0-d tensor has no extents."""

    dtype: torch.dtype
    extents: tuple[Extent, ...]
    #: Whether it has the number of segments for a size along `dims`.
    binned: bool = False
    #: What the kernel reads a mask as. Inductor's CPU code is several times slower on bools.
    bools_as: torch.dtype = torch.uint8

    @property
    def has_rows(self) -> bool:
        """Whether its elements lie side by side along the innermost block."""
        return self.extents[-1:] == (Extent.FULL,)

    def geometry(
        self, blocks: Sequence[Any], pitch: Callable[[Any], Any] = lambda step: step
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Sizes and strides, given the blocks' sizes, which may be symbols.

        `pitch` gives each spaced block's stride, innermost first, from what a dense one would have.
        """
        sizes, strides, step = [], [], 1
        for extent, size in reversed(list(zip(self.extents, blocks, strict=False))):
            step = pitch(step) if extent is Extent.SPACED else step
            sizes.append(1 if extent is Extent.ONE else size)
            strides.append(0 if extent is Extent.EXPANDED else step)
            step = step * size if extent in (Extent.FULL, Extent.SPACED) else step
        return tuple(reversed(sizes)), tuple(reversed(strides))


class Geometry(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


class Adapter(NamedTuple):
    """The copy or view, if any, that gives a tensor the `Form` that its kernel expects."""

    form: Form
    copy_as: Geometry | None
    view_as: Geometry | None
    pitches: tuple[int, ...] = ()

    @property
    def is_needed(self) -> bool:
        return bool(self.copy_as or self.view_as or self.form.dtype is torch.bool)

    def __call__(self, x: Tensor) -> Tensor:
        form, copy_as, view_as, _ = self
        dtype = x.dtype
        if form.dtype is torch.bool:
            x, dtype = x.view(dtype=torch.uint8), form.bools_as
        if copy_as:
            dense = torch.empty_strided(*copy_as, dtype=dtype, device=x.device)
            x = dense.copy_(private.reinterpret(x, copy_as.sizes, x.stride()))
        return private.reinterpret(x, *view_as) if view_as else x


class Layout:
    """The blocks of a call. Axes count from the end."""

    def __init__(
        self, tensors: Sequence[Tensor], dims: Sequence[int], most: int, fixed: Sequence[int] = ()
    ) -> None:
        """Gaps start blocks only if that makes no more than `most`. Each `fixed` axis is one."""
        self.rank = max(x.ndim for x in tensors)
        self.size = {
            axis: max(x.shape[axis] for x in tensors if x.ndim >= -axis)
            for axis in range(-self.rank, 0)
        } | dict(enumerate(fixed, -len(fixed)))
        axes = [axis for axis, size in self.size.items() if size > 1]
        for x in () if fixed else tensors:
            if all(_extent(x, axis) is Extent.FULL for axis in axes):
                axes.sort(key=x.stride, reverse=True)
                break

        def merged(gaps: set[int]) -> list[list[int]]:
            def treatment(axis: int) -> tuple[object, ...]:
                gaps_before = len(gaps.intersection(axes[: axes.index(axis)]))
                apart = max(axis, -len(fixed) - 1)
                return axis in dims, gaps_before, apart, *(_extent(x, axis) for x in tensors)

            return [list(block) for _, block in itertools.groupby(axes, treatment)]

        self.blocks = merged({axis for x in tensors for axis in _gaps(x, axes)})
        if len(self.blocks) > most:
            self.blocks = merged(set())
        self.dims = tuple(i for i, b in enumerate(self.blocks, -len(self.blocks)) if b[0] in dims)

    @property
    def block_sizes(self) -> list[int]:
        return [math.prod(self.size[axis] for axis in block) for block in self.blocks]

    def resized(self, axis: int, size: int) -> Self:
        other = copy.copy(self)
        other.size = {**self.size, axis: size}
        return other

    def adapter(self, x: Tensor, axes: Sequence[int] | None = None) -> Adapter:
        """`axes` are the call's axes that x has, by default the last ones."""
        if axes is None and not x.ndim:
            return Adapter(Form(x.dtype, ()), None, None)
        axes = range(-x.ndim, 0) if axes is None else axes
        along = {axis: _extent(x, own) for own, axis in enumerate(axes, -x.ndim)}
        found = [{along.get(axis, Extent.ONE) for axis in block} for block in self.blocks]
        form = Form(x.dtype, tuple(e.pop() if len(e) == 1 else Extent.FULL for e in found))

        stored = [Extent.ONE if e is Extent.EXPANDED else e for e in form.extents]
        dense = self.dense(stored, axes)
        in_place = all(n == 1 or a == b for n, a, b in zip(*dense, x.stride(), strict=True))
        pitches: dict[int, int] = {}
        if x.dtype is torch.bool and form.has_rows and _loads_bytes_slowly(x):
            form, in_place = form._replace(bools_as=torch.float32), False
        elif not in_place and dense.sizes == tuple(_stored_sizes(x)):
            pitches = self._pitches(x, axes)
            spaced = (Extent.SPACED if i in pitches else e for i, e in enumerate(form.extents))
            form, in_place = form._replace(extents=tuple(spaced)), bool(pitches)
        steps = iter(pitches.values())
        view = Geometry(*form.geometry(self.block_sizes, lambda _: next(steps)))
        as_is = in_place and view == (x.shape, x.stride())
        return Adapter(
            form, None if in_place else dense, None if as_is else view, (*pitches.values(),)
        )

    def _pitches(self, x: Tensor, axes: Sequence[int]) -> dict[int, int]:
        """The strides of x's spaced blocks, innermost first. Nothing if x must be copied."""
        own = dict(zip(axes, range(-x.ndim, 0), strict=True))
        gaps = _gaps(x, [own[axis] for block in self.blocks for axis in block if axis in own])
        ends = {own.get(block[-1]): i for i, block in enumerate(self.blocks)}
        return {ends[axis]: x.stride(axis) for axis in gaps} if ends.keys() >= set(gaps) else {}

    def in_axes(self, x: Tensor) -> Tensor:
        """A view, with the call's axes, of a contiguous tensor that has the blocks for axes."""
        extents = [Extent.ONE if size == 1 else Extent.FULL for size in x.shape]
        return private.reinterpret(x, *self.dense(extents, list(self.size)))

    def dense(self, extents: Sequence[Extent], axes: Sequence[int]) -> Geometry:
        """The geometry, along `axes`, of a tensor that is stored as the blocks are."""
        sizes, strides, step = {}, {}, 1
        for block, extent in reversed(list(zip(self.blocks, extents, strict=False))):
            for axis in reversed(block) if extent is not Extent.ONE else ():
                sizes[axis], strides[axis] = self.size[axis], step
                step *= self.size[axis]
        # An axis of size 1 gets the stride that it would have in a contiguous tensor.
        step = 1
        for axis in reversed(axes):
            step = strides.setdefault(axis, step) * sizes.setdefault(axis, 1)
        return Geometry(tuple(sizes[axis] for axis in axes), tuple(strides[axis] for axis in axes))


def storage_span(sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    return 1 + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))


def _loads_bytes_slowly(x: Tensor) -> bool:
    """AVX2 has no load of a part of a vector of bytes, so torch takes each through the stack."""
    return not fusion.is_gpu(x) and torch.backends.cpu.get_cpu_capability() == "AVX2"


def _extent(x: Tensor, axis: int) -> Extent:
    if x.ndim < -axis or x.shape[axis] == 1:
        return Extent.ONE
    return Extent.FULL if x.stride(axis) else Extent.EXPANDED


def _stored_sizes(x: Tensor) -> list[int]:
    return [size if step else 1 for size, step in zip(x.shape, x.stride(), strict=True)]


def _gaps(x: Tensor, axes: Sequence[int]) -> list[int]:
    """The axes with a gap after each step, innermost first, if x lies in the order of `axes`."""
    gaps, step = [], 1
    for axis in reversed(axes):
        if _extent(x, axis) is Extent.FULL:
            if x.stride(axis) < step or (step == 1 and x.stride(axis) > 1):
                return []
            gaps += [axis] * (x.stride(axis) > step)
            step = x.stride(axis) * x.shape[axis]
    # Only a huge call's kernel has 64-bit indices.
    return gaps if step < 2 * HUGE or math.prod(_stored_sizes(x)) >= HUGE else []
