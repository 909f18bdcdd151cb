"""Shortcuts for the losses that compare probabilities element by element."""

from typing import Any

import torch
from torch import Tensor

from .._engine import SMALLEST, SMALLEST_NORMAL, Call, Operator, Tensors, cast
from .._engine.arithmetic import expand_to, sum_along
from .._engine.backends.shortcuts import Found, register
from .._losses.binary import BinaryCrossEntropyWithLogits, SigmoidFocalLoss
from .._losses.dice import DiceLoss
from .._losses.kl_div import KlDiv
from .guards import nan_below, nan_on_underflow
from .terms import Terms
from .tools import as_gate, if_small, is_within, number, where_positive
from .vectors import share_of

# Up to this power, float32 keeps the focal factor within the bound.
_MILD_GAMMA = 3


def _entropy(x: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """`positive * softplus(-x) + negative * softplus(x)`."""
    log_term = torch.nn.functional.softplus(x.copysign(number(-1, x)))
    above = x.relu()
    below = torch.sub(above, x).add_(log_term)
    return above.add_(log_term).mul_(negative).addcmul_(below, positive)


def _bce(op: Operator, x: Tensor, y: Tensor, scale: Any, pos_weight: Any) -> Tensor:
    result = _entropy(x, y if pos_weight is None else y * pos_weight, number(1, y) - y)
    if scale is None and pos_weight is None:
        return result
    # A weight would magnify what a term has lost to underflow.
    nan_below(result, x.abs().neg_().exp_())
    return result if scale is None else result.mul_(scale)


def _bce_gradient(op: Operator, wrt: int, grad: Tensor, *inputs: Any) -> Tensor | None:
    x, y, scale, pos_weight = inputs
    if scale is not None and (wrt or pos_weight is not None):
        # A slope above 1 would bring a product that has underflowed back into range.
        grad = nan_on_underflow(grad * scale, grad.sign() * scale)
    elif scale is not None:
        grad = grad * scale
    if wrt == 1:
        return (x * grad).neg_() if pos_weight is None else None
    yes, no = x.sigmoid(), x.neg().sigmoid_()
    positive = y if pos_weight is None else y * pos_weight
    slope = (yes * (number(1, y) - y)).addcmul_(no, positive, value=-1)
    return nan_below(slope.mul_(grad), yes.mul_(no))


def _focal_parts(op: SigmoidFocalLoss, call: Call, x: Tensor, y: Tensor) -> Tensors:
    """Both probabilities, both targets, the entropy, the error, its power, and the balance."""
    if op.gamma > _MILD_GAMMA:
        x, y = x.double(), y.double()
    positive = y.clamp(0, 1)
    negative, yes, no = number(1, y) - positive, x.sigmoid(), x.neg().sigmoid_()
    error = (yes * negative).addcmul_(no, positive)
    entropy, balance = _entropy(x, positive, negative), None
    if op.alpha is not None:
        balance = (positive * number(op.alpha, y)).add_(negative, alpha=1 - op.alpha)
    return yes, no, positive, negative, entropy, error, error.pow(op.gamma), balance


def _focal(op: Operator, x: Tensor, y: Tensor, *parts: Any) -> Tensor:
    *_, entropy, _, focus, balance = parts
    return cast(entropy * focus if balance is None else (focus * balance).mul_(entropy), x.dtype)


def _focal_gradient(op: SigmoidFocalLoss, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    x, y, yes, no, positive, negative, entropy, error, focus, balance = operands
    spread, ratio = yes * no, entropy / error
    if wrt == 0:
        slope = (yes * negative).addcmul_(no, positive, value=-1)
        slope.addcmul_(ratio.mul_(spread), negative - positive, value=op.gamma)
    else:
        slope = ratio.mul_((x * number(0.5, x)).tanh_()).mul_(number(-op.gamma, ratio)).sub_(x)
    if op.alpha is not None:
        slope.mul_(balance)
        if wrt == 1:
            slope.add_(entropy, alpha=2 * op.alpha - 1)
    if wrt == 1 and not torch.equal(positive, y):
        slope = where_positive(1 - (positive - y).abs_().sign_(), slope)
    nan_below(slope, torch.minimum(spread, focus, out=spread))
    return cast(slope.mul_(focus * grad), x.dtype)


Terms(_bce, _bce_gradient).register(BinaryCrossEntropyWithLogits, needs_memory=True)
Terms(_focal, _focal_gradient, _focal_parts).register(SigmoidFocalLoss, needs_memory=True)


def _log_ratio(x: Tensor, y: Tensor) -> Tensor:
    """In the widest float, for a target of probabilities."""
    return expand_to(y, x).clamp_min(SMALLEST[y.dtype]).double().log_().sub_(x)


def _times_target(op: KlDiv, y: Tensor, factor: Tensor) -> Tensor:
    if not op.log_target:
        return factor * y.relu()
    half = (y * 0.5).exp_()
    return (factor * half).mul_(half)


def _kl_term(op: KlDiv, x: Tensor, y: Tensor) -> Tensor:
    return _times_target(op, y, y - x if op.log_target else cast(_log_ratio(x, y), x.dtype))


def _kl_term_gradient(op: KlDiv, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    if wrt == 0:
        return _times_target(op, y, -grad)
    if op.log_target:
        return None
    ratio = _log_ratio(x, y)
    return where_positive(y, cast(ratio.add_(number(1, ratio)), x.dtype).mul_(grad))


_KL = Terms(_kl_term, _kl_term_gradient)


def _per_sample(op: KlDiv, x: Tensor) -> Tensor:
    return x * number(op.sample_size, x) if op.sample_size else x


def _kl(op: KlDiv, call: Call, *operands: Any) -> Found:
    mean, shared = _KL.value(op, call, *operands)
    return _per_sample(op, mean), shared


register(
    KlDiv,
    _kl,
    lambda op, call, wrt, grad, *rest: _KL.gradient(op, call, wrt, _per_sample(op, grad), *rest),
    _KL.shared,
    needs_memory=True,
)


def _regions(op: DiceLoss, call: Call, x: Tensor, y: Tensor, *rest: Any) -> Tensors | None:
    """The probabilities that count, the gate, and the denominators; None unless all is ordinary."""
    y, (regions, mask) = expand_to(y, x), rest
    if mask is not None:
        if mask.is_floating_point():
            return None
        mask = as_gate(mask, x)
        x, y = where_positive(mask, x), where_positive(mask, y)
    if not (is_within(x, 0, 1) and is_within(y, 0, 1)):
        return None
    within = op.within(call, regions)
    size = (sum_along(x, within) + sum_along(y, within)).add_(number(op.smooth, x))
    # Products that underflow are then lost in the rounding.
    return x, y, mask, nan_below(size, size, SMALLEST_NORMAL[x.dtype] ** 0.125)


def _dice(op: DiceLoss, call: Call, *operands: Any) -> Found:
    if (shared := _regions(op, call, *operands)) is None:
        return None
    (x, y, _, size), regions, one = shared, operands[2], number(1, operands[0])
    loss = sum_along((one - y).mul_(x).addcmul_(one - x, y), op.within(call, regions)).div_(size)
    total = sum_along(loss, op.between(call, regions))
    total = (
        total.div_(number(loss.numel() // total.numel(), x)) if op.reduction == "mean" else total
    )
    return total, if_small(x, shared)


def _dice_gradient(op: DiceLoss, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    regions, _, x, y, mask, size = operands[2:]
    overlap = sum_along(x * y, op.within(call, regions))
    score = number(op.smooth, x).add(overlap, alpha=2).div_(size)
    count = number(size.numel() // grad.numel(), x)
    result = torch.sub(score, x if wrt else y, alpha=2)
    result.mul_(share_of(grad, size * count if op.reduction == "mean" else size))
    return result if mask is None else where_positive(mask, result)


register(DiceLoss, _dice, _dice_gradient, _regions)
