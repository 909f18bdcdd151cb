"""Cross-entropy and the focal loss over a softmax."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._engine import check, compat
from .._engine.arithmetic import clamp_finite, is_infinite
from .._engine.dtypes import SMALLEST_NORMAL, cast, widen
from .._engine.quick import lowest, where_positive
from .._ops.distribution import UNDERFLOW, Distribution, scaled_product
from .._ops.quick_distribution import QuickDistribution
from .classification import Batch, ClassLoss, class_axis, row_factor, run_class_loss
from .pointwise import Reduction

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Statistics = tuple[Tensor, ...]


class _QuickRows(NamedTuple):
    dim: int
    target: Tensor
    share: Tensor
    #: The masses with the target's set to 0, the target's, and the sum of the others.
    masses: Tensor
    hit: Tensor
    others: Tensor


class CrossEntropy(ClassLoss):
    """-log p of one class. After the summary come log(total), 1 - p, `focus` and the slope."""

    def focus(self, miss: Tensor, surprise: Tensor) -> tuple[Tensor, Tensor]:
        """The factors on the loss and on its gradient, from 1 - p and -log p."""
        one = miss.new_ones((1,) * miss.ndim)
        return one, one

    def row_weights(self, batch: Batch) -> tuple[Tensor, Tensor]:
        counts = super().row_weights(batch)[1]
        return counts, counts

    def row_statistics(self, batch: Batch, softmax: Distribution, share: Tensor) -> Statistics:
        chosen, summary = self.at_target(batch, batch.logits), softmax.summary
        log_total = softmax.log_total()
        others = summary.top - softmax.mass(chosen) + summary.rest
        miss = torch.where(softmax.is_empty(), 1, others / softmax.total())
        focus, slope = self.focus(miss, softmax.depth(logits=chosen) + log_total)
        return *summary, log_total, miss, focus, share * slope

    def row_loss(self, scale: float, batch: Batch, statistics: Statistics) -> Tensor:
        log_total, _, focus, _ = statistics[-4:]
        chosen = self.at_target(batch, batch.logits)
        depth = self.distribution(batch, statistics).depth(scale, chosen)
        return focus * (depth + log_total * scale)

    def row_gradient(
        self, wrt: int, grad: Tensor, batch: Batch, share: Tensor, statistics: Statistics
    ) -> Tensor:
        _, miss, _, slope = statistics[-4:]
        softmax = self.distribution(batch, statistics)
        others = softmax.mass() * row_factor(grad, slope / softmax.total())
        return torch.where(self.is_target(batch), row_factor(grad, -slope * miss), others)

    def quick_shared(self, *operands: Any) -> tuple[_QuickRows | None]:
        batch = Batch(*operands)
        rows = self.class_rows(batch)
        if not rows.op.dims:
            return (None,)
        (dim,) = rows.op.dims
        target, share = self._quick_shares(batch, dim)
        masses = QuickDistribution(rows, batch.logits).masses
        hit = masses.gather(dim, target)
        others = masses.scatter_(dim, target, 0).sum(dim, keepdim=True)
        return (_QuickRows(dim, target, share, masses, widen(hit), widen(others)),)

    def _quick_shares(self, batch: Batch, dim: int) -> tuple[Tensor, Tensor]:
        """The targets, with class 0 in rows that don't count, and the rows' shares."""
        target, weights = batch.target, batch.class_weights
        is_uniform = batch.mask is None and weights is None and self.whole is None
        if is_uniform and lowest(target) > self.ignore_index:
            count = math.prod([target.shape[axis] for axis in self.dims]) if self.mean else 1
            return target, torch.full_like(target, 1 / count, dtype=torch.float64)
        share = widen(target != self.ignore_index)
        if batch.mask is not None:
            share.mul_(batch.mask)
        target = target * (share != 0)
        if weights is not None:
            share.mul_(weights.expand_as(batch.logits).gather(dim, target))
        if self.mean:
            total = share.sum(self.dims, keepdim=True) if self.whole is None else self.whole
            # A total that overflows must not turn the shares into finite zeros.
            share.div_(total.add(total, alpha=0))
        return target, share

    def quick_value(self, *operands: Any) -> Tensor | None:
        if (rows := self.quick_shared(*operands)[0]) is None:
            return None
        self.remember(rows, size=rows.masses.numel())
        terms = where_positive(rows.share.abs(), self.quick_loss(rows).mul_(rows.share))
        return terms.sum(self.dims, keepdim=True)

    def quick_gradient(self, wrt: int, grad: Tensor, *operands: Any) -> Tensor | None:
        rows: _QuickRows | None = operands[-1]
        if rows is None:
            return None
        total, slope = rows.others + rows.hit, self.quick_slope(rows).mul_(grad)
        result = rows.masses.div_(cast(total.add_(total, alpha=0), grad.dtype))
        at_target = cast(rows.others.div_(total).mul_(slope).neg_(), grad.dtype)
        return result.mul_(cast(slope, grad.dtype)).scatter_(rows.dim, rows.target, at_target)

    def quick_loss(self, rows: _QuickRows) -> Tensor:
        # A subnormal mass has lost digits.
        hit = compat.zero_at_or_below(rows.hit, rows.hit, SMALLEST_NORMAL[rows.masses.dtype])
        return (rows.others / hit).log1p_()

    def quick_slope(self, rows: _QuickRows) -> Tensor:
        return rows.share


class SoftmaxFocalLoss(CrossEntropy):
    gamma: float

    def focus(self, miss: Tensor, surprise: Tensor) -> tuple[Tensor, Tensor]:
        certain = miss <= 0
        miss, surprise = torch.where(certain, 1, miss), surprise.clamp_max(UNDERFLOW)
        focus = torch.where(certain, torch.zeros_like(miss) ** self.gamma, miss**self.gamma)
        return focus, focus * (1 + self.gamma * (-surprise).exp() * (surprise / miss))

    def quick_loss(self, rows: _QuickRows) -> Tensor:
        miss = rows.others / (rows.others + rows.hit)
        return super().quick_loss(rows).mul_(miss.pow_(self.gamma))

    def quick_slope(self, rows: _QuickRows) -> Tensor:
        miss = rows.others / (rows.others + rows.hit)
        return self.focus(miss, super().quick_loss(rows))[1].mul_(rows.share)


class SmoothedCrossEntropy(ClassLoss):
    """-Σ q log p, where q mixes the target with a uniform distribution and has class weights."""

    name = "cross_entropy"
    is_bulky = True

    label_smoothing: float | None

    def target_probabilities(self, batch: Batch) -> Tensor:
        return cast(self.is_target(batch), batch.logits.dtype)

    def demand(self, batch: Batch) -> Tensor:
        """q, which need not sum to 1."""
        q = self.target_probabilities(batch)
        if self.label_smoothing is not None:
            count = self.class_rows(batch).count(cast(batch.classes, q.dtype))
            q = q * (1 - self.label_smoothing) + cast(self.label_smoothing / count, q.dtype)
        return q if batch.class_weights is None else clamp_finite(q * batch.class_weights)

    def row_statistics(self, batch: Batch, softmax: Distribution, share: Tensor) -> Statistics:
        return *softmax.summary, softmax.log_total()

    def row_loss(self, scale: float, batch: Batch, statistics: Statistics) -> Tensor:
        softmax, q = self.distribution(batch, statistics), self.demand(batch)
        log_total = statistics[-1] * scale
        infinite = softmax.is_impossible() | is_infinite(q)
        terms = scaled_product(widen(q), softmax.depth(scale) + log_total, scale, infinite)
        # Not even a target of all zeros hides a NaN logit.
        return torch.where(log_total != log_total, log_total, softmax.rows.sum(terms))

    def row_gradient(
        self, wrt: int, grad: Tensor, batch: Batch, share: Tensor, statistics: Statistics
    ) -> Tensor:
        softmax = self.distribution(batch, statistics)
        slope = softmax.pull_log_probabilities(-clamp_finite(self.demand(batch)))
        return clamp_finite(slope) * row_factor(grad, share)


class SoftCrossEntropy(SmoothedCrossEntropy):
    """The same for a target of probabilities, which gets a gradient too."""

    name = "cross_entropy"
    arguments = ("input", "target")

    def target_probabilities(self, batch: Batch) -> Tensor:
        return batch.target

    def row_weights(self, batch: Batch) -> tuple[Tensor, Tensor]:
        weights = self.mask_weights(batch)
        return weights, weights

    def row_gradient(
        self, wrt: int, grad: Tensor, batch: Batch, share: Tensor, statistics: Statistics
    ) -> Tensor:
        if wrt == 0:
            return super().row_gradient(wrt, grad, batch, share, statistics)
        softmax = self.distribution(batch, statistics)
        slope = clamp_finite(softmax.each(statistics[-1]) - softmax.gap())
        if batch.class_weights is not None:
            slope = clamp_finite(slope * batch.class_weights)
        if self.label_smoothing is not None:
            share = share * (1 - self.label_smoothing)
        return slope * row_factor(grad, share)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``-Σ weight * target * log_softmax(input)`` for each row, as torch defines it.

    torch's is NaN when every label is ignored, and when a class with a ``-inf`` logit has a
    target probability of 0. It rounds the loss and the gradient of a confident row to 0.

    >>> logits, labels = torch.tensor([[0.3, 0.7]]), torch.tensor([-100])
    >>> torch.nn.functional.cross_entropy(logits, labels)
    tensor(nan)
    >>> so.cross_entropy(logits, labels)
    tensor(0.)

    Args:
        input: Logits of shape ``(C,)``, ``(N, C)`` or ``(N, C, ...)``.
        target: Class indices, of the input's shape without the class axis, or float
            probabilities of the input's shape.
        weight: A weight for each class, which gets no gradient.
        ignore_index: A class index whose rows don't count.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. For class indices a mean divides by the sum
            of the targets' weights, and for probabilities by the number of rows.
        label_smoothing: The share of the target that is spread evenly over all classes.
        mask: Which rows count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' rows all count in the mean.

    Edges:
        A mean of nothing is 0. An ignored or masked-out row, even of NaN, has no effect and gets
        gradient 0. A zero target on a ``-inf`` logit adds 0, as does a target on the only
        ``+inf``. A target on a ``-inf`` logit gives ``inf``, with gradient ``softmax - target``.
    """
    name = "cross_entropy"
    class_axis(name, input)
    check.tensor(name, "target", target)
    options = reduction == "mean", check.integer(name, "ignore_index", ignore_index)
    smoothing = check.number(name, "label_smoothing", label_smoothing, at_least=0, at_most=1)
    op: ClassLoss
    if target.is_floating_point():
        _check_probabilities(input, target, options[1])
        op = SoftCrossEntropy(*options, smoothing if smoothing > 0 else None)
    else:
        op = SmoothedCrossEntropy(*options, smoothing) if smoothing > 0 else CrossEntropy(*options)
    return run_class_loss(op, input, target, weight, reduction, mask, group)


def _check_probabilities(input: Tensor, target: Tensor, ignore_index: int) -> None:
    if target.shape != input.shape:
        raise ValueError(
            f"cross_entropy: a float target holds probabilities and must have the input's shape "
            f"{tuple(input.shape)}, got {tuple(target.shape)}. "
            "For class indices, pass target.long()."
        )
    if ignore_index >= 0:
        raise ValueError(
            f"cross_entropy: ignore_index needs class indices, got {ignore_index} with a target "
            "of probabilities. Drop the rows with mask= instead."
        )


def softmax_focal_loss(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    gamma: float = 2.0,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``-weight * (1 - p)**gamma * log(p)``, where p is the softmax of the target class.

    Written out, ``1 - p`` rounds to 0 for a confident row, and for ``gamma`` below 1 the power's
    gradient there is NaN.

    >>> logits, label = torch.tensor([20.0, 0.0], requires_grad=True), torch.tensor(0)
    >>> log_p = logits.log_softmax(0)[label]
    >>> torch.autograd.grad(-((1 - log_p.exp()) ** 0.5) * log_p, logits)
    (tensor([nan, nan]),)
    >>> torch.autograd.grad(so.softmax_focal_loss(logits, label, gamma=0.5), logits)
    (tensor([-1.4036e-13,  1.4036e-13]),)

    Args:
        input: Logits of shape ``(C,)``, ``(N, C)`` or ``(N, C, ...)``.
        target: Class indices, of the input's shape without the class axis.
        weight: A weight for each class, which gets no gradient.
        gamma: How strongly easy rows are played down. 0 gives :func:`cross_entropy`.
        ignore_index: A class index whose rows don't count.
        reduction: ``"mean"``, which divides by the sum of the targets' weights, ``"sum"`` or
            ``"none"``.
        mask: Which rows count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' rows all count in the mean.

    Edges:
        As for :func:`cross_entropy`.
    """
    name = "softmax_focal_loss"
    op = SoftmaxFocalLoss(
        reduction == "mean",
        check.integer(name, "ignore_index", ignore_index),
        check.number(name, "gamma", gamma, at_least=0),
    )
    return run_class_loss(op, input, target, weight, reduction, mask, group)
