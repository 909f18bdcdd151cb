"""The scalar functions that are applied to eigenvalues, and their divided differences.

A `Spectrum` holds eigenvalues and function values over powers of two, so that the largest of each
is near 1. Divided differences are taken in those units, and in the widest float.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine.arithmetic import clamp_finite, one_if_zero
from .elementary import expm1, log1p
from .exponents import exponent_of, normalised, peak_of
from .factorisations import Factors

# A relative gap that no float can hold. In place of 0, it makes a quotient give its limit.
_NO_GAP = 2.0**-60


class Spectrum(NamedTuple):
    """Eigenvalues `points * 2**exponent`, at which a curve is `outputs * 2**output_exponent`."""

    vectors: Tensor
    points: Tensor
    exponent: Tensor
    #: The points past the curve's edge, where it is constant.
    past_edge: Tensor
    outputs: Tensor
    output_exponent: Tensor

    def positive_points(self) -> Tensor:
        return torch.where(self.past_edge, 1, self.points)


class Curve:
    """By default its edge is at 0."""

    #: The eigenvalues are scaled as if one of them were at least this large.
    least_scale: float = 0.0
    #: Whether it is a straight line on each side of the edge.
    is_straight = False

    def place(self, factors: Factors) -> tuple[Tensor, Tensor]:
        """The `points` and `past_edge` of the eigenvalues."""
        points = factors.without_noise()
        return points, points <= 0

    def outputs(self, points: Tensor, exponent: Tensor, past_edge: Tensor) -> tuple[Tensor, Tensor]:
        """The `outputs` and `output_exponent`."""
        raise NotImplementedError

    def slopes(self, spectrum: Spectrum) -> Tensor:
        """The divided difference of each pair of points, neither of which is past_edge."""
        raise NotImplementedError

    def curvatures(self, spectrum: Spectrum) -> Tensor:
        """The second derivative at each point that is not past_edge."""
        raise NotImplementedError


@dataclass(frozen=True)
class Power(Curve):
    power: float
    at_zero: float

    def outputs(self, points: Tensor, exponent: Tensor, past_edge: Tensor) -> tuple[Tensor, Tensor]:
        points = torch.where(past_edge, 1, points)
        own = exponent_of(points)
        shift = own + exponent
        # The product with `head` is exact, so a large shift costs no digits.
        head = self.power - self.power % 2.0**-12
        integer = (shift * head).round()
        rest = (shift * head - integer) + shift * (self.power - head)
        rest = rest + self.power * (points * (-own).exp2()).log2()
        fractions, integers = (rest - rest.round()).exp2(), integer + rest.round()

        at_zero, its_integer = normalised(torch.full_like(points[..., :1], self.at_zero))
        integers = torch.where(past_edge, its_integer if self.at_zero else -math.inf, integers)
        top = clamp_finite(integers.amax(-1, keepdim=True)) if points.shape[-1] else exponent
        return torch.where(past_edge, at_zero, fractions) * (integers - top).exp2(), top

    def slopes(self, spectrum: Spectrum) -> Tensor:
        outputs = spectrum.outputs
        if abs(self.power) == 0.5:
            # A difference of squares divides out, which is faster.
            roots = spectrum.positive_points().sqrt()
            rises = outputs / roots if self.power > 0 else -outputs / roots.mT
            return rises / (roots + roots.mT)
        lower, growth = _pairs(spectrum)
        share = expm1(log1p(growth) * -abs(self.power)) / growth
        larger = torch.maximum(outputs, outputs.mT)
        return (-larger if self.power > 0 else larger) * share / lower

    def curvatures(self, spectrum: Spectrum) -> Tensor:
        points = spectrum.positive_points()
        return spectrum.outputs / points / points * (self.power * (self.power - 1))


@dataclass(frozen=True)
class Logarithm(Curve):
    at_zero: float

    def outputs(self, points: Tensor, exponent: Tensor, past_edge: Tensor) -> tuple[Tensor, Tensor]:
        logs = points.log() + exponent * math.log(2)
        outputs = torch.where(past_edge, self.at_zero, logs)
        top = exponent_of(peak_of(outputs).clamp_min(1))
        return outputs * (-top).exp2(), top

    def slopes(self, spectrum: Spectrum) -> Tensor:
        lower, growth = _pairs(spectrum)
        return log1p(growth) / growth / lower * (-spectrum.output_exponent).exp2()

    def curvatures(self, spectrum: Spectrum) -> Tensor:
        points = spectrum.positive_points()
        return -(-spectrum.output_exponent).exp2() / points / points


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

    def place(self, factors: Factors) -> tuple[Tensor, Tensor]:
        values, edge = factors.values, self.edge(factors.exponent)
        past_edge = values < edge - factors.noise
        return torch.where(past_edge, values, torch.maximum(values, edge)), past_edge

    def outputs(self, points: Tensor, exponent: Tensor, past_edge: Tensor) -> tuple[Tensor, Tensor]:
        return torch.maximum(points, self.edge(exponent)), exponent

    def slopes(self, spectrum: Spectrum) -> Tensor:
        return spectrum.points.new_ones(())

    def curvatures(self, spectrum: Spectrum) -> Tensor:
        return torch.zeros_like(spectrum.points)


def _pairs(spectrum: Spectrum) -> tuple[Tensor, Tensor]:
    """The lower of each pair of points, and how far the other is above it, as a share of it."""
    points = spectrum.positive_points()
    lower = torch.minimum(points, points.mT)
    return lower, clamp_finite((points - points.mT).abs() / lower).clamp_min(_NO_GAP)


def first_differences(curve: Curve, spectrum: Spectrum) -> Tensor:
    """`(f(a) - f(b)) / (a - b)` for all pairs of points, and `f'(a)` for equal ones."""
    points, past_edge, outputs = spectrum.points, spectrum.past_edge, spectrum.outputs
    quotients = (outputs - outputs.mT) / one_if_zero(points - points.mT)
    return clamp_finite(torch.where(past_edge | past_edge.mT, quotients, curve.slopes(spectrum)))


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
        return rises / one_if_zero(spread)
    curvatures = torch.where(spectrum.past_edge, 0, curve.curvatures(spectrum))
    sums = by_pairs(curvatures + curvatures.mT)
    # Here the quotient's rounding error meets the error of the mean of the second derivatives.
    close = spread <= points.abs().unsqueeze(-2) * torch.finfo(points.dtype).eps ** (1 / 3)
    return torch.where(close, (sums[0] + sums[1] + sums[2]) / 12, rises / spread)
