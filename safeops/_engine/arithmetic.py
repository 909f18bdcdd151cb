"""Building blocks for formulas: right on every path, and differentiable to any order."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .compat import detach
from .dtypes import LARGEST, has_headroom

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


def freeze(x: Tensor, where: Tensor) -> Tensor:
    """x, but no derivative comes back to it, not even NaN, where `where` holds."""
    return torch.where(where, detach(x), x) if torch.is_grad_enabled() else x


def sum_along(x: Tensor, dims: Sequence[int]) -> Tensor:
    """With the axes kept. To torch, no `dims` would mean all."""
    return x.sum(tuple(dims), keepdim=True) if dims else x


def divided_sum(add_up: Callable[[float], Tensor], divisor: Tensor | None, like: Tensor) -> Tensor:
    """`add_up(1) / divisor`, infinite only if a term is.

    `add_up(scale)` sums terms times `scale` in the widest float. Where that is no wider than
    `like`, a sum that overflows is taken again at a smaller scale.
    """
    total = add_up(1.0)
    result = total if divisor is None else total / divisor
    if has_headroom(like):
        return result
    small = add_up(SUM_SCALE)
    rescaled = (small if divisor is None else small / divisor) / SUM_SCALE
    return torch.where(is_finite(total), result, saturate(rescaled, unless=is_infinite(small)))
