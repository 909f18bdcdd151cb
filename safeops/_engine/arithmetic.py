"""Building blocks for formulas: right eagerly and compiled, and differentiable to any order."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .compat import detach, may_run_backward
from .dtypes import LARGEST

# No sum of fewer than 2**64 finite terms overflows once they are scaled by this.
SUM_SCALE = 2.0**-64


def is_infinite(x: Tensor) -> Tensor:
    # Inductor vectorises a comparison, but not `isinf`.
    return x.abs() == math.inf


def is_finite(x: Tensor) -> Tensor:
    return x.abs() < math.inf


def is_nan(x: Tensor) -> Tensor:
    return x != x


def any_of(flags: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.or_, flags)


def either(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first | second


def one_if_zero(x: Tensor) -> Tensor:
    """x with 1 in place of 0: a divisor for results that are unused or 0 there."""
    return torch.where(x == 0, 1, x)


def broadcast_shape(*shapes: Sequence[int]) -> list[int]:
    """For shapes that are known to fit. `torch.broadcast_shapes` imports SymPy."""
    columns = itertools.zip_longest(*[shape[::-1] for shape in shapes], fillvalue=1)
    return [next((size for size in sizes if size != 1), 1) for sizes in columns][::-1]


def expand_to(x: Tensor, other: Tensor) -> Tensor:
    """x broadcast with `other`. `broadcast_tensors` fails under `is_grads_batched`."""
    return x if x.shape == other.shape else x.expand(broadcast_shape(x.shape, other.shape))


def clamp_finite(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Brings x within the finite range of `dtype`, by default its own. NaN stays."""
    largest = min(LARGEST[dtype or x.dtype], LARGEST[x.dtype])
    return x.clamp(-largest, largest)


def saturate(x: Tensor, unless: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`clamp_finite`, except where an infinity is the true result."""
    return torch.where(unless, x, clamp_finite(x, dtype))


def detach_where(x: Tensor, where: Tensor) -> Tensor:
    """x, but no derivative comes back to it, not even NaN, where `where` holds."""
    if not may_run_backward():
        return x
    if not torch.jit.is_tracing():
        return torch.where(where, detach(x), x)
    # Once TorchScript has optimised a graph, its `where` multiplies a gradient by 0 to stop it.
    x, where = torch.broadcast_tensors(x, where)
    return torch.where(where, detach(x), x.masked_fill(where, 0))


def differentiated_as(value: Tensor, formula: Callable[[], Tensor]) -> Tensor:
    """`value`, with the derivatives of another formula, which runs only if they may be needed."""
    if not may_run_backward():
        return value
    other = formula()
    return detach(value) - torch.where(is_finite(other), detach(other) - other, 0)


def sum_along(x: Tensor, dims: Sequence[int]) -> Tensor:
    """With the axes kept. To torch, no `dims` would mean all."""
    return x.sum(tuple(dims), keepdim=True) if dims else x
