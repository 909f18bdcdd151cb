"""The scalar functions that are applied to eigenvalues, and their divided differences.

A `Spectrum` holds eigenvalues and function values over powers of two, so that the largest of each
is near 1. Divided differences are taken in those units.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine.arithmetic import clamp_finite
from .._engine.dtypes import cast, widen
from .elementary import expm1, log1p
from .exponents import exponent_of, normalised, peak_of
from .lengths import nonzero
from .matrices import resolution, without_noise

# A relative gap that no float can hold. In place of 0, it makes a quotient give its limit.
_NO_GAP = 2.0**-60


class Spectrum(NamedTuple):
    """Eigenvalues `points * 2**exponent`, at which a curve is `heights * 2**height_exponent`."""

    vectors: Tensor
    points: Tensor
    exponent: Tensor
    #: The points past the curve's edge, where it is constant.
    level: Tensor
    #: In the widest float.
    heights: Tensor
    height_exponent: Tensor

    def positive_points(self) -> Tensor:
        return torch.where(self.level, 1, self.points)


class Curve:
    """By default its edge is at 0."""

    #: A size that the scale of the eigenvalues must have room for.
    least_scale: float = 0.0
    #: Whether it is a straight line on each side of the edge.
    is_straight = False

    def place(self, values: Tensor, exponent: Tensor, rtol: float) -> tuple[Tensor, Tensor]:
        """The `points` and `level` of scaled eigenvalues."""
        points = without_noise(values, rtol)
        return points, points <= 0

    def heights(self, points: Tensor, exponent: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """The `heights` and `height_exponent`."""
        raise NotImplementedError

    def slopes(self, spectrum: Spectrum) -> Tensor:
        """The divided difference of each pair of points, neither of which is level."""
        raise NotImplementedError

    def bends(self, spectrum: Spectrum) -> Tensor:
        """The second derivative at each point that is not level."""
        raise NotImplementedError


@dataclass(frozen=True)
class Power(Curve):
    power: float
    at_zero: float

    def heights(self, points: Tensor, exponent: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        points = widen(torch.where(level, 1, points))
        own = exponent_of(points)
        shift = own + exponent
        # The product with `head` is exact, so a large shift costs no digits.
        head = self.power - self.power % 2.0**-12
        whole = (shift * head).round()
        rest = (shift * head - whole) + shift * (self.power - head)
        rest = rest + self.power * (points * (-own).exp2()).log2()
        fractions, wholes = (rest - rest.round()).exp2(), whole + rest.round()

        at_zero, its_whole = normalised(torch.full_like(points[..., :1], self.at_zero))
        wholes = torch.where(level, its_whole if self.at_zero else -math.inf, wholes)
        top = clamp_finite(wholes.amax(-1, keepdim=True)) if points.shape[-1] else exponent
        return torch.where(level, at_zero, fractions) * (wholes - top).exp2(), top

    def slopes(self, spectrum: Spectrum) -> Tensor:
        heights = cast(spectrum.heights, spectrum.points.dtype)
        if abs(self.power) == 0.5:
            # A difference of squares divides out, which is faster.
            roots = spectrum.positive_points().sqrt()
            rises = heights / roots if self.power > 0 else -heights / roots.mT
            return rises / (roots + roots.mT)
        lower, growth = _pairs(spectrum)
        share = expm1(log1p(growth) * -abs(self.power)) / growth
        larger = torch.maximum(heights, heights.mT)
        return (-larger if self.power > 0 else larger) * share / lower

    def bends(self, spectrum: Spectrum) -> Tensor:
        points = spectrum.positive_points()
        return spectrum.heights / points / points * (self.power * (self.power - 1))


@dataclass(frozen=True)
class Logarithm(Curve):
    at_zero: float

    def heights(self, points: Tensor, exponent: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        logs = widen(points).log() + widen(exponent) * math.log(2)
        heights = torch.where(level, self.at_zero, logs)
        top = exponent_of(peak_of(heights).clamp_min(1))
        return heights * (-top).exp2(), top

    def slopes(self, spectrum: Spectrum) -> Tensor:
        lower, growth = _pairs(spectrum)
        unit = cast((-spectrum.height_exponent).exp2(), lower.dtype)
        return log1p(growth) / growth / lower * unit

    def bends(self, spectrum: Spectrum) -> Tensor:
        points = spectrum.positive_points()
        return -(-spectrum.height_exponent).exp2() / points / points


@dataclass(frozen=True)
class AtLeast(Curve):
    """`max(x, lowest)`, with slope 1 on the edge and as far past it as rounding reaches."""

    lowest: float
    is_straight = True

    @property
    def least_scale(self) -> float:  # type: ignore[override]
        return max(self.lowest, 0.0)

    def edge(self, exponent: Tensor) -> Tensor:
        return (-exponent).exp2() * self.lowest

    def place(self, values: Tensor, exponent: Tensor, rtol: float) -> tuple[Tensor, Tensor]:
        edge = self.edge(exponent)
        level = values < edge - resolution(values, rtol)
        return torch.where(level, values, torch.maximum(values, edge)), level

    def heights(self, points: Tensor, exponent: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        return widen(torch.maximum(points, self.edge(exponent))), exponent

    def slopes(self, spectrum: Spectrum) -> Tensor:
        return spectrum.points.new_ones(())

    def bends(self, spectrum: Spectrum) -> Tensor:
        return torch.zeros_like(spectrum.points)


def _pairs(spectrum: Spectrum) -> tuple[Tensor, Tensor]:
    """The lower of each pair of points, and how far the other is above it, as a share of it."""
    points = spectrum.positive_points()
    lower = torch.minimum(points, points.mT)
    return lower, clamp_finite((points - points.mT).abs() / lower).clamp_min(_NO_GAP)


def first_differences(curve: Curve, spectrum: Spectrum) -> Tensor:
    """`(f(a) - f(b)) / (a - b)` for all pairs of points, and `f'(a)` for equal ones."""
    points, level = spectrum.points, spectrum.level
    heights = cast(spectrum.heights, points.dtype)
    across_the_edge = (heights - heights.mT) / nonzero(points - points.mT)
    return clamp_finite(torch.where(level | level.mT, across_the_edge, curve.slopes(spectrum)))


def second_differences(curve: Curve, spectrum: Spectrum, first: Tensor, block: slice) -> Tensor:
    """The divided differences of the points k, i and j, for each k in `block`, along three axes."""

    def by_pairs(pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = pairs[..., block, :]
        return pairs.unsqueeze(-3), rows.unsqueeze(-1), rows.unsqueeze(-2)

    points = spectrum.points
    (ij, ki, kj), gaps = by_pairs(first), by_pairs(points.mT - points)
    # Each of the three gaps gives a quotient. This is their mean, weighted by those gaps.
    rises = gaps[0].sign() * (ki - kj) + gaps[1].sign() * (kj - ij) + gaps[2].sign() * (ki - ij)
    spread = gaps[0].abs() + gaps[1].abs() + gaps[2].abs()
    if curve.is_straight:
        return rises / nonzero(spread)
    bends = torch.where(spectrum.level, 0, curve.bends(spectrum))
    sums = by_pairs(bends + bends.mT)
    # Here the quotient's rounding error meets the error of the mean of the second derivatives.
    close = spread <= points.abs().unsqueeze(-2) * torch.finfo(points.dtype).eps ** (1 / 3)
    return torch.where(close, (sums[0] + sums[1] + sums[2]) / 12, rises / spread)
