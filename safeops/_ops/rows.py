"""Which elements share a statistic, so that one formula serves axes, masks and segments."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._engine import check
from .._engine.aggregate import kept
from .._engine.call import run
from .._engine.compat import detach
from .._engine.dtypes import LARGEST, widen
from .._engine.operator import Operands, Operator
from .._engine.quick import as_gate, as_weights, number, where_positive


class Rows:
    """The elements along an operator's `dims` that a mask keeps."""

    def __init__(self, op: Operator, mask: Tensor | None) -> None:
        self.op, self.mask = op, mask

    def sum(self, x: Tensor) -> Tensor:
        return self.op.sum(x)

    def single(self, x: Tensor) -> Tensor:
        """`sum` for rows that are 0 but for one element, which need no wider float to add up."""
        return widen(self.quick_sum(x))

    def amax(self, x: Tensor) -> Tensor:
        return self.op.amax(x)

    def spread(self, statistic: Tensor) -> Tensor:
        """A value per row, lined up with the row's elements."""
        return statistic

    def keep(self, x: Tensor, otherwise: float = 0.0) -> Tensor:
        return x if self.mask is None else torch.where(kept(self.mask), x, otherwise)

    def dropped(self) -> Tensor | None:
        return None if self.mask is None else ~kept(self.mask)

    def or_dropped(self, flags: Tensor) -> Tensor:
        return flags if self.mask is None else flags | ~kept(self.mask)

    def count(self, x: Tensor) -> Tensor:
        """How many of x's elements each row keeps."""
        return self.sum(self.keep(x.new_ones(())).expand_as(x))

    def gradient_unit(self, grad: Tensor) -> Tensor:
        """A power of two per row. No sum of `grad` overflows once it is divided by this."""
        large = 2.0 ** (math.frexp(LARGEST[grad.dtype])[1] // 2)
        size = self.amax(detach(grad).abs())
        return torch.where(size > large, large, torch.ones_like(size))

    def quick_sum(self, x: Tensor) -> Tensor:
        """torch's own pairwise sum, in x's dtype and never x itself."""
        return x.sum(self.op.dims, keepdim=True) if self.op.dims else x.clone()

    def quick_amax(self, x: Tensor) -> Tensor:
        return x.amax(self.op.dims, keepdim=True) if self.op.dims else x.clone()

    def quick_count(self, x: Tensor) -> Tensor:
        """`count` in x's dtype, at the cost of the mask's size and not x's. It may be 0-d."""
        shape, dims = x.shape, self.op.dims
        if self.mask is None:
            return number(math.prod([shape[dim] for dim in dims]), x)
        kept = as_weights(self.mask, x.dtype)
        kept = kept if kept.ndim else kept.expand([1] * x.ndim)
        repeats = math.prod([shape[dim] for dim in dims if kept.shape[dim] == 1])
        count = self.quick_sum(kept)
        return count if repeats == 1 else count.mul_(repeats)

    def quick_keep(self, x: Tensor) -> Tensor:
        return x if self.mask is None else where_positive(as_gate(self.mask, x), x)

    def balanced(self, values: Tensor, probabilities: Tensor) -> Tensor:
        """Takes each row's sum off `values`, in place and in proportion to the probabilities.

        That is a softmax's backward step. Its result truly sums to 0, so a second step mends the
        digits which a dominant logit lost to 1 - p, from the other logits' accurate ones.
        """
        return values.addcmul_(probabilities, self.spread(self.quick_sum(values)), value=-1)


class RowOperator(Operator):
    """An operator on (input, mask) that reduces only through `rows`."""

    def rows(self, x: Tensor, mask: Any) -> Rows:
        return Rows(self, mask)

    def quick_rows(self, x: Tensor, mask: Any) -> Rows:
        """`rows` for shortcuts, which may look at the mask."""
        return Rows(self, mask)

    def reach(self, wrt: int, size: Tensor, operands: Operands) -> Tensor:
        rows = self.rows(operands[0], operands[len(self.arguments)])
        # A masked-out result is a constant, so its gradient reaches nothing.
        return rows.spread(size if self.reduces else rows.amax(rows.keep(size)))


def run_masked(
    op: Operator,
    input: Tensor,
    mask: Tensor | None,
    dim: Any,
    keepdim: bool = False,
    *,
    weights: bool = False,
    group: Any = None,
) -> Tensor:
    """Checks the arguments that every masked operator takes, and runs one."""
    check.tensor(op.name, "input", input)
    return run(
        op,
        input,
        check.mask(op.name, mask, input.shape, weights=weights),
        dims=check.dims(op.name, dim, input.ndim),
        keepdim=check.flag(op.name, "keepdim", keepdim),
        group=check.group(op.name, group),
    )


def converted(function: str, input: Tensor, dtype: torch.dtype | None) -> Tensor:
    """torch's `dtype` argument, which casts the input first."""
    if dtype is None:
        return input
    check.tensor(function, "input", input)
    if not isinstance(dtype, torch.dtype) or dtype not in LARGEST:
        got = dtype if isinstance(dtype, torch.dtype) else check.describe(dtype)
        raise TypeError(
            f"{function}: dtype must be torch.float16, bfloat16, float32, float64 or None, "
            f"got {got}. Pass one of these."
        )
    return input.to(dtype)


def is_distributed(x: Tensor) -> bool:
    """Whether x is a DTensor, without importing that."""
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def one_axis(function: str, dim: Any, rank: int) -> tuple[int, ...]:
    """`check.dims` for an operator that works along a single axis."""
    return check.dims(function, check.integer(function, "dim", dim), rank)
