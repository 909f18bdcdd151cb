"""Building blocks for shortcuts: few, vectorised CPU ops that may read values.

A gate is a mask in the form that is fastest to apply: floats, which keep an element where they are
positive, or bools for a small tensor.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._engine import Call, Operator, Tensors, compat
from .._engine.backends.shortcuts import register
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
    """A mask in the form that `where_positive` and `mask_logits` apply fastest to x."""
    return mask if x.numel() <= _FEW else as_weights(mask, x.dtype)


def mask_logits(gate: Tensor, x: Tensor) -> Tensor:
    """x, with -inf where a gate of 0s and 1s is 0."""
    if gate.dtype is torch.bool:
        return where_positive(gate, x, -math.inf)
    return where_positive(gate, x).sub_(gate.reciprocal().sub_(1))


def rough_exp(x: Tensor, out: Tensor | None = None) -> Tensor:
    """`exp` for a result with fewer digits than x. torch's `exp2` is up to three times as fast."""
    return torch.mul(x, number(math.log2(math.e), x), out=out).exp2_()


def is_within(x: Tensor, low: float, high: float) -> bool:
    """Whether every element lies from `low` to `high`. NaN doesn't."""
    least, most = (x, x) if x.numel() == 1 else x.aminmax()
    return least.item() >= low and most.item() <= high


def horner(series: Series, x: Tensor) -> Tensor:
    """`series(x)` in half the calls."""
    *lower, second, last = series.terms[x.dtype]
    result = torch.addcmul(number(second, x), x, number(last, x))
    for coefficient in reversed(lower):
        torch.addcmul(number(coefficient, x), result, x, out=result)
    return result


def if_small(x: Tensor, shared: Tensors) -> Tensors:
    """`shared` if it is small enough to keep for backward. x is its largest tensor."""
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
