"""Masked maxima and minima."""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .._engine import Call, cast, check, compat, public, run_masked
from .._engine.arithmetic import is_finite, is_nan
from .._numerics.rows import Masked, RowOperator, rows_of


class Extreme(NamedTuple):
    value: Tensor
    #: How many elements have that value, and share its gradient.
    ties: Tensor


class MaskedAmax(RowOperator[Extreme]):
    #: The extreme is `sign * max(sign * x)`.
    sign: ClassVar[int] = 1

    fill: float

    def statistics(self, call: Call, x: Masked) -> Extreme:
        rows = rows_of(call, x.mask)
        value = self.signed(rows.amax(rows.keep(self.signed(x.input), -math.inf)))
        is_extreme = cast(x.input == rows.broadcast(value), call.compute_dtype)
        return Extreme(value, rows.sum(rows.keep(is_extreme)))

    def value(self, call: Call, x: Masked, extreme: Extreme) -> Tensor:
        if not compat.is_shipping():
            return extreme.value
        # In an exported model, autograd takes the gradient from this formula.
        rows = rows_of(call, x.mask)
        is_extreme = (x.input == rows.broadcast(extreme.value)) & is_finite(x.input)
        moved = torch.where(is_extreme, x.input - x.input.detach(), 0)
        return extreme.value + rows.sum(rows.keep(moved)) / extreme.ties.clamp_min(1)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Masked, extreme: Extreme) -> Tensor:
        ties = torch.where(is_nan(extreme.value), extreme.value, extreme.ties.clamp_min(1))
        return rows_of(call, x.mask).broadcast(grad / cast(ties, grad.dtype)).expand_as(x.input)

    def pole(self, call: Call, x: Masked, extreme: Extreme) -> Tensor:
        return (extreme.ties == 0) & ~is_nan(extreme.value)

    def zero_gradient_where(self, call: Call, wrt: int, x: Masked, extreme: Extreme) -> Tensor:
        rows = rows_of(call, x.mask)
        value = rows.broadcast(extreme.value)
        return rows.or_masked_out(x.input < value if self.sign > 0 else x.input > value)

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
    op = MaskedAmax(fill=check.number("masked_amax", "fill", fill))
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
    op = MaskedAmin(fill=check.number("masked_amin", "fill", fill))
    return run_masked(op, input, mask, dim, keepdim)
