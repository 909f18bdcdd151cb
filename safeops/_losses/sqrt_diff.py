"""The loss between square roots, which suits counts and photon noise."""

import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._engine import Call, cast, check, public
from .._engine.arithmetic import clamp_finite, is_nan
from .._numerics.elementary import root
from .._numerics.product import product
from .pointwise import PointwiseLoss, Reduction, run_loss


def _root_difference(x: Tensor, y: Tensor) -> Tensor:
    """sqrt(x) - sqrt(y) as (x - y) / (sqrt(x) + sqrt(y)), which doesn't cancel."""
    total = root(x) + root(y)
    gap = torch.where(x <= 0, 0, x) - torch.where(y <= 0, 0, y)
    return gap / torch.where((total == 0) | (total == math.inf), 1, total)


class SqrtDiffLoss(PointwiseLoss):
    quartic: float
    max_slope: float | None

    def term(self, call: Call, weight: Tensor, x: Tensor, y: Tensor) -> Tensor:
        d = _root_difference(x, y)
        if call.can_widen:
            growth = 1 + self.quartic * call.widen(clamp_finite(d)).square()
            return weight * (call.widen(d).square() * growth - x.clamp_max(0))
        square = weight * d * d
        fourth = self.quartic * clamp_finite(square) * clamp_finite(d * d)
        return square + fourth - weight * x.clamp_max(0)

    def term_gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        # All but the last factor is the same for both inputs, so a kernel computes it once.
        finite_x, finite_y = clamp_finite(x), clamp_finite(y)
        d, own = _root_difference(finite_x, finite_y), finite_y if wrt else finite_x
        own_root = torch.where(own <= 0, 1, root(own))
        own_root = -own_root if wrt else own_root
        scale = grad if self.max_slope is None else torch.ones_like(grad)
        if call.can_widen:
            pull = product(call, scale, d, 1 + 2 * self.quartic * call.widen(d).square())
            result = cast(pull * own_root.reciprocal(), grad.dtype)
        else:
            twice = 2 * self.quartic * torch.ones_like(d)
            cubic = product(call, scale, d, d, d, twice, over=(own_root,))
            result = product(call, scale, d, over=(own_root,)) + cubic
        if wrt == 0:
            result = torch.where((x <= 0) & ~is_nan(y), -scale, result)
        if self.max_slope is None:
            return result
        return grad * result.clamp(-self.max_slope, self.max_slope)

    def term_zero_gradient_where(self, wrt: int, x: Tensor, y: Tensor) -> Tensor:
        return y <= 0 if wrt else (x == 0) & (y <= 0)

    def term_outside_domain(self, x: Tensor, y: Tensor) -> Tensor:
        return (x < 0) | (y < 0)


@public
def sqrt_diff_loss(
    input: Tensor,
    target: Tensor,
    *,
    quartic: float = 0.0,
    max_slope: float | None = None,
    reduction: Reduction = "mean",
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``d**2 + quartic * d**4`` for ``d = sqrt(input) - sqrt(target)``.

    Written out, it is NaN for a label just below 0, has slope inf at a prediction of 0, and loses
    its digits where prediction and target are close.

    >>> prediction, label = torch.tensor([0.25, 1.0]), torch.tensor([-1e-4, 1.0])
    >>> (prediction.sqrt() - label.sqrt()).square().mean()
    tensor(nan)
    >>> so.sqrt_diff_loss(prediction, label)
    tensor(0.1250)

    Args:
        input: The predictions.
        target: The labels, which broadcast to the input's shape.
        quartic: The weight of the fourth power.
        max_slope: Caps each term's slope, which grows without bound as a prediction nears 0.
            The value doesn't change.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        mask: Which terms count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' terms all count in the mean.

    Edges:
        A target at or below 0 counts as 0 and has gradient 0. A negative input scores as 0 does,
        plus ``abs(input)``, so the slope at and below 0 is -1 and leads back. It is 0 where the
        input is 0 and the target is at or below 0. A mean of nothing is 0.
    """
    quartic = check.number("sqrt_diff_loss", "quartic", quartic, at_least=0)
    max_slope = check.optional_number("sqrt_diff_loss", "max_slope", max_slope, above=0)
    op = SqrtDiffLoss(reduction=reduction, quartic=quartic, max_slope=max_slope)
    return run_loss(op, input, target, mask=mask, group=group)
