"""Norms, and the distance between paired vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import is_infinite, product
from .._engine.call import run
from .._engine.dtypes import cast, has_headroom, widen
from .._engine.quick import number
from .lengths import VectorOperator, nonzero, norm_options, quick_share, zero_if_infinite


class Norm(VectorOperator):
    """The norm of one vector, for the operators that first make that vector of their inputs."""

    counterpart = "linalg_vector_norm"

    def is_flat(self, x: Tensor, total: Tensor) -> Tensor:
        return (x == 0) if self.kind == "sum" else total == 0

    def quick_norm(self, x: Tensor, norm: Tensor | None) -> Tensor | None:
        if norm is not None:
            return zero_if_infinite(norm)
        if self.kind == "sum":
            return self.quick_sum(x.abs())
        return self.amax(x.abs()) if self.kind == "max" else None

    def quick_norm_gradient(self, grad: Tensor, x: Tensor, norm: Tensor | None) -> Tensor | None:
        if norm is not None:
            return x * quick_share(grad, norm)
        if self.kind == "power":
            return None
        size = x.abs()
        if self.kind == "sum":
            # `sign` drops a NaN, which adding 0 times the norm brings back.
            return x.sign().mul_(grad.add(self.quick_sum(size), alpha=0))
        tied = size.eq_(self.amax(size).clone())
        return x.sign().mul_(tied).mul_(grad / self.quick_sum(tied))


class SafeNorm(Norm):
    p: float
    kind: str

    def statistics(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.measure(x)

    def value(self, x: Tensor, scale: Tensor, total: Tensor) -> Tensor:
        return self.length(scale, total)

    def gradient(self, wrt: int, grad: Tensor, x: Tensor, scale: Tensor, total: Tensor) -> Tensor:
        return cast(self.slope(x, scale, total) * grad, grad.dtype)

    def flat(self, wrt: int, x: Tensor, scale: Tensor, total: Tensor) -> Tensor:
        return self.is_flat(x, total)

    def quick_shared(self, x: Tensor) -> tuple[Tensor | None]:
        return (self.quick_length(x),)

    def quick_value(self, x: Tensor) -> Tensor | None:
        if (norm := self.quick_length(x)) is not None:
            self.remember(norm, size=norm.numel())
        return self.quick_norm(x, norm)

    def quick_gradient(
        self, wrt: int, grad: Tensor, x: Tensor, norm: Tensor | None
    ) -> Tensor | None:
        return self.quick_norm_gradient(grad, x, norm)


class SafeRms(VectorOperator):
    def size(self, x: Tensor) -> int:
        return math.prod([x.shape[dim] for dim in self.dims])

    def statistics(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.measure(x)

    def value(self, x: Tensor, scale: Tensor, total: Tensor) -> Tensor:
        return self.length(scale, total, count=total.new_full((), self.size(x)))

    def gradient(self, wrt: int, grad: Tensor, x: Tensor, scale: Tensor, total: Tensor) -> Tensor:
        slope = self.scaled(x, scale) * nonzero(total * self.size(x)).rsqrt()
        return cast(slope * grad, grad.dtype)

    def flat(self, wrt: int, x: Tensor, scale: Tensor, total: Tensor) -> Tensor:
        return total == 0

    def outside(self, x: Tensor, scale: Tensor, total: Tensor) -> Tensor | None:
        return None if self.size(x) else total == 0

    def quick_shared(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.quick_squares(x), number(self.size(x), x)

    def quick_value(self, x: Tensor) -> Tensor:
        total, size = self.quick_shared(x)
        self.remember(total, size, size=total.numel())
        return zero_if_infinite(total).div_(size).sqrt_()

    def quick_gradient(
        self, wrt: int, grad: Tensor, x: Tensor, total: Tensor, size: Tensor
    ) -> Tensor:
        return x * quick_share(grad, total.mul_(size).sqrt_())


class SafeNormalize(VectorOperator):
    counterpart = "linalg_vector_norm"
    reduces = False

    p: float
    kind: str

    def statistics(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.measure(x)

    def value(self, x: Tensor, scale: Tensor, total: Tensor) -> Tensor:
        scaled, root = self.scaled(x, scale), self.root(nonzero(total))
        # The product is cheaper, and its second rounding is lost on the way back to float32.
        return cast(scaled * root.reciprocal(), x.dtype) if has_headroom(x) else scaled / root

    def infinite(self, value: Tensor, operands: Sequence[Any], statistics: Sequence[Any]) -> Tensor:
        return value.new_ones((), dtype=torch.bool)

    def gradient(self, wrt: int, grad: Tensor, x: Tensor, scale: Tensor, total: Tensor) -> Tensor:
        total = nonzero(total)
        unit = None if has_headroom(x) else self.peak(grad)
        push = widen(grad) if unit is None else grad / unit
        # Dividing last lets the two cancel exactly for a vector along one axis.
        across = push * total - self.leverage(x, scale) * self.sum(push * self.scaled(x, scale))
        factor = (self.root(total) * total).reciprocal()
        if unit is None:
            return cast(across * (factor / scale), grad.dtype)
        return product(across * factor, unit, over=(scale,))

    def pole(self, x: Tensor, scale: Tensor, total: Tensor) -> Tensor:
        return total == 0

    def quick_shared(self, x: Tensor) -> tuple[Tensor | None]:
        return (self.quick_length(x),)

    def quick_value(self, x: Tensor) -> Tensor | None:
        if (norm := self.quick_length(x)) is None:
            return None
        self.remember(norm, size=norm.numel())
        return x / norm

    def quick_gradient(
        self, wrt: int, grad: Tensor, x: Tensor, norm: Tensor | None
    ) -> Tensor | None:
        if norm is None:
            return None
        unit = x / norm
        return torch.addcmul(grad, unit, self.quick_sum(grad * unit), value=-1, out=unit).div_(norm)


class Distance(Norm):
    """The base of norms of `x - y`, a difference that may itself overflow."""

    antisymmetric = True

    def shrinkage(self, x: Tensor, y: Tensor) -> Tensor:
        """What each pair of vectors is multiplied by, so that their difference fits."""
        if has_headroom(x):
            return x.new_ones((1,) * max(x.ndim, y.ndim))
        peak = self.amax((x - y).abs())
        return torch.where(is_infinite(peak), 0.5, torch.ones_like(peak))

    def difference(self, x: Tensor, y: Tensor, shrinkage: Tensor) -> Tensor:
        return widen(x) - widen(y) if has_headroom(x) else x * shrinkage - y * shrinkage


class SafePairwiseDistance(Distance):
    arguments = ("x1", "x2")

    p: float
    kind: str

    def statistics(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        shrinkage = self.shrinkage(x, y)
        return shrinkage, *self.measure(self.difference(x, y, shrinkage))

    def value(self, x: Tensor, y: Tensor, shrinkage: Tensor, *measured: Tensor) -> Tensor:
        scale, total = measured
        return self.length(scale, total, shrinkage=shrinkage)

    def gradient(
        self, wrt: int, grad: Tensor, x: Tensor, y: Tensor, shrinkage: Tensor, *measured: Tensor
    ) -> Tensor:
        slope = self.slope(self.difference(x, y, shrinkage), *measured)
        result = cast(slope * grad, grad.dtype)
        return -result if wrt else result

    def flat(self, wrt: int, x: Tensor, y: Tensor, *statistics: Tensor) -> Tensor:
        return self.is_flat(x - y, statistics[-1])

    def quick_shared(self, x: Tensor, y: Tensor) -> tuple[Any, ...]:
        gap = x - y
        return gap, self.quick_length(gap)

    def quick_value(self, x: Tensor, y: Tensor) -> Tensor | None:
        if self.kind == "power":
            return None
        gap, norm = self.quick_shared(x, y)
        self.remember(gap, norm, size=gap.numel())
        return self.quick_norm(gap, norm)

    def quick_gradient(self, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor | None:
        gap, norm = operands[2:]
        if self.kind == "max" and not math.isfinite(gap.sum().item()):
            # Differences that overflow would tie.
            return None
        return self.quick_norm_gradient(-grad if wrt else grad, gap, norm)


def pair_rank(function: str, x1: Any, x2: Any) -> int:
    """Checks two tensors of vectors, and gives the rank that they broadcast to."""
    check.tensor(function, "x1", x1)
    check.tensor(function, "x2", x2)
    rank: int = max(x1.ndim, x2.ndim)
    return rank


def safe_norm(
    input: Tensor,
    p: float = 2,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Tensor:
    """The vector norm ``sum(abs(input)**p)**(1/p)``, for data of any size.

    ``torch.norm`` takes the powers first, so in float32 it is inf from 2e19 up and 0 below 2e-23.

    >>> x = torch.tensor([3e19, 4e19])
    >>> x.norm()
    tensor(inf)
    >>> so.safe_norm(x)
    tensor(5.0000e+19)

    Args:
        input: The vectors.
        p: The order: at least 1, or ``inf`` for the largest magnitude.
        dim: The axes of one vector, by default all.
        keepdim: Whether reduced axes stay, with size 1.

    Edges:
        A zero or empty vector has norm 0 and gradient 0. For ``p=1`` a zero element has gradient
        0. For ``p=inf`` ties share the gradient, as infinite elements do for any ``p`` above 1.
    """
    name = "safe_norm"
    check.tensor(name, "input", input)
    return run(
        SafeNorm(*norm_options(name, p)),
        input,
        dims=check.dims(name, dim, input.ndim),
        keepdim=check.flag(name, "keepdim", keepdim),
    )


def safe_rms(
    input: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False
) -> Tensor:
    """The root mean square, ``sqrt(mean(input**2))``, for data of any size.

    Written out, the squares overflow, in float16 from 256 up, and silence has a NaN gradient.

    >>> x = torch.tensor([300.0, -300.0], dtype=torch.float16)
    >>> x.square().mean().sqrt()
    tensor(inf, dtype=torch.float16)
    >>> so.safe_rms(x)
    tensor(300., dtype=torch.float16)

    Args:
        input: The vectors.
        dim: The axes of one vector, by default all.
        keepdim: Whether reduced axes stay, with size 1.

    Edges:
        A zero or empty vector gives 0, with gradient 0.
    """
    name = "safe_rms"
    check.tensor(name, "input", input)
    dims = check.dims(name, dim, input.ndim)
    return run(SafeRms(), input, dims=dims, keepdim=check.flag(name, "keepdim", keepdim))


def safe_normalize(input: Tensor, p: float = 2.0, dim: int | Sequence[int] | None = 1) -> Tensor:
    """``input / norm(input)``: a unit vector however short or long the input is, and 0 for 0.

    ``F.normalize`` divides by at least 1e-12. That shortens smaller vectors, gives a zero vector
    a gradient of 1e12, and in float16, which rounds 1e-12 to 0, gives NaN.

    >>> x = torch.tensor([[0.0, 0.0], [3.0, 4.0]], dtype=torch.float16)
    >>> torch.nn.functional.normalize(x)[0]
    tensor([nan, nan], dtype=torch.float16)
    >>> so.safe_normalize(x)[0]
    tensor([0., 0.], dtype=torch.float16)

    Args:
        input: The vectors.
        p: The order of the norm: at least 1, or ``inf``.
        dim: The axes of one vector.

    Edges:
        A zero vector gives 0, with gradient 0. Infinite elements count as equally large, and
        their vector has gradient 0.
    """
    name = "safe_normalize"
    check.tensor(name, "input", input)
    return run(SafeNormalize(*norm_options(name, p)), input, dims=check.dims(name, dim, input.ndim))


def safe_pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, *, keepdim: bool = False
) -> Tensor:
    """``norm(x1 - x2)`` along the last axis, and exactly 0 between equal points.

    ``F.pairwise_distance`` adds 1e-6 to every difference, so equal points lie apart and are pulled
    in an arbitrary direction, and the distance depends on the order of the arguments.

    >>> x = torch.ones(4)
    >>> torch.nn.functional.pairwise_distance(x, x)
    tensor(2.0000e-06)
    >>> so.safe_pairwise_distance(x, x)
    tensor(0.)

    Args:
        x1: Points, with their coordinates along the last axis.
        x2: Points that broadcast with ``x1``.
        p: The order of the norm: at least 1, or ``inf``.
        keepdim: Whether the last axis stays, with size 1.

    Edges:
        Equal points have distance 0 and gradient 0. Otherwise as :func:`safe_norm`.
    """
    name = "safe_pairwise_distance"
    dims = (-1,) if pair_rank(name, x1, x2) else ()
    op = SafePairwiseDistance(*norm_options(name, p))
    return run(op, x1, x2, dims=dims, keepdim=check.flag(name, "keepdim", keepdim))
