"""Which elements share a statistic, so that one formula serves axes, masks and segments."""

import math
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from .._engine import LARGEST, Call, S, WithStatistics, compat
from .._engine.arithmetic import sum_along


class Masked(NamedTuple):
    input: Tensor
    #: None keeps all elements. A segment operator has its index here.
    mask: Tensor | None


class MaskedPair(NamedTuple):
    input: Tensor
    target: Tensor
    mask: Tensor | None


def kept(mask: Tensor) -> Tensor:
    """Which elements a mask keeps. A NaN weight is used, so that it shows."""
    return ~(mask <= 0) if mask.is_floating_point() else mask


def has_weights(mask: Tensor | None) -> TypeGuard[Tensor]:
    return mask is not None and mask.is_floating_point()


class Rows:
    """The elements along a call's `dims` that a mask keeps."""

    def __init__(self, call: Call, mask: Tensor | None) -> None:
        self.call, self.mask = call, mask

    def sum(self, x: Tensor) -> Tensor:
        return self.call.sum(x)

    def sum_one_hot(self, x: Tensor) -> Tensor:
        """`sum` for rows that are 0 but for one element, which need no wider float to add up."""
        return self.call.widen(sum_along(x, self.call.dims))

    def amax(self, x: Tensor) -> Tensor:
        return self.call.amax(x)

    def broadcast(self, statistic: Tensor) -> Tensor:
        """A value per row, lined up with the row's elements."""
        return statistic

    def keep(self, x: Tensor, otherwise: float = 0.0) -> Tensor:
        return x if self.mask is None else torch.where(kept(self.mask), x, otherwise)

    def masked_out(self) -> Tensor | None:
        return None if self.mask is None else ~kept(self.mask)

    def or_masked_out(self, flags: Tensor) -> Tensor:
        return flags if self.mask is None else flags | ~kept(self.mask)

    def count(self, x: Tensor) -> Tensor:
        """How many of x's elements each row keeps."""
        return self.sum(self.keep(x.new_ones(())).expand_as(x))

    def gradient_scale(self, grad: Tensor) -> Tensor:
        """A power of two per row. No sum of `grad` overflows once it is divided by this."""
        large = 2.0 ** (math.frexp(LARGEST[grad.dtype])[1] // 2)
        size = self.amax(compat.detach(grad).abs())
        return torch.where(size > large, large, torch.ones_like(size))


class Segments(Rows):
    """Groups along one axis. `index` has the input's rank, and size 1 along the other axes."""

    def __init__(self, call: Call, index: Tensor) -> None:
        super().__init__(call, index >= 0)
        assert call.segments is not None
        # Padding goes to a bin of its own in front, so that too large an index is out of bounds.
        self._bins, self._bin_count = (index + 1).clamp_min(0), call.segments + 1
        if not compat.has_assertions(index):  # so nothing would stop a write out of bounds
            self._bins = self._bins.clamp_max(call.segments)
        self._dim = call.dims[0]

    def _empty_bins(self, x: Tensor, fill: float, dtype: torch.dtype | None = None) -> Tensor:
        shape = list(x.shape)
        shape[self._dim] = self._bin_count
        return x.new_full(shape, fill, dtype=dtype)

    def _without_padding(self, bins: Tensor) -> Tensor:
        return bins.narrow(self._dim, 1, self._bin_count - 1).clone()

    def sum(self, x: Tensor) -> Tensor:
        x = self.call.widen(x)
        bins = self._empty_bins(x, 0).scatter_add(self._dim, self._bins.expand_as(x), x)
        return self._without_padding(bins)

    sum_one_hot = sum

    def amax(self, x: Tensor) -> Tensor:
        values: Any = compat.detach(x)
        bins: Any = self._bins.expand_as(x)
        if not compat.is_distributed(x):
            return self._scatter_amax(values, bins)
        # DTensor has no sharding rule for this scatter.
        peaks = self._scatter_amax(values.full_tensor(), bins.full_tensor())
        return values.from_local(peaks, values.device_mesh)

    def _scatter_amax(self, x: Tensor, index: Tensor) -> Tensor:
        bins = self._empty_bins(x, -math.inf)
        # Without the view, the older ONNX exporter loses track of the rank.
        return self._without_padding(bins.scatter_reduce(self._dim, index, x, "amax").view_as(bins))

    def count(self, x: Tensor) -> Tensor:
        return self.sum(torch.ones_like(self._bins, dtype=self.call.wide_dtype))

    def broadcast(self, statistic: Tensor) -> Tensor:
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


class RowOperator(WithStatistics[Masked, S]):
    """An operator that reduces only through `rows_of`, and so serves masks and segments."""

    Operands = Masked

    def validate(self, call: Call, x: Masked) -> list[tuple[Tensor, str]]:
        # Elsewhere the scatter asserts this by itself.
        if call.segments is None or x.mask is None or compat.has_assertions(x.mask):
            return []
        return [(x.mask >= call.segments, "index must be below num_segments.")]

    def max_incoming(self, call: Call, wrt: int, size: Tensor, x: Masked) -> Tensor:
        rows = rows_of(call, x.mask)
        # A masked-out result is a constant, so its gradient goes nowhere.
        return rows.broadcast(size if self.reduces else rows.amax(rows.keep(size)))
