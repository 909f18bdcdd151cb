"""Building blocks for shortcuts: few, vectorised CPU ops that may look at values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._engine import compat
from .._engine.call import Call
from .._engine.definition import Operands, Operator
from .._engine.dtypes import SMALLEST_NORMAL
from .._engine.shortcuts import register
from .._numerics.elementary import Series

# Up to this many elements, one slow op beats two vectorised ones.
_FEW = 1024
# Work on more elements than this is done again in backward, rather than held until then.
_WORTH_KEEPING = 4096


def number(value: float, like: Tensor) -> Tensor:
    """A constant for arithmetic with `like`. A Python number would double a small op's time."""
    return _number(value, like.dtype)


@functools.lru_cache(maxsize=1024)
def _number(value: float, dtype: torch.dtype) -> Tensor:
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")


def lowest(x: Tensor) -> float:
    """The smallest element, or NaN if there is one."""
    return (x if x.numel() == 1 else x.min()).item()


def where_positive(gate: Tensor, values: Tensor, fill: float = 0.0) -> Tensor:
    """`where(gate <= 0, fill, values)` in a tenth of the time. A NaN gate keeps its value."""
    if gate.dtype is torch.bool:
        return torch.where(gate, values, number(fill or 0.0, values))
    if gate.dtype is not values.dtype:
        gate = gate.to(torch.promote_types(gate.dtype, values.dtype))
    result = compat.zero_at_or_below(values, gate, 0)
    if fill:
        filled = torch.le(gate, 0, out=torch.empty_like(gate))
        result.add_(compat.zero_at_or_below(gate.new_full((), fill), filled, 0))
    return result


def gated(margin: Tensor, values: Tensor, fill: float = 0.0) -> Tensor:
    """`where_positive`, at the cost of one reduction if it has nothing to do."""
    return values if lowest(margin) > 0 else where_positive(margin, values, fill)


def as_weights(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as floats. A bool converts ten times faster by way of its bytes."""
    if mask.dtype is not torch.bool:
        return mask
    return (mask if mask.numel() <= _FEW else mask.view(torch.uint8)).to(dtype=dtype)


def as_gate(mask: Tensor, x: Tensor) -> Tensor:
    """A mask in the form that `where_positive` and `banned` apply fastest to x."""
    return mask if x.numel() <= _FEW else as_weights(mask, x.dtype)


def banned(gate: Tensor, x: Tensor) -> Tensor:
    """x, with -inf where a gate of 0s and 1s is shut."""
    if gate.dtype is torch.bool:
        return where_positive(gate, x, -math.inf)
    return where_positive(gate, x).sub_(gate.reciprocal().sub_(1))


def distrust_below(result: Tensor, margin: Tensor, limit: float | None = None) -> Tensor:
    """Hands the elements whose `margin` is below `limit` over to the definition.

    The default limit is the smallest normal number, so a margin that is the magnitude of an
    intermediate catches its underflow. Changes `result` in place.
    """
    limit = SMALLEST_NORMAL[margin.dtype] if limit is None else limit
    if not lowest(margin) >= limit:
        result.masked_fill_(margin < limit, math.nan)
    return result


def wide_exp_(wide: Tensor) -> Tensor:
    """`exp_` of float64s that only need float32's digits. torch's `exp2` is the faster."""
    return wide.mul_(number(math.log2(math.e), wide)).exp2_()


def is_within(x: Tensor, low: float, high: float) -> bool:
    """Whether every element lies from `low` to `high`. NaN doesn't."""
    least, most = (x, x) if x.numel() == 1 else x.aminmax()
    return least.item() >= low and most.item() <= high


def distrust_underflow(result: Tensor, factor: Tensor, margin: int = 1) -> Tensor:
    """NaN where `result` has lost digits, unless a `factor` of 0 makes it exact. In place."""
    size, limit = result.abs(), SMALLEST_NORMAL[result.dtype] * margin
    if lowest(size) >= limit:
        return result
    return distrust_below(result, size.sub_(factor.sign().abs_().sub_(1)), limit)


def distrust_beyond(result: Tensor, x: Tensor, limit: float) -> Tensor:
    """NaN where x is larger in size than `limit`. In place."""
    if is_within(x, -limit, limit):
        return result
    return result.masked_fill_(x.abs() > limit, math.nan)


def distrust_with(result: Tensor, witness: Tensor) -> Tensor:
    """NaN where `witness` is not finite, by adding 0 times it. In place.

    That keeps a NaN which an op would drop, and shows a divisor that overflowed, whose quotient
    would be a finite and wrong 0.
    """
    return result.add_(witness, alpha=0)


def or_nan(x: Tensor) -> Tensor:
    """x with NaN for its infinities. In place."""
    return distrust_with(x, x)


def quotient(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`, and NaN where that underflows before a gradient meets it."""
    return distrust_underflow(a / b, a)


def horner(series: Series, x: Tensor) -> Tensor:
    """`series(x)` in half the calls."""
    *lower, second, last = series.terms[x.dtype]
    result = torch.addcmul(number(second, x), x, number(last, x))
    for coefficient in reversed(lower):
        torch.addcmul(number(coefficient, x), result, x, out=result)
    return result


def if_small(x: Tensor, shared: Operands) -> Operands:
    """For a value's `shared`, of which x is as large as any."""
    return shared if x.numel() <= _WORTH_KEEPING else ()


def unary(
    definitions: Any,
    value: Callable[..., Any] | None = None,
    gradient: Callable[..., Tensor | None] | None = None,
    **settings: Any,
) -> None:
    """Registers `value(x)` and `gradient(grad, x)`, for operators that need nothing else."""
    if value:
        settings["value"] = lambda op, call, x: value(x)
    if gradient:
        settings["gradient"] = lambda op, call, wrt, grad, x: gradient(grad, x)
    register(definitions, **settings)


def in_float32(op: Operator, call: Call) -> bool:
    """A `when` for the plain formulas that borrow their digits and range from float64."""
    return call.compute_dtype is torch.float32
