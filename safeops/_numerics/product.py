"""Products that leave the range only if their result does, even with an exponential among them."""

import functools
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .._engine import LARGEST, SMALLEST, SMALLEST_NORMAL, Call, cast
from .._engine.arithmetic import any_of, is_finite, is_infinite, saturate
from .._engine.compat import detach, is_differentiated, is_recording_graph
from .elementary import LOG_2_HEAD, LOG_2_TAIL, split_exp


def product(call: Call, *factors: Tensor, over: Sequence[Tensor] = ()) -> Tensor:
    """The product of up to seven factors and divisors, with no overflow or underflow on the way.

    The result may be wider than they are. A chain such as `grad / x / x` needs none of this:
    it moves one way, so it leaves the range only if its result does.
    """
    if any(x.dtype is not call.wide_dtype for x in (*factors, *over)):
        return wide_product(call, *factors, over=over)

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


def wide_product(call: Call, *factors: Tensor, over: Sequence[Tensor] = ()) -> Tensor:
    """`product` where the widest float has the range for it."""
    numerator = functools.reduce(operator.mul, map(call.widen, factors))
    return numerator / functools.reduce(operator.mul, map(call.widen, over)) if over else numerator


def split_product(
    call: Call, grad: Tensor, *factors: Tensor, over: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor]:
    """`product(grad, ...)` as a normal number of grad's dtype, times a constant second factor.

    A formula that is linear in `grad` takes the first, and its result is multiplied by the second.
    """
    dtype, fixed = grad.dtype, [detach(x) for x in (grad, *factors)]
    low, high = SMALLEST_NORMAL[dtype] * 4, LARGEST[dtype] / 4
    divisors = [detach(x) for x in over]
    if call.can_widen:
        size = product(call, *fixed, over=divisors).abs()
        below, above = cast(size * (1 / low), dtype), cast(size * (1 / high), dtype)
    else:
        ends = (*divisors, grad.new_full((), low)), (*divisors, grad.new_full((), high))
        below, above = (product(call, *fixed, over=end).abs() for end in ends)
    rest = below.clamp(SMALLEST[dtype], 1) * above.clamp(1, LARGEST[dtype])
    is_exact = any_of((x == 0) | ~is_finite(x) for x in fixed)
    rest = torch.where(is_exact, 1, rest)
    part = product(call, grad, *factors, over=(*over, rest))
    return cast(saturate(part, ~is_finite(grad), dtype), dtype), rest


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    """(f, e) with x = f * 4**e exactly, and f between 1/4 and 4 unless x is 0 or not finite."""
    if x.dtype is torch.float32 and not x.is_mps:
        # Only a GPU kernel gets here, where a logarithm costs ten times as much as a bit shift.
        subnormal = x.abs() < SMALLEST_NORMAL[x.dtype]
        x = torch.where(subnormal, x * 4.0**12, x)
        bits = (x.view(torch.int32) >> 24) & 127
        power = torch.where(is_finite(x) & (x != 0), bits - 63, 0)
        scale = ((127 - power) << 23).view(torch.float32)
        return x * scale * scale, torch.where(subnormal, power - 12, power).float()
    exponent = (detach(x).abs().log2() / 2).trunc()
    exponent = torch.where(is_finite(exponent), exponent, 0)
    scale = (-exponent).exp2()
    return x * scale * scale, exponent


# Beyond this power of the largest number, no three factors bring an exponential back in range.
_MAX_POWER = 4.7
_POWERS = 5


def _clamp_exponent(call: Call, x: Tensor) -> Tensor:
    limit = _MAX_POWER * math.log(LARGEST[call.compute_dtype])
    return x.clamp(-limit, limit)


def _wide_exp(call: Call, x: Tensor) -> Tensor:
    """With x's own digits and the range of the widest float, whose `exp` is slow in a kernel."""
    if x.dtype is call.wide_dtype or not is_recording_graph() or is_differentiated():
        return call.widen(x).exp()
    far = x.abs() > math.log(LARGEST[x.dtype]) - 2
    first = torch.where(far, x * 0.125, x).exp()
    rest = call.widen(torch.where(far, first, 1))
    square = rest * rest
    return call.widen(first) * rest * square * (square * square)


def times_exp(call: Call, x: Tensor, *factors: Tensor, over: Sequence[Tensor] = ()) -> Tensor:
    """`product` with `exp(x)` for a further factor, which is never quite 0 or inf."""
    x = _clamp_exponent(call, x)
    if call.can_widen:
        return wide_product(call, _wide_exp(call, x), *factors, over=over)
    far = x.abs() > math.log(LARGEST[x.dtype]) - 2
    steps = torch.where(far, (detach(x) / (_POWERS * math.log(2))).round(), 0)
    reduced = x - steps * (_POWERS * LOG_2_HEAD) - steps * (_POWERS * LOG_2_TAIL)
    return product(call, reduced.exp(), *factors, *[steps.exp2()] * _POWERS, over=over)


def times_exp_sum(call: Call, factor: Tensor, x: Tensor, scale: Tensor, rest: Tensor) -> Tensor:
    """`factor * (scale * exp(x) + rest)` in the compute dtype, with no two overflows that meet.

    `rest` is finite, and `scale` of moderate size.
    """
    if x.dtype is not call.compute_dtype:
        return cast(factor * (scale * _clamp_exponent(call, x).exp() + rest), call.compute_dtype)
    # From there on, its product with any factor overflows.
    rising, exp = x > 0, split_exp(x.clamp_max(3 * math.log(LARGEST[x.dtype])))
    unit = torch.where(rising, exp.rest, 1)
    share = torch.where(rising, rest, 0) / (unit * unit * unit)
    first = exp.times_rest(factor * (scale * exp.first + share))
    second = factor * torch.where(rising, 0, rest)
    return torch.where(is_infinite(second), second, first + second)
