"""The distances between all pairs of two sets of points, a block of rows at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._engine import Call, CustomDerivatives, cast, check, compat, pairs, private, public, run
from .._engine.arithmetic import clamp_finite, is_infinite, saturate
from .._numerics import wide_distances
from .._numerics.lengths import Pair, difference, norm_options
from .norms import Distance, SafePairwiseDistance, pair_rank

_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)


class SquaredDistance(SafePairwiseDistance):
    """The square of the distance between paired vectors."""

    def value(self, call: Call, x: Pair, stats: Distance) -> Tensor:
        distance = super().value(call, x, stats)
        return saturate(distance * distance, unless=is_infinite(distance))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Pair, stats: Distance) -> Tensor:
        lengths, half = self.lengths(call), difference(call, x.x1, x.x2, stats.prescale)
        if self.kind != "square":
            half = lengths.slope(half, stats.norm) * clamp_finite(lengths.length(stats.norm))
        return cast(half * grad * ((-2 if wrt else 2) * stats.prescale.reciprocal()), grad.dtype)

    def zero_gradient_where(self, call: Call, wrt: int, x: Pair, stats: Distance) -> Tensor | None:
        return None if self.kind == "square" else super().zero_gradient_where(call, wrt, x, stats)


class AllPairs(CustomDerivatives):
    broadcasts = False

    p: float
    kind: str
    squared: bool


class SafeCdist(AllPairs):
    """A distance is symmetric, so every derivative is written for the first set of points."""

    arguments = ("x1", "x2")
    autocast_like = "cdist"

    def paired(self) -> SafePairwiseDistance:
        return (SquaredDistance if self.squared else SafePairwiseDistance)(p=self.p, kind=self.kind)

    def value(self, call: Call, x: Tensor, y: Tensor) -> Tensor:
        if compat.must_stand_alone():
            return pairs.values_at_once(self.paired(), x, y)
        if _is_traced((x, y)):
            return _distances_node(x, y, self.p, self.kind, self.squared)
        unfused = self._in_float64(call, wide_distances.distances, x, y)
        return pairs.values(self.paired(), x, y, unfused)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        operands = seen_from(wrt, grad, x, y)
        if _is_traced(operands):
            return _pull_back_node(*operands, self.p, self.kind, self.squared)
        return self.pull_back(call, *operands)

    def pull_back(self, call: Call, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        unfused = self._in_float64(call, wide_distances.gradient, grad, x, y)
        return pairs.gradient(self.paired(), grad, x, y, unfused)

    def differentiable_gradient(
        self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor
    ) -> Tensor:
        operands = seen_from(wrt, grad, x, y)
        if private.transform_is_active() or private.are_ordinary(operands):
            return run(CdistGradient(**vars(self)), *operands)
        return self.pull_back(call, *operands)

    def tangent(self, call: Call, wrt: int, tangent: Tensor, x: Tensor, y: Tensor) -> Tensor:
        pushed = pairs.tangent(self.paired(), tangent, *((y, x) if wrt else (x, y)))
        return pushed.mT if wrt else pushed

    def max_incoming(self, call: Call, wrt: int, size: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return call.amax(size, (-2,)).mT if wrt else call.amax(size, (-1,))

    def _in_float64(self, call: Call, formula: Callable[..., Tensor], *tensors: Tensor) -> Any:
        if compat.is_traced_or_transformed() or not all(map(compat.is_plain_tensor, tensors)):
            return None
        suits = self.kind == "square" and call.can_widen and all(x.numel() for x in tensors)
        return partial(formula, squared=self.squared) if suits else None


class CdistGradient(AllPairs):
    """The gradient as an operator of its own, so that a graph through it keeps no differences."""

    arguments = ("grad", "x1", "x2")

    def value(self, call: Call, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return SafeCdist(**vars(self)).gradient(call, 0, grad, x, y)

    def max_incoming(self, call: Call, wrt: int, size: Tensor, *_: Tensor) -> Tensor:
        return call.amax(size, (-2, -1))

    def gradient(
        self, call: Call, wrt: int, grad: Tensor, incoming: Tensor, x: Tensor, y: Tensor
    ) -> Tensor:
        formula = partial(SafeCdist(**vars(self)).pull_back, call)
        x, y = (points.expand(*grad.shape[:-2], -1, -1) for points in (x, y))
        step = pairs.rows_per_block(grad.shape[:-2], y)
        parts: list[Tensor] = []
        for push, *rows in zip(*(t.split(step, -2) for t in (grad, incoming, x)), strict=True):
            with compat.inside_jvp():
                part = torch.func.vjp(formula, *rows, y)[1](push)[wrt]
            parts.append(part + parts.pop() if wrt == 2 and parts else part)
        return torch.cat(parts, -2)

    differentiable_gradient = gradient


def seen_from(wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (grad.mT, y, x) if wrt else (grad, x, y)


def _is_traced(tensors: Sequence[Tensor]) -> bool:
    return compat.is_recording_graph() and not private.are_ordinary(tensors)


# In a graph the loop over blocks would unroll and fix the sizes, so each pass is one node.
_distances_node = pairs.as_node(
    "_cdist_distances(Tensor x, Tensor y, float p, str kind, bool squared)",
    SafeCdist,
    lambda x, y, *_: (*pairs.batch_shape(x, y), x.shape[-2], y.shape[-2]),
)
_pull_back_node = pairs.as_node(
    "_cdist_pull_back(Tensor grad, Tensor x, Tensor y, float p, str kind, bool squared)",
    CdistGradient,
    lambda grad, x, *_: (*grad.shape[:-2], *x.shape[-2:]),
)


def _save_points(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, y, p, kind, squared = inputs
    ctx.save_for_backward(x, y)
    ctx.op = CdistGradient(p=p, kind=kind, squared=squared)


def _node_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """For an exported model, which holds the node without the Function around it."""
    x, y = ctx.saved_tensors
    needs_x, needs_y, *_ = ctx.needs_input_grad
    of_x = run(ctx.op, grad, x, y) if needs_x else None
    return of_x, run(ctx.op, grad.mT, y, x) if needs_y else None, None, None, None


torch.library.register_autograd(
    "safeops::_cdist_distances", _node_backward, setup_context=_save_points
)


@public
def safe_cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _MODES[0], *, squared: bool = False
) -> Tensor:
    """The distance from every point of ``x1`` to every point of ``x2``.

    For more than 25 points ``torch.cdist`` expands ``(x - y)**2`` into products, which cancel for
    close points far from the origin. Subtracting first takes an n×m×d tensor; this holds none.

    >>> x1, x2 = torch.tensor([[40000.0]]), torch.full((26, 1), 40003.0)
    >>> torch.cdist(x1, x2)[0, 0]
    tensor(0.)
    >>> so.safe_cdist(x1, x2)[0, 0]
    tensor(3.)

    Args:
        x1: Points, of shape ``(..., n, d)``.
        x2: Points, of shape ``(..., m, d)``. The leading axes broadcast.
        p: The order of the norm: at least 1, or ``inf``.
        compute_mode: Any of torch's. It is ignored, since each would give these distances.
        squared: Whether to return the squares of the distances.

    Returns:
        A tensor of shape ``(..., n, m)``.

    Edges:
        Equal points have distance 0 and gradient 0. A pair whose distance is unused adds nothing
        to either gradient, even if one of its points is NaN. Otherwise as :func:`safe_norm`.
    """
    name = "safe_cdist"
    pair_rank(name, x1, x2)
    check.choice(name, "compute_mode", compute_mode, _MODES)
    _check_shapes(name, x1.shape, x2.shape)
    op = SafeCdist(**norm_options(name, p), squared=check.flag(name, "squared", squared))
    return run(op, x1, x2)


def _check_shapes(name: str, first: Sequence[int], second: Sequence[int]) -> None:
    for argument, shape in (("x1", first), ("x2", second)):
        if len(shape) < 2:
            raise ValueError(
                f"{name}: {argument} must have shape (..., points, coordinates), got "
                f"{tuple(shape)}. Pass {argument}.reshape(1, -1) for one point, or "
                f"{argument}.reshape(-1, 1) for points on a line."
            )
    if first[-1] != second[-1]:
        problem, fix = "the same last size", "Put the coordinates along the last axis."
    elif any(
        m != n and m != 1 and n != 1 for m, n in zip(first[-3::-1], second[-3::-1], strict=False)
    ):
        problem, fix = "leading axes that broadcast", "Line them up with unsqueeze."
    else:
        return
    raise ValueError(
        f"{name}: x1 and x2 must have {problem}, got {tuple(first)} and {tuple(second)}. {fix}"
    )
