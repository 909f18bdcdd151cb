"""The masked operators per group, where an index names each element's group."""

import torch
from torch import Tensor

from .._engine import Call, cast, check, public, run
from .._numerics.rows import Masked, RowOperator, rows_of
from .extremes import MaskedAmax
from .softmax import MaskedLogsumexp, MaskedSoftmax, log_fill
from .variances import MaskedStd, variance_options


class SegmentMean(RowOperator[Tensor]):
    fill: float

    def statistics(self, call: Call, x: Masked) -> Tensor:
        return rows_of(call, x.mask).count(x.input)

    def value(self, call: Call, x: Masked, count: Tensor) -> Tensor:
        rows, divisor = rows_of(call, x.mask), count.clamp_min(1)
        return call.divided_sum(lambda k: rows.sum(x.input if k == 1 else x.input * k), divisor)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Masked, count: Tensor) -> Tensor:
        return rows_of(call, x.mask).broadcast(grad / cast(count.clamp_min(1), grad.dtype))

    def pole(self, call: Call, x: Masked, count: Tensor) -> Tensor:
        return count == 0

    def zero_gradient_where(self, call: Call, wrt: int, x: Masked, count: Tensor) -> None:
        """`broadcast` has given padding its 0."""


class SegmentAmax(MaskedAmax):
    pass


class SegmentStd(MaskedStd):
    pass


class SegmentLogsumexp(MaskedLogsumexp):
    autocast_like = None


class SegmentSoftmax(MaskedSoftmax):
    autocast_like = None


def _run_segmented(op: RowOperator, input: Tensor, index: Tensor, count: int, dim: int) -> Tensor:
    name = op.name
    if (count := check.integer(name, "num_segments", count)) < 0:
        raise ValueError(f"{name}: num_segments must be at least 0, got {count}.")
    check.tensor(name, "input", input)
    check.tensor(name, "index", index)
    if not input.ndim:
        raise ValueError(f"{name}: input must have an axis to group, got 0-d. Pass input[None].")
    dims = check.one_axis(name, dim, input.ndim)
    if index.is_floating_point() or index.dtype is torch.bool:
        raise TypeError(f"{name}: index must hold integers, got {index.dtype}. Pass index.long().")
    if index.ndim != 1 or index.shape[0] != input.shape[dims[0]]:
        raise ValueError(
            f"{name}: index must have shape ({input.shape[dims[0]]},), a group for each element "
            f"along dim {dim} of {tuple(input.shape)}, got {tuple(index.shape)}. "
            "Pass a 1-D index, and the dim that it runs along."
        )
    index = index.long()
    if check.can_read(index) and (highest := index.max().item()) >= count:
        raise ValueError(
            f"{name}: index must be below num_segments={count}, got {highest}. "
            "Raise num_segments, or mark padding with -1."
        )
    shape = [1] * input.ndim
    shape[dims[0]] = index.shape[0]
    return run(op, input, index.reshape(shape), dims=dims, keepdim=True, segments=count)


@public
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
    op = SegmentMean(fill=check.number("segment_mean", "fill", fill))
    return _run_segmented(op, input, index, num_segments, dim)


@public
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
    op = SegmentAmax(fill=check.number("segment_amax", "fill", fill))
    return _run_segmented(op, input, index, num_segments, dim)


@public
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
    op = SegmentStd(**variance_options("segment_std", correction, fill))
    return _run_segmented(op, input, index, num_segments, dim)


@public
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
    op = SegmentLogsumexp(fill=log_fill("segment_logsumexp", fill))
    return _run_segmented(op, input, index, num_segments, dim)


@public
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
    return _run_segmented(SegmentSoftmax(), input, index, num_segments, dim)
