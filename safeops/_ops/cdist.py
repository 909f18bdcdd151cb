"""The distances between all pairs of two sets of points, a block of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._engine import check, compat, pairs
from .._engine.arithmetic import clamp_finite, is_infinite, saturate
from .._engine.call import Call
from .._engine.definition import Operator
from .._engine.dtypes import cast, has_headroom
from .._engine.entry import run
from .._engine.public import public
from .._numerics import wide_distances
from .._numerics.lengths import difference, norm_options
from .norms import SafePairwiseDistance, pair_rank

_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)


class SquaredDistance(SafePairwiseDistance):
    """The square of the distance between paired vectors."""

    def value(self, call: Call, x: Tensor, *rest: Tensor) -> Tensor:
        distance = super().value(call, x, *rest)
        return saturate(distance * distance, unless=is_infinite(distance))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, *rest: Tensor) -> Tensor:
        lengths, (y, shrinkage, *measured) = self.lengths(call), rest
        half = difference(x, y, shrinkage)
        if self.kind != "square":
            half = lengths.slope(half, *measured) * clamp_finite(lengths.length(*measured))
        return cast(half * grad * ((-2 if wrt else 2) * shrinkage.reciprocal()), grad.dtype)

    def flat(self, call: Call, wrt: int, x: Tensor, *rest: Tensor) -> Tensor | None:
        return None if self.kind == "square" else super().flat(call, wrt, x, *rest)


class SafeCdist(Operator):
    """A distance is symmetric, so every derivative is written for the first set of points."""

    arguments: ClassVar[tuple[str, ...]] = ("x1", "x2")
    counterpart: ClassVar[str | None] = "cdist"
    aligned = False

    p: float
    kind: str
    squared: bool

    def paired(self) -> SafePairwiseDistance:
        return (SquaredDistance if self.squared else SafePairwiseDistance)(self.p, self.kind)

    def value(self, call: Call, *points: Tensor) -> Tensor:
        if compat.must_stand_alone():
            return pairs.values_at_once(self.paired(), *points)
        if _is_traced(points):
            return _distances_node(*points, self.p, self.kind, self.squared)
        x, y = points
        return pairs.values(self.paired(), x, y, self._in_float64(wide_distances.distances, x, y))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        operands = seen_from(wrt, grad, x, y)
        if _is_traced(operands):
            return _pull_back_node(*operands, self.p, self.kind, self.squared)
        return self.pull_back(*operands)

    def pull_back(self, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        unfused = self._in_float64(wide_distances.gradient, grad, x, y)
        return pairs.gradient(self.paired(), grad, x, y, unfused)

    def smooth_gradient(self, call: Call, wrt: int, grad: Tensor, *points: Tensor) -> Tensor:
        operands = seen_from(wrt, grad, *points)
        if compat.transform_is_active() or compat.are_ordinary(operands):
            return run(CdistGradient(self.p, self.kind, self.squared), *operands)
        return self.pull_back(*operands)

    def tangent(self, call: Call, wrt: int, tangent: Tensor, *points: Tensor) -> Tensor:
        pushed = pairs.tangent(self.paired(), tangent, *(points[::-1] if wrt else points))
        return pushed.mT if wrt else pushed

    def reach(self, call: Call, wrt: int, size: Tensor, *operands: Any) -> Tensor:
        return call.amax(size, (-2,)).mT if wrt else call.amax(size, (-1,))

    def _in_float64(self, formula: Callable[..., Tensor], *tensors: Tensor) -> Any:
        if compat.is_traced_or_transformed() or not all(map(compat.is_plain_tensor, tensors)):
            return None
        suits = (
            self.kind == "square" and has_headroom(tensors[-1]) and all(x.numel() for x in tensors)
        )
        return partial(formula, squared=self.squared) if suits else None


class CdistGradient(Operator):
    """The gradient as an operator of its own, so that a graph through it keeps no differences."""

    arguments = ("grad", "x1", "x2")
    aligned = False

    p: float
    kind: str
    squared: bool

    def value(self, call: Call, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return SafeCdist(self.p, self.kind, self.squared).gradient(call, 0, grad, x, y)

    def reach(self, call: Call, wrt: int, size: Tensor, *operands: Any) -> Tensor:
        return call.amax(size, (-2, -1))

    def gradient(
        self, call: Call, wrt: int, grad: Tensor, incoming: Tensor, *points: Tensor
    ) -> Tensor:
        formula = SafeCdist(self.p, self.kind, self.squared).pull_back
        x, y = (each.expand(*grad.shape[:-2], -1, -1) for each in points)
        step = pairs.rows_per_block(grad.shape[:-2], y)
        parts: list[Tensor] = []
        for push, *rows in zip(*(t.split(step, -2) for t in (grad, incoming, x)), strict=True):
            with compat.inside_jvp():
                part = torch.func.vjp(formula, *rows, y)[1](push)[wrt]
            parts.append(part + parts.pop() if wrt == 2 and parts else part)
        return torch.cat(parts, -2)

    smooth_gradient = gradient


def seen_from(wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (grad.mT, y, x) if wrt else (grad, x, y)


def _is_traced(tensors: Sequence[Tensor]) -> bool:
    return compat.is_recording_graph() and not compat.are_ordinary(tensors)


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
    return run(SafeCdist(*norm_options(name, p), check.flag(name, "squared", squared)), x1, x2)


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
