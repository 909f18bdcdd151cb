"""Building blocks for formulas: right on every path, and differentiable to any order."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .compat import detach, is_differentiated
from .dtypes import LARGEST, SMALLEST_NORMAL, has_headroom, widen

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


def branch(
    condition: Tensor,
    if_true: Callable[..., Tensor],
    if_false: Callable[..., Tensor],
    *operands: Tensor,
) -> Tensor:
    """`where` over two formulas, of which the unchosen adds nothing to any derivative."""
    if not torch.is_grad_enabled():
        return torch.where(condition, if_true(*operands), if_false(*operands))
    chosen = if_true(*(freeze(x, ~condition) for x in operands))
    return torch.where(condition, chosen, if_false(*(freeze(x, condition) for x in operands)))


def magnitude(x: Tensor) -> Tensor:
    """`abs` with slope 1 at 0, so that a smooth even function of it keeps its derivatives."""
    return torch.where(x < 0, -x, x) if is_differentiated() else x.abs()


def product(*factors: Tensor, over: Sequence[Tensor] = ()) -> Tensor:
    """The product of up to seven factors and divisors, with no overflow or underflow on the way.

    The result may be wider than they are. A chain such as `grad / x / x` needs none of this:
    it moves one way, so it leaves the range only if its result does.
    """
    if any(has_headroom(x) for x in (*factors, *over)):
        numerator = functools.reduce(operator.mul, map(widen, factors))
        return numerator / functools.reduce(operator.mul, map(widen, over)) if over else numerator

    result, exponent = _split(factors[0])
    for factor in factors[1:]:
        fraction, shift = _split(factor)
        result, exponent = result * fraction, exponent + shift
    for divisor in over:
        fraction, shift = _split(divisor)
        result, exponent = result / fraction, exponent - shift
    limit = math.frexp(LARGEST[result.dtype])[1] - 24
    scale = exponent.clamp(-limit, limit).exp2()
    return result * scale * scale


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    """(f, e) with x = f * 4**e exactly, and f between 1/4 and 4 unless x is 0 or not finite."""
    if x.dtype is torch.float32 and not x.is_mps:
        # Only a GPU kernel gets here, where a logarithm costs ten times as much as its bits.
        subnormal = x.abs() < SMALLEST_NORMAL[x.dtype]
        x = torch.where(subnormal, x * 4.0**12, x)
        bits = (x.view(torch.int32) >> 24) & 127
        whole = torch.where(is_finite(x) & (x != 0), bits - 63, 0)
        scale = ((127 - whole) << 23).view(torch.float32)
        return x * scale * scale, torch.where(subnormal, whole - 12, whole).float()
    exponent = (detach(x).abs().log2() / 2).trunc()
    exponent = torch.where(is_finite(exponent), exponent, 0)
    scale = (-exponent).exp2()
    return x * scale * scale, exponent
