"""Masked maxima and minima."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import is_nan
from .._engine.dtypes import cast
from .._engine.quick import as_gate, banned, lowest, where_positive
from .rows import RowOperator, run_masked


class MaskedAmax(RowOperator):
    #: The extreme is `sign * max(sign * x)`.
    sign: ClassVar[int] = 1

    fill: float

    def statistics(self, x: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
        rows = self.rows(x, mask)
        extreme = self._signed(rows.amax(rows.keep(self._signed(x), -math.inf)))
        return extreme, rows.sum(rows.keep(cast(x == rows.spread(extreme), x.dtype)))

    def value(self, x: Tensor, mask: Any, extreme: Tensor, ties: Tensor) -> Tensor:
        return extreme

    def gradient(
        self, wrt: int, grad: Tensor, x: Tensor, mask: Any, extreme: Tensor, ties: Tensor
    ) -> Tensor:
        share = grad / cast(torch.where(is_nan(extreme), extreme, ties.clamp_min(1)), grad.dtype)
        return self.rows(x, mask).spread(share).expand_as(x)

    def pole(self, x: Tensor, mask: Any, extreme: Tensor, ties: Tensor) -> Tensor:
        return (ties == 0) & ~is_nan(extreme)

    def flat(self, wrt: int, x: Tensor, mask: Any, extreme: Tensor, ties: Tensor) -> Tensor:
        rows = self.rows(x, mask)
        extreme = rows.spread(extreme)
        return rows.or_dropped(x < extreme if self.sign > 0 else x > extreme)

    def quick_shared(self, x: Tensor, mask: Any) -> tuple[Any, ...]:
        """The rows, their candidates and peaks, and their counts if one may be empty."""
        rows, candidates = self.quick_rows(x, mask), self._signed(x)
        if rows.mask is not None:
            candidates = banned(as_gate(rows.mask, x), candidates)
        peak = rows.quick_amax(candidates)
        count = None if lowest(peak) > -math.inf else rows.quick_count(x)
        return rows, candidates, peak, count

    def quick_value(self, x: Tensor, mask: Any) -> Tensor:
        *_, peak, count = shared = self.quick_shared(x, mask)
        self.remember(*shared, size=x.numel())
        extreme = peak.clone() if self.sign > 0 else -peak
        return extreme if count is None else torch.where(count > 0, extreme, self.fill)

    def quick_gradient(self, wrt: int, grad: Tensor, x: Tensor, mask: Any, *shared: Any) -> Tensor:
        rows, candidates, peak, count = shared
        hits: Tensor = torch.eq(candidates, rows.spread(peak), out=torch.empty_like(candidates))
        # Masked-out elements tie with a peak of -inf, so an infinite peak gives NaN here.
        share = (grad / rows.quick_sum(hits)).add_(peak, alpha=0)
        return hits.mul_(rows.spread(share if count is None else where_positive(count, share)))

    def _signed(self, x: Tensor) -> Tensor:
        return x if self.sign > 0 else -x


class MaskedAmin(MaskedAmax):
    sign = -1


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
