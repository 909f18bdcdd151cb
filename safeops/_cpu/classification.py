"""Shortcuts for the losses on rows of logits, with a class or probabilities as the target."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine import SMALLEST_NORMAL, Call, cast, compat
from .._engine.backends.shortcuts import Found, register
from .._losses import cross_entropy as losses
from .._losses.tokens import TokenLogProbs
from .guards import inf_to_nan, nan_on_underflow, nan_unless_finite
from .rows import Masses
from .tools import if_small, lowest, rough_exp, where_positive


def _masses(call: Call, logits: Tensor, peak: Tensor | None = None) -> Masses:
    return Masses(call, logits, None, peak, rough_exp if call.dtype.itemsize == 2 else torch.exp)


class Picked(NamedTuple):
    """For each row: the mass of the target and that of the others, in the widest float."""

    #: The call along the classes.
    call: Call
    target: Tensor
    share: Tensor
    peak: Tensor
    own: Tensor
    others: Tensor
    #: All masses, if they are few.
    masses: Tensor | None

    def nll(self) -> Tensor:
        # A subnormal mass has lost digits.
        own = compat.zero_at_or_below(self.own, self.own, SMALLEST_NORMAL[self.peak.dtype])
        return (self.others / own).log1p_()

    def one_minus_p(self) -> Tensor:
        return self.others / (self.others + self.own)

    def gradient(self, x: Tensor, slope: Tensor, floor: float, at_target: Tensor) -> Tensor:
        """`slope * (p - floor)`, and `slope * at_target` for the target."""
        masses = _masses(self.call, x, self.peak).masses if self.masses is None else self.masses
        total = inf_to_nan(self.others + self.own)
        narrow = cast(slope / total, x.dtype)
        if not ((narrow.abs() < SMALLEST_NORMAL[x.dtype]) & (slope != 0)).any():
            result = masses.mul_(narrow)
        else:
            masses.div_(inf_to_nan(total.to(x.dtype, copy=True)))
            result = masses.mul_(cast(slope, x.dtype))
        if floor:
            result.sub_(cast(slope * floor, x.dtype))
        return result.scatter_(self.call.dims[0], self.target, cast(at_target.mul_(slope), x.dtype))


def _shares(
    op: losses.ClassLoss, call: Call, batch: losses.Batch, dim: int
) -> tuple[Tensor, Tensor]:
    """The targets, with class 0 in rows that don't count, and the rows' shares."""
    target, weights = batch.target, batch.class_weights
    is_uniform = batch.mask is None and weights is None and call.denominator is None
    if is_uniform and lowest(target) > op.ignore_index:
        count = call.size(target) if op.reduction == "mean" else 1
        return target, torch.full_like(target, 1 / count, dtype=torch.float64)
    share = (target != op.ignore_index).double()
    if batch.mask is not None:
        share.mul_(batch.mask)
    target = target * (share != 0)
    if weights is not None:
        share.mul_(weights.expand_as(batch.logits).gather(dim, target))
    if op.reduction == "mean":
        total = call.denominator
        total = share.sum(call.dims, keepdim=True) if total is None else total.clone()
        share.div_(inf_to_nan(total))
    return target, share


def _pick(op: losses.ClassLoss, call: Call, *operands: Any) -> tuple[Picked] | None:
    batch = losses.Batch(*operands)
    is_mixed = isinstance(op, losses.SmoothedCrossEntropy) and batch.class_weights is not None
    if is_mixed or not (dims := batch.class_dims(call)):
        return None
    target, share = _shares(op, call, batch, dims[0])
    if isinstance(op, TokenLogProbs):
        share.neg_()
    softmax = _masses(along := call._replace(dims=dims), batch.logits)
    masses = softmax.masses
    own = masses.gather(dims[0], target)
    others = masses.scatter_(dims[0], target, 0).sum(dims, keepdim=True)
    few = masses if if_small(masses, (masses,)) else None
    return (Picked(along, target, share, softmax.peak, own.double(), others.double(), few),)


def _value(op: losses.ClassLoss, call: Call, x: Tensor, *rest: Any) -> Found:
    if (shared := _pick(op, call, x, *rest)) is None:
        return None
    (rows,) = shared
    loss = rows.nll()
    if isinstance(op, losses.SoftmaxFocalLoss):
        loss.mul_(rows.one_minus_p().pow_(op.gamma))
    elif isinstance(op, losses.SmoothedCrossEntropy):
        loss.add_(_lead_over_the_mean(rows, x, loss, op.label_smoothing or 0.0))
    terms = where_positive(rows.share.abs(), loss.mul_(rows.share))
    return terms.sum(call.dims, keepdim=True), shared


def _lead_over_the_mean(rows: Picked, x: Tensor, nll: Tensor, smoothing: float) -> Tensor:
    """What smoothing adds: its share of how far the target's logit is above the mean."""
    dim = rows.call.dims[0]
    chosen = x.gather(dim, rows.target).double()
    lead = (chosen - x.sum(dim, keepdim=True).double() / x.shape[dim]) * smoothing
    # A sum of logits is off by a rounding of their size, which is too much if they share an offset.
    if ((nll + lead < rows.peak.abs() * smoothing * 0.5) & (rows.share != 0)).any():
        mean = (x - rows.peak).sum(dim, keepdim=True).double() / x.shape[dim]
        return (chosen - rows.peak - mean) * smoothing
    return lead


def _gradient(
    op: losses.ClassLoss, call: Call, wrt: int, grad: Tensor, x: Tensor, *rest: Any
) -> Tensor:
    rows: Picked = rest[-1]
    slope, one_minus_p = rows.share * grad, rows.one_minus_p()
    if isinstance(op, losses.SoftmaxFocalLoss):
        slope.mul_(op.focus(one_minus_p, rows.nll())[1])
    if not (smoothing := getattr(op, "label_smoothing", None)):
        return rows.gradient(x, slope, 0, one_minus_p.neg_())
    floor = smoothing / rows.call.size(x)
    return rows.gradient(x, slope, floor, smoothing - floor - one_minus_p)


register(
    (losses.CrossEntropy, losses.SoftmaxFocalLoss, losses.SmoothedCrossEntropy, TokenLogProbs),
    _value,
    _gradient,
    _pick,
)


def _softmax(call: Call, batch: losses.Batch) -> Masses | None:
    if batch.class_weights is not None or not (dims := batch.class_dims(call)):
        return None
    return Masses(call._replace(dims=dims), batch.logits, None)


def _nlls(softmax: Masses) -> Tensor:
    log_total = softmax.excess().relu_().log1p_()
    return softmax.gap().neg_().add_(log_total)


def _soft_value(op: losses.SoftCrossEntropy, call: Call, *operands: Any) -> Tensor | None:
    batch = losses.Batch(*operands)
    if (softmax := _softmax(call, batch)) is None:
        return None
    nll = softmax.rows.total(_nlls(softmax).mul_(op.smoothed_target(call, batch)))
    share = op.shares(call, batch)[1]
    return where_positive(share, nll * share).sum(call.dims, keepdim=True)


def _soft_gradient(
    op: losses.SoftCrossEntropy, call: Call, wrt: int, grad: Tensor, *operands: Any
) -> Tensor | None:
    batch = losses.Batch(*operands)
    if (softmax := _softmax(call, batch)) is None:
        return None
    share = op.shares(call, batch)[1]
    wide = share * grad * (1 - (op.label_smoothing or 0) if wrt else 1)
    factor = nan_on_underflow(cast(wide, grad.dtype), wide)
    if wrt:
        slope = _nlls(softmax)
    else:
        p, rows = softmax.probabilities(), softmax.rows
        slope = rows.subtract_sum(rows.subtract_sum(-op.smoothed_target(call, batch), p), p)
        slope = nan_unless_finite(slope, softmax.peak)
    return slope.mul_(factor)


register(losses.SoftCrossEntropy, _soft_value, _soft_gradient)
