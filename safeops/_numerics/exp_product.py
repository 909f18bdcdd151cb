"""Products with an exponential that may lie far outside the range where the result does not."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .._engine.arithmetic import is_infinite
from .._engine.compat import detach
from .._engine.dtypes import LARGEST, has_headroom, widen
from .elementary import LOG_2_HEAD, LOG_2_TAIL
from .product import product

# Three factors can't bring back an exponential beyond this power of the largest number.
_REACH = 4.7
_POWERS = 5


def _within_reach(x: Tensor, like: Tensor) -> Tensor:
    limit = _REACH * math.log(LARGEST[like.dtype])
    return x.clamp(-limit, limit)


def times_exp(x: Tensor, *factors: Tensor, over: Sequence[Tensor] = (), like: Tensor) -> Tensor:
    """`product` with `exp(x)` for a further factor, which is never quite 0 or inf.

    `like` has the dtype of the call's formulas; the others may be wider.
    """
    x = _within_reach(x, like)
    if has_headroom(like):
        result = functools.reduce(operator.mul, map(widen, factors), widen(x).exp())
        return result / functools.reduce(operator.mul, map(widen, over)) if over else result
    far = x.abs() > math.log(LARGEST[x.dtype]) - 2
    steps = torch.where(far, (detach(x) / (_POWERS * math.log(2))).round(), 0)
    reduced = x - steps * (_POWERS * LOG_2_HEAD) - steps * (_POWERS * LOG_2_TAIL)
    return product(reduced.exp(), *factors, *[steps.exp2()] * _POWERS, over=over)


def times_exp_sum(factor: Tensor, x: Tensor, scale: Tensor, rest: Tensor, like: Tensor) -> Tensor:
    """`factor * (scale * exp(x) + rest)`, in which no two overflows meet. `rest` is finite."""
    if has_headroom(like):
        return factor * (scale * widen(_within_reach(x, like)).exp() + rest)
    rising = x > 0
    half = (torch.where(rising, x, 0) * -0.5).exp()
    first = times_exp(x, factor, torch.where(rising, scale + rest * half * half, scale), like=like)
    second = factor * torch.where(rising, 0, rest)
    return torch.where(is_infinite(second), second, first + second)
