"""Losses on one logit per label: binary cross-entropy and its focal form."""

import functools
import operator
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._engine import SMALLEST_NORMAL, Call, cast, check, public
from .._engine.arithmetic import clamp_finite
from .._engine.dtypes import widest_dtype
from .._numerics.elementary import log1p_of_fraction, magnitude, tanh
from .._numerics.product import product
from .checks import optional_weight
from .pointwise import PointwiseLoss, Reduction, floored, run_loss

# Below this, log1p(t) is t in any float type.
_LINEAR_BELOW = 1e-20
Weight = Tensor | None


class Sides(NamedTuple):
    """`abs(logit)`, and the target's weights on the less likely and the more likely class."""

    size: Tensor
    against: Tensor
    favoured: Tensor

    @classmethod
    def of(cls, x: Tensor, positive: Tensor, negative: Tensor) -> Self:
        below = x < 0
        against = torch.where(below, positive, negative)
        return cls(magnitude(x), against, torch.where(below, negative, positive))

    def linear_part(self, weight: Tensor | float = 1.0) -> Tensor:
        """The part of the cross-entropy that grows with the logit."""
        return weight * self.against * _finite_where(self.against == 0, self.size)


def _finite_where(weightless: Tensor, x: Tensor) -> Tensor:
    """Lets a weight of 0 cancel an infinity, but not a NaN."""
    return torch.where(weightless, clamp_finite(x), x)


def _in_float64(x: Tensor) -> Tensor:
    """Even where the call avoids float64, for a power that no rescaling can make accurate."""
    return cast(x, widest_dtype(x))


def _signed(x: Tensor, slope: Tensor) -> Tensor:
    """Turns a derivative by `abs(x)` into one by x."""
    return torch.where(x < 0, -slope, slope)


class BinaryCrossEntropyWithLogits(PointwiseLoss):
    """The inputs are the logit, the target, and torch's `weight` and `pos_weight`."""

    def positive(self, y: Tensor, pos: Weight) -> Tensor:
        return y if pos is None else clamp_finite(y * pos)

    def term(
        self, call: Call, weight: Tensor, x: Tensor, y: Tensor, scale: Weight, pos: Weight
    ) -> Tensor:
        if scale is not None:
            weight, x = weight * scale, _finite_where(scale == 0, x)
        positive, negative = self.positive(y, pos), 1 - y
        sides = Sides.of(x, positive, negative)
        # exp(-|x|) as two factors, so that a large weight is multiplied in before it underflows.
        half = (sides.size * -0.5).exp()
        tail = half * half
        log_term = torch.where(tail < _LINEAR_BELOW, half, 1) * weight
        log_term = log_term * torch.where(tail < _LINEAR_BELOW, half, log1p_of_fraction(tail))
        if pos is not None:
            log_term = log_term * (positive + negative)
        return floored(call, sides.linear_part(weight) + log_term, weight, x, y)

    def term_gradient(
        self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor, scale: Weight, pos: Weight
    ) -> Tensor:
        def times_grad(*slope: Tensor) -> Tensor:
            if scale is None and pos is None:
                return functools.reduce(operator.mul, slope, grad)
            return product(call, grad, *(slope if scale is None else (scale, *slope)))

        if wrt == 1:
            return times_grad(*self.target_slope(clamp_finite(x), pos))
        y = clamp_finite(y)
        size, against, favoured = Sides.of(x, self.positive(y, pos), 1 - y)
        half = (size * -0.5).exp()
        pull = favoured * half
        right = times_grad(against) - times_grad(pull, half)
        slope = torch.where(against == 0, right, times_grad(clamp_finite(against - pull * half)))
        return _signed(x, slope / (1 + half * half))

    def target_slope(self, x: Tensor, pos: Weight) -> tuple[Tensor, ...]:
        """As factors, since it may not fit where its product with the gradient does."""
        if pos is None:
            return (-x,)
        log_term, unit = log1p_of_fraction((-magnitude(x)).exp()), pos.abs().clamp_min(1)
        return (pos - 1) / unit * log_term - torch.where(x < 0, pos, 1) / unit * x, unit


class SigmoidFocalLoss(PointwiseLoss):
    alpha: float | None
    gamma: float
    #: Whether gamma is 2, which needs neither `pow` nor float64.
    squares: bool

    def parts(self, x: Tensor, y: Tensor) -> tuple[Sides, Tensor, Tensor, Tensor]:
        """The sides, `exp(-abs(x))`, the cross-entropy less its `linear_part`, and `1 - p_t`."""
        if not self.squares:
            x, y = _in_float64(x), _in_float64(y)
        sides = Sides.of(x, y, 1 - y)
        tail = (-sides.size).exp()
        log_term = log1p_of_fraction(tail)
        return sides, tail, log_term, (sides.against + sides.favoured * tail) / (1 + tail)

    def focused(self, factor: Tensor, error: Tensor) -> Tensor:
        """`factor * error**gamma`. Where the error underflows, so does what this multiplies."""
        if self.squares:
            return factor * error * error
        return factor * torch.where(error == 0, 1, error) ** self.gamma

    def balanced(self, factor: Tensor, y: Tensor) -> Tensor:
        if self.alpha is None:
            return factor
        return factor * (self.alpha * y + (1 - self.alpha) * (1 - y))

    def term(self, call: Call, weight: Tensor, x: Tensor, y: Tensor) -> Tensor:
        y = y.clamp(0, 1)
        if self.alpha is not None:
            balance = self.balanced(torch.ones_like(y), y)
            weight, x = weight * balance, _finite_where(balance == 0, x)
        sides, _, log_term, error = self.parts(x, y)
        if self.squares:
            # The error's square can underflow where its product with a large logit doesn't.
            return weight * error * (sides.linear_part() + log_term) * error
        return self.focused(weight, error) * (sides.linear_part() + log_term)

    def term_gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        x, y = clamp_finite(x), torch.where(y < 0, 0, torch.where(y > 1, 1, y))
        if wrt == 1:
            return cast(grad * self.target_slope(x, y), grad.dtype)
        (size, against, favoured), tail, log_term, error = self.parts(x, y)
        # The derivative of log(error), less its factor `against - favoured`.
        rate = tail / torch.where(error == 0, 1, error * (1 + tail))
        sharpening = (against * size + log_term) * rate * (against - favoured) * self.gamma
        slope = (against - favoured * tail + sharpening) / (1 + tail)
        return _signed(x, cast(self.focused(self.balanced(grad, y), error) * slope, grad.dtype))

    def target_slope(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = _in_float64(x), _in_float64(y)
        (size, against, _), _, log_term, error = self.parts(x, y)
        entropy = against * size + log_term
        # Once the error underflows, it and the entropy both are exp(-size).
        lost = error < SMALLEST_NORMAL[x.dtype]
        error = torch.where(lost, 1, error)
        focus = torch.where(lost, (size * -self.gamma).exp(), error**self.gamma)
        share = self.balanced(focus, y)
        ratio = torch.where(lost, 1, entropy / error)
        slope = -share * x - share * clamp_finite(ratio) * tanh(x * 0.5) * self.gamma
        if self.alpha is not None:
            slope = slope + (2 * self.alpha - 1) * focus * entropy
        return clamp_finite(slope)

    def term_zero_gradient_where(self, wrt: int, x: Tensor, y: Tensor) -> Tensor | None:
        return self.term_outside_domain(x, y) if wrt else None

    def term_outside_domain(self, x: Tensor, y: Tensor) -> Tensor:
        return (y < 0) | (y > 1)


@public
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: Reduction = "mean",
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``-target * log(sigmoid(input)) - (1 - target) * log(sigmoid(-input))``.

    torch's is NaN for an infinite logit, even one on the right side, and rounds the loss or the
    gradient of a confident, correct prediction to 0.

    >>> logits, labels = torch.tensor([-torch.inf, -20.0]), torch.zeros(2)
    >>> torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    tensor([nan, 0.])
    >>> so.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    tensor([0.0000e+00, 2.0612e-09])

    Args:
        input: The logits.
        target: The probabilities of the positive class, which broadcast to the input's shape.
        weight: Multiplies each term. As in torch, and unlike ``mask``, it leaves the mean's
            denominator alone. It gets no gradient.
        pos_weight: Multiplies the positive class's part of each term. It gets no gradient.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        mask: Which terms count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' terms all count in the mean.

    Edges:
        An infinite logit on the right side adds 0. On the wrong side it gives inf, with gradient
        ``sigmoid(input) - target``. A mean of nothing is 0.
    """
    name = "binary_cross_entropy_with_logits"
    weight = optional_weight(name, "weight", weight, input)
    pos_weight = optional_weight(name, "pos_weight", pos_weight, input)
    op = BinaryCrossEntropyWithLogits(reduction=reduction)
    return run_loss(op, input, target, weight, pos_weight, mask=mask, group=group)


@public
def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    *,
    alpha: float | None = None,
    gamma: float = 2.0,
    reduction: Reduction = "mean",
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Binary cross-entropy times ``(1 - p_t)**gamma``, where ``p_t`` is the target's probability.

    Written out, ``1 - p_t`` rounds to 0 for a confident prediction, and for ``gamma`` below 1 its
    power then has a NaN gradient.

    >>> x = torch.tensor([20.0], requires_grad=True)
    >>> torch.autograd.grad(-(1 - x.sigmoid()) ** 0.5 * x.sigmoid().log(), x)
    (tensor([nan]),)
    >>> torch.autograd.grad(so.sigmoid_focal_loss(x, torch.ones(1), gamma=0.5), x)
    (tensor([-1.4036e-13]),)

    Args:
        input: The logits.
        target: The probabilities of the positive class, which broadcast to the input's shape.
            ``p_t`` is ``target * sigmoid(input) + (1 - target) * sigmoid(-input)``.
        alpha: The weight of the positive class; the negative one gets ``1 - alpha``. With
            ``None`` both get 1.
        gamma: How much easy examples are turned down, from 0 (not at all) up.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        mask: Which terms count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' terms all count in the mean.

    Edges:
        A target outside [0, 1] counts as 0 or 1, and has gradient 0. An infinite logit on the
        right side adds 0; on the wrong side it gives inf, with a gradient that leads back. A mean
        of nothing is 0.
    """
    name = "sigmoid_focal_loss"
    gamma = check.number(name, "gamma", gamma, at_least=0)
    alpha = check.optional_number(name, "alpha", alpha)
    if alpha is not None and not 0 <= alpha <= 1:
        raise ValueError(
            f"{name}: alpha must be from 0 to 1, got {alpha}. Pass None to weigh both classes by 1."
        )
    op = SigmoidFocalLoss(reduction=reduction, alpha=alpha, gamma=gamma, squares=bool(gamma == 2))
    return run_loss(op, input, target, mask=mask, group=group)
