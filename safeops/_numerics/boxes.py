"""How two boxes overlap, with every length relative to the box around both."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._engine import LARGEST, SMALLEST_NORMAL, Call
from .._engine.arithmetic import clamp_finite, one_if_zero
from .._engine.compat import detach
from .elementary import atan2
from .product import product, wide_product

_ASPECT_SCALE = 4 / math.pi**2


class Ends(NamedTuple):
    """The coordinates of the predicted box and of the target along one axis."""

    low: Tensor
    high: Tensor
    target_low: Tensor
    target_high: Tensor


def by_axis(*coordinates: Tensor) -> tuple[Ends, Ends]:
    x1, y1, x2, y2, target_x1, target_y1, target_x2, target_y2 = coordinates
    return Ends(x1, x2, target_x1, target_x2), Ends(y1, y2, target_y1, target_y2)


class Side(NamedTuple):
    """One box along one axis. An inverted side has become its midpoint."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, low: Tensor, high: Tensor) -> Self:
        collapsed, middle = high <= low, low + (high - low) * 0.5
        return cls(torch.where(collapsed, middle, low), torch.where(collapsed, middle, high))


class Axis:
    """Both boxes along one axis. Lengths are in a constant `unit`, the hull's side."""

    def __init__(self, call: Call, ends: Ends) -> None:
        self.ends, ends = ends, Ends(*(call.widen(clamp_finite(x)) for x in ends))
        #: What the coordinates were multiplied by, so that no difference overflows.
        self.scale: Tensor | float = 1.0
        if not call.can_widen:
            size = functools.reduce(torch.add, [detach(x).abs() for x in ends])
            self.scale = torch.where(size > LARGEST[size.dtype] / 2, 0.125, torch.ones_like(size))
            ends = Ends(*(x * self.scale for x in ends))
        first, second = Side.of(ends.low, ends.high), Side.of(ends.target_low, ends.target_high)
        self.sides = first, second
        hull = torch.maximum(first.high, second.high) - torch.minimum(first.low, second.low)
        overlap = torch.minimum(first.high, second.high) - torch.maximum(first.low, second.low)
        self.unit = unit = one_if_zero(detach(hull))
        self.hull, self.overlap = hull / unit, torch.where(overlap <= 0, 0, overlap) / unit
        self.lengths = [(side.high - side.low) / unit for side in self.sides]

    def offset(self) -> Tensor:
        """From the target's centre to the prediction's."""
        first, second = self.sides
        return ((first.low - second.low) + (first.high - second.high)) / self.unit * 0.5

    def coincides(self) -> Tensor:
        first, second = self.sides
        return (first.low == second.low) & (first.high == second.high)


def _diagonal(call: Call, x: Ends, y: Ends) -> tuple[Tensor, ...]:
    """Constant factors of the target's diagonal, or of 1 for a point."""
    box = x.target_low, y.target_low, x.target_high, y.target_high
    x1, y1, x2, y2 = (call.widen(clamp_finite(detach(end))) for end in box)
    if call.can_widen:
        square = (x2 - x1).clamp_min(0).square() + (y2 - y1).clamp_min(0).square()
        return (one_if_zero(square.sqrt()),)
    half = torch.where(torch.maximum(x2 - x1, y2 - y1) == math.inf, 0.5, torch.ones_like(x1))
    width, height = (x2 * half - x1 * half).clamp_min(0), (y2 * half - y1 * half).clamp_min(0)
    longer = one_if_zero(torch.maximum(width, height))
    return longer, one_if_zero(
        ((width / longer).square() + (height / longer).square()).sqrt()
    ) / half


class Slopes(NamedTuple):
    """Of the loss, by one axis's lengths in its unit. `length` has one for each box."""

    length: list[Tensor]
    overlap: Tensor
    hull: Tensor
    offset: Tensor


class Overlap:
    """An IoU loss of two boxes, given as eight coordinates, and its slopes."""

    def __init__(self, call: Call, kind: str, coordinates: Sequence[Tensor]) -> None:
        self.call, self.kind = call, kind
        self.axes = x, y = [Axis(call, ends) for ends in by_axis(*coordinates)]
        self.common = x.overlap * y.overlap
        union = x.lengths[0] * y.lengths[0] + x.lengths[1] * y.lengths[1] - self.common
        # Such a union is lost beside the hull, and its reciprocal could overflow.
        self.is_empty = union < 16 * SMALLEST_NORMAL[union.dtype]
        self.union, self.divisor = union, torch.where(self.is_empty, 1, union)
        self.iou = torch.where(x.coincides() & y.coincides(), 1, self.common / self.divisor)
        self._slopes: dict[int, Slopes] = {}
        self._diagonal = _diagonal(call, x.ends, y.ends)

    def over_diagonal(self, *factors: Tensor) -> Tensor:
        """Their product over the target's diagonal."""
        multiply = wide_product if self.call.can_widen else product
        return multiply(self.call, *factors, over=self._diagonal)

    def loss(self) -> Tensor:
        x, y = self.axes
        # A NaN coordinate reaches the union, which makes it NaN whatever else holds.
        loss = torch.where(self.union == self.union, 1 - self.iou, self.union)
        if self.kind == "giou":
            hull = x.hull * y.hull
            return loss + (hull - self.union).clamp_min(0) / one_if_zero(hull)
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
        longer = one_if_zero(torch.maximum(width, height))
        return width / longer, height / longer

    def _distance(self) -> tuple[Tensor, Tensor]:
        """The centres' squared distance over the hull's squared diagonal, and that diagonal."""
        (x, y), (across, up) = self.axes, self._stretches()
        diagonal = one_if_zero((x.hull * across).square() + (y.hull * up).square())
        return ((x.offset() * across).square() + (y.offset() * up).square()) / diagonal, diagonal

    def _shape(self, box: int) -> tuple[Tensor, Tensor, Tensor]:
        """A box's width and height over the larger of them, and that in the common unit."""
        (x, y), (across, up) = self.axes, self._stretches()
        width, height = x.lengths[box] * across, y.lengths[box] * up
        size = detach(torch.maximum(width, height))
        return (
            width / one_if_zero(size),
            torch.where(size == 0, 1, height / one_if_zero(size)),
            size,
        )

    def _aspect(self) -> tuple[Tensor, Tensor]:
        """The angle from the target's diagonal to the prediction's, and CIoU's constant weight."""
        (*sides, size), (*target_sides, target_size) = self._shape(0), self._shape(1)
        is_point = (size == 0) | (target_size == 0)
        turn = torch.where(is_point, 0, atan2(*sides) - atan2(*target_sides))
        term = _ASPECT_SCALE * turn * turn
        return turn, detach(term / one_if_zero(1 - self.iou + term))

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
            over_hull = torch.where(hull == 0, 0, 1 / one_if_zero(hull))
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
                slope = clamp_finite(slope / one_if_zero(size))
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
