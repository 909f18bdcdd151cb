"""The distances between all pairs of two sets of points, a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._engine import careful, check, compat, fusion, holding, shortcut
from .._engine.arithmetic import broadcast_shape, clamp_finite, is_infinite, saturate
from .._engine.call import run
from .._engine.dtypes import cast, has_headroom
from .._engine.fusion import plans
from .._engine.operator import Operands, Operator
from . import gram, wide_cdist
from .lengths import norm_options, quick_share, zero_if_infinite
from .norms import SafePairwiseDistance, pair_rank

# Elements in a block of differences: what the cache holds, or what keeps an accelerator busy.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**18, 2**22
# A kernel holds no differences, so it takes as many as 32-bit indices allow, but it does hold a
# few numbers for each pair.
_FUSED_BLOCK, _FUSED_PAIRS = 2**29, 2**24
# Up to this many differences, the matrix product costs more to set up than it saves.
_FEW = 2**15


class SquaredDistance(SafePairwiseDistance):
    """The square of the distance between paired vectors."""

    def value(self, x: Tensor, y: Tensor, shrinkage: Tensor, *measured: Tensor) -> Tensor:
        distance = super().value(x, y, shrinkage, *measured)
        return saturate(distance * distance, unless=is_infinite(distance))

    def gradient(
        self, wrt: int, grad: Tensor, x: Tensor, y: Tensor, shrinkage: Tensor, *measured: Tensor
    ) -> Tensor:
        gap = self.difference(x, y, shrinkage)
        if self.kind == "square":
            half = gap
        else:
            length = clamp_finite(self.length(*measured))
            half = self.slope(gap, *measured) * length
        return cast(half * grad * ((-2 if wrt else 2) * shrinkage.reciprocal()), grad.dtype)

    def flat(self, wrt: int, x: Tensor, y: Tensor, *statistics: Tensor) -> Any:
        return None if self.kind == "square" else super().flat(wrt, x, y, *statistics)

    def quick_value(self, x: Tensor, y: Tensor) -> Tensor | None:
        if self.kind == "square":
            return zero_if_infinite(self.quick_squares(x - y))
        distance = super().quick_value(x, y)
        return None if distance is None else distance.square_()

    def quick_shared(self, x: Tensor, y: Tensor) -> tuple[Any, ...]:
        return x - y, None

    def quick_gradient(self, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor | None:
        return operands[2] * (grad * (-2 if wrt else 2)) if self.kind == "square" else None


def _paired(x: Tensor, p: float, kind: str, squared: bool) -> SafePairwiseDistance:
    """The operator for one block, set up as a call on float32 or float64 points like x is."""
    op = (SquaredDistance if squared else SafePairwiseDistance)(p, kind)
    op.dims, op.keepdim, op.group, op.rank = (-1,), True, None, x.ndim + 1
    op.dtype = op.compute_dtype = x.dtype
    op.input_dtypes, op.under_autocast = (x.dtype, x.dtype), False
    return op


def _batch_shape(*tensors: Tensor, axes: int = 2) -> list[int]:
    """What the shapes broadcast to, less their last `axes`."""
    return broadcast_shape(*(x.shape[:-axes] for x in tensors))


def _rows_per_block(batch: Sequence[int], y: Tensor, fused: bool = False) -> int:
    budget = _CPU_BLOCK if y.is_cpu else _ACCELERATOR_BLOCK
    if fused:
        budget = min(_FUSED_BLOCK, _FUSED_PAIRS * y.shape[-1])
    return max(1, budget // max(1, math.prod((*batch, *y.shape[-2:]))))


def _by_rows(formula: Callable[..., Any], y: Tensor, *by_row: Tensor, fused: bool = False) -> Any:
    """Joins `formula(y, *rows)` over blocks of rows. Its operands have an axis each for n and m.

    None if a block is, as that of a kernel that failed.
    """
    step = _rows_per_block(_batch_shape(y.unsqueeze(-3), *by_row, axes=3), y, fused)
    if step >= by_row[0].shape[-3]:
        return formula(y.unsqueeze(-3), *by_row)
    blocks = zip(*(x.split(step, -3) for x in by_row), strict=True)
    parts = [formula(y.unsqueeze(-3), *rows) for rows in blocks]
    return None if any(part is None for part in parts) else torch.cat(parts, -3)


def _is_fused(*tensors: Tensor) -> bool:
    """On the CPU the matrix product is faster than a kernel."""
    x = tensors[0]
    return fusion.is_gpu(x) and fusion.covers(x) and compat.are_ordinary(tensors)


def _suits_float64(kind: str, *tensors: Tensor) -> bool:
    if compat.is_traced_or_transformed() or not all(map(compat.is_plain_tensor, tensors)):
        return False
    return kind == "square" and has_headroom(tensors[-1]) and all(x.numel() for x in tensors)


def _batched(*tensors: Tensor) -> tuple[Sequence[int], list[Tensor]]:
    """The broadcast batch shape, and the tensors with that as one axis."""
    batch = _batch_shape(*tensors)
    return batch, [x.expand(*batch, -1, -1).reshape(-1, *x.shape[-2:]) for x in tensors]


def _suits_gram(x: Tensor, y: Tensor, kind: str) -> bool:
    return kind == "square" and max(x.numel() * y.shape[-2], y.numel() * x.shape[-2]) > _FEW


def _distances(x: Tensor, y: Tensor, p: float, kind: str, squared: bool) -> Tensor:
    op = _paired(x, p, kind, squared)
    looks = check.can_look_at(x) and check.can_look_at(y)

    def direct(own: Tensor, other: Tensor) -> Tensor:
        return shortcut.value(op, (own, other)) if looks else careful.value(op, (own, other))[0]

    def kernel(other: Tensor, own: Tensor) -> Tensor | None:
        return plans.value(op, (own, other))

    result = _by_rows(kernel, y, x.unsqueeze(-2), fused=True) if _is_fused(x, y) else None
    if result is not None:
        return compat.untracked_view(result.contiguous(), result.shape[:-1])
    if _suits_gram(x, y, kind) if looks else _suits_float64(kind, x, y):
        batch, (x, y) = _batched(x, y)
        if looks:
            result = gram.distances(x, y, squared, direct)
        else:
            result = wide_cdist.distances(x, y, squared)
        return compat.untracked_view(result, (*batch, *result.shape[1:]))
    result = _by_rows(lambda other, own: direct(own, other), y, x.unsqueeze(-2))
    return compat.untracked_view(result, result.shape[:-1])


def _pull_back(
    grad: Tensor,
    x: Tensor,
    y: Tensor,
    p: float,
    kind: str,
    squared: bool,
    distances: Tensor | None = None,
) -> Tensor:
    """The gradient of x, for every batch. The `distances` spare it a matrix product."""
    op = _paired(x, p, kind, squared)
    looks = all(map(check.can_look_at, (grad, x, y)))
    smooth = compat.is_differentiated()
    formula = (
        shortcut.gradients if looks and not smooth else partial(careful.gradients, smooth=smooth)
    )

    def direct(grad: Tensor, own: Tensor, other: Tensor) -> Tensor:
        return formula(op, (0,), grad, (own, other))[0]

    def kernel(other: Tensor, grad: Tensor, own: Tensor) -> Tensor | None:
        return plans.gradient(op, 0, grad, (own, other))

    rows = grad.unsqueeze(-1), x.expand(*_batch_shape(grad, x), -1, -1).unsqueeze(-2)
    fused = not smooth and _is_fused(grad, x, y)
    result: Tensor | None = _by_rows(kernel, y, *rows, fused=True) if fused else None
    if result is not None:
        return result.squeeze(-2)
    if looks and not smooth and _suits_gram(x, y, kind) and gram.suits(grad):
        distances = _distances(x, y, p, kind, squared) if distances is None else distances
        batch, (grad, distances, x, y) = _batched(grad, distances, x, y)
        result = gram.gradient(grad, distances, x, y, squared, direct)
    elif not (looks or smooth) and _suits_float64(kind, grad, x, y):
        batch, (grad, x, y) = _batched(grad, x, y)
        result = wide_cdist.gradient(grad, x, y, squared)
    else:
        result = _by_rows(lambda other, grad, own: direct(grad, own, other), y, *rows)
        return result.squeeze(-2)
    return cast(result, x.dtype).view(*batch, *x.shape[1:])


def _distances_shape(x: Tensor, y: Tensor, *options: Any) -> Tensor:
    return x.new_empty(*_batch_shape(x, y), x.shape[-2], y.shape[-2])


def _pull_back_shape(grad: Tensor, x: Tensor, y: Tensor, *options: Any) -> Tensor:
    return x.new_empty(*grad.shape[:-2], *x.shape[-2:])


def _opaque(function: Callable[..., Tensor], tensors: str, shape: Callable[..., Tensor]) -> Any:
    """`function` as one node of a graph, where its loop would unroll and fix the sizes."""
    name = f"_cdist{function.__name__}"
    _library.define(f"{name}({tensors}, float p, str kind, bool squared) -> Tensor")
    contiguous = torch.no_grad()(lambda *arguments: function(*arguments).contiguous())
    _library.impl(name, contiguous, "CompositeExplicitAutograd")
    _library.impl(name, shape, "Meta")
    return getattr(torch.ops.safeops, name).default


_library = torch.library.Library("safeops", "FRAGMENT")
_distances_node = _opaque(_distances, "Tensor x, Tensor y", _distances_shape)
_pull_back_node = _opaque(_pull_back, "Tensor grad, Tensor x, Tensor y", _pull_back_shape)


class CdistGradient(Operator):
    """The gradient as an operator of its own, so that a graph through it keeps no differences."""

    arguments = ("grad", "x1", "x2")
    aligned = False

    p: float
    kind: str
    squared: bool

    def value(self, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        function = _pull_back_node if compat.is_recording_graph() else _pull_back
        result: Tensor = function(grad, x, y, self.p, self.kind, self.squared)
        return result

    def reach(self, wrt: int, size: Tensor, operands: Operands) -> Tensor:
        return self.amax(size, (-2, -1))

    def gradient(self, wrt: int, grad: Tensor, incoming: Tensor, x: Tensor, y: Tensor) -> Tensor:
        formula = partial(_pull_back, p=self.p, kind=self.kind, squared=self.squared)
        x, y = (points.expand(*grad.shape[:-2], -1, -1) for points in (x, y))
        step = _rows_per_block(grad.shape[:-2], y)
        parts: list[Tensor] = []
        for push, *rows in zip(*(t.split(step, -2) for t in (grad, incoming, x)), strict=True):
            with compat.inside_jvp():
                part = torch.func.vjp(formula, *rows, y)[1](push)[wrt]
            parts.append(part + parts.pop() if wrt == 2 and parts else part)
        return torch.cat(parts, -2)

    def smooth_pull_back(self, wrt: int, grad: Tensor, reach: Tensor, operands: Operands) -> Tensor:
        return self.gradient(wrt, grad, *operands)


class SafeCdist(Operator):
    arguments = ("x1", "x2")
    counterpart = "cdist"
    aligned = False
    holds_result = True

    p: float
    kind: str
    squared: bool

    def value(self, x: Tensor, y: Tensor) -> Tensor:
        function = _distances_node if compat.is_recording_graph() else _distances
        result: Tensor = function(x, y, self.p, self.kind, self.squared)
        return result

    def gradient(self, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return CdistGradient(self.p, self.kind, self.squared).value(*_seen_from(wrt, grad, x, y))

    def reach(self, wrt: int, size: Tensor, operands: Operands) -> Tensor:
        return self.amax(size, (-2,)).mT if wrt else self.amax(size, (-1,))

    def smooth_pull_back(self, wrt: int, grad: Tensor, reach: Tensor, operands: Operands) -> Tensor:
        operands, options = _seen_from(wrt, grad, *operands), (self.p, self.kind, self.squared)
        if compat.transform_is_active() or compat.are_ordinary(operands):
            return run(CdistGradient(*options), *operands)
        return _pull_back(*operands, *options)

    def push_forward(self, wrt: int, tangent: Tensor, like: Tensor, operands: Operands) -> Tensor:
        _, x, y = _seen_from(wrt, like, *operands)
        op = _paired(x, self.p, self.kind, self.squared)

        def block(other: Tensor, own: Tensor, tangent: Tensor) -> Tensor:
            own, other = torch.broadcast_tensors(own, other)
            like = own.new_ones(*own.shape[:-1], 1)
            return op.push_forward(0, tangent, like, (own, other))

        pushed = _by_rows(block, y, x.unsqueeze(-2), tangent.unsqueeze(-2)).squeeze(-1)
        return pushed.mT if wrt else pushed

    def _has_few_differences(self, x: Tensor, y: Tensor) -> bool:
        euclidean = self.kind == "square" and not self.squared
        return euclidean and x.shape[:-2] == y.shape[:-2] and not _suits_gram(x, y, self.kind)

    def _all_differences(self, x: Tensor, y: Tensor) -> tuple[Any, ...]:
        return _paired(x, self.p, self.kind, False).quick_shared(x.unsqueeze(-2), y.unsqueeze(-3))

    def quick_shared(self, x: Tensor, y: Tensor) -> tuple[Any, ...]:
        """All differences if they are few, and the distances if a gradient can use them."""
        if self._has_few_differences(x, y):
            return self._all_differences(x, y)
        if not _suits_gram(x, y, self.kind):
            return None, None
        held = holding.take(self)
        return None, self.value(x, y) if held is None else held

    def quick_value(self, x: Tensor, y: Tensor) -> Tensor | None:
        if not self._has_few_differences(x, y):
            return None
        gaps, distances = self._all_differences(x, y)
        self.remember(gaps, distances, size=gaps.numel())
        return zero_if_infinite(distances).squeeze_(-1)

    def quick_gradient(self, wrt: int, grad: Tensor, x: Tensor, y: Tensor, *shared: Any) -> Tensor:
        gaps, distances = shared
        if gaps is not None:
            pulls: Tensor = gaps * quick_share(grad.unsqueeze(-1), distances)
            return pulls.sum(-3).neg_() if wrt else pulls.sum(-2)
        if wrt and distances is not None:
            distances = distances.mT
        return _pull_back(*_seen_from(wrt, grad, x, y), self.p, self.kind, self.squared, distances)


def _seen_from(wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A distance is symmetric, so every formula is written for the first set of points."""
    return (grad.mT, y, x) if wrt else (grad, x, y)


def safe_cdist(x1: Tensor, x2: Tensor, p: float = 2.0, *, squared: bool = False) -> Tensor:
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
        squared: Whether to return the squares of the distances.

    Returns:
        A tensor of shape ``(..., n, m)``.

    Edges:
        Equal points have distance 0 and gradient 0. A pair whose distance is unused adds nothing
        to either gradient, even if one of its points is NaN. Otherwise as :func:`safe_norm`.
    """
    name = "safe_cdist"
    pair_rank(name, x1, x2)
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
