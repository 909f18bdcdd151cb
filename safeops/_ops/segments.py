"""The masked operators per group, where an index names each element's group."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._engine import check
from .._engine.call import run
from .._engine.dtypes import cast, has_headroom, widen
from .._engine.operator import Operands, divided_sum
from .._engine.quick import distrust_below, gated, is_within, number, quick_exp_
from .extremes import MaskedAmax
from .groups import QuickSegments, Segments
from .rows import RowOperator, one_axis
from .softmax import MaskedLogsumexp, MaskedSoftmax, log_fill
from .variances import MaskedStd, spread_options

# Below this, the deviations would be subnormal in float32.
_LEAST_SQUARES = 2.0**-180
# Nearer to 0 a logsumexp has lost its tail, and further out float64 the digits of its terms.
_LEAST_LOG, _LARGEST_LOG = 1e-8, 460.0


class Segmented(RowOperator):
    """Runs a masked operator's formulas on (input, index)."""

    aligned = False
    length_option = "num_segments"

    num_segments: int

    def needs_headroom(self, operands: Operands) -> bool:
        # A scatter adds its terms one after the other.
        return True

    def rows(self, x: Tensor, mask: Any) -> Segments:
        return Segments(self, mask, self.num_segments)

    def quick_rows(self, x: Tensor, mask: Any) -> QuickSegments:
        return QuickSegments(self, mask, self.num_segments)

    def has_shortcut(self) -> bool:
        return self.num_segments > 0


class SegmentMean(Segmented):
    fill: float

    def statistics(self, x: Tensor, index: Tensor) -> tuple[Tensor]:
        return (self.rows(x, index).count(x),)

    def value(self, x: Tensor, index: Tensor, count: Tensor) -> Tensor:
        rows = self.rows(x, index)
        return divided_sum(
            lambda scale: rows.sum(x if scale == 1 else x * scale), count.clamp_min(1), like=x
        )

    def gradient(self, wrt: int, grad: Tensor, x: Tensor, index: Tensor, count: Tensor) -> Tensor:
        return self.rows(x, index).spread(grad / cast(count.clamp_min(1), grad.dtype))

    def pole(self, x: Tensor, index: Tensor, count: Tensor) -> Tensor:
        return count == 0

    def flat(self, wrt: int, *operands: Any) -> None:
        """`spread` has given padding its 0."""

    def quick_shared(self, x: Tensor, index: Tensor) -> tuple[Segments, Tensor]:
        rows = self.quick_rows(x, index)
        return rows, rows.count(x)

    def quick_value(self, x: Tensor, index: Tensor) -> Tensor:
        rows, count = self.quick_shared(x, index)
        self.remember(rows, count)
        return gated(count, rows.sum(x).div_(count), self.fill)

    def quick_gradient(
        self, wrt: int, grad: Tensor, x: Tensor, index: Tensor, rows: Segments, count: Tensor
    ) -> Tensor:
        return rows.spread(grad / cast(count, grad.dtype))


# A dataclass takes its bases' fields last base first, so `num_segments` follows the options.
class SegmentAmax(Segmented, MaskedAmax):
    num_segments: int


class SegmentStd(Segmented, MaskedStd):
    """Scatters are slow, so where float64 has digits to spare the shortcut takes one pass."""

    num_segments: int

    def quick_shared(self, x: Tensor, mask: Any) -> tuple[Any, ...]:
        """The rows, their means, sums of squared deviations and divisors."""
        if not has_headroom(x):
            return super().quick_shared(x, mask)
        rows = self.quick_rows(x, mask)
        count, total = rows.count(x), rows.sum(x)
        raw, mean = rows.sum(x, lambda wide: wide.mul_(wide)), total / count
        squares = torch.addcmul(raw, mean, total, value=-1)
        # Each addition may have rounded by 2**-53 of the raw sum.
        margin = torch.addcmul(squares, raw, count, value=-(2.0**-28), out=raw)
        distrust_below(squares, margin, _LEAST_SQUARES)
        return rows, mean, squares, count - number(self.correction, count)

    def quick_value(self, x: Tensor, mask: Any) -> Tensor | None:
        if not has_headroom(x):
            return super().quick_value(x, mask)
        *_, squares, divisor = shared = self.quick_shared(x, mask)
        self.remember(*shared)
        return gated(divisor, (squares / divisor).sqrt_(), self.fill)

    def quick_gradient(
        self, wrt: int, grad: Tensor, x: Tensor, mask: Any, *shared: Any
    ) -> Tensor | None:
        if not has_headroom(x):
            return super().quick_gradient(wrt, grad, x, mask, *shared)
        rows, mean, squares, divisor = shared
        slope = gated(divisor, squares.mul_(divisor).rsqrt_().mul_(grad))
        rounded = mean.float()
        deviations = (x - rows.spread(rounded)).sub_(rows.spread(mean.sub_(rounded).float()))
        result: Tensor = rows.quick_keep(deviations).mul_(rows.spread_narrowed(slope))
        return result


class SegmentLogsumexp(Segmented, MaskedLogsumexp):
    counterpart = None

    num_segments: int

    def quick_shared(self, x: Tensor, mask: Any) -> tuple[Any, ...]:
        """The rows and their sums of exp(x), for which float64 needs no slow maximum."""
        if not has_headroom(x):
            return ()
        rows = self.quick_rows(x, mask)
        return rows, rows.sum(x, quick_exp_)

    def quick_value(self, x: Tensor, mask: Any) -> Tensor | None:
        if not (shared := self.quick_shared(x, mask)):
            return None
        self.remember(*shared)
        rows, total = shared
        result: Tensor = total.log()
        size = result.abs()
        if is_within(size, _LEAST_LOG, _LARGEST_LOG):
            return result
        result.masked_fill_((size < _LEAST_LOG) | (size > _LARGEST_LOG), math.nan)
        return torch.where(rows.count(x) > 0, result, self.fill)

    def quick_gradient(
        self, wrt: int, grad: Tensor, x: Tensor, mask: Any, *shared: Any
    ) -> Tensor | None:
        if not shared:
            return None
        rows, total = shared
        # A total that overflows must not turn its group into finite zeros.
        share = rows.spread_narrowed(widen(grad).div_(total).add_(total, alpha=0))
        result: Tensor = rows.quick_keep(rows.checked_masses(x.exp(), x, total).mul_(share))
        return result


class SegmentSoftmax(Segmented, MaskedSoftmax):
    counterpart = None

    num_segments: int

    def quick_value(self, x: Tensor, mask: Any) -> Tensor:
        rows, masses = self.quick_rows(x, mask), x.exp()
        total = rows.quick_sum(masses)
        # A total that overflows must not turn its group into finite zeros.
        divisor = rows.spread(total.add_(total, alpha=0))
        return rows.quick_keep(rows.checked_masses(masses, x, total).div_(divisor))


def _segment_count(function: str, num_segments: int) -> int:
    count = check.integer(function, "num_segments", num_segments)
    if count < 0:
        raise ValueError(f"{function}: num_segments must be at least 0, got {count}.")
    return count


def _run_segmented(op: Segmented, input: Tensor, index: Tensor, dim: int) -> Tensor:
    name = op.name
    check.tensor(name, "input", input)
    check.tensor(name, "index", index)
    if not input.ndim:
        raise ValueError(f"{name}: input must have an axis to group, got 0-d. Pass input[None].")
    dims = one_axis(name, dim, input.ndim)
    if index.is_floating_point() or index.dtype is torch.bool:
        raise TypeError(f"{name}: index must hold integers, got {index.dtype}. Pass index.long().")
    if index.ndim != 1 or index.shape[0] != input.shape[dims[0]]:
        raise ValueError(
            f"{name}: index must have shape ({input.shape[dims[0]]},), a group for each element "
            f"along dim {dim} of {tuple(input.shape)}, got {tuple(index.shape)}. "
            "Pass a 1-D index, and the dim that it runs along."
        )
    index = index.long()
    if check.can_look_at(index) and (highest := index.max().item()) >= op.num_segments:
        raise ValueError(
            f"{name}: index must be below num_segments={op.num_segments}, got {highest}. "
            "Raise num_segments, or mark padding with -1."
        )
    shape = [1] * input.ndim
    shape[dims[0]] = index.shape[0]
    return run(op, input, index.reshape(shape), dims=dims, keepdim=True)


def segment_mean(
    input: Tensor, index: Tensor, num_segments: int, *, dim: int = 0, fill: float = 0.0
) -> Tensor:
    """The mean of each group, and ``fill`` for a group with no members.

    A scattered sum divided by a count is NaN for such a group: a node with no neighbours, or a
    class that is missing from the batch.

    >>> x, index = torch.tensor([1.0, 3.0, 8.0]), torch.tensor([0, 0, 2])
    >>> torch.zeros(3).index_add(0, index, x) / index.bincount()
    tensor([2., nan, 8.])
    >>> so.segment_mean(x, index, 3)
    tensor([2., 0., 8.])

    Args:
        input: The values.
        index: 1-D integers in any order: the group of each element along ``dim``. A negative one
            marks padding. One of ``num_segments`` or more raises on the CPU, and asserts
            asynchronously on CUDA.
        num_segments: The number of groups, which is the result's size along ``dim``.
        dim: The axis that ``index`` runs along.
        fill: The mean of nothing.

    Edges:
        Padding, even NaN or inf, has no effect and gets gradient 0.
    """
    name = "segment_mean"
    op = SegmentMean(_segment_count(name, num_segments), check.number(name, "fill", fill))
    return _run_segmented(op, input, index, dim)


def segment_amax(
    input: Tensor, index: Tensor, num_segments: int, *, dim: int = 0, fill: float = 0.0
) -> Tensor:
    """The largest element of each group, and ``fill`` for a group with no members.

    A scatter that starts from ``-inf`` leaves that there, and one that starts from 0 hides a
    negative maximum.

    >>> x, index = torch.tensor([-1.0, -3.0, 8.0]), torch.tensor([0, 0, 2])
    >>> torch.full((3,), -torch.inf).scatter_reduce(0, index, x, "amax")
    tensor([-1., -inf,  8.])
    >>> so.segment_amax(x, index, 3)
    tensor([-1.,  0.,  8.])

    Args:
        input: The values.
        index: As in :func:`segment_mean`.
        num_segments: The number of groups, which is the result's size along ``dim``.
        dim: The axis that ``index`` runs along.
        fill: The maximum of nothing.

    Edges:
        Ties share the gradient equally. Padding has no effect and gets gradient 0.
    """
    name = "segment_amax"
    op = SegmentAmax(check.number(name, "fill", fill), _segment_count(name, num_segments))
    return _run_segmented(op, input, index, dim)


def segment_std(
    input: Tensor,
    index: Tensor,
    num_segments: int,
    *,
    dim: int = 0,
    correction: float = 1,
    fill: float = 0.0,
) -> Tensor:
    """The standard deviation of each group, as :func:`masked_std` defines it.

    The usual ``sqrt(mean(x²) - mean(x)²)`` cancels for data far from 0, and its gradient is NaN
    for a group whose members are equal.

    >>> x, index = torch.tensor([10001.0, 10003.0, 8.0]), torch.tensor([0, 0, 1])
    >>> (x[:2].square().mean() - x[:2].mean().square()).sqrt()
    tensor(0.)
    >>> so.segment_std(x, index, 2, correction=0)
    tensor([1., 0.])

    Args:
        input: The values.
        index: As in :func:`segment_mean`.
        num_segments: The number of groups, which is the result's size along ``dim``.
        dim: The axis that ``index`` runs along.
        correction: What is taken off each group's count.
        fill: The result for a group with ``correction`` members or fewer.

    Edges:
        A constant group gives exactly 0. It, a filled group and padding get gradient 0.
    """
    name = "segment_std"
    op = SegmentStd(*spread_options(name, correction, fill), _segment_count(name, num_segments))
    return _run_segmented(op, input, index, dim)


def segment_logsumexp(
    input: Tensor, index: Tensor, num_segments: int, *, dim: int = 0, fill: float | None = None
) -> Tensor:
    """``log(sum(exp(input)))`` over each group.

    Written out, it overflows for large inputs, and gives ``-inf`` for a group with no members.

    >>> x, index = torch.tensor([100.0, 100.0, 8.0]), torch.tensor([0, 0, 2])
    >>> torch.zeros(3).index_add(0, index, x.exp()).log()
    tensor([inf, -inf, 8.])
    >>> so.segment_logsumexp(x, index, 3, fill=0)
    tensor([100.6931,   0.0000,   8.0000])

    Args:
        input: The logarithms.
        index: As in :func:`segment_mean`.
        num_segments: The number of groups, which is the result's size along ``dim``.
        dim: The axis that ``index`` runs along.
        fill: The result for a group with no members, by default the dtype's ``finfo.min``.

    Edges:
        Padding and ``-inf`` get gradient 0, and a group of only ``-inf`` gives ``-inf``.
        Several ``+inf`` give ``inf`` and share the gradient.
    """
    name = "segment_logsumexp"
    op = SegmentLogsumexp(log_fill(name, fill), _segment_count(name, num_segments))
    return _run_segmented(op, input, index, dim)


def segment_softmax(input: Tensor, index: Tensor, num_segments: int, *, dim: int = 0) -> Tensor:
    """The softmax within each group, such as attention over each node's edges.

    Without each group's own maximum taken off, it is inf/inf or 0/0.

    >>> x, index = torch.tensor([100.0, 100.0, -200.0]), torch.tensor([0, 0, 1])
    >>> x.exp() / torch.zeros(2).index_add(0, index, x.exp())[index]
    tensor([nan, nan, nan])
    >>> so.segment_softmax(x, index, 2)
    tensor([0.5000, 0.5000, 1.0000])

    Args:
        input: The logits. The result has their shape.
        index: As in :func:`segment_mean`.
        num_segments: The number of groups.
        dim: The axis that ``index`` runs along.

    Edges:
        Padding and ``-inf`` have probability 0 and gradient 0, and a group of only ``-inf`` is
        all 0. Several ``+inf`` share the mass.
    """
    op = SegmentSoftmax(_segment_count("segment_softmax", num_segments))
    return _run_segmented(op, input, index, dim)
