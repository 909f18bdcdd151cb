"""Deviations from the mean of each row, which variances and standardisation build on."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine import LARGEST, SMALLEST_NORMAL
from .._engine.arithmetic import clamp_finite, one_if_zero
from .._engine.compat import detach
from .rows import Rows, has_weights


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
    max_weight: Tensor | None = None


class Deviations:
    """`(x - mean) * scale` over `rows`, in the widest float and exactly 0 for constant data."""

    def __init__(self, rows: Rows, x: Tensor, correction: Any, moments: Moments | None) -> None:
        self.rows, self.x = rows, rows.keep(x)
        # An infinite element stands in as a number that dwarfs the rest, which gives the limit.
        self._far = LARGEST[rows.call.wide_dtype] ** 0.3
        self.moments = moments or self._measure(correction)

    def _measure(self, correction: Any) -> Moments:
        rows, call, x = self.rows, self.rows.call, self.x
        scale = pivot = max_weight = None
        if has_weights(rows.mask):
            max_weight = call.widen(rows.amax(rows.mask.expand_as(x)))
            max_weight = torch.where(max_weight <= 0, 1, max_weight)
            weight, divisor = self._weighted_size(self._weights(max_weight), correction)
        else:
            weight = rows.count(x)
            divisor = weight - correction
        total_weight = one_if_zero(weight)

        def average(values: Tensor) -> Tensor:
            return rows.sum(self.weigh(values, max_weight)) / total_weight

        if has_weights(rows.mask) or not call.can_widen:
            high = call.widen(rows.amax(rows.keep(x, -math.inf)))
            low = -call.widen(rows.amax(rows.keep(-x, -math.inf)))
            scale = _unit_scale(torch.maximum(high, -low))
            # Within the data's range, so that constant data is its own pivot.
            pivot = detach(average(self._shifted(scale, None)))
            pivot = torch.maximum(torch.minimum(pivot, high * scale), low * scale)
            pivot = torch.where(weight == 0, 0, pivot).clamp(-self._far, self._far)
        shifted = self._shifted(scale, pivot)
        mean = average(shifted)
        squares = rows.sum(self.weigh((shifted - rows.broadcast(mean)).square(), max_weight))
        return Moments(weight, divisor, mean, squares, scale, pivot, max_weight)

    def _weighted_size(self, weights: Tensor, correction: Any) -> tuple[Tensor, Tensor]:
        """Σw, and Σw - correction·Σw²/Σw with the weights of 1 apart, lest one of them cancel."""
        lighter = torch.where(weights == 1, 0, weights)
        ones, rest, rest_squares = map(self.rows.sum, (weights - lighter, lighter, lighter**2))
        pairs = ones * (ones - correction) + rest * (2 * ones + rest) - correction * rest_squares
        return ones + rest, pairs / (ones + rest).clamp_min(1)

    def _weights(self, max_weight: Tensor) -> Tensor:
        assert self.rows.mask is not None
        weights = self.rows.call.widen(self.rows.mask.clamp_min(0))
        return weights.expand_as(self.x) / self.rows.broadcast(max_weight)

    def _shifted(self, scale: Tensor | None, pivot: Tensor | None) -> Tensor:
        x = self.rows.call.widen(self.x)
        x = (x if scale is None else x * self.rows.broadcast(scale)).clamp(-self._far, self._far)
        return x if pivot is None else x - self.rows.broadcast(pivot)

    def weigh(self, values: Tensor, max_weight: Tensor | None) -> Tensor:
        """`values` times the mask's weights, of which the largest counts as 1."""
        return self.rows.keep(values if max_weight is None else values * self._weights(max_weight))

    def values(self) -> Tensor:
        moments = self.moments
        return self._shifted(moments.scale, moments.pivot) - self.rows.broadcast(moments.mean)

    def is_undefined(self) -> Tensor:
        return self.moments.divisor <= 0

    def is_degenerate(self) -> Tensor:
        return self.is_undefined() | (self.moments.squares == 0)

    def divisor(self) -> Tensor:
        return torch.where(self.is_undefined(), 1, self.moments.divisor)

    def nonzero_std(self) -> Tensor:
        """The standard deviation of `values`, and 1 for a degenerate row."""
        return (torch.where(self.is_degenerate(), 1, self.moments.squares) / self.divisor()).sqrt()

    def std(self) -> Tensor:
        return self.unscaled(torch.where(self.is_degenerate(), 0, self.nonzero_std()), power=1)

    def unscaled(self, statistic: Tensor, power: int) -> Tensor:
        """A statistic of `values` as one of x, infinite only if an element is."""
        if (scale := self.moments.scale) is not None:
            statistic = statistic / scale / scale if power == 2 else statistic / scale
        return torch.where(self.moments.squares > self._far, math.inf, clamp_finite(statistic))


def _unit_scale(size: Tensor) -> Tensor:
    """A power of two that brings `size` near 1, where no square overflows or underflows."""
    limit = -math.log2(SMALLEST_NORMAL[size.dtype])
    return (-size.clamp_min(0).log2().clamp(-limit, limit).trunc()).exp2()
