"""The angle between vectors, and its cosine."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine import Call, WithStatistics, cast, check, public, run
from .._engine.arithmetic import detach_where, one_if_zero
from .._numerics.lengths import Lengths, Norm, Pair, divided
from .._numerics.product import product
from .norms import pair_rank


class Products(NamedTuple):
    x1: Norm
    x2: Norm
    #: Of the vectors, each over its `scale`.
    dot: Tensor


class SafeCosineSimilarity(WithStatistics[Pair, Products]):
    arguments = ("x1", "x2")
    Operands = Pair
    autocast_like = "cosine_similarity"

    def statistics(self, call: Call, pair: Pair) -> Products:
        lengths, (x, y) = Lengths(call), torch.broadcast_tensors(pair.x1, pair.x2)
        x_norm, y_norm = lengths.measure(x), lengths.measure(y)
        dot = call.sum(lengths.scaled(x, x_norm.scale) * lengths.scaled(y, y_norm.scale))
        return Products(x_norm, y_norm, dot)

    def value(self, call: Call, pair: Pair, stats: Products) -> Tensor:
        has_zero, sums = self.pole(call, pair, stats), (stats.dot, stats.x1.total, stats.x2.total)
        dot, xx, yy = (detach_where(x, has_zero) for x in sums)
        # One root makes equal vectors give exactly 1, but its argument needs scaled vectors.
        norms = xx.sqrt() * yy.sqrt() if call.can_widen else (xx * yy).sqrt()
        return (dot / one_if_zero(norms)).clamp(-1, 1)

    def gradient(self, call: Call, wrt: int, grad: Tensor, pair: Pair, stats: Products) -> Tensor:
        lengths, sides = Lengths(call), [(pair.x1, stats.x1), (pair.x2, stats.x2)]
        (x, own), (y, other) = reversed(sides) if wrt else sides
        x, y = lengths.scaled(x, own.scale), lengths.scaled(y, other.scale)
        # Dividing last lets the two cancel exactly for parallel vectors.
        across = y * own.total - x * stats.dot
        factor = (
            one_if_zero(own.total).rsqrt()
            * one_if_zero(other.total).rsqrt()
            / one_if_zero(own.total)
        )
        if call.can_widen:
            return cast(across * (factor * grad), grad.dtype)
        return product(call, across * factor, grad, over=(own.scale,))

    def pole(self, call: Call, pair: Pair, stats: Products) -> Tensor:
        return (stats.x1.total == 0) | (stats.x2.total == 0)


class Direction(NamedTuple):
    """The unit vector is `x / peak * inverse`. In `x / peak`, parallel vectors are equal."""

    peak: Tensor
    inverse: Tensor


class Rhombus(NamedTuple):
    """The two unit vectors u and v, and the norms of the diagonals `u - v` and `u + v`."""

    u: Direction
    v: Direction
    gap: Norm
    middle: Norm
    #: The smaller of the vectors' largest magnitudes, which is 0 if either is a zero vector.
    shorter: Tensor


class AngleBetween(WithStatistics[Pair, Rhombus]):
    """Kahan's formula: `2 * atan2(norm(u - v), norm(u + v))` for the unit vectors u and v."""

    arguments = ("x1", "x2")
    Operands = Pair

    def needs_float64(self) -> bool:
        # Rounding the unit vectors to float32 would drown a small angle.
        return True

    def statistics(self, call: Call, pair: Pair) -> Rhombus:
        pair = Pair(*torch.broadcast_tensors(pair.x1, pair.x2))
        u, v = _direction(call, pair.x1), _direction(call, pair.x2)
        gap, middle = map(Lengths(call).measure, _diagonals(call, pair, u, v))
        shorter = torch.minimum(call.amax(pair.x1.abs()), call.amax(pair.x2.abs()))
        return Rhombus(u, v, gap, middle, shorter)

    def value(self, call: Call, pair: Pair, stats: Rhombus) -> Tensor:
        gap, middle = Lengths(call).length(stats.gap), Lengths(call).length(stats.middle)
        return torch.where(stats.shorter <= 0, math.pi / 2, 2 * gap.atan2(middle))

    def gradient(self, call: Call, wrt: int, grad: Tensor, pair: Pair, stats: Rhombus) -> Tensor:
        lengths, own = Lengths(call), stats.v if wrt else stats.u
        gap, middle = _diagonals(call, pair, stats.u, stats.v)
        gap_scale, middle_scale = stats.gap.scale, stats.middle.scale
        gap_root, middle_root = (
            one_if_zero(stats.gap.total).sqrt(),
            one_if_zero(stats.middle.total).sqrt(),
        )
        # The diagonals are at right angles, and the way that opens the angle is a mix of them.
        outwards = lengths.scaled(gap, gap_scale) * (middle_root * middle_scale / gap_root)
        backwards = lengths.scaled(middle, middle_scale) * (gap_root * gap_scale / middle_root)
        opening = -outwards - backwards if wrt else outwards - backwards
        if call.can_widen:
            return cast(opening * (own.inverse * 0.5 * grad / own.peak), grad.dtype)
        return product(call, opening * (own.inverse * 0.5), grad, over=(own.peak,))

    def pole(self, call: Call, pair: Pair, stats: Rhombus) -> Tensor:
        return stats.shorter <= 0

    def zero_gradient_where(self, call: Call, wrt: int, pair: Pair, stats: Rhombus) -> Tensor:
        return (stats.shorter <= 0) | (stats.gap.total == 0) | (stats.middle.total == 0)


def _direction(call: Call, x: Tensor) -> Direction:
    peak = Lengths(call).peak(x)
    return Direction(
        peak, one_if_zero(call.sum(divided(call, x, peak).square())).sqrt().reciprocal()
    )


def _diagonals(call: Call, pair: Pair, u: Direction, v: Direction) -> tuple[Tensor, Tensor]:
    x, y = divided(call, pair.x1, u.peak), divided(call, pair.x2, v.peak)
    # Not u - v: a fused multiply-add would round only one of two equal products.
    common = torch.minimum(u.inverse, v.inverse).detach()
    x_rest, y_rest = x * (u.inverse - common), y * (v.inverse - common)
    return (x - y) * common + (x_rest - y_rest), (x + y) * common + (x_rest + y_rest)


@public
def safe_cosine_similarity(x1: Tensor, x2: Tensor, dim: int | Sequence[int] | None = 1) -> Tensor:
    """``dot(x1, x2) / (norm(x1) * norm(x2))``, never outside [-1, 1], for vectors of any length.

    ``F.cosine_similarity`` can round to just above 1, where ``acos`` is NaN. It counts a norm as
    at least 1e-8, which is wrong for shorter vectors and gives a zero vector a gradient of 1e8.

    >>> x = torch.tensor([[3e-10, 4e-10]])
    >>> torch.nn.functional.cosine_similarity(x, x)
    tensor([0.0025])
    >>> so.safe_cosine_similarity(x, x)
    tensor([1.])

    Args:
        x1: Vectors.
        x2: Vectors that broadcast with ``x1``.
        dim: The axes of one vector.

    Edges:
        If either vector is zero, the value and both gradients are 0. Infinite elements count as
        equally large.
    """
    name = "safe_cosine_similarity"
    return run(SafeCosineSimilarity(), x1, x2, dims=check.dims(name, dim, pair_rank(name, x1, x2)))


@public
def angle_between(x1: Tensor, x2: Tensor, dim: int | Sequence[int] | None = -1) -> Tensor:
    """The angle between two vectors, from 0 to π, and accurate at both ends.

    The ``acos`` of a cosine can't tell 3e-4 from 0 in float32, and its gradient there is infinite.

    >>> a, b = torch.tensor([1.0, 0.0]), torch.tensor([1.0, 1e-5])
    >>> torch.nn.functional.cosine_similarity(a, b, dim=0).acos()
    tensor(0.)
    >>> so.angle_between(a, b)
    tensor(1.0000e-05)

    Args:
        x1: Vectors.
        x2: Vectors that broadcast with ``x1``.
        dim: The axes of one vector.

    Edges:
        Parallel vectors give 0, opposite ones π, and a zero vector π/2, each with gradients 0.
        Infinite elements count as equally large.
    """
    name = "angle_between"
    return run(AngleBetween(), x1, x2, dims=check.dims(name, dim, pair_rank(name, x1, x2)))
