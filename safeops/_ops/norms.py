"""Norms, and the distance between paired vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from .._engine import check
from .._engine.call import Call
from .._engine.definition import Operator
from .._engine.dtypes import cast, has_headroom, widen
from .._engine.entry import run
from .._engine.public import public
from .._numerics.lengths import Lengths, difference, nonzero, norm_options, shrinkage_of
from .._numerics.product import product


class SafeNorm(Operator):
    counterpart: ClassVar[str | None] = "linalg_vector_norm"

    p: float
    kind: str

    def lengths(self, call: Call) -> Lengths:
        return Lengths(call, self.p, self.kind)

    def needs_headroom(self) -> bool:
        # A power magnifies the rounding of `x / scale` p times.
        return self.kind == "power"

    def statistics(self, call: Call, *operands: Tensor) -> tuple[Tensor, ...]:
        return self.lengths(call).measure(*operands)

    def value(self, call: Call, x: Tensor, *measured: Tensor) -> Tensor:
        return self.lengths(call).length(*measured)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, *measured: Tensor) -> Tensor:
        return cast(self.lengths(call).slope(x, *measured) * grad, grad.dtype)

    def flat(self, call: Call, wrt: int, x: Tensor, *measured: Tensor) -> Tensor | None:
        return self.lengths(call).is_flat(x, total=measured[-1])


class SafeRms(Operator):
    def statistics(self, call: Call, x: Tensor) -> tuple[Tensor, ...]:
        return Lengths(call).measure(x)

    def value(self, call: Call, x: Tensor, scale: Tensor, total: Tensor) -> Tensor:
        return Lengths(call).length(scale, total, count=total.new_full((), call.size(x)))

    def gradient(
        self, call: Call, wrt: int, grad: Tensor, x: Tensor, scale: Tensor, total: Tensor
    ) -> Tensor:
        slope = Lengths(call).scaled(x, scale) * nonzero(total * call.size(x)).rsqrt()
        return cast(slope * grad, grad.dtype)

    def flat(self, call: Call, wrt: int, x: Tensor, scale: Tensor, total: Tensor) -> Tensor:
        return total == 0

    def outside(self, call: Call, x: Tensor, scale: Tensor, total: Tensor) -> Tensor | None:
        return None if call.size(x) else total == 0


class SafeNormalize(SafeNorm):
    reduces = False

    def value(self, call: Call, x: Tensor, *measured: Tensor) -> Tensor:
        lengths, (scale, total) = self.lengths(call), measured
        scaled, root = lengths.scaled(x, scale), lengths.root(nonzero(total))
        # The product is cheaper, and its second rounding is lost on the way back to float32.
        return cast(scaled * root.reciprocal(), x.dtype) if has_headroom(x) else scaled / root

    def infinite(self, call: Call, value: Tensor, *operands: Any) -> Tensor:
        return value.new_ones((), dtype=torch.bool)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, *measured: Tensor) -> Tensor:
        lengths, scale, total = self.lengths(call), measured[0], nonzero(measured[1])
        unit = None if has_headroom(x) else lengths.peak(grad)
        push = widen(grad) if unit is None else grad / unit
        # Dividing last lets the two cancel exactly for a vector along one axis.
        along = call.sum(push * lengths.scaled(x, scale))
        across = push * total - lengths.leverage(x, scale) * along
        factor = (lengths.root(total) * total).reciprocal()
        if unit is None:
            return cast(across * (factor / scale), grad.dtype)
        return product(across * factor, unit, over=(scale,))

    def pole(self, call: Call, x: Tensor, scale: Tensor, total: Tensor) -> Tensor:
        return total == 0

    def flat(self, call: Call, wrt: int, x: Tensor, *measured: Tensor) -> Tensor:
        return self.pole(call, x, *measured)


class SafePairwiseDistance(SafeNorm):
    """The norm of `x - y`, which may itself overflow. Its first statistic is the shrinkage."""

    arguments = ("x1", "x2")

    def statistics(self, call: Call, *pair: Tensor) -> tuple[Tensor, ...]:
        x, y = pair
        shrinkage = shrinkage_of(call, x, y)
        return shrinkage, *self.lengths(call).measure(difference(x, y, shrinkage))

    def value(self, call: Call, x: Tensor, *rest: Tensor) -> Tensor:
        _, shrinkage, scale, total = rest
        return self.lengths(call).length(scale, total, shrinkage=shrinkage)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, *rest: Tensor) -> Tensor:
        y, shrinkage, *measured = rest
        result = super().gradient(call, wrt, grad, difference(x, y, shrinkage), *measured)
        return -result if wrt else result

    def flat(self, call: Call, wrt: int, x: Tensor, *rest: Tensor) -> Tensor | None:
        y, _, *measured = rest
        return super().flat(call, wrt, x - y, *measured)


def pair_rank(function: str, x1: Any, x2: Any) -> int:
    """Checks two tensors of vectors, and gives the rank that they broadcast to."""
    check.tensor(function, "x1", x1)
    check.tensor(function, "x2", x2)
    rank: int = max(x1.ndim, x2.ndim)
    return rank


@public
def safe_norm(
    input: Tensor,
    p: float | Literal["fro"] = 2,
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
        p: The order: at least 1, or ``inf`` for the largest magnitude. ``"fro"`` is 2.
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


@public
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


@public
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


@public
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
