"""Rows whose members an index names."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._engine.compat import detach
from .._engine.dtypes import SMALLEST_NORMAL, cast, wide_dtype, widen
from .._engine.operator import Operator
from .._engine.quick import lowest
from .distribution import UNDERFLOW
from .rows import Rows, is_distributed

# Divided by a total below this, a subnormal mass shows the digits that it has lost.
_LIGHT = 0.25
# So many elements are widened at a time, which keeps the copy in the cache.
_PART = 2**16


class Segments(Rows):
    """Groups along one axis. `index` has the input's rank, and size 1 along the other axes."""

    def __init__(self, op: Operator, index: Tensor, count: int) -> None:
        super().__init__(op, index >= 0)
        # Padding goes to a bin of its own in front, so that too large an index is out of bounds.
        self._dim, self._bins, self._bin_count = op.dims[0], (index + 1).clamp_min(0), count + 1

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
        if not is_distributed(x):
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


class QuickSegments(Segments):
    """For shortcuts. Without a negative index it needs no mask and no bin for padding."""

    def __init__(self, op: Operator, index: Tensor, count: int) -> None:
        if lowest(index) < 0:
            super().__init__(op, index, count)
        else:
            self.op, self.mask = op, None
            self._dim, self._bins, self._bin_count = op.dims[0], index, count

    def _without_padding(self, bins: Tensor) -> Tensor:
        return bins if self.mask is None else super()._without_padding(bins)

    def sum(self, x: Tensor, change: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`change` makes the terms of a widened part of x, in place."""
        total = self._empty_bins(x, 0, torch.float64)
        for bins, index, part in self._parts(total, self._bins.expand_as(x), x):
            terms = widen(part)
            bins.scatter_add_(self._dim, index, terms if change is None else change(terms))
        return self._without_padding(total)

    def _parts(self, bins: Tensor, index: Tensor, x: Tensor) -> Iterable[tuple[Tensor, ...]]:
        if x.numel() <= _PART:
            return ((bins, index, x),)
        step = max(1, _PART * x.shape[0] // x.numel())
        targets = itertools.repeat(bins) if self._dim == -x.ndim else bins.split(step)
        return zip(targets, index.split(step), x.split(step), strict=False)

    def spread(self, statistic: Tensor) -> Tensor:
        return self._gather(statistic) if self.mask is None else super().spread(statistic)

    def _gather(self, bins: Tensor) -> Tensor:
        # Under `vmap` each sample has an index of its own. Selecting float64s is slow.
        if self._bins.numel() > self._bins.shape[self._dim] or bins.dtype is torch.float64:
            return super()._gather(bins)
        return bins.index_select(self._dim, self._bins.view(-1))

    def quick_sum(self, x: Tensor) -> Tensor:
        # A scatter adds in sequence, which float32 can't afford.
        return cast(self.sum(x), x.dtype)

    def quick_amax(self, x: Tensor) -> Tensor:
        return self._scatter_amax(x, self._bins.expand_as(x))

    def quick_count(self, x: Tensor) -> Tensor:
        return cast(self.count(x), x.dtype)

    def spread_narrowed(self, factor: Tensor) -> Tensor:
        """A float64 factor per group, spread as float32, and NaN where that loses its digits."""
        narrow, size, least = factor.float(), factor.abs(), SMALLEST_NORMAL[torch.float32]
        if not lowest(size) >= least:
            narrow.masked_fill_((size < least) & (size > 0), math.nan)
        return self.spread(narrow)

    def checked_masses(self, masses: Tensor, x: Tensor, total: Tensor) -> Tensor:
        """`masses`, which is exp(x), with NaN where a small total magnifies their underflow."""
        least = SMALLEST_NORMAL[x.dtype]
        if lowest(masses) >= least or lowest(total) >= _LIGHT:
            return masses
        lost = (
            (masses < least) & (x > -2 * UNDERFLOW) & (self.spread(cast(total, x.dtype)) < _LIGHT)
        )
        return masses.masked_fill_(lost, math.nan)
