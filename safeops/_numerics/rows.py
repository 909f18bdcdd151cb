"""Which elements share a statistic, so that one formula serves axes, masks and segments."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._engine import compat
from .._engine.arithmetic import sum_along
from .._engine.call import Call
from .._engine.compat import detach
from .._engine.definition import Operator
from .._engine.dtypes import LARGEST, wide_dtype, widen


def kept(mask: Tensor) -> Tensor:
    """Which elements a mask keeps. A NaN weight is used, so that it shows."""
    return ~(mask <= 0) if mask.is_floating_point() else mask


class Rows:
    """The elements along a call's `dims` that a mask keeps."""

    def __init__(self, call: Call, mask: Tensor | None) -> None:
        self.call, self.mask = call, mask

    def sum(self, x: Tensor) -> Tensor:
        return self.call.sum(x)

    def single(self, x: Tensor) -> Tensor:
        """`sum` for rows that are 0 but for one element, which need no wider float to add up."""
        return widen(sum_along(x, self.call.dims))

    def amax(self, x: Tensor) -> Tensor:
        return self.call.amax(x)

    def spread(self, statistic: Tensor) -> Tensor:
        """A value per row, lined up with the row's elements."""
        return statistic

    def keep(self, x: Tensor, otherwise: float = 0.0) -> Tensor:
        return x if self.mask is None else torch.where(kept(self.mask), x, otherwise)

    def dropped(self) -> Tensor | None:
        return None if self.mask is None else ~kept(self.mask)

    def or_dropped(self, flags: Tensor) -> Tensor:
        return flags if self.mask is None else flags | ~kept(self.mask)

    def count(self, x: Tensor) -> Tensor:
        """How many of x's elements each row keeps."""
        return self.sum(self.keep(x.new_ones(())).expand_as(x))

    def gradient_unit(self, grad: Tensor) -> Tensor:
        """A power of two per row. No sum of `grad` overflows once it is divided by this."""
        large = 2.0 ** (math.frexp(LARGEST[grad.dtype])[1] // 2)
        size = self.amax(detach(grad).abs())
        return torch.where(size > large, large, torch.ones_like(size))


class Segments(Rows):
    """Groups along one axis. `index` has the input's rank, and size 1 along the other axes."""

    def __init__(self, call: Call, index: Tensor) -> None:
        super().__init__(call, index >= 0)
        assert call.segments is not None
        # Padding goes to a bin of its own in front, so that too large an index is out of bounds.
        self._bins, self._bin_count = (index + 1).clamp_min(0), call.segments + 1
        self._dim = call.dims[0]

    def _empty_bins(self, x: Tensor, fill: float, dtype: torch.dtype | None = None) -> Tensor:
        shape = list(x.shape)
        shape[self._dim] = self._bin_count
        return x.new_full(shape, fill, dtype=dtype)

    def _without_padding(self, bins: Tensor) -> Tensor:
        return bins.narrow(self._dim, 1, self._bin_count - 1).clone()

    def sum(self, x: Tensor) -> Tensor:
        x = widen(x)
        bins = self._empty_bins(x, 0).scatter_add(self._dim, self._bins.expand_as(x), x)
        return self._without_padding(bins)

    single = sum

    def amax(self, x: Tensor) -> Tensor:
        x, index = detach(x), self._bins.expand_as(x)
        if not compat.is_distributed(x):
            return self._scatter_amax(x, index)
        # DTensor has no sharding rule for this scatter.
        shards: Any = (x, index)
        whole = self._scatter_amax(*(shard.full_tensor() for shard in shards))
        result: Tensor = shards[0].from_local(whole, shards[0].device_mesh)
        return result

    def _scatter_amax(self, x: Tensor, index: Tensor) -> Tensor:
        bins = self._empty_bins(x, -math.inf)
        return self._without_padding(bins.scatter_reduce(self._dim, index, x, "amax"))

    def count(self, x: Tensor) -> Tensor:
        return self.sum(torch.ones_like(self._bins, dtype=wide_dtype(x)))

    def spread(self, statistic: Tensor) -> Tensor:
        shape = list(statistic.shape)
        shape[self._dim] = 1
        return self._gather(torch.cat([statistic.new_zeros(shape), statistic], self._dim))

    def _gather(self, bins: Tensor) -> Tensor:
        shape = list(bins.shape)
        shape[self._dim] = self._bins.shape[self._dim]
        return bins.gather(self._dim, self._bins.expand(shape))


def rows_of(call: Call, mask: Any) -> Rows:
    """A call with segments has an index for its mask."""
    return Rows(call, mask) if call.segments is None else Segments(call, mask)


class RowOperator(Operator):
    """An operator on (input, mask) that reduces only through `rows_of`."""

    def reach(self, call: Call, wrt: int, size: Tensor, *operands: Any) -> Tensor:
        rows = rows_of(call, operands[len(self.arguments)])
        # A masked-out result is a constant, so its gradient reaches nothing.
        return rows.spread(size if self.reduces else rows.amax(rows.keep(size)))
