"""Cross-entropy and the focal loss over a softmax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import clamp_finite, is_infinite
from .._engine.dtypes import cast, widen
from .._engine.public import public
from .._numerics.distribution import UNDERFLOW, Distribution, scaled_product
from .classification import Batch, ClassLoss, class_axis, row_factor, run_class_loss
from .pointwise import Reduction

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Statistics = Sequence[Tensor]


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
        chosen, summary = batch.at_target(batch.logits), softmax.summary
        log_total = softmax.log_total()
        others = summary.top - softmax.mass(chosen) + summary.rest
        miss = torch.where(softmax.is_empty(), 1, others / softmax.total())
        focus, slope = self.focus(miss, softmax.depth(logits=chosen) + log_total)
        return *summary, log_total, miss, focus, share * slope

    def row_loss(self, scale: float, batch: Batch, statistics: Statistics) -> Tensor:
        log_total, _, focus, _ = statistics[-4:]
        chosen = batch.at_target(batch.logits)
        depth = batch.softmax(statistics).depth(scale, chosen)
        return focus * (depth + log_total * scale)

    def row_gradient(
        self, wrt: int, grad: Tensor, batch: Batch, share: Tensor, statistics: Statistics
    ) -> Tensor:
        _, miss, _, slope = statistics[-4:]
        softmax = batch.softmax(statistics)
        others = softmax.mass() * row_factor(grad, slope / softmax.total())
        return torch.where(batch.is_target(), row_factor(grad, -slope * miss), others)


class SoftmaxFocalLoss(CrossEntropy):
    gamma: float

    def focus(self, miss: Tensor, surprise: Tensor) -> tuple[Tensor, Tensor]:
        certain = miss <= 0
        miss, surprise = torch.where(certain, 1, miss), surprise.clamp_max(UNDERFLOW)
        focus = torch.where(certain, torch.zeros_like(miss) ** self.gamma, miss**self.gamma)
        return focus, focus * (1 + self.gamma * (-surprise).exp() * (surprise / miss))


class SmoothedCrossEntropy(ClassLoss):
    """-Σ q log p, where q mixes the target with a uniform distribution and has class weights."""

    name = "cross_entropy"

    label_smoothing: float | None

    def target_probabilities(self, batch: Batch) -> Tensor:
        return cast(batch.is_target(), batch.logits.dtype)

    def demand(self, batch: Batch) -> Tensor:
        """q, which need not sum to 1."""
        q = self.target_probabilities(batch)
        if self.label_smoothing is not None:
            count = batch.rows().count(cast(batch.classes, q.dtype))
            q = q * (1 - self.label_smoothing) + cast(self.label_smoothing / count, q.dtype)
        return q if batch.class_weights is None else clamp_finite(q * batch.class_weights)

    def row_statistics(self, batch: Batch, softmax: Distribution, share: Tensor) -> Statistics:
        return *softmax.summary, softmax.log_total()

    def row_loss(self, scale: float, batch: Batch, statistics: Statistics) -> Tensor:
        softmax, q = batch.softmax(statistics), self.demand(batch)
        log_total = statistics[-1] * scale
        infinite = softmax.is_impossible() | is_infinite(q)
        terms = scaled_product(widen(q), softmax.depth(scale) + log_total, scale, infinite)
        # Not even a target of all zeros hides a NaN logit.
        return torch.where(log_total != log_total, log_total, softmax.rows.sum(terms))

    def row_gradient(
        self, wrt: int, grad: Tensor, batch: Batch, share: Tensor, statistics: Statistics
    ) -> Tensor:
        softmax = batch.softmax(statistics)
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
        softmax = batch.softmax(statistics)
        slope = clamp_finite(softmax.each(statistics[-1]) - softmax.gap())
        if batch.class_weights is not None:
            slope = clamp_finite(slope * batch.class_weights)
        if self.label_smoothing is not None:
            share = share * (1 - self.label_smoothing)
        return slope * row_factor(grad, share)


@public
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


@public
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
