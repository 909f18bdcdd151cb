"""Masked sums and means."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._engine import Call, check, public, run_masked
from .._numerics.aggregate import Aggregate


class MaskedSum(Aggregate):
    autocast_like: ClassVar[str | None] = "sum.dim_IntList"

    reduction: str = "sum"

    def term(self, call: Call, weight: Tensor, x: Tensor) -> Tensor:
        return weight * x

    def term_gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad


class MaskedMean(MaskedSum):
    """`Aggregate` divides by the total weight, and the engine gives `fill` where that is 0."""

    autocast_like = None

    reduction: str = "mean"
    fill: float


class SafeMean(MaskedMean):
    pass


@public
def masked_sum(
    input: Tensor,
    mask: Tensor | None,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Tensor:
    """The sum of the elements that ``mask`` keeps.

    ``(input * mask).sum()`` lets a NaN or inf in the padding through, since either times 0 is NaN.

    >>> log_p, mask = torch.tensor([-1.0, -2.0, -torch.inf]), torch.tensor([1, 1, 0])
    >>> (log_p * mask).sum()
    tensor(nan)
    >>> so.masked_sum(log_p, mask)
    tensor(-3.)

    Args:
        input: The values.
        mask: As in :func:`masked_mean`.
        dim: The axes to reduce, by default all.
        keepdim: Whether reduced axes stay, with size 1.

    Edges:
        A masked-out element, even NaN or inf, has no effect and gets gradient 0. The sum of
        nothing is 0.
    """
    return run_masked(MaskedSum(), input, mask, dim, keepdim, weights=True)


@public
def masked_mean(
    input: Tensor,
    mask: Tensor | None,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    fill: float = 0.0,
    group: ProcessGroup | None = None,
) -> Tensor:
    """The mean of the elements that ``mask`` keeps, and ``fill`` if it keeps none.

    ``(input * mask).sum() / mask.sum()`` is NaN for an empty mask, and lets a NaN in the padding
    through, since ``NaN * 0`` is NaN.

    >>> x = torch.tensor([[1.0, 2.0, torch.nan], [4.0, 5.0, 6.0]])
    >>> mask = torch.tensor([[1, 1, 0], [0, 0, 0]])
    >>> (x * mask).sum(1) / mask.sum(1)
    tensor([nan, nan])
    >>> so.masked_mean(x, mask, 1)
    tensor([1.5000, 0.0000])

    Args:
        input: The values.
        mask: 0-d, or of the input's rank with each size equal or 1. ``True`` or a non-zero
            integer keeps an element, floats are weights, and ``None`` keeps all.
        dim: The axes to reduce, by default all.
        keepdim: Whether reduced axes stay, with size 1.
        fill: The mean of nothing.
        group: A process group whose ranks' elements all count.

    Edges:
        A masked-out element, even NaN or inf, has no effect and gets gradient 0.
    """
    op = MaskedMean(fill=check.number("masked_mean", "fill", fill))
    return run_masked(op, input, mask, dim, keepdim, weights=True, group=group)


@public
def safe_mean(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    fill: float = 0.0,
) -> Tensor:
    """The mean, and ``fill`` for no elements.

    torch's is NaN when a selection comes out empty, and inf when only the sum overflows.

    >>> losses = torch.tensor([0.5, 1.5])
    >>> losses[losses > 2].mean()
    tensor(nan)
    >>> so.safe_mean(losses[losses > 2])
    tensor(0.)

    Args:
        input: The values.
        dim: The axes to reduce, by default all.
        keepdim: Whether reduced axes stay, with size 1.
        dtype: A float dtype to cast the input to first.
        fill: The mean of nothing.

    Edges:
        An infinite element gives an infinite mean, and the gradient stays ``1 / n``.
    """
    op = SafeMean(fill=check.number("safe_mean", "fill", fill))
    return run_masked(op, check.converted("safe_mean", input, dtype), None, dim, keepdim)
