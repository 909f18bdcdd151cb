"""Shortcuts for variances: the corrected two-pass algorithm, in the input's own dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._engine.call import Call
from .._engine.dtypes import LARGEST, SMALLEST_NORMAL
from .._engine.shortcuts import Found, Shortcut, register
from .._ops.variances import (
    MaskedStandardize,
    MaskedStd,
    MaskedVar,
    SafeStd,
    SafeVar,
    SpreadOperator,
)
from .rows import QuickRows, quick_rows
from .tools import (
    as_weights,
    distrust_with,
    if_small,
    is_within,
    lowest,
    number,
    or_nan,
    where_positive,
)


class Spread:
    """`variance` is NaN for a row that needs the definition, and `values` is the caller's."""

    def __init__(self, rows: QuickRows, x: Tensor, correction: float) -> None:
        self.rows = rows
        self.kept = None if rows.mask is None else as_weights(rows.mask, x.dtype)
        self.count = rows.size(x)
        self.divisor = self.count - number(correction, x)
        self._all_defined = lowest(self.divisor) > 0
        if not self._all_defined:
            self.count = self.count.clamp_min(1)
        values = self.keep(x - rows.spread(rows.total(self.keep(x)).div_(self.count)))
        error = rows.total(values).div_(self.count)
        if self.kept is None:
            self.values = values.sub_(rows.spread(error))
        else:
            self.values = values.addcmul_(self.kept, rows.spread(error), value=-1)
        self.variance = variance = rows.total(values * values).div_(self.divisor)
        # Too small if its squares underflowed, or if it is only the mean's rounding error.
        margin = torch.addcmul(variance, error, error, value=-1)
        least = math.sqrt(SMALLEST_NORMAL[x.dtype])
        if not is_within(margin, least, LARGEST[x.dtype]):
            or_nan(variance).masked_fill_(margin < least, math.nan)

    def keep(self, values: Tensor) -> Tensor:
        return values if self.kept is None else where_positive(self.kept, values)

    def where_defined(self, statistic: Tensor, fill: float = 0.0) -> Tensor:
        return statistic if self._all_defined else where_positive(self.divisor, statistic, fill)

    def times(self, slope: Tensor, grad: Tensor) -> Tensor:
        """The deviations times a slope and a gradient per row, in place."""
        spread = self.rows.spread
        return self.values.mul_(spread(self.where_defined(slope))).mul_(spread(grad))


def _spread(op: SpreadOperator, call: Call, x: Tensor, mask: Any) -> tuple[Spread] | None:
    if mask is not None and mask.is_floating_point():
        return None
    return (Spread(quick_rows(call, mask), x, op.correction),)


def _shortcut(value: Callable[..., Tensor], gradient: Callable[..., Tensor]) -> Shortcut:
    """From `value(op, spread)`, which leaves the spread as it is, and `gradient(spread, grad)`."""

    def whole_value(op: SpreadOperator, call: Call, x: Tensor, mask: Any) -> Found:
        shared = _spread(op, call, x, mask)
        return None if shared is None else (value(op, *shared), if_small(x, shared))

    return Shortcut(
        whole_value, lambda op, call, wrt, grad, *rest: gradient(rest[2], grad), _spread
    )


def _standardize_gradient(spread: Spread, grad: Tensor) -> Tensor:
    inverse, total = spread.where_defined(spread.variance.rsqrt_()), spread.rows.total
    grad, scores = spread.keep(grad), spread.values.mul_(inverse)
    through_mean = total(grad).div_(spread.count)
    through_std = spread.where_defined(total(grad * scores).div_(spread.divisor))
    return spread.keep(scores.mul_(-through_std).sub_(through_mean).add_(grad).mul_(inverse))


_VAR = _shortcut(
    lambda op, s: s.where_defined(s.variance.clone(), op.fill),
    lambda s, g: s.times(distrust_with(torch.full_like(s.variance, 2), s.variance) / s.divisor, g),
)
STD = _shortcut(
    lambda op, s: s.where_defined(s.variance.sqrt(), op.fill),
    lambda s, grad: s.times(s.variance.rsqrt_().div_(s.divisor), grad),
)
_STANDARDIZE = _shortcut(
    lambda op, s: s.values * s.where_defined(s.variance.rsqrt()), _standardize_gradient
)
register((MaskedVar, SafeVar), *_VAR)
register((MaskedStd, SafeStd), *STD)
register(MaskedStandardize, *_STANDARDIZE._replace(when=lambda op, call: op.min_std is None))
