"""Losses on the difference between prediction and target."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._engine import Call, check, public
from .._engine.arithmetic import clamp_finite, is_infinite, is_nan
from .._numerics.elementary import log_cosh, tanh
from .pointwise import PointwiseLoss, Reduction, run_loss

# Outside these, logcosh(d) is d**2 / 2 or abs(d) to the last bit of any float type.
_QUADRATIC_BELOW, _LINEAR_ABOVE = 1e-9, 1e18


def _times_gap(call: Call, factor: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`factor * (x - y)` in the widest float, even where the difference alone overflows."""
    if call.can_widen:
        return factor * (call.widen(x) - call.widen(y))
    overflows = is_infinite(x - y)
    half = torch.where(overflows, 0.5, torch.ones_like(x))
    return factor * (x * half - y * half) / half


def _by(wrt: int, gradient: Tensor) -> Tensor:
    """The gradient of the input, or its negative for the target."""
    return -gradient if wrt else gradient


class MseLoss(PointwiseLoss):
    def term(self, call: Call, weight: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return _times_gap(call, _times_gap(call, weight, x, y), x, y)

    def term_gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        overflows = is_infinite(x - y)
        gap = torch.where(overflows, clamp_finite(x * 0.5 - y * 0.5), x - y)
        return _by(wrt, grad * gap * torch.where(overflows, 4, 2 * torch.ones_like(gap)))


class L1Loss(PointwiseLoss):
    def term(self, call: Call, weight: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return _times_gap(call, weight, x, y).abs()

    def term_gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        gap = x - y
        return _by(wrt, grad * torch.where(is_nan(gap), gap, gap.sign()))

    def term_zero_gradient_where(self, wrt: int, x: Tensor, y: Tensor) -> Tensor:
        return x - y == 0


class HuberLoss(PointwiseLoss):
    delta: float

    def capped(self, x: Tensor, y: Tensor) -> Tensor:
        return (x - y).clamp(-self.delta, self.delta)

    def term(self, call: Call, weight: Tensor, x: Tensor, y: Tensor) -> Tensor:
        # At half the size, the difference can't overflow.
        capped = self.capped(x, y)
        return weight * capped * (x * 0.5 - y * 0.5 - capped * 0.25) * 2

    def term_gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return _by(wrt, grad * self.capped(x, y))


class LogcoshLoss(PointwiseLoss):
    def term(self, call: Call, weight: Tensor, x: Tensor, y: Tensor) -> Tensor:
        size = (x - y).abs()
        # Two factors, neither of which underflows or overflows with the difference.
        small, large = size < _QUADRATIC_BELOW, size > _LINEAR_ABOVE
        first = torch.where(large, (x * 0.5 - y * 0.5).abs(), log_cosh(size))
        second = torch.where(large, 2, torch.where(small, size * 0.5, 1))
        return weight * torch.where(small, size, first) * second

    def term_gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return _by(wrt, grad * tanh(x - y))


@public
def mse_loss(
    input: Tensor,
    target: Tensor,
    *,
    reduction: Reduction = "mean",
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``(input - target)**2``, with a mask for missing targets.

    Multiplying ``F.mse_loss`` by a mask lets a NaN target through. It is also NaN for an empty
    batch, and only warns when it broadcasts an ``(n, 1)`` input against an ``(n,)`` target.

    >>> prediction, label = torch.tensor([0.5, 2.0]), torch.tensor([1.5, torch.nan])
    >>> known = ~label.isnan()
    >>> ((prediction - label).square() * known).sum() / known.sum()
    tensor(nan)
    >>> so.mse_loss(prediction, label, mask=known)
    tensor(1.)

    Args:
        input: The predictions.
        target: The labels, which broadcast to the input's shape.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        mask: Which terms count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' terms all count in the mean.

    Edges:
        A mean of nothing is 0. A loss too large for the dtype saturates and keeps its gradient.
    """
    return run_loss(MseLoss(reduction=reduction), input, target, mask=mask, group=group)


@public
def l1_loss(
    input: Tensor,
    target: Tensor,
    *,
    reduction: Reduction = "mean",
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``abs(input - target)``, with a mask for missing targets.

    Selecting the known targets for ``F.l1_loss`` gives NaN for a batch that has none.

    >>> depth, measured = torch.tensor([0.5, 2.0]), torch.zeros(2)
    >>> known = measured > 0
    >>> torch.nn.functional.l1_loss(depth[known], measured[known])
    tensor(nan)
    >>> so.l1_loss(depth, measured, mask=known)
    tensor(0.)

    Args:
        input: The predictions.
        target: The labels, which broadcast to the input's shape.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        mask: Which terms count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' terms all count in the mean.

    Edges:
        The gradient is 0 where input equals target. A mean of nothing is 0.
    """
    return run_loss(L1Loss(reduction=reduction), input, target, mask=mask, group=group)


@public
def huber_loss(
    input: Tensor,
    target: Tensor,
    *,
    delta: float = 1.0,
    reduction: Reduction = "mean",
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``d**2 / 2`` for ``d = abs(input - target)`` up to ``delta``, and a straight line beyond.

    ``F.huber_loss`` gives a NaN target a NaN gradient even where ``torch.where`` drops its term.

    >>> q, label = torch.tensor([0.5, 2.0], requires_grad=True), torch.tensor([1.0, torch.nan])
    >>> known = ~label.isnan()
    >>> terms = torch.nn.functional.huber_loss(q, label, reduction="none")
    >>> torch.autograd.grad(torch.where(known, terms, 0).sum(), q)
    (tensor([-0.5000,     nan]),)
    >>> torch.autograd.grad(so.huber_loss(q, label, mask=known), q)
    (tensor([-0.5000,  0.0000]),)

    Args:
        input: The predictions.
        target: The labels, which broadcast to the input's shape.
        delta: Where the parabola ends, and the largest slope.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        mask: Which terms count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' terms all count in the mean.

    Edges:
        An infinite difference gives inf, with slope ``±delta``. A mean of nothing is 0.
    """
    op = HuberLoss(reduction=reduction, delta=check.number("huber_loss", "delta", delta, above=0))
    return run_loss(op, input, target, mask=mask, group=group)


@public
def logcosh_loss(
    input: Tensor,
    target: Tensor,
    *,
    reduction: Reduction = "mean",
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``log(cosh(input - target))``: quadratic near the target, and linear far from it.

    Written out in float32, it is inf from a difference of 90 up, and 0 below 3e-4.

    >>> prediction, label = torch.tensor([100.0]), torch.tensor([0.0])
    >>> (prediction - label).cosh().log().mean()
    tensor(inf)
    >>> so.logcosh_loss(prediction, label)
    tensor(99.3069)

    Args:
        input: The predictions.
        target: The labels, which broadcast to the input's shape.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        mask: Which terms count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' terms all count in the mean.

    Edges:
        An infinite difference gives inf, with slope ±1. A mean of nothing is 0.
    """
    return run_loss(LogcoshLoss(reduction=reduction), input, target, mask=mask, group=group)
