"""Norms, and the distance between paired vectors."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._engine import Call, S, WithStatistics, X, cast, check, public, run
from .._engine.arithmetic import detach_where, one_if_zero
from .._numerics.lengths import Lengths, Norm, Pair, difference, norm_options, prescale_for
from .._numerics.product import product


class PNorm(WithStatistics[X, S]):
    autocast_like = "linalg_vector_norm"

    p: float
    kind: str

    def lengths(self, call: Call) -> Lengths:
        return Lengths(call, self.p, self.kind)

    def needs_float64(self) -> bool:
        # A power magnifies the rounding of `x / scale` p times.
        return self.kind == "power"


class SafeNorm(PNorm[Tensor, Norm]):
    def statistics(self, call: Call, x: Tensor) -> Norm:
        return self.lengths(call).measure(x)

    def value(self, call: Call, x: Tensor, norm: Norm) -> Tensor:
        return self.lengths(call).length(norm)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, norm: Norm) -> Tensor:
        return cast(self.lengths(call).slope(x, norm) * grad, grad.dtype)

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor, norm: Norm) -> Tensor:
        return self.lengths(call).has_zero_gradient(x, norm)


class SafeRms(WithStatistics[Tensor, Norm]):
    def statistics(self, call: Call, x: Tensor) -> Norm:
        return Lengths(call).measure(x)

    def value(self, call: Call, x: Tensor, norm: Norm) -> Tensor:
        return Lengths(call).length(norm, count=norm.total.new_full((), call.size(x)))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, norm: Norm) -> Tensor:
        slope = Lengths(call).scaled(x, norm.scale) * one_if_zero(norm.total * call.size(x)).rsqrt()
        return cast(slope * grad, grad.dtype)

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor, norm: Norm) -> Tensor:
        return norm.total == 0

    def outside_domain(self, call: Call, x: Tensor, norm: Norm) -> Tensor | None:
        return None if call.size(x) else norm.total == 0


class SafeNormalize(PNorm[Tensor, Norm]):
    reduces = False

    def statistics(self, call: Call, x: Tensor) -> Norm:
        return self.lengths(call).measure(x)

    def value(self, call: Call, x: Tensor, norm: Norm) -> Tensor:
        scaled = self.lengths(call).scaled(detach_where(x, norm.total == 0), norm.scale)
        root = self.lengths(call).root(one_if_zero(norm.total))
        # The product is cheaper, and its second rounding is lost on the way back to float32.
        return cast(scaled * root.reciprocal(), x.dtype) if call.can_widen else scaled / root

    def infinite_where(self, call: Call, value: Tensor, x: Tensor, norm: Norm) -> Tensor:
        return value.new_ones((), dtype=torch.bool)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, norm: Norm) -> Tensor:
        lengths, scale, total = self.lengths(call), norm.scale, one_if_zero(norm.total)
        unit = None if call.can_widen else lengths.peak(grad)
        push = call.widen(grad) if unit is None else grad / unit
        # Dividing last lets the two cancel exactly for a vector along one axis.
        along = call.sum(push * lengths.scaled(x, scale))
        across = push * total - lengths.signed_power(x, scale) * along
        factor = (lengths.root(total) * total).reciprocal()
        if unit is None:
            return cast(across * (factor / scale), grad.dtype)
        return product(call, across * factor, unit, over=(scale,))

    def pole(self, call: Call, x: Tensor, norm: Norm) -> Tensor:
        return norm.total == 0


class Distance(NamedTuple):
    """`x1 - x2` may overflow, so this is the norm of that difference times `prescale`."""

    prescale: Tensor
    norm: Norm


class SafePairwiseDistance(PNorm[Pair, Distance]):
    arguments = ("x1", "x2")
    Operands = Pair

    def statistics(self, call: Call, x: Pair) -> Distance:
        prescale = prescale_for(call, x.x1, x.x2)
        gap = difference(call, x.x1, x.x2, prescale)
        return Distance(prescale, self.lengths(call).measure(gap))

    def value(self, call: Call, x: Pair, stats: Distance) -> Tensor:
        return self.lengths(call).length(stats.norm, prescale=stats.prescale)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Pair, stats: Distance) -> Tensor:
        slope = self.lengths(call).slope(difference(call, x.x1, x.x2, stats.prescale), stats.norm)
        result = cast(slope * grad, grad.dtype)
        return -result if wrt else result

    def zero_gradient_where(self, call: Call, wrt: int, x: Pair, stats: Distance) -> Tensor | None:
        return self.lengths(call).has_zero_gradient(x.x1 - x.x2, stats.norm)


def pair_rank(function: str, x1: Any, x2: Any) -> int:
    """Checks two tensors of vectors, and gives the rank that they broadcast to."""
    check.tensor(function, "x1", x1)
    check.tensor(function, "x2", x2)
    return max(x1.ndim, x2.ndim)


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
    op, dims = SafeNorm(**norm_options(name, p)), check.dims(name, dim, input.ndim)
    return run(op, input, dims=dims, keepdim=check.flag(name, "keepdim", keepdim))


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
    op = SafeNormalize(**norm_options(name, p))
    return run(op, input, dims=check.dims(name, dim, input.ndim))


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
    op = SafePairwiseDistance(**norm_options(name, p))
    return run(op, x1, x2, dims=dims, keepdim=check.flag(name, "keepdim", keepdim))
