"""How two boxes overlap, with every length relative to the box around both."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine.arithmetic import clamp_finite
from .._engine.compat import detach
from .._engine.dtypes import LARGEST, SMALLEST_NORMAL, has_headroom, widen
from .elementary import atan2

_ASPECT_SCALE = 4 / math.pi**2


def _or_1(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, x)


class Side(NamedTuple):
    """One box along one axis. An inverted side has become its midpoint."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, low: Tensor, high: Tensor) -> Side:
        collapsed, middle = high <= low, low + (high - low) * 0.5
        return cls(torch.where(collapsed, middle, low), torch.where(collapsed, middle, high))


class Axis:
    """Both boxes along one axis. Lengths are in a constant `unit`, the hull's side."""

    def __init__(self, ends: Sequence[Tensor]) -> None:
        """`ends` are the prediction's low and high one, and then the target's."""
        is_roomy, ends = has_headroom(ends[0]), [widen(clamp_finite(x)) for x in ends]
        #: What the coordinates were multiplied by, so that no difference overflows.
        self.scale: Tensor | float = 1.0
        if not is_roomy:
            size = detach(ends[0].abs() + ends[1].abs() + ends[2].abs() + ends[3].abs())
            self.scale = torch.where(size > LARGEST[size.dtype] / 2, 0.125, torch.ones_like(size))
            ends = [x * self.scale for x in ends]
        self.sides = first, second = Side.of(*ends[:2]), Side.of(*ends[2:])
        hull = torch.maximum(first.high, second.high) - torch.minimum(first.low, second.low)
        overlap = torch.minimum(first.high, second.high) - torch.maximum(first.low, second.low)
        self.unit = unit = _or_1(detach(hull))
        self.hull, self.overlap = hull / unit, torch.where(overlap <= 0, 0, overlap) / unit
        self.lengths = [(side.high - side.low) / unit for side in self.sides]

    def offset(self) -> Tensor:
        """From the target's centre to the prediction's."""
        first, second = self.sides
        return ((first.low - second.low) + (first.high - second.high)) / self.unit * 0.5

    def coincides(self) -> Tensor:
        first, second = self.sides
        return (first.low == second.low) & (first.high == second.high)


class Slopes(NamedTuple):
    """Of the loss, by one axis's lengths in its unit. `length` has one for each box."""

    length: list[Tensor]
    overlap: Tensor
    hull: Tensor
    offset: Tensor


class Overlap:
    """An IoU loss of two boxes, given as eight coordinates, and its slopes."""

    def __init__(self, kind: str, coordinates: Sequence[Tensor]) -> None:
        self.kind = kind
        self.axes = x, y = Axis(coordinates[0::2]), Axis(coordinates[1::2])
        self.common = x.overlap * y.overlap
        union = x.lengths[0] * y.lengths[0] + x.lengths[1] * y.lengths[1] - self.common
        # Such a union is lost beside the hull, and its reciprocal could overflow.
        self.is_empty = union < 16 * SMALLEST_NORMAL[union.dtype]
        self.union, self.divisor = union, torch.where(self.is_empty, 1, union)
        self.iou = torch.where(x.coincides() & y.coincides(), 1, self.common / self.divisor)
        self._slopes: dict[int, Slopes] = {}

    def loss(self) -> Tensor:
        x, y = self.axes
        # A NaN coordinate reaches the union, which makes it NaN whatever else holds.
        loss = torch.where(self.union == self.union, 1 - self.iou, self.union)
        if self.kind == "giou":
            hull = x.hull * y.hull
            return loss + (hull - self.union).clamp_min(0) / _or_1(hull)
        if self.kind in ("diou", "ciou"):
            loss = loss + self._distance()[0]
        if self.kind == "ciou":
            turn, weight = self._aspect()
            loss = loss + weight * _ASPECT_SCALE * turn * turn
        return loss

    def _stretches(self) -> tuple[Tensor, Tensor]:
        """Each axis's unit over the larger hull side's, to compare lengths across axes."""
        x, y = self.axes
        width = detach(x.hull) * x.unit * y.scale
        height = detach(y.hull) * y.unit * x.scale
        longer = _or_1(torch.maximum(width, height))
        return width / longer, height / longer

    def _distance(self) -> tuple[Tensor, Tensor]:
        """The centres' squared distance over the hull's squared diagonal, and that diagonal."""
        (x, y), (across, up) = self.axes, self._stretches()
        diagonal = _or_1((x.hull * across).square() + (y.hull * up).square())
        return ((x.offset() * across).square() + (y.offset() * up).square()) / diagonal, diagonal

    def _shape(self, box: int) -> tuple[Tensor, Tensor, Tensor]:
        """A box's width and height over the larger of them, and that in the common unit."""
        (x, y), (across, up) = self.axes, self._stretches()
        width, height = x.lengths[box] * across, y.lengths[box] * up
        size = detach(torch.maximum(width, height))
        return width / _or_1(size), torch.where(size == 0, 1, height / _or_1(size)), size

    def _aspect(self) -> tuple[Tensor, Tensor]:
        """The angle from the target's diagonal to the prediction's, and CIoU's constant weight."""
        first, second = self._shape(0), self._shape(1)
        turn = atan2(*first[:2]) - atan2(*second[:2])
        turn = torch.where((first[2] == 0) | (second[2] == 0), 0, turn)
        term = _ASPECT_SCALE * turn * turn
        return turn, detach(term / _or_1(1 - self.iou + term))

    def slopes(self, index: int) -> Slopes:
        if index not in self._slopes:
            self._slopes[index] = self._slopes_along(index)
        return self._slopes[index]

    def _slopes_along(self, index: int) -> Slopes:
        own, other = self.axes[index], self.axes[1 - index]
        inverse = torch.where(self.is_empty, 0, 1 / self.divisor)
        by_union = self.common * inverse * inverse
        by_hull = by_offset = torch.zeros_like(by_union)
        if self.kind == "giou":
            hull = own.hull * other.hull
            over_hull = torch.where(hull == 0, 0, 1 / _or_1(hull))
            by_union, by_hull = by_union - over_hull, self.union * over_hull.square() * other.hull
        by_length = [by_union * length for length in other.lengths]
        by_overlap = torch.where(own.overlap == 0, 0, -(inverse + by_union) * other.overlap)
        if self.kind in ("diou", "ciou"):
            (distance, diagonal), stretch = self._distance(), self._stretches()[index]
            scale = 2 * stretch * stretch / diagonal
            by_hull, by_offset = -distance * own.hull * scale, own.offset() * scale
        if self.kind == "ciou":
            turn, weight = self._aspect()
            pull = 2 * _ASPECT_SCALE * weight * turn * stretch
            for box in (0, 1):
                width, height, size = self._shape(box)
                slope = pull * (-width if index else height) / (width * width + height * height)
                slope = clamp_finite(slope / _or_1(size))
                by_length[box] = by_length[box] + (-slope if box else slope)
        return Slopes(by_length, by_overlap, by_hull, by_offset)

    def slope(self, box: int, index: int, upper: bool) -> Tensor:
        """By one coordinate, in its axis's unit. At a tie, both boxes' ends count half."""
        slopes, sides = self.slopes(index), self.axes[index].sides
        own, other = sides[box], sides[1 - box]

        def by_end(beyond: Tensor) -> Tensor:
            outer = 0.5 + 0.5 * detach(beyond).sign()
            return outer * slopes.hull + (1 - outer) * slopes.overlap

        high, low = by_end(own.high - other.high), -by_end(other.low - own.low)
        inside = high + slopes.length[box] if upper else low - slopes.length[box]
        result = torch.where(own.high <= own.low, (high + low) * 0.5, inside)
        return result + slopes.offset * (-0.5 if box else 0.5)
