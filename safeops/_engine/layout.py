"""Reduces the shapes and strides of a call to one of the few forms that kernels are built for.

Axes go in memory order, those of size 1 are left out, and neighbours that every operand treats
alike merge into a block. An elementwise call on equal shapes is then one block, whatever its rank.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import compat


class Extent(enum.Enum):
    """How a tensor lies along an axis or a block."""

    ONE = enum.auto()
    EXPANDED = enum.auto()
    FULL = enum.auto()


class Form(NamedTuple):
    """All that a kernel knows of one tensor. A 0-d tensor has no extents."""

    dtype: torch.dtype
    extents: tuple[Extent, ...]

    def geometry(self, blocks: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Sizes and strides, given the blocks' sizes, which may be symbols."""
        sizes, strides, step = [], [], 1
        for extent, size in reversed(list(zip(self.extents, blocks, strict=False))):
            sizes.append(1 if extent is Extent.ONE else size)
            strides.append(0 if extent is Extent.EXPANDED else step)
            step = step * size if extent is Extent.FULL else step
        return tuple(reversed(sizes)), tuple(reversed(strides))


class Geometry(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


class Intake(NamedTuple):
    """How one tensor gets into its kernel's form."""

    form: Form
    copy_as: Geometry | None
    view_as: Geometry | None

    @property
    def is_needed(self) -> bool:
        return bool(self.copy_as or self.view_as or self.form.dtype is torch.bool)

    def __call__(self, x: Tensor) -> Tensor:
        form, copy_as, view_as = self
        if copy_as:
            copy = torch.empty_strided(*copy_as, dtype=x.dtype, device=x.device)
            x = copy.copy_(compat.reinterpret(x, copy_as.sizes, x.stride()))
        if form.dtype is torch.bool:
            # Inductor's CPU code loads bytes several times faster than bools.
            x = x.view(dtype=torch.uint8)
        return compat.reinterpret(x, *view_as) if view_as else x


class Layout:
    """The blocks of a call. Axes count from the end."""

    def __init__(self, tensors: Sequence[Tensor], dims: Sequence[int]) -> None:
        self.rank = max(x.ndim for x in tensors)
        self.size = {
            axis: max(x.shape[axis] for x in tensors if x.ndim >= -axis)
            for axis in range(-self.rank, 0)
        }
        axes = [axis for axis, size in self.size.items() if size > 1]
        for x in tensors:
            if all(_extent(x, axis) is Extent.FULL for axis in axes):
                axes.sort(key=x.stride, reverse=True)
                break

        def treatment(axis: int) -> tuple[object, ...]:
            return axis in dims, *(_extent(x, axis) for x in tensors)

        self.blocks = [list(block) for _, block in itertools.groupby(axes, treatment)]
        self.block_sizes = [math.prod(self.size[axis] for axis in block) for block in self.blocks]
        self.dims = tuple(i for i, b in enumerate(self.blocks, -len(self.blocks)) if b[0] in dims)

    def intake(self, x: Tensor, axes: Sequence[int] | None = None) -> Intake:
        """`axes` are the call's axes that x has, by default the last ones."""
        if axes is None and not x.ndim:
            return Intake(Form(x.dtype, ()), None, None)
        axes = range(-x.ndim, 0) if axes is None else axes
        along = {axis: _extent(x, own) for own, axis in enumerate(axes, -x.ndim)}
        found = [{along.get(axis, Extent.ONE) for axis in block} for block in self.blocks]
        form = Form(x.dtype, tuple(e.pop() if len(e) == 1 else Extent.FULL for e in found))

        stored = [Extent.ONE if e is Extent.EXPANDED else e for e in form.extents]
        dense = self.dense(stored, axes)
        in_place = all(n == 1 or a == b for n, a, b in zip(*dense, x.stride(), strict=True))
        view = Geometry(*form.geometry(self.block_sizes))
        as_is = in_place and view == (x.shape, x.stride())
        return Intake(form, None if in_place else dense, None if as_is else view)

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


def _extent(x: Tensor, axis: int) -> Extent:
    if x.ndim < -axis or x.shape[axis] == 1:
        return Extent.ONE
    return Extent.FULL if x.stride(axis) else Extent.EXPANDED
