"""The angle between vectors, and its cosine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine import check
from .._engine.call import Call
from .._engine.definition import Operator
from .._engine.dtypes import cast, has_headroom
from .._engine.entry import run
from .._engine.public import public
from .._numerics.lengths import Lengths, divided, nonzero
from .._numerics.product import product
from .norms import pair_rank


class SafeCosineSimilarity(Operator):
    arguments = ("x1", "x2")
    counterpart = "cosine_similarity"

    def statistics(self, call: Call, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        lengths, (x, y) = Lengths(call), torch.broadcast_tensors(x, y)
        (x_scale, x_total), (y_scale, y_total) = lengths.measure(x), lengths.measure(y)
        dot = call.sum(lengths.scaled(x, x_scale) * lengths.scaled(y, y_scale))
        return x_scale, y_scale, dot, x_total, y_total

    def value(self, call: Call, x: Tensor, y: Tensor, *statistics: Tensor) -> Tensor:
        dot, x_total, y_total = statistics[2:]
        # One root makes equal vectors give exactly 1, but its argument needs scaled vectors.
        norms = x_total.sqrt() * y_total.sqrt() if has_headroom(x) else (x_total * y_total).sqrt()
        return (dot / nonzero(norms)).clamp(-1, 1)

    def gradient(
        self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor, *stats: Tensor
    ) -> Tensor:
        x_scale, y_scale, dot, x_total, y_total = stats
        lengths = Lengths(call)
        sides = [(lengths.scaled(x, x_scale), x_total), (lengths.scaled(y, y_scale), y_total)]
        (own, total), (other, other_total) = sides[wrt], sides[1 - wrt]
        # Dividing last lets the two cancel exactly for parallel vectors.
        across = other * total - own * dot
        factor = nonzero(total).rsqrt() * nonzero(other_total).rsqrt() / nonzero(total)
        if has_headroom(x):
            return cast(across * (factor * grad), grad.dtype)
        return product(across * factor, grad, over=(stats[wrt],))

    def pole(self, call: Call, *operands: Tensor) -> Tensor:
        *_, x_total, y_total = operands
        return (x_total == 0) | (y_total == 0)


class AngleBetween(Operator):
    """Kahan's formula: `2 * atan2(norm(u - v), norm(u + v))` for the unit vectors u and v."""

    arguments = ("x1", "x2")

    def needs_headroom(self) -> bool:
        # Rounding the unit vectors to float32 would drown a small angle.
        return True

    def statistics(self, call: Call, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        lengths, (x, y) = Lengths(call), torch.broadcast_tensors(x, y)
        bearings = *_bearing(lengths, x), *_bearing(lengths, y)
        gap, middle = _diagonals(x, y, *bearings)
        shorter = torch.minimum(call.amax(x.abs()), call.amax(y.abs()))
        return *bearings, *lengths.measure(gap), *lengths.measure(middle), shorter

    def value(self, call: Call, x: Tensor, y: Tensor, *statistics: Tensor) -> Tensor:
        lengths, known = Lengths(call), _Rhombus(*statistics)
        gap = lengths.length(known.gap_scale, known.gap_total)
        middle = lengths.length(known.middle_scale, known.middle_total)
        return torch.where(known.shorter <= 0, math.pi / 2, 2 * gap.atan2(middle))

    def gradient(
        self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor, *statistics: Tensor
    ) -> Tensor:
        lengths, known = Lengths(call), _Rhombus(*statistics)
        gap, middle = _diagonals(x, y, *known[:4])
        peak, inverse = (known.y_peak, known.y_inverse) if wrt else (known.x_peak, known.x_inverse)
        gap_scale, middle_scale = known.gap_scale, known.middle_scale
        gap_root, middle_root = nonzero(known.gap_total).sqrt(), nonzero(known.middle_total).sqrt()
        # The diagonals are at right angles, and the way that opens the angle is a mix of them.
        outwards = lengths.scaled(gap, gap_scale) * (middle_root * middle_scale / gap_root)
        backwards = lengths.scaled(middle, middle_scale) * (gap_root * gap_scale / middle_root)
        opening = -outwards - backwards if wrt else outwards - backwards
        if has_headroom(x):
            return cast(opening * (inverse * 0.5 * grad / peak), grad.dtype)
        return product(opening * (inverse * 0.5), grad, over=(peak,))

    def pole(self, call: Call, x: Tensor, y: Tensor, *statistics: Tensor) -> Tensor:
        return _Rhombus(*statistics).shorter <= 0

    def flat(self, call: Call, wrt: int, x: Tensor, y: Tensor, *statistics: Tensor) -> Tensor:
        known = _Rhombus(*statistics)
        return (known.shorter <= 0) | (known.gap_total == 0) | (known.middle_total == 0)


class _Rhombus(NamedTuple):
    """Each side's `_bearing`, both diagonals' measures, and the smaller of the sides' peaks."""

    x_peak: Tensor
    x_inverse: Tensor
    y_peak: Tensor
    y_inverse: Tensor
    gap_scale: Tensor
    gap_total: Tensor
    middle_scale: Tensor
    middle_total: Tensor
    shorter: Tensor


def _bearing(lengths: Lengths, x: Tensor) -> tuple[Tensor, Tensor]:
    """The peak, and the inverse norm of `x / peak`, in which parallel vectors are equal."""
    peak = lengths.peak(x)
    return peak, nonzero(lengths.call.sum(divided(x, peak).square())).sqrt().reciprocal()


def _diagonals(x: Tensor, y: Tensor, *bearings: Tensor) -> tuple[Tensor, Tensor]:
    x_peak, x_inverse, y_peak, y_inverse = bearings
    x, y = divided(x, x_peak), divided(y, y_peak)
    # Not u - v: a fused multiply-add would round only one of two equal products.
    common = torch.minimum(x_inverse, y_inverse).detach()
    x_rest, y_rest = x * (x_inverse - common), y * (y_inverse - common)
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
