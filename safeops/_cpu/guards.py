"""Sets to NaN what a shortcut may have got wrong, so that the definition recomputes it."""

import math

from torch import Tensor

from .._engine import SMALLEST_NORMAL
from .tools import is_within, lowest


def nan_below(result: Tensor, margin: Tensor, limit: float | None = None) -> Tensor:
    """NaN where `margin` is below `limit`.

    The default limit is the smallest normal number, so a margin that is the magnitude of an
    intermediate catches its underflow. Changes `result` in place.
    """
    limit = SMALLEST_NORMAL[margin.dtype] if limit is None else limit
    if not lowest(margin) >= limit:
        result.masked_fill_(margin < limit, math.nan)
    return result


def nan_on_underflow(result: Tensor, factor: Tensor, margin: int = 1) -> Tensor:
    """NaN where `result` has lost digits, unless a `factor` of 0 makes it exact. In place."""
    size, limit = result.abs(), SMALLEST_NORMAL[result.dtype] * margin
    if lowest(size) >= limit:
        return result
    return nan_below(result, size.sub_(factor.sign().abs_().sub_(1)), limit)


def nan_beyond(result: Tensor, x: Tensor, limit: float) -> Tensor:
    """NaN where x is larger in size than `limit`. In place."""
    if is_within(x, -limit, limit):
        return result
    return result.masked_fill_(x.abs() > limit, math.nan)


def nan_unless_finite(result: Tensor, witness: Tensor) -> Tensor:
    """NaN where `witness` is not finite, by adding 0 times it. In place.

    That keeps a NaN which an op would drop, and shows a divisor that overflowed, whose quotient
    would be a finite and wrong 0.
    """
    return result.add_(witness, alpha=0)


def inf_to_nan(x: Tensor) -> Tensor:
    """x with NaN for its infinities. In place."""
    return nan_unless_finite(x, x)


def quotient(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`, and NaN where that underflows before a gradient meets it."""
    return nan_on_underflow(a / b, a)
