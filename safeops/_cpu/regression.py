"""Shortcuts for the losses on a difference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._engine import SMALLEST_NORMAL, Call, Operator, Tensors
from .._engine.arithmetic import expand_to, sum_along
from .._engine.backends.shortcuts import Found, register
from .._losses.regression import HuberLoss, L1Loss, LogcoshLoss, MseLoss
from .._losses.rmse import RmseLoss
from .._losses.sqrt_diff import SqrtDiffLoss
from .guards import nan_unless_finite
from .terms import Terms
from .tools import as_weights, if_small, lowest, number, where_positive
from .vectors import share_of, squares, zero_if_infinite

# From here on the slope of logcosh is 1 in any float type.
_STRAIGHT_FROM = 20


def _on_gap(definition: type, term: Callable[..., Tensor], slope: Callable[..., Tensor]) -> None:
    """Both take the operator and a difference, which they may overwrite."""
    Terms(
        lambda op, x, y: term(op, x - y),
        lambda op, wrt, grad, x, y: slope(op, y - x if wrt else x - y).mul_(grad),
    ).register(definition, antisymmetric=True)


def _huber(op: HuberLoss, gap: Tensor) -> Tensor:
    capped = gap.clamp(-op.delta, op.delta)
    return gap.sub_(capped, alpha=0.5).mul_(capped)


def _logcosh(op: Operator, gap: Tensor) -> Tensor:
    size = gap.abs_()
    curved = size.clamp_max(_STRAIGHT_FROM)
    straight, grown = size.sub_(curved), curved.expm1_()
    # cosh(d) - 1, free of cancellation.
    excess = grown.div(grown + number(1, gap)).mul_(grown).mul_(number(0.5, gap))
    return excess.log1p_().add_(straight)


_on_gap(MseLoss, lambda op, gap: gap.mul_(gap), lambda op, gap: gap.add_(gap))
_on_gap(L1Loss, lambda op, gap: gap.abs_(), lambda op, gap: nan_unless_finite(gap.sign(), gap))
_on_gap(HuberLoss, _huber, lambda op, gap: gap.clamp_(-op.delta, op.delta))
_on_gap(LogcoshLoss, _logcosh, lambda op, gap: gap.tanh_())


def _errors(op: Operator, call: Call, x: Tensor, y: Tensor, mask: Any) -> Tensors | None:
    """The differences that count, their squares' sum and their number."""
    if mask is None:
        gap, count = x - y, number(call.size(x), x)
    elif mask.is_floating_point():
        return None
    else:
        keep = expand_to(as_weights(mask, x.dtype), x)
        gap, count = where_positive(keep, x - y), sum_along(keep, call.dims).clamp_min(1)
    return gap, squares(call, gap), count


def _rmse(op: Operator, call: Call, *operands: Any) -> Found:
    if (shared := _errors(op, call, *operands)) is None:
        return None
    gap, total, count = shared
    return zero_if_infinite(total).div_(count).sqrt_(), if_small(gap, shared)


def _rmse_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
    gap, total, count = operands[-3:]
    return gap * share_of(-grad if wrt else grad, (total * count).sqrt_())


register(RmseLoss, _rmse, _rmse_gradient, _errors, antisymmetric=True)


def _roots(op: Operator, call: Call, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    """The difference of the roots, and both roots."""
    x, y = x.relu(), y.relu()
    x_root, y_root = x.sqrt(), y.sqrt()
    total = (x_root + y_root).clamp_min_(SMALLEST_NORMAL[x.dtype])
    return torch.div(x - y, total, out=total), x_root, y_root


def _sqrt_diff(op: SqrtDiffLoss, x: Tensor, y: Tensor, d: Tensor, *roots: Tensor) -> Tensor:
    square = d * d
    if op.quartic:
        square.addcmul_(square, square, value=op.quartic)
    return square.sub_(x.clamp_max(0))


def _sqrt_diff_gradient(op: SqrtDiffLoss, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
    x, y, d, *roots = operands
    pull = torch.addcmul(d, d, d * d, value=2 * op.quartic) if op.quartic else d
    slope = pull / roots[wrt]
    if wrt:
        slope, grad = where_positive(y, slope), -grad
    elif not lowest(x) > 0:
        slope = where_positive(x, slope, -1.0)
        slope = nan_unless_finite(where_positive(x.abs().add_(roots[1]), slope), y)
    if op.max_slope is not None:
        slope.clamp_(-op.max_slope, op.max_slope)
    return slope.mul_(grad)


Terms(_sqrt_diff, _sqrt_diff_gradient, _roots).register(SqrtDiffLoss)
