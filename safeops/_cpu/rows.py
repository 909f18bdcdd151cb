"""Rows, segments and their softmax for shortcuts, with sums in the input's own dtype."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._engine import LARGEST, SMALLEST_NORMAL, Call, cast
from .._numerics.distribution import MAX_UNSHIFTED, UNDERFLOW, exact_shift
from .._numerics.rows import Rows, Segments
from .guards import inf_to_nan
from .tools import as_gate, as_weights, is_within, lowest, mask_logits, number, where_positive

# Divided by a total below this, a subnormal mass shows the digits that it has lost.
_LIGHT = 0.25
# So many elements are widened at a time, which keeps the copy in the cache.
_PART = 2**16


class QuickRows(Rows):
    def total(self, x: Tensor) -> Tensor:
        """torch's own pairwise sum, in x's dtype and never x itself."""
        return x.sum(self.call.dims, keepdim=True) if self.call.dims else x.clone()

    def peak(self, x: Tensor) -> Tensor:
        return x.amax(self.call.dims, keepdim=True) if self.call.dims else x.clone()

    def size(self, x: Tensor) -> Tensor:
        """`count` in x's dtype, at the cost of the mask's size and not x's. It may be 0-d."""
        if self.mask is None:
            return number(self.call.size(x), x)
        weights = as_weights(self.mask, x.dtype)
        weights = weights if weights.ndim else weights.expand([1] * x.ndim)
        repeats = self.call.size(x) // self.call.size(weights)
        count = self.total(weights)
        return count if repeats == 1 else count.mul_(repeats)

    def gated(self, x: Tensor) -> Tensor:
        return x if self.mask is None else where_positive(as_gate(self.mask, x), x)

    def subtract_sum(self, values: Tensor, probabilities: Tensor) -> Tensor:
        """Takes each row's sum off `values`, in place and in proportion to the probabilities.

        That is a softmax's backward step. Its result truly sums to 0, so a second step restores the
        digits which a dominant logit lost to 1 - p, from the other logits' accurate ones.
        """
        return values.addcmul_(probabilities, self.broadcast(self.total(values)), value=-1)


class QuickSegments(Segments, QuickRows):
    """Without a negative index it needs no mask and no bin for padding."""

    def __init__(self, call: Call, index: Tensor) -> None:
        if lowest(index) < 0:
            super().__init__(call, index)
        else:
            self.call, self.mask = call, None
            self._dim, self._bins, self._bin_count = call.dims[0], index, call.segments or 0

    def _without_padding(self, bins: Tensor) -> Tensor:
        return bins if self.mask is None else super()._without_padding(bins)

    def sum(self, x: Tensor, change: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`change` makes the terms of a widened part of x, in place."""
        total = self._empty_bins(x, 0, torch.float64)
        for bins, index, part in self._parts(total, self._bins.expand_as(x), x):
            terms = part.double()
            bins.scatter_add_(self._dim, index, terms if change is None else change(terms))
        return self._without_padding(total)

    def _parts(self, bins: Tensor, index: Tensor, x: Tensor) -> Iterable[tuple[Tensor, ...]]:
        if x.numel() <= _PART:
            return ((bins, index, x),)
        step = max(1, _PART * x.shape[0] // x.numel())
        targets = itertools.repeat(bins) if self._dim == -x.ndim else bins.split(step)
        return zip(targets, index.split(step), x.split(step), strict=False)

    def broadcast(self, statistic: Tensor) -> Tensor:
        return self._gather(statistic) if self.mask is None else super().broadcast(statistic)

    def _gather(self, bins: Tensor) -> Tensor:
        # Under `vmap` each sample has an index of its own. Selecting float64s is slow.
        if self._bins.numel() > self._bins.shape[self._dim] or bins.dtype is torch.float64:
            return super()._gather(bins)
        return bins.index_select(self._dim, self._bins.view(-1))

    def total(self, x: Tensor) -> Tensor:
        # A scatter adds in sequence, which float32 can't afford.
        return cast(self.sum(x), x.dtype)

    def peak(self, x: Tensor) -> Tensor:
        return self._scatter_amax(x, self._bins.expand_as(x))

    def size(self, x: Tensor) -> Tensor:
        return cast(self.count(x), x.dtype)

    def broadcast_float32(self, factor: Tensor) -> Tensor:
        """A float64 factor per group, broadcast as float32, and NaN where that loses its digits."""
        narrow, size, least = factor.float(), factor.abs(), SMALLEST_NORMAL[torch.float32]
        if not lowest(size) >= least:
            narrow.masked_fill_((size < least) & (size > 0), math.nan)
        return self.broadcast(narrow)

    def checked_masses(self, masses: Tensor, x: Tensor, total: Tensor) -> Tensor:
        """`masses`, which is exp(x), with NaN where a small total magnifies their underflow."""
        least = SMALLEST_NORMAL[x.dtype]
        if lowest(masses) >= least or lowest(total) >= _LIGHT:
            return masses
        is_light = self.broadcast(cast(total, x.dtype)) < _LIGHT
        return masses.masked_fill_((masses < least) & (x > -2 * UNDERFLOW) & is_light, math.nan)


def quick_rows(call: Call, mask: Any) -> QuickRows:
    return QuickRows(call, mask) if call.segments is None else QuickSegments(call, mask)


# With peaks below `MAX_UNSHIFTED`, fewer masses than this can't overflow their sum.
_SHORT = 2**20


class Masses:
    """`exp(x - shift)`, which the caller may overwrite. A row that holds +inf comes out NaN."""

    def __init__(
        self, call: Call, x: Tensor, mask: Any, peak: Tensor | None = None, exp: Any = torch.exp
    ) -> None:
        self.rows = rows = QuickRows(call, mask)
        self.gate = gate = None if mask is None else as_gate(mask, x)
        self.logits = x if gate is None else mask_logits(gate, x)
        self.peak = rows.peak(self.logits) if peak is None else peak
        self.is_unshifted = is_within(self.peak, -0.99, MAX_UNSHIFTED[x.dtype])
        exponent = self.logits
        if not self.is_unshifted:
            exponent = exponent - exact_shift(self.peak.clamp_min_(-LARGEST[x.dtype]))
        if gate is None or not gate.is_floating_point():
            self.masses = exp(exponent, out=None if self.is_unshifted else exponent)
        else:
            # torch's exp is several times slower at -inf.
            self.masses = where_positive(gate, exponent).exp_().mul_(gate)

    def excess(self) -> Tensor:
        """Divides `masses` by the largest of their row, and gives their sum less 1."""
        rows, largest = self.rows, self.rows.peak(self.masses)
        if not self.is_unshifted:
            largest.clamp_min_(SMALLEST_NORMAL[largest.dtype])
        # Those at the peak are now exactly 1, and have no fraction.
        rest = rows.total(self.masses.div_(largest).frac())
        return rows.total(self.masses).sub_(rest).round_().sub_(number(1, rest)).add_(rest)

    def probabilities(self) -> Tensor:
        """Overwrites `masses`."""
        total = self.rows.total(self.masses)
        if not self.is_unshifted or self.masses.numel() >= _SHORT:
            inf_to_nan(total.clamp_min_(SMALLEST_NORMAL[total.dtype]))
        return self.masses.div_(total)

    def gap(self) -> Tensor:
        return self.logits - self.peak
