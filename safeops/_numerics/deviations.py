"""Deviations from the mean of each row, which variances and standardisation build on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine.arithmetic import clamp_finite
from .._engine.compat import detach
from .._engine.dtypes import LARGEST, SMALLEST_NORMAL, has_headroom, wide_dtype, widen
from .rows import Rows


class Moments(NamedTuple):
    """A row's statistics, in the widest float, of `x * scale - pivot`."""

    weight: Tensor
    #: What the sum of squares is divided by. The variance has no value unless it is positive.
    divisor: Tensor
    mean: Tensor
    squares: Tensor
    #: These are None where the widest float holds the unweighted sums exactly enough as they are.
    scale: Tensor | None = None
    pivot: Tensor | None = None
    heaviest: Tensor | None = None


class Deviations:
    """`(x - mean) * scale` over `rows`, in the widest float and exactly 0 for constant data."""

    def __init__(
        self, rows: Rows, x: Tensor, correction: Any, statistics: Sequence[Tensor] = ()
    ) -> None:
        self.rows, self.x = rows, rows.keep(x)
        self.weighted = rows.mask is not None and rows.mask.is_floating_point()
        # An infinite element stands in as a number that dwarfs the rest, which gives the limit.
        self._far = LARGEST[wide_dtype(x)] ** 0.3
        self.moments = Moments(*statistics) if statistics else self._measure(correction)

    def _measure(self, correction: Any) -> Moments:
        rows, x = self.rows, self.x
        scale = pivot = heaviest = None
        if self.weighted:
            heaviest = widen(rows.amax(rows.mask.expand_as(x)))  # type: ignore[union-attr]
            heaviest = torch.where(heaviest <= 0, 1, heaviest)
            weight, divisor = self._weighted_size(self._weights(heaviest), correction)
        else:
            weight = rows.count(x)
            divisor = weight - correction
        nonzero_weight = torch.where(weight == 0, 1, weight)

        def average(values: Tensor) -> Tensor:
            return rows.sum(self.weigh(values, heaviest)) / nonzero_weight

        if self.weighted or not has_headroom(x):
            high = widen(rows.amax(rows.keep(x, -math.inf)))
            low = -widen(rows.amax(rows.keep(-x, -math.inf)))
            scale = _unit_scale(torch.maximum(high, -low))
            # Within the data's range, so that constant data is its own pivot.
            pivot = detach(average(self._shifted(scale, None)))
            pivot = torch.maximum(torch.minimum(pivot, high * scale), low * scale)
            pivot = torch.where(weight == 0, 0, pivot).clamp(-self._far, self._far)
        shifted = self._shifted(scale, pivot)
        mean = average(shifted)
        squares = rows.sum(self.weigh((shifted - rows.spread(mean)).square(), heaviest))
        return Moments(weight, divisor, mean, squares, scale, pivot, heaviest)

    def _weighted_size(self, weights: Tensor, correction: Any) -> tuple[Tensor, Tensor]:
        """Σw, and Σw - correction·Σw²/Σw with the weights of 1 apart, lest one of them cancel."""
        lighter = torch.where(weights == 1, 0, weights)
        ones, rest, rest_squares = map(self.rows.sum, (weights - lighter, lighter, lighter**2))
        pairs = ones * (ones - correction) + rest * (2 * ones + rest) - correction * rest_squares
        return ones + rest, pairs / (ones + rest).clamp_min(1)

    def _weights(self, heaviest: Tensor) -> Tensor:
        assert self.rows.mask is not None
        return widen(self.rows.mask.clamp_min(0)).expand_as(self.x) / self.rows.spread(heaviest)

    def _shifted(self, scale: Tensor | None, pivot: Tensor | None) -> Tensor:
        x = widen(self.x) if scale is None else widen(self.x) * self.rows.spread(scale)
        x = x.clamp(-self._far, self._far)
        return x if pivot is None else x - self.rows.spread(pivot)

    def weigh(self, values: Tensor, heaviest: Tensor | None) -> Tensor:
        """`values` times the mask's weights, of which the largest counts as 1."""
        return self.rows.keep(values if heaviest is None else values * self._weights(heaviest))

    def statistics(self) -> tuple[Tensor, ...]:
        return tuple(x for x in self.moments if x is not None)

    def values(self) -> Tensor:
        moments = self.moments
        return self._shifted(moments.scale, moments.pivot) - self.rows.spread(moments.mean)

    def is_undefined(self) -> Tensor:
        return self.moments.divisor <= 0

    def is_degenerate(self) -> Tensor:
        return self.is_undefined() | (self.moments.squares == 0)

    def divisor(self) -> Tensor:
        return torch.where(self.is_undefined(), 1, self.moments.divisor)

    def nonzero_std(self) -> Tensor:
        """The standard deviation of `values`, and 1 for a degenerate row."""
        return (torch.where(self.is_degenerate(), 1, self.moments.squares) / self.divisor()).sqrt()

    def unscaled(self, statistic: Tensor, power: int) -> Tensor:
        """A statistic of `values` as one of x, infinite only if an element is."""
        if (scale := self.moments.scale) is not None:
            statistic = statistic / scale / scale if power == 2 else statistic / scale
        return torch.where(self.moments.squares > self._far, math.inf, clamp_finite(statistic))


def _unit_scale(size: Tensor) -> Tensor:
    """A power of two that brings `size` near 1, where no square overflows or underflows."""
    limit = -math.log2(SMALLEST_NORMAL[size.dtype])
    return (-size.clamp_min(0).log2().clamp(-limit, limit).trunc()).exp2()
