"""The angle between vectors, and its cosine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import product
from .._engine.call import run
from .._engine.dtypes import SMALLEST_NORMAL, cast, has_headroom
from .._engine.quick import is_within, lowest, number
from .lengths import VectorOperator, divided, nonzero, quick_share
from .norms import pair_rank

# Up to here `acos` magnifies the cosine's error by no more than 1.5.
_WELL_CONDITIONED = 0.75


class VectorPair(VectorOperator):
    """The base of operators on two directions, with the cosine's shortcut."""

    arguments = ("x1", "x2")

    def infinite(self, value: Tensor, operands: Sequence[Any], statistics: Sequence[Any]) -> Tensor:
        return value.new_ones((), dtype=torch.bool)

    def quick_shared(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        """The dot product, both sums of squares, and the product of the norms."""
        if x.shape != y.shape:
            x, y = torch.broadcast_tensors(x, y)
        x_total, y_total = self.quick_squares(x), self.quick_squares(y)
        dot, norms = self.quick_sum(x * y), (x_total * y_total).sqrt_()
        # Each product that underflows is off by a subnormal step, which short vectors magnify.
        size, least = dot.abs(), SMALLEST_NORMAL[x.dtype] * (x.numel() // dot.numel())
        if not lowest(size) >= least:
            dot.masked_fill_((size < least) & (norms != math.inf), math.nan)
        return dot, x_total, y_total, norms

    def quick_cosine(self, x: Tensor, y: Tensor) -> Tensor:
        dot, _, _, norms = shared = self.quick_shared(x, y)
        self.remember(*shared, size=dot.numel())
        return dot / norms

    def quick_cosine_gradient(self, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
        x, y, dot, x_total, y_total, norms = operands
        own, other, total = (y, x, y_total) if wrt else (x, y, x_total)
        return torch.addcmul(other, own, dot / total, value=-1).mul_(quick_share(grad, norms))


class SafeCosineSimilarity(VectorPair):
    counterpart = "cosine_similarity"

    def statistics(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        x, y = torch.broadcast_tensors(x, y)
        (x_scale, x_total), (y_scale, y_total) = self.measure(x), self.measure(y)
        dot = self.sum(self.scaled(x, x_scale) * self.scaled(y, y_scale))
        return x_scale, y_scale, dot, x_total, y_total

    def value(self, x: Tensor, y: Tensor, *statistics: Tensor) -> Tensor:
        dot, x_total, y_total = statistics[2:]
        # One root makes equal vectors give exactly 1, but its argument needs scaled vectors.
        norms = x_total.sqrt() * y_total.sqrt() if has_headroom(x) else (x_total * y_total).sqrt()
        return (dot / nonzero(norms)).clamp(-1, 1)

    def gradient(self, wrt: int, grad: Tensor, x: Tensor, y: Tensor, *stats: Tensor) -> Tensor:
        x_scale, y_scale, dot, x_total, y_total = stats
        sides = [(self.scaled(x, x_scale), x_total), (self.scaled(y, y_scale), y_total)]
        (own, total), (other, other_total) = sides[wrt], sides[1 - wrt]
        # Dividing last lets the two cancel exactly for parallel vectors.
        across = other * total - own * dot
        factor = nonzero(total).rsqrt() * nonzero(other_total).rsqrt() / nonzero(total)
        if has_headroom(x):
            return cast(across * (factor * grad), grad.dtype)
        return product(across * factor, grad, over=(stats[wrt],))

    def pole(self, *operands: Tensor) -> Tensor:
        return (operands[-2] == 0) | (operands[-1] == 0)

    def quick_value(self, x: Tensor, y: Tensor) -> Tensor:
        return self.quick_cosine(x, y).clamp_(-1, 1)

    quick_gradient = VectorPair.quick_cosine_gradient


class AngleBetween(VectorPair):
    """Kahan's formula: `2 * atan2(norm(u - v), norm(u + v))` for the unit vectors u and v."""

    def needs_headroom(self, operands: Sequence[Any]) -> bool:
        # Rounding the unit vectors to float32 would drown a small angle.
        return True

    def bearing(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The peak, and the inverse norm of `x / peak`, in which parallel vectors are equal."""
        peak = self.peak(x)
        return peak, nonzero(self.sum(divided(x, peak).square())).sqrt().reciprocal()

    def diagonals(self, x: Tensor, y: Tensor, *bearings: Tensor) -> tuple[Tensor, Tensor]:
        x_peak, x_inverse, y_peak, y_inverse = bearings
        x, y = divided(x, x_peak), divided(y, y_peak)
        # Not u - v: a fused multiply-add would round only one of two equal products.
        common = torch.minimum(x_inverse, y_inverse).detach()
        x_rest, y_rest = x * (x_inverse - common), y * (y_inverse - common)
        return (x - y) * common + (x_rest - y_rest), (x + y) * common + (x_rest + y_rest)

    def statistics(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        x, y = torch.broadcast_tensors(x, y)
        bearings = *self.bearing(x), *self.bearing(y)
        gap, middle = self.diagonals(x, y, *bearings)
        shorter = torch.minimum(self.amax(x.abs()), self.amax(y.abs()))
        return *bearings, *self.measure(gap), *self.measure(middle), shorter

    def value(self, *operands: Tensor) -> Tensor:
        gap, middle = self.length(*operands[6:8]), self.length(*operands[8:10])
        return torch.where(self.pole(*operands), math.pi / 2, 2 * gap.atan2(middle))

    def gradient(self, wrt: int, grad: Tensor, x: Tensor, y: Tensor, *stats: Tensor) -> Tensor:
        gap, middle = self.diagonals(x, y, *stats[:4])
        peak, inverse = stats[2 * wrt : 2 * wrt + 2]
        gap_scale, gap_total, middle_scale, middle_total = stats[4:8]
        gap_root, middle_root = nonzero(gap_total).sqrt(), nonzero(middle_total).sqrt()
        # The diagonals are at right angles, and the way that opens the angle is a mix of them.
        outwards = self.scaled(gap, gap_scale) * (middle_root * middle_scale / gap_root)
        backwards = self.scaled(middle, middle_scale) * (gap_root * gap_scale / middle_root)
        opening = -outwards - backwards if wrt else outwards - backwards
        if has_headroom(x):
            return cast(opening * (inverse * 0.5 * grad / peak), grad.dtype)
        return product(opening * (inverse * 0.5), grad, over=(peak,))

    def pole(self, *operands: Tensor) -> Tensor:
        return operands[-1] <= 0

    def flat(self, wrt: int, *operands: Tensor) -> Tensor:
        return self.pole(*operands) | (operands[7] == 0) | (operands[9] == 0)

    def well_conditioned(self, cosine: Tensor) -> Tensor:
        if not is_within(cosine, -_WELL_CONDITIONED, _WELL_CONDITIONED):
            cosine.masked_fill_(cosine.abs() > _WELL_CONDITIONED, math.nan)
        return cosine

    def quick_value(self, x: Tensor, y: Tensor) -> Tensor:
        return self.well_conditioned(self.quick_cosine(x, y)).acos_()

    def quick_gradient(self, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
        cosine = self.well_conditioned(operands[2] / operands[5])
        sine = torch.addcmul(number(1, cosine), cosine, cosine, value=-1).sqrt_()
        return self.quick_cosine_gradient(wrt, grad / sine.neg_(), *operands)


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
