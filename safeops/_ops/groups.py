"""Rows whose members an index names."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._engine.compat import detach
from .._engine.dtypes import cast, wide_dtype, widen
from .._engine.operator import Operator
from .._engine.quick import distrust_below, is_within, quick_exp_
from .rows import Rows, is_distributed

# A float64 sum of masses between this and its reciprocal has kept all that float32 can show.
_LEAST_TOTAL = 1e-200


class Segments(Rows):
    """Groups along one axis. `index` has the input's rank, and size 1 along the other axes."""

    def __init__(self, op: Operator, index: Tensor, count: int) -> None:
        super().__init__(op, index >= 0)
        # Padding goes to a bin of its own in front, so that too large an index is out of bounds.
        self._dim, self._bins, self._bin_count = op.dims[0], (index + 1).clamp_min(0), count + 1

    def _empty_bins(self, x: Tensor, fill: float) -> Tensor:
        shape = list(x.shape)
        shape[self._dim] = self._bin_count
        return x.new_full(shape, fill)

    def _without_padding(self, bins: Tensor) -> Tensor:
        return bins.narrow(self._dim, 1, self._bin_count - 1).clone()

    def sum(self, x: Tensor) -> Tensor:
        x = widen(x)
        bins = self._empty_bins(x, 0).scatter_add(self._dim, self._bins.expand_as(x), x)
        return self._without_padding(bins)

    single = sum

    def amax(self, x: Tensor) -> Tensor:
        x = detach(x)
        if not is_distributed(x):
            return self.quick_amax(x)
        # DTensor has no sharding rule for this scatter.
        shards: Any = (x, self._bins.expand_as(x))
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

    def quick_sum(self, x: Tensor) -> Tensor:
        # A scatter adds in sequence, which float32 can't afford.
        return cast(self.sum(x), x.dtype)

    def quick_amax(self, x: Tensor) -> Tensor:
        return self._scatter_amax(x, self._bins.expand_as(x))

    def quick_count(self, x: Tensor) -> Tensor:
        return cast(self.count(x), x.dtype)

    def quick_masses(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """exp(x) in float64, its sums, and the counts if a group may be empty.

        A sum is NaN near the ends of the range. For float32 logits it is seldom there, and a shift
        would take a slow scatter.
        """
        masses = quick_exp_(widen(self.quick_keep(x)))
        total = self.sum(masses)
        if is_within(total, _LEAST_TOTAL, 1 / _LEAST_TOTAL):
            return masses, total, None
        margin = torch.minimum(total, total.reciprocal())
        return masses, distrust_below(total, margin, _LEAST_TOTAL), self.count(x)


class UnpaddedSegments(Segments):
    """For shortcuts that have seen no negative index, and so need no mask and no extra bin."""

    def __init__(self, op: Operator, index: Tensor, count: int) -> None:
        self.op, self.mask = op, None
        self._dim, self._bins, self._bin_count = op.dims[0], index, count

    def _without_padding(self, bins: Tensor) -> Tensor:
        return bins

    def sum(self, x: Tensor) -> Tensor:
        x = widen(x)
        return self._empty_bins(x, 0).scatter_add_(self._dim, self._bins.expand_as(x), x)

    def spread(self, statistic: Tensor) -> Tensor:
        return self._gather(statistic)
