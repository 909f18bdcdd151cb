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
from .._losses.cross_entropy import CrossEntropy, SmoothedCrossEntropy, SoftmaxFocalLoss
from .._losses.tokens import TokenLogProbs
from .masses import Masses
from .tools import if_small, lowest, or_nan, where_positive


class Picked(NamedTuple):
    """For each row: the mass of the target and that of the others, in the widest float."""

    #: The call along the classes.
    call: Call
    target: Tensor
    share: Tensor
    peak: Tensor
    hit: Tensor
    others: Tensor
    #: All masses, if they are few.
    masses: Tensor | None

    def surprise(self) -> Tensor:
        # A subnormal mass has lost digits.
        hit = compat.zero_at_or_below(self.hit, self.hit, SMALLEST_NORMAL[self.peak.dtype])
        return (self.others / hit).log1p_()

    def miss(self) -> Tensor:
        return self.others / (self.others + self.hit)

    def gradient(self, x: Tensor, slope: Tensor, floor: float, at_target: Tensor) -> Tensor:
        """`slope * (p - floor)`, and `slope * at_target` for the target."""
        masses = (
            Masses(self.call, x, None, self.peak).masses if self.masses is None else self.masses
        )
        total = or_nan(self.others + self.hit)
        narrow = cast(slope / total, x.dtype)
        if not ((narrow.abs() < SMALLEST_NORMAL[x.dtype]) & (slope != 0)).any():
            result = masses.mul_(narrow)
        else:
            result = masses.div_(or_nan(total.to(x.dtype, copy=True))).mul_(cast(slope, x.dtype))
        if floor:
            result.sub_(cast(slope * floor, x.dtype))
        return result.scatter_(self.call.dims[0], self.target, cast(at_target.mul_(slope), x.dtype))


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
    is_mixed = isinstance(op, SmoothedCrossEntropy) and batch.class_weights is not None
    if is_mixed or not (dims := batch.class_dims()):
        return None
    target, share = _shares(op, batch, dims[0])
    if isinstance(op, TokenLogProbs):
        share.neg_()
    softmax = Masses(along := call._replace(dims=dims), batch.logits, None)
    masses = softmax.masses
    hit = masses.gather(dims[0], target)
    others = masses.scatter_(dims[0], target, 0).sum(dims, keepdim=True)
    few = masses if if_small(masses, (masses,)) else None
    return (Picked(along, target, share, softmax.peak, widen(hit), widen(others), few),)


def _value(op: ClassLoss, call: Call, x: Tensor, *rest: Any) -> Found:
    if (shared := _pick(op, call, x, *rest)) is None:
        return None
    (rows,) = shared
    loss = rows.surprise()
    if isinstance(op, SoftmaxFocalLoss):
        loss.mul_(rows.miss().pow_(op.gamma))
    elif isinstance(op, SmoothedCrossEntropy):
        loss.add_(_lead_over_the_mean(rows, x, loss, op.label_smoothing or 0.0))
    terms = where_positive(rows.share.abs(), loss.mul_(rows.share))
    return terms.sum(call.dims, keepdim=True), shared


def _lead_over_the_mean(rows: Picked, x: Tensor, surprise: Tensor, smoothing: float) -> Tensor:
    """What smoothing adds: its share of how far the target's logit is above the mean."""
    dim = rows.call.dims[0]
    chosen = widen(x.gather(dim, rows.target))
    lead = (chosen - widen(x.sum(dim, keepdim=True)) / x.shape[dim]) * smoothing
    # A sum of logits is off by a rounding of their size, which is too much if they share an offset.
    if ((surprise + lead < rows.peak.abs() * smoothing * 0.5) & (rows.share != 0)).any():
        mean = widen((x - rows.peak).sum(dim, keepdim=True)) / x.shape[dim]
        return (chosen - rows.peak - mean) * smoothing
    return lead


def _gradient(op: ClassLoss, call: Call, wrt: int, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    rows: Picked = rest[-1]
    slope, miss = rows.share * grad, rows.miss()
    if isinstance(op, SoftmaxFocalLoss):
        slope.mul_(op.focus(miss, rows.surprise())[1])
    if not (smoothing := getattr(op, "label_smoothing", None)):
        return rows.gradient(x, slope, 0, miss.neg_())
    floor = smoothing / rows.call.size(x)
    return rows.gradient(x, slope, floor, smoothing - floor - miss)


register(
    (CrossEntropy, SoftmaxFocalLoss, SmoothedCrossEntropy, TokenLogProbs), _value, _gradient, _pick
)
