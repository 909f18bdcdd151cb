"""A product that leaves the range only if its result does."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .._engine.arithmetic import any_of, is_finite, saturate
from .._engine.compat import detach
from .._engine.dtypes import LARGEST, SMALLEST, SMALLEST_NORMAL, cast, has_headroom, widen


def product(*factors: Tensor, over: Sequence[Tensor] = ()) -> Tensor:
    """The product of up to seven factors and divisors, with no overflow or underflow on the way.

    The result may be wider than they are. A chain such as `grad / x / x` needs none of this:
    it moves one way, so it leaves the range only if its result does.
    """
    if any(has_headroom(x) for x in (*factors, *over)):
        return wide_product(*factors, over=over)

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


def wide_product(*factors: Tensor, over: Sequence[Tensor] = ()) -> Tensor:
    """`product` where the widest float has the room for it."""
    numerator = functools.reduce(operator.mul, map(widen, factors))
    return numerator / functools.reduce(operator.mul, map(widen, over)) if over else numerator


def held_in_range(
    grad: Tensor, *factors: Tensor, over: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor]:
    """`product(grad, ...)` as a normal number of grad's dtype, and a constant that it lacks.

    A formula that is linear in `grad` takes the first, and its result is multiplied by the second.
    """
    dtype, fixed = grad.dtype, [detach(x) for x in (grad, *factors)]
    low, high = SMALLEST_NORMAL[dtype] * 4, LARGEST[dtype] / 4
    divisors = [detach(x) for x in over]
    if has_headroom(grad):
        size = product(*fixed, over=divisors).abs()
        below, above = cast(size * (1 / low), dtype), cast(size * (1 / high), dtype)
    else:
        below, above = (
            product(*fixed, over=(*divisors, grad.new_full((), end))).abs() for end in (low, high)
        )
    lacking = below.clamp(SMALLEST[dtype], 1) * above.clamp(1, LARGEST[dtype])
    is_exact = any_of((x == 0) | ~is_finite(x) for x in fixed)
    lacking = torch.where(is_exact, 1, lacking)
    held = product(grad, *factors, over=(*over, lacking))
    return cast(saturate(held, ~is_finite(grad), dtype), dtype), lacking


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
