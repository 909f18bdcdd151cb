"""Cross-entropy and the focal loss over a softmax.

The result is `Σ share * loss` over the rows of logits. A row's share is its weight, from the mask,
`ignore_index` and its class, divided by the total weight if this is a mean.
"""

import math
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._engine import LARGEST, Call, Splittable, WithStatistics, cast, check, compat, public, run
from .._engine.arithmetic import (
    clamp_finite,
    detach_where,
    differentiated_as,
    is_finite,
    is_infinite,
    one_if_zero,
    saturate,
    sum_along,
)
from .._numerics.distribution import UNDERFLOW, Distribution, Summary
from .._numerics.product import product, split_product
from .._numerics.rows import Rows, has_weights, kept
from . import checks
from .pointwise import Reduction


class Batch(NamedTuple):
    """All have the logits' rank. A value per row or per class has size 1 along the other axes."""

    logits: Tensor
    #: A class index for each row, or probabilities in the logits' shape.
    target: Tensor
    #: 0, 1, ... along the class axis. A kernel merges axes, so only this tells which one that is.
    classes: Tensor
    class_weights: Tensor | None
    mask: Tensor | None

    def class_dims(self, call: Call) -> tuple[int, ...]:
        return tuple([axis for axis in call.axes if self.classes.shape[axis] != 1])

    def softmax(self, call: Call, summary: Summary | None = None) -> Distribution:
        """Over the classes of each row, which are all in one process."""
        rows = Rows(call._replace(dims=self.class_dims(call), group=None), None)
        return Distribution(rows, self.logits, summary)

    def is_target(self) -> Tensor:
        return self.classes == self.target.to(self.classes.dtype)


class IndexStats(NamedTuple):
    """The sum of the weights, and values per row. p is the probability of the target class."""

    denominator: Tensor
    share: Tensor
    summary: Summary
    log_total: Tensor
    one_minus_p: Tensor
    #: The focal factor `(1 - p)**gamma` on the loss, which is 1 for a cross-entropy.
    focus: Tensor
    #: `share` times the focal factor on the gradient.
    slope: Tensor


class SoftStats(NamedTuple):
    denominator: Tensor
    share: Tensor
    summary: Summary
    log_total: Tensor


Stats = TypeVar("Stats", bound=IndexStats | SoftStats)


class ClassLoss(WithStatistics[Batch, Stats], Splittable):
    """Weighs the rows. A subclass gives each row's loss."""

    Operands = Batch
    is_loss = True

    reduction: str
    ignore_index: int

    def is_used(self, x: Batch) -> Tensor:
        """Which rows are neither ignored nor masked out."""
        used = x.target != self.ignore_index
        return used if x.mask is None else used & kept(x.mask)

    def at_target(self, call: Call, x: Batch, values: Tensor) -> Tensor:
        """Each row's entry of `values` for its target class."""
        values, dims = values.expand_as(x.logits), x.class_dims(call)
        if not dims:
            return values
        if values.shape[dims[0]] == 0 or compat.is_distributed(values):
            return torch.where(x.is_target(), values, 0).sum(dims, keepdim=True)
        target = torch.where(self.is_used(x), x.target, 0)
        if not compat.has_assertions(target):  # so nothing would stop a read out of bounds
            target = target.clamp(0, values.shape[dims[0]] - 1)
        return values.gather(dims[0], target)

    def mask_weights(self, call: Call, x: Batch) -> Tensor:
        """The mask in the widest float, with a value for each row."""
        dims, logits = x.class_dims(call), x.logits
        shape = [1 if axis in dims else n for axis, n in enumerate(logits.shape, -logits.ndim)]
        if x.mask is None:
            return logits.new_ones(shape, dtype=call.wide_dtype)
        weights = call.widen(cast(x.mask, logits.dtype)).clamp_min(0).expand(shape)
        if self.reduction == "mean" and has_weights(x.mask) and not call.can_widen:
            # Their sum could overflow, and a mean doesn't depend on their scale.
            return weights / one_if_zero(call.amax(weights))
        return weights

    def row_weights(self, call: Call, x: Batch) -> tuple[Tensor, Tensor]:
        """What multiplies each row's loss, and what the row adds to a mean's denominator."""
        weights = torch.where(x.target != self.ignore_index, self.mask_weights(call, x), 0)
        if x.class_weights is None:
            return weights, weights
        return weights, weights * self.at_target(call, x, x.class_weights)

    def shares(self, call: Call, x: Batch) -> tuple[Tensor, Tensor]:
        """The denominator, which is 1 unless this is a mean, and each row's share."""
        weights, counts = self.row_weights(call, x)
        if self.reduction != "mean":
            return weights.new_ones((1,) * weights.ndim), weights
        total = call.sum(counts) if call.denominator is None else call.denominator
        return total, torch.where(total == 0, 0, weights / total)

    def row_loss(self, call: Call, x: Batch, stats: Stats, scale: float) -> Tensor:
        """Each row's loss times `scale`, which is 1 unless the sum has overflowed."""
        raise NotImplementedError

    def value(self, call: Call, x: Batch, stats: Stats) -> Tensor:
        def add_up(scale: float) -> Tensor:
            loss = self.row_loss(call, x, stats, scale)
            return call.sum(_weighted(stats.share, loss, scale, is_infinite(loss)))

        return call.divided_sum(add_up, None)

    def zero_gradient_where(self, call: Call, wrt: int, x: Batch, stats: Stats) -> Tensor:
        return stats.share == 0

    def outside_domain(self, call: Call, x: Batch, stats: Stats) -> Tensor:
        return stats.denominator == 0

    def validate(self, call: Call, x: Batch) -> list[tuple[Tensor, str]]:
        if x.target.is_floating_point():
            return []
        count = math.prod([x.logits.shape[dim] for dim in x.class_dims(call)])
        invalid = self.is_used(x) & ((x.target < 0) | (x.target >= count))
        return [(invalid, "target must be a class from 0 to C - 1, or ignore_index.")]

    def split_axes(self, call: Call, x: Batch) -> list[int]:
        return [axis for axis in range(-x.logits.ndim, 0) if axis not in x.class_dims(call)]

    def denominator(self, call: Call, x: Batch) -> Tensor | None:
        _, counts = self.row_weights(call, x)
        return call.sum(counts) if self.reduction == "mean" else None


class CrossEntropy(ClassLoss[IndexStats]):
    """-log p, for the probability p of the target class. The gradient is `softmax - one_hot`."""

    def focus(self, one_minus_p: Tensor, nll: Tensor) -> tuple[Tensor, Tensor]:
        """The focal loss's factors on the loss, `nll = -log p`, and on its gradient."""
        one = nll.new_ones((1,) * nll.ndim)
        return one, one

    def row_weights(self, call: Call, x: Batch) -> tuple[Tensor, Tensor]:
        _, with_class_weights = super().row_weights(call, x)
        return with_class_weights, with_class_weights

    def statistics(self, call: Call, x: Batch) -> IndexStats:
        (denominator, share), softmax = self.shares(call, x), x.softmax(call)
        logit, summary = self.at_target(call, x, x.logits), softmax.summary
        log_total = softmax.log_total()
        # The mass of the other classes, since 1 - p as written would cancel.
        others = summary.top - softmax.mass(logit) + summary.rest
        one_minus_p = torch.where(softmax.is_empty(), 1, others / softmax.total())
        focus, slope = self.focus(one_minus_p, softmax.below_peak(logits=logit) + log_total)
        return IndexStats(denominator, share, summary, log_total, one_minus_p, focus, share * slope)

    def row_loss(self, call: Call, x: Batch, stats: IndexStats, scale: float) -> Tensor:
        gap = x.softmax(call, stats.summary).below_peak(scale, self.at_target(call, x, x.logits))
        return stats.focus * (gap + stats.log_total * scale)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Batch, stats: IndexStats) -> Tensor:
        softmax, grad = x.softmax(call, stats.summary), _detach_unused_rows(grad, stats.share)
        others = _times_grad(call, x, softmax.mass(), grad, stats.slope / softmax.total())
        at_target = _finite_product(call, grad, -stats.slope * stats.one_minus_p)
        return torch.where(x.is_target(), at_target, others)


class SoftmaxFocalLoss(CrossEntropy):
    gamma: float

    def focus(self, one_minus_p: Tensor, nll: Tensor) -> tuple[Tensor, Tensor]:
        certain = one_minus_p <= 0
        base, nll = torch.where(certain, 1, one_minus_p), nll.clamp_max(UNDERFLOW)
        focus = torch.where(certain, torch.zeros_like(base) ** self.gamma, base**self.gamma)
        return focus, focus * (1 + self.gamma * (-nll).exp() * (nll / base))


class SmoothedCrossEntropy(ClassLoss[SoftStats]):
    """-Σ q log p, where q mixes the target with a uniform distribution and has class weights."""

    name = "cross_entropy"

    label_smoothing: float | None

    def smoothed_target(self, call: Call, x: Batch) -> Tensor:
        """q, which need not sum to 1."""
        q = x.target if x.target.is_floating_point() else cast(x.is_target(), x.logits.dtype)
        if self.label_smoothing is not None:
            count = sum_along(call.widen(torch.ones_like(x.classes)), x.class_dims(call))
            q = q * (1 - self.label_smoothing) + cast(self.label_smoothing / count, q.dtype)
        return q if x.class_weights is None else clamp_finite(q * x.class_weights)

    def statistics(self, call: Call, x: Batch) -> SoftStats:
        (denominator, share), softmax = self.shares(call, x), x.softmax(call)
        return SoftStats(denominator, share, softmax.summary, softmax.log_total())

    def row_loss(self, call: Call, x: Batch, stats: SoftStats, scale: float) -> Tensor:
        softmax, q = x.softmax(call, stats.summary), self.smoothed_target(call, x)
        log_total, infinite = stats.log_total * scale, softmax.is_impossible() | is_infinite(q)
        terms = _weighted(call.widen(q), softmax.below_peak(scale) + log_total, scale, infinite)
        # Not even a target of all zeros hides a NaN logit.
        return torch.where(log_total != log_total, log_total, softmax.rows.sum(terms))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Batch, stats: SoftStats) -> Tensor:
        softmax, grad = x.softmax(call, stats.summary), _detach_unused_rows(grad, stats.share)
        if wrt == 0:
            slope = softmax.log_softmax_backward(-clamp_finite(self.smoothed_target(call, x)))
            return _times_grad(call, x, clamp_finite(slope), grad, stats.share)
        slope, share = clamp_finite(softmax.per_row(stats.log_total) - softmax.gap()), stats.share
        if self.label_smoothing is not None:
            share = share * (1 - self.label_smoothing)
        if x.class_weights is None:
            return _times_grad(call, x, slope, grad, share)
        return product(call, slope, x.class_weights, grad, share)


class SoftCrossEntropy(SmoothedCrossEntropy):
    """The same for a target of probabilities, which gets a gradient too."""

    name = "cross_entropy"
    arguments = ("input", "target")

    def row_weights(self, call: Call, x: Batch) -> tuple[Tensor, Tensor]:
        weights = self.mask_weights(call, x)
        return weights, weights


def _weighted(weight: Tensor, term: Tensor, scale: float, infinite: Tensor) -> Tensor:
    """Their product, and 0 for a weight of 0. When a sum that overflowed is tried again at a small
    `scale`, only the terms that are truly `infinite` stay so.
    """
    plain = weight * term
    result = differentiated_as(torch.where(weight == 0, 0, plain), lambda: plain)
    if scale == 1:
        return result
    limit = LARGEST[result.dtype] * math.sqrt(scale)
    return torch.where(infinite, result, result.clamp(-limit, limit))


def _detach_unused_rows(grad: Tensor, share: Tensor) -> Tensor:
    return detach_where(grad.expand_as(share), share == 0)


def _finite_product(call: Call, grad: Tensor, factor: Tensor) -> Tensor:
    """`grad` times a wide `factor`, in `grad`'s dtype and finite if `grad` is."""
    return cast(saturate(call.widen(grad) * factor, ~is_finite(grad), grad.dtype), grad.dtype)


def _times_grad(call: Call, x: Batch, slopes: Tensor, grad: Tensor, factor: Tensor) -> Tensor:
    """Each row's `slopes` times its `grad` and its wide `factor`."""
    if x.class_weights is None and not has_weights(x.mask):
        return slopes * _finite_product(call, grad, factor)
    # With weights, the product of those two may leave the range where the result doesn't.
    in_range, correction = split_product(call, grad, factor)
    return slopes * in_range * correction


def run_class_loss(
    op: ClassLoss[Any], input: Tensor, target: Tensor, *, weight: Any, mask: Any, group: Any
) -> Tensor:
    """Checks the arguments, makes a `Batch` of them, and runs the loss."""
    name, axis = op.name, checks.class_axis(op.name, input)
    group = checks.check_reduction(name, op.reduction, group)
    rows = (*input.shape[:axis], *input.shape[axis + 1 :])
    mask = check.mask(name, mask, rows, weights=True)
    if not isinstance(op, SoftCrossEntropy):
        target = checks.indices(name, input, target, rows, mask, op.ignore_index)
        target = target.unsqueeze(axis)
    classes = checks.class_numbers(input, axis)
    if weight is not None:
        weight = checks.class_weights(name, weight, input.shape[axis]).reshape(classes.shape)
    mask = mask.unsqueeze(axis) if mask is not None and mask.ndim else mask
    dims = (axis - input.ndim,) if op.reduction == "none" else tuple(range(-input.ndim, 0))
    return run(op, *Batch(input, target, classes, weight, mask), dims=dims, group=group)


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
        gradient 0. A zero target on a ``-inf`` logit adds 0, as does a target whose
        logit is the only ``+inf``.
        A target on a ``-inf`` logit gives ``inf``, with gradient ``softmax - target``.
    """
    name = "cross_entropy"
    checks.class_axis(name, input)
    check.tensor(name, "target", target)
    ignore_index = check.integer(name, "ignore_index", ignore_index)
    smoothing = check.number(name, "label_smoothing", label_smoothing, at_least=0, at_most=1)
    options: dict[str, Any] = {"reduction": reduction, "ignore_index": ignore_index}
    op: ClassLoss[Any] = CrossEntropy(**options)
    if target.is_floating_point():
        checks.probabilities(input, target, ignore_index)
        op = SoftCrossEntropy(**options, label_smoothing=smoothing if smoothing > 0 else None)
    elif smoothing > 0:
        op = SmoothedCrossEntropy(**options, label_smoothing=smoothing)
    return run_class_loss(op, input, target, weight=weight, mask=mask, group=group)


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
    ignore_index = check.integer(name, "ignore_index", ignore_index)
    gamma = check.number(name, "gamma", gamma, at_least=0)
    op = SoftmaxFocalLoss(reduction=reduction, ignore_index=ignore_index, gamma=gamma)
    return run_class_loss(op, input, target, weight=weight, mask=mask, group=group)
