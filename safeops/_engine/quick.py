"""Building blocks for shortcuts: few, vectorised CPU ops that may look at values."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from . import compat
from .dtypes import SMALLEST_NORMAL


def where_positive(gate: Tensor, values: Tensor, fill: float = 0.0) -> Tensor:
    """`where(gate <= 0, fill, values)` in a tenth of the time. A NaN gate keeps its value."""
    if gate.dtype is not values.dtype:
        gate = gate.to(torch.promote_types(gate.dtype, values.dtype))
    result = compat.zero_at_or_below(values, gate, 0)
    if fill:
        filled = torch.le(gate, 0, out=torch.empty_like(gate))
        result.add_(compat.zero_at_or_below(gate.new_full((), fill), filled, 0))
    return result


def as_weights(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as floats. A bool converts ten times faster by way of its bytes."""
    return mask.view(torch.uint8).to(dtype=dtype) if mask.dtype is torch.bool else mask


def distrust_below(result: Tensor, margin: Tensor, limit: float | None = None) -> Tensor:
    """Hands the elements whose `margin` is below `limit` over to the careful formula.

    The default limit is the smallest normal number, so a margin that is the magnitude of an
    intermediate catches its underflow. Changes `result` in place.
    """
    limit = SMALLEST_NORMAL[margin.dtype] if limit is None else limit
    if not margin.min().item() >= limit:
        result.masked_fill_(margin < limit, math.nan)
    return result
