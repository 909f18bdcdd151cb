"""Shortcuts for the losses on one target class for each row of logits."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine import compat
from .._engine.call import Call
from .._engine.dtypes import SMALLEST_NORMAL, cast, widen
from .._engine.shortcuts import Found, register
from .._losses.classification import Batch, ClassLoss
from .._losses.cross_entropy import CrossEntropy, SoftmaxFocalLoss
from .masses import Masses
from .tools import if_small, lowest, or_nan, where_positive


class Picked(NamedTuple):
    """The rows' masses, less that of the target. All else is per row, and wide."""

    dim: int
    target: Tensor
    share: Tensor
    masses: Tensor
    hit: Tensor
    others: Tensor

    def surprise(self) -> Tensor:
        # A subnormal mass has lost digits.
        hit = compat.zero_at_or_below(self.hit, self.hit, SMALLEST_NORMAL[self.masses.dtype])
        return (self.others / hit).log1p_()

    def miss(self) -> Tensor:
        return self.others / (self.others + self.hit)


def _shares(op: ClassLoss, batch: Batch, dim: int) -> tuple[Tensor, Tensor]:
    """The targets, with class 0 in rows that don't count, and the rows' shares."""
    call, target, weights = batch.call, batch.target, batch.class_weights
    is_uniform = batch.mask is None and weights is None and call.whole is None
    if is_uniform and lowest(target) > op.ignore_index:
        count = call.size(target) if op.mean else 1
        return target, torch.full_like(target, 1 / count, dtype=torch.float64)
    share = widen(target != op.ignore_index)
    if batch.mask is not None:
        share.mul_(batch.mask)
    target = target * (share != 0)
    if weights is not None:
        share.mul_(weights.expand_as(batch.logits).gather(dim, target))
    if op.mean:
        total = share.sum(call.dims, keepdim=True) if call.whole is None else call.whole.clone()
        share.div_(or_nan(total))
    return target, share


def _pick(op: ClassLoss, call: Call, *operands: Any) -> tuple[Picked] | None:
    batch = op.batch(call, operands)
    if not (dims := batch.class_dims()):
        return None
    target, share = _shares(op, batch, dims[0])
    masses = Masses(call._replace(dims=dims), batch.logits, None).masses
    hit = masses.gather(dims[0], target)
    others = masses.scatter_(dims[0], target, 0).sum(dims, keepdim=True)
    return (Picked(dims[0], target, share, masses, widen(hit), widen(others)),)


def _value(op: CrossEntropy, call: Call, *operands: Any) -> Found:
    if (shared := _pick(op, call, *operands)) is None:
        return None
    (rows,) = shared
    loss = rows.surprise()
    if isinstance(op, SoftmaxFocalLoss):
        loss.mul_(rows.miss().pow_(op.gamma))
    terms = where_positive(rows.share.abs(), loss.mul_(rows.share))
    return terms.sum(call.dims, keepdim=True), if_small(rows.masses, shared)


def _gradient(op: CrossEntropy, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    rows: Picked = operands[-1]
    slope = rows.share
    if isinstance(op, SoftmaxFocalLoss):
        slope = op.focus(rows.miss(), rows.surprise())[1].mul_(slope)
    total, slope = or_nan(rows.others + rows.hit), slope.mul_(grad)
    result = rows.masses.div_(cast(total, grad.dtype))
    at_target = cast(rows.others.div_(total).mul_(slope).neg_(), grad.dtype)
    return result.mul_(cast(slope, grad.dtype)).scatter_(rows.dim, rows.target, at_target)


register((CrossEntropy, SoftmaxFocalLoss), _value, _gradient, _pick)
