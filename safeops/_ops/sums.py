"""Masked sums and means."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from .._engine import check
from .._engine.aggregate import Aggregate
from .._engine.call import run

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class MaskedMean(Aggregate):
    fill: float

    def term(self, weight: Tensor, x: Tensor) -> Tensor:
        return weight * x

    def term_gradient(self, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad

    def quick_term(self, x: Tensor) -> Tensor:
        return x

    quick_term_gradient = term_gradient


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
    name = "masked_mean"
    check.tensor(name, "input", input)
    return run(
        MaskedMean(True, check.number(name, "fill", fill)),
        input,
        check.mask(name, mask, input.shape, weights=True),
        dims=check.dims(name, dim, input.ndim),
        keepdim=check.flag(name, "keepdim", keepdim),
        group=check.group(name, group),
    )
