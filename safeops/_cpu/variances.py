"""Shortcuts for variances: the corrected two-pass algorithm, in the input's own dtype."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._engine import LARGEST, SMALLEST_NORMAL, Call
from .._engine.backends.shortcuts import Found, Shortcut, register
from .._ops import variances
from .guards import inf_to_nan, nan_unless_finite
from .rows import QuickRows, quick_rows
from .tools import as_weights, if_small, is_within, lowest, number, where_positive


class Variance:
    """`variance` is NaN for a row that needs the definition, and `values` may be overwritten."""

    def __init__(self, rows: QuickRows, x: Tensor, correction: float) -> None:
        self.rows = rows
        self.kept = None if rows.mask is None else as_weights(rows.mask, x.dtype)
        self.count = rows.size(x)
        self.divisor = self.count - number(correction, x)
        self._all_defined = lowest(self.divisor) > 0
        if not self._all_defined:
            self.count = self.count.clamp_min(1)
        values = self.keep(x - rows.broadcast(rows.total(self.keep(x)).div_(self.count)))
        error = rows.total(values).div_(self.count)
        if self.kept is None:
            self.values = values.sub_(rows.broadcast(error))
        else:
            self.values = values.addcmul_(self.kept, rows.broadcast(error), value=-1)
        self.variance = variance = rows.total(values * values).div_(self.divisor)
        # Too small if its squares underflowed, or if it is only the mean's rounding error.
        margin = torch.addcmul(variance, error, error, value=-1)
        least = math.sqrt(SMALLEST_NORMAL[x.dtype])
        if not is_within(margin, least, LARGEST[x.dtype]):
            inf_to_nan(variance).masked_fill_(margin < least, math.nan)

    def keep(self, values: Tensor) -> Tensor:
        return values if self.kept is None else where_positive(self.kept, values)

    def where_defined(self, statistic: Tensor, fill: float = 0.0) -> Tensor:
        return statistic if self._all_defined else where_positive(self.divisor, statistic, fill)

    def times(self, slope: Tensor, grad: Tensor) -> Tensor:
        """The deviations times a slope and a gradient per row, in place."""
        expand = self.rows.broadcast
        return self.values.mul_(expand(self.where_defined(slope))).mul_(expand(grad))


def _variance(
    op: variances.VarianceOperator, call: Call, x: Tensor, mask: Any
) -> tuple[Variance] | None:
    if mask is not None and mask.is_floating_point():
        return None
    return (Variance(quick_rows(call, mask), x, op.correction),)


def _shortcut(value: Callable[..., Tensor], gradient: Callable[..., Tensor]) -> Shortcut:
    """From `value(op, stats)`, which leaves `stats` unchanged, and `gradient(stats, grad)`."""

    def value_and_shared(op: variances.VarianceOperator, call: Call, x: Tensor, mask: Any) -> Found:
        shared = _variance(op, call, x, mask)
        return None if shared is None else (value(op, *shared), if_small(x, shared))

    return Shortcut(
        value_and_shared, lambda op, call, wrt, grad, *rest: gradient(rest[2], grad), _variance
    )


def _var_gradient(stats: Variance, grad: Tensor) -> Tensor:
    two = nan_unless_finite(torch.full_like(stats.variance, 2), stats.variance)
    return stats.times(two / stats.divisor, grad)


def _standardize_gradient(stats: Variance, grad: Tensor) -> Tensor:
    inverse, total = stats.where_defined(stats.variance.rsqrt_()), stats.rows.total
    grad, scores = stats.keep(grad), stats.values.mul_(inverse)
    through_mean = total(grad).div_(stats.count)
    through_std = stats.where_defined(total(grad * scores).div_(stats.divisor))
    return stats.keep(scores.mul_(-through_std).sub_(through_mean).add_(grad).mul_(inverse))


_VAR = _shortcut(lambda op, s: s.where_defined(s.variance.clone(), op.fill), _var_gradient)
STD = _shortcut(
    lambda op, s: s.where_defined(s.variance.sqrt(), op.fill),
    lambda s, grad: s.times(s.variance.rsqrt_().div_(s.divisor), grad),
)
_STANDARDIZE = _shortcut(
    lambda op, s: s.values * s.where_defined(s.variance.rsqrt()), _standardize_gradient
)
register((variances.MaskedVar, variances.SafeVar), *_VAR)
register((variances.MaskedStd, variances.SafeStd), *STD)
register(
    variances.MaskedStandardize, *_STANDARDIZE._replace(when=lambda op, call: op.min_std is None)
)
