"""Products with an exponential that may lie far outside the range where the result does not."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._engine.arithmetic import is_infinite
from .._engine.compat import detach, is_differentiated, is_recording_graph
from .._engine.dtypes import LARGEST, cast, has_headroom, widen
from .elementary import LOG_2_HEAD, LOG_2_TAIL, split_exp
from .product import product, wide_product

# Three factors can't bring back an exponential beyond this power of the largest number.
_REACH = 4.7
_POWERS = 5


def _within_reach(x: Tensor, like: Tensor) -> Tensor:
    limit = _REACH * math.log(LARGEST[like.dtype])
    return x.clamp(-limit, limit)


def _wide_exp(x: Tensor) -> Tensor:
    """With x's own digits and the range of the widest float, whose `exp` is slow in a kernel."""
    if not (has_headroom(x) and is_recording_graph()) or is_differentiated():
        return widen(x).exp()
    far = x.abs() > math.log(LARGEST[x.dtype]) - 2
    first = torch.where(far, x * 0.125, x).exp()
    rest = widen(torch.where(far, first, 1))
    square = rest * rest
    return widen(first) * rest * square * (square * square)


def times_exp(x: Tensor, *factors: Tensor, over: Sequence[Tensor] = (), like: Tensor) -> Tensor:
    """`product` with `exp(x)` for a further factor, which is never quite 0 or inf.

    `like` has the dtype of the call's formulas; the others may be wider.
    """
    x = _within_reach(x, like)
    if has_headroom(like):
        return wide_product(_wide_exp(x), *factors, over=over)
    far = x.abs() > math.log(LARGEST[x.dtype]) - 2
    steps = torch.where(far, (detach(x) / (_POWERS * math.log(2))).round(), 0)
    reduced = x - steps * (_POWERS * LOG_2_HEAD) - steps * (_POWERS * LOG_2_TAIL)
    return product(reduced.exp(), *factors, *[steps.exp2()] * _POWERS, over=over)


def times_exp_sum(factor: Tensor, x: Tensor, scale: Tensor, rest: Tensor, like: Tensor) -> Tensor:
    """`factor * (scale * exp(x) + rest)` in like's dtype, with no two overflows that meet.

    `rest` is finite, and `scale` of moderate size.
    """
    if x.dtype is not like.dtype:
        return cast(factor * (scale * _within_reach(x, like).exp() + rest), like.dtype)
    # From there on, its product with any factor overflows.
    rising, exp = x > 0, split_exp(x.clamp_max(3 * math.log(LARGEST[x.dtype])))
    unit = torch.where(rising, exp.rest, 1)
    share = torch.where(rising, rest, 0) / (unit * unit * unit)
    first = exp.times_rest(factor * (scale * exp.first + share))
    second = factor * torch.where(rising, 0, rest)
    return torch.where(is_infinite(second), second, first + second)
