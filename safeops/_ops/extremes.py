"""Masked maxima and minima."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._engine import check, compat
from .._engine.arithmetic import is_finite, is_nan
from .._engine.call import Call
from .._engine.dtypes import cast
from .._engine.entry import run_masked
from .._engine.public import public
from .._numerics.rows import RowOperator, rows_of


class MaskedAmax(RowOperator):
    #: The extreme is `sign * max(sign * x)`.
    sign: ClassVar[int] = 1

    fill: float

    def statistics(self, call: Call, x: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
        rows = rows_of(call, mask)
        extreme = self.signed(rows.amax(rows.keep(self.signed(x), -math.inf)))
        return extreme, rows.sum(rows.keep(cast(x == rows.spread(extreme), x.dtype)))

    def value(self, call: Call, x: Tensor, mask: Any, extreme: Tensor, ties: Tensor) -> Tensor:
        if not compat.is_shipping():
            return extreme
        # Autograd takes a shipped model's gradient from its value.
        rows = rows_of(call, mask)
        moved = torch.where((x == rows.spread(extreme)) & is_finite(x), x - x.detach(), 0)
        return extreme + rows.sum(rows.keep(moved)) / ties.clamp_min(1)

    def gradient(
        self,
        call: Call,
        wrt: int,
        grad: Tensor,
        x: Tensor,
        mask: Any,
        extreme: Tensor,
        ties: Tensor,
    ) -> Tensor:
        share = grad / cast(torch.where(is_nan(extreme), extreme, ties.clamp_min(1)), grad.dtype)
        return rows_of(call, mask).spread(share).expand_as(x)

    def pole(self, call: Call, x: Tensor, mask: Any, extreme: Tensor, ties: Tensor) -> Tensor:
        return (ties == 0) & ~is_nan(extreme)

    def flat(
        self, call: Call, wrt: int, x: Tensor, mask: Any, extreme: Tensor, ties: Tensor
    ) -> Tensor:
        rows = rows_of(call, mask)
        extreme = rows.spread(extreme)
        return rows.or_dropped(x < extreme if self.sign > 0 else x > extreme)

    def signed(self, x: Tensor) -> Tensor:
        return x if self.sign > 0 else -x


class MaskedAmin(MaskedAmax):
    sign = -1


@public
def masked_amax(
    input: Tensor,
    mask: Tensor | None,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    fill: float = 0.0,
) -> Tensor:
    """The largest of the elements that ``mask`` keeps, and ``fill`` if it keeps none.

    Filling the masked elements with ``-inf`` pools an empty row to ``-inf``, which the next layer
    turns into NaN. Multiplying by the mask hides a negative maximum.

    >>> x, mask = torch.tensor([[-2.0, 7.0], [1.0, 3.0]]), torch.tensor([[1, 0], [0, 0]])
    >>> x.masked_fill(mask == 0, -torch.inf).amax(-1)
    tensor([-2., -inf])
    >>> so.masked_amax(x, mask, -1)
    tensor([-2.,  0.])

    Args:
        input: The values.
        mask: Bools or integers, 0-d or of the input's rank with each size equal or 1.
            ``None`` keeps all.
        dim: The axes to reduce, by default all.
        keepdim: Whether reduced axes stay, with size 1.
        fill: The maximum of nothing.

    Edges:
        Ties share the gradient equally. A masked-out element, even NaN or inf, has no effect and
        gets gradient 0.
    """
    op = MaskedAmax(check.number("masked_amax", "fill", fill))
    return run_masked(op, input, mask, dim, keepdim)


@public
def masked_amin(
    input: Tensor,
    mask: Tensor | None,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    fill: float = 0.0,
) -> Tensor:
    """The smallest of the elements that ``mask`` keeps, and ``fill`` if it keeps none.

    Filling the masked elements with ``inf`` gives ``inf`` for an empty row, such as an anchor
    with no negative to mine.

    >>> x, mask = torch.tensor([[2.0, 0.0], [1.0, 3.0]]), torch.tensor([[1, 0], [0, 0]])
    >>> x.masked_fill(mask == 0, torch.inf).amin(-1)
    tensor([2., inf])
    >>> so.masked_amin(x, mask, -1)
    tensor([2., 0.])

    Args:
        input: The values.
        mask: As in :func:`masked_amax`.
        dim: The axes to reduce, by default all.
        keepdim: Whether reduced axes stay, with size 1.
        fill: The minimum of nothing.

    Edges:
        Ties share the gradient equally. A masked-out element, even NaN or inf, has no effect and
        gets gradient 0.
    """
    op = MaskedAmin(check.number("masked_amin", "fill", fill))
    return run_masked(op, input, mask, dim, keepdim)
