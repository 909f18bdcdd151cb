"""Softmax, log-softmax and logsumexp, with and without a mask."""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .._engine import LARGEST, Call, check, public, run_masked
from .._numerics.distribution import LogSpaceOperator, Summary, softmax_of
from .._numerics.rows import Masked, rows_of


class MaskedSoftmax(LogSpaceOperator[Summary]):
    """`exp(x - peak) / Σ exp(x - peak)`, in which a masked-out logit counts as -inf."""

    autocast_like: ClassVar[str | None] = "softmax.int"
    reduces = False
    can_overflow = False

    def statistics(self, call: Call, x: Masked) -> Summary:
        return softmax_of(call, x).summary

    def value(self, call: Call, x: Masked, summary: Summary) -> Tensor:
        softmax = softmax_of(call, x, summary)
        return softmax.rows.keep(softmax.probabilities())

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Masked, summary: Summary) -> Tensor:
        softmax = softmax_of(call, x, summary)
        return softmax.softmax_backward(softmax.without_impossible(grad))


class Normaliser(NamedTuple):
    summary: Summary
    log_total: Tensor


class MaskedLogSoftmax(LogSpaceOperator[Normaliser]):
    autocast_like = "log_softmax.int"
    reduces = False

    fill: float

    def statistics(self, call: Call, x: Masked) -> Normaliser:
        softmax = softmax_of(call, x)
        return Normaliser(softmax.summary, softmax.log_total())

    def value(self, call: Call, x: Masked, stats: Normaliser) -> Tensor:
        softmax = softmax_of(call, x, stats.summary)
        return softmax.gap() - softmax.per_row(stats.log_total)

    def infinite_where(self, call: Call, value: Tensor, x: Masked, stats: Normaliser) -> Tensor:
        return softmax_of(call, x, stats.summary).is_impossible()

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Masked, stats: Normaliser) -> Tensor:
        softmax = softmax_of(call, x, stats.summary)
        return softmax.log_softmax_backward(softmax.without_impossible(grad))

    def pole(self, call: Call, x: Masked, stats: Normaliser) -> Tensor | None:
        return rows_of(call, x.mask).masked_out()


class Counted(NamedTuple):
    summary: Summary
    #: How many elements the mask keeps.
    kept: Tensor


class MaskedLogsumexp(LogSpaceOperator[Counted]):
    autocast_like: ClassVar[str | None] = "logsumexp"

    fill: float

    def statistics(self, call: Call, x: Masked) -> Counted:
        softmax = softmax_of(call, x)
        return Counted(softmax.summary, softmax.rows.count(x.input))

    def value(self, call: Call, x: Masked, stats: Counted) -> Tensor:
        softmax = softmax_of(call, x, stats.summary)
        result = softmax.summary.peak + softmax.log_total()
        return torch.where(softmax.is_empty(), -math.inf, result)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Masked, stats: Counted) -> Tensor:
        softmax = softmax_of(call, x, stats.summary)
        share = softmax.rows.keep(softmax.per_row(grad / softmax.total()))
        return softmax.mass() * share

    def pole(self, call: Call, x: Masked, stats: Counted) -> Tensor:
        return stats.kept == 0

    outside_domain = pole


class SafeSoftmax(MaskedSoftmax):
    pass


class SafeLogSoftmax(MaskedLogSoftmax):
    pass


class SafeLogsumexp(MaskedLogsumexp):
    pass


def log_fill(function: str, fill: float | None) -> float:
    """`run` brings the default within the result's dtype, which makes it `finfo.min`."""
    return -LARGEST[torch.float64] if fill is None else check.number(function, "fill", fill)


@public
def masked_softmax(
    input: Tensor, mask: Tensor | None, dim: int | Sequence[int] | None = -1
) -> Tensor:
    """The softmax of the elements that ``mask`` keeps, and 0 at the others.

    Filling the masked scores with ``-inf`` makes a row with nothing kept NaN, and filling them
    with ``-1e9`` makes it attend to all of its padding.

    >>> scores = torch.tensor([[0.0, 0.0, 5.0], [1.0, 2.0, 3.0]])
    >>> mask = torch.tensor([[True, True, False], [False, False, False]])
    >>> scores.masked_fill(~mask, -torch.inf).softmax(-1)
    tensor([[0.5000, 0.5000, 0.0000],
            [   nan,    nan,    nan]])
    >>> so.masked_softmax(scores, mask)
    tensor([[0.5000, 0.5000, 0.0000],
            [0.0000, 0.0000, 0.0000]])

    Args:
        input: The logits.
        mask: Bools or integers, 0-d or of the input's rank with each size equal or 1.
            ``None`` keeps all.
        dim: The axes along which the result sums to 1.

    Edges:
        A masked-out or ``-inf`` logit has probability 0 and gradient 0, and a row of only those
        is all 0. Several ``+inf`` share the mass.
    """
    return run_masked(MaskedSoftmax(), input, mask, dim)


@public
def masked_log_softmax(
    input: Tensor,
    mask: Tensor | None,
    dim: int | Sequence[int] | None = -1,
    *,
    fill: float | None = None,
) -> Tensor:
    """The log-softmax of the elements that ``mask`` keeps, and ``fill`` at the others.

    With ``-inf`` at the masked elements, ``p * log_p`` is NaN, and so is a row with nothing kept.

    >>> logits, mask = torch.tensor([0.0, 0.0, 5.0]), torch.tensor([True, True, False])
    >>> log_p = logits.masked_fill(~mask, -torch.inf).log_softmax(-1)
    >>> (log_p.exp() * log_p).sum()
    tensor(nan)
    >>> log_p = so.masked_log_softmax(logits, mask)
    >>> (log_p.exp() * log_p).sum()
    tensor(-0.6931)

    Args:
        input: The logits.
        mask: As in :func:`masked_softmax`.
        dim: The axes along which the probabilities sum to 1.
        fill: The result at masked-out elements, by default the dtype's ``finfo.min``.

    Edges:
        A kept ``-inf`` gives ``-inf``. It and a masked-out element get gradient 0, and a gradient
        that comes in at them has no effect. Several ``+inf`` share the mass.
    """
    op = MaskedLogSoftmax(fill=log_fill("masked_log_softmax", fill))
    return run_masked(op, input, mask, dim)


@public
def masked_logsumexp(
    input: Tensor,
    mask: Tensor | None,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    fill: float | None = None,
) -> Tensor:
    """``log(sum(exp(input)))`` over the elements that ``mask`` keeps.

    Filling the masked elements with ``-inf`` gives ``-inf`` for a row with nothing kept, and that
    turns into NaN in the next subtraction.

    >>> x, mask = torch.tensor([[0.0, 0.0], [1.0, 2.0]]), torch.tensor([[1, 1], [0, 0]])
    >>> x.masked_fill(mask == 0, -torch.inf).logsumexp(-1)
    tensor([0.6931,   -inf])
    >>> so.masked_logsumexp(x, mask, -1, fill=0)
    tensor([0.6931, 0.0000])

    Args:
        input: The logarithms.
        mask: As in :func:`masked_softmax`.
        dim: The axes to reduce, by default all.
        keepdim: Whether reduced axes stay, with size 1.
        fill: The result for a row with nothing kept, by default the dtype's ``finfo.min``.

    Edges:
        A masked-out or ``-inf`` element gets gradient 0. A row that keeps only ``-inf`` gives
        ``-inf``. Several ``+inf`` give ``inf`` and share the gradient.
    """
    op = MaskedLogsumexp(fill=log_fill("masked_logsumexp", fill))
    return run_masked(op, input, mask, dim, keepdim)


@public
def safe_softmax(
    input: Tensor, dim: int | Sequence[int] | None = -1, dtype: torch.dtype | None = None
) -> Tensor:
    """``exp(input) / sum(exp(input))``, and 0 for a row that is all ``-inf``.

    torch's is NaN for such a row and for any that holds ``+inf``, and it rounds the gradient of a
    confident class to 0.

    >>> logits = torch.tensor([[-torch.inf, -torch.inf], [torch.inf, 0.0]])
    >>> logits.softmax(-1)
    tensor([[nan, nan],
            [nan, nan]])
    >>> so.safe_softmax(logits, -1)
    tensor([[0., 0.],
            [1., 0.]])

    Args:
        input: The logits.
        dim: The axes along which the result sums to 1.
        dtype: A float dtype to cast the input to first.

    Edges:
        ``-inf`` has probability 0 and gradient 0. Several ``+inf`` share the mass.
    """
    return run_masked(SafeSoftmax(), check.converted("safe_softmax", input, dtype), None, dim)


@public
def safe_log_softmax(
    input: Tensor, dim: int | Sequence[int] | None = -1, dtype: torch.dtype | None = None
) -> Tensor:
    """``input - logsumexp(input)``, accurate also for a confident class.

    torch's rounds that class's log-probability and its gradient to 0, and is NaN for a row that
    is all ``-inf`` or holds ``+inf``.

    >>> logits = torch.tensor([20.0, 0.0])
    >>> logits.log_softmax(0)[0]
    tensor(0.)
    >>> so.safe_log_softmax(logits, 0)[0]
    tensor(-2.0612e-09)

    Args:
        input: The logits.
        dim: The axes along which the probabilities sum to 1.
        dtype: A float dtype to cast the input to first.

    Edges:
        ``-inf`` gives ``-inf`` and gets gradient 0, and a gradient that comes in there has no
        effect. Several ``+inf`` share the mass.
    """
    input = check.converted("safe_log_softmax", input, dtype)
    return run_masked(SafeLogSoftmax(fill=0.0), input, None, dim)


@public
def safe_logsumexp(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    fill: float | None = None,
) -> Tensor:
    """``log(sum(exp(input)))``, with a gradient that is right at ``-inf`` and for large inputs.

    torch takes the gradient from the rounded result. It is NaN for a row that is all ``-inf``,
    and no longer sums to 1 when the inputs are large.

    >>> x = torch.tensor([1e8, 1e8], requires_grad=True)
    >>> torch.autograd.grad(x.logsumexp(0), x)
    (tensor([1., 1.]),)
    >>> torch.autograd.grad(so.safe_logsumexp(x, 0), x)
    (tensor([0.5000, 0.5000]),)

    Args:
        input: The logarithms.
        dim: The axes to reduce, by default all.
        keepdim: Whether reduced axes stay, with size 1.
        fill: The result along an axis of size 0, by default the dtype's ``finfo.min``.

    Edges:
        ``-inf`` gets gradient 0, and a row that is all ``-inf`` gives ``-inf``. Several ``+inf``
        give ``inf`` and share the gradient.
    """
    op = SafeLogsumexp(fill=log_fill("safe_logsumexp", fill))
    return run_masked(op, input, None, dim, keepdim)
