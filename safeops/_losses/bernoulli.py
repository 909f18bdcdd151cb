"""Binary cross-entropy on probabilities."""

import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._engine import LARGEST, Call, check, public
from .._engine.arithmetic import clamp_finite, detach_where, is_nan
from .._numerics.edges import gap_below_one, log_of_smallest
from .._numerics.product import product
from .checks import optional_weight
from .pointwise import PointwiseLoss, Reduction, run_loss


def _as_probability(y: Tensor) -> Tensor:
    return torch.where(y < 0, 0, torch.where(y > 1, 1, y))


def _is_wrong_edge(x: Tensor, y: Tensor) -> Tensor:
    return ((x <= 0) & (y > 0)) | ((x >= 1) & (y < 1))


class BinaryCrossEntropy(PointwiseLoss):
    """The inputs are the probability, the target and `weight`."""

    max_slope: float | None
    #: The input's own dtype, which sets the logarithms at the edges.
    dtype: torch.dtype

    def logarithms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`safe_log(x)` and `safe_log1p(-x)`, for x clamped to [0, 1]."""
        above, below = torch.where((x <= 0) | (x > 1), 1, x), torch.where((x < 0) | (x >= 1), 0, x)
        rest = 1 - below
        # `rest` has lost digits of a small x, which one term of the series puts back.
        log_rest = rest.log() + ((1 - rest) - below) / rest
        return (
            torch.where(x <= 0, log_of_smallest(self.dtype), above.log()),
            torch.where(x >= 1, math.log(gap_below_one(self.dtype)), log_rest),
        )

    def term(
        self, call: Call, weight: Tensor, x: Tensor, y: Tensor, scale: Tensor | None
    ) -> Tensor:
        if scale is not None:
            weight, x = weight * scale, torch.where(scale == 0, clamp_finite(x), x)
        y = _as_probability(y)
        is_wrong = _is_wrong_edge(x, y)
        log_x, log_rest = self.logarithms(detach_where(x, is_wrong))
        distance = torch.where(is_wrong, torch.where(x <= 0, 0 - x, x - 1), 0)
        return weight * (distance - (1 - y) * log_rest) - weight * log_x * y

    def term_gradient(
        self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor, scale: Tensor | None
    ) -> Tensor:
        y = _as_probability(y)
        if wrt == 1:
            log_x, log_rest = self.logarithms(x)
            slope, over = log_rest - log_x, torch.ones_like(x)
        else:
            on_edge = (x <= 0) | (x >= 1)
            # Towards a wrong edge the true slope is infinite, and towards the right one it is 1.
            outwards = torch.where(x <= 0, -1, torch.ones_like(x))
            edge_slope = torch.where(_is_wrong_edge(x, y), outwards, -outwards)
            slope = torch.where(on_edge & ~is_nan(y), edge_slope, x - y)
            over = torch.where(on_edge, 1, x * (1 - x))
        scales = () if scale is None else (scale,)
        if self.max_slope is None and scales:
            return product(call, grad, slope, *scales, over=(over,))
        if self.max_slope is None:
            # Over a subnormal probability, the slope alone may overflow.
            overflows = slope.abs() > over * (LARGEST[x.dtype] / 4)
            unit = torch.where(overflows, 2.0**64, torch.ones_like(x))
            return grad * (slope / (over * unit)) * unit
        steep = slope.abs() > over * self.max_slope
        capped = torch.where(
            steep, slope.sign() * self.max_slope, slope / torch.where(steep, 1, over)
        )
        return product(call, grad, capped, *scales)

    def term_zero_gradient_where(
        self, wrt: int, x: Tensor, y: Tensor, scale: Tensor | None
    ) -> Tensor:
        return (y < 0) | (y > 1) if wrt else ((x < 0) & (y <= 0)) | ((x > 1) & (y >= 1))

    def term_outside_domain(self, x: Tensor, y: Tensor, scale: Tensor | None) -> Tensor:
        return _is_wrong_edge(x, y) | (x < 0) | (x > 1) | (y < 0) | (y > 1)


@public
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    max_slope: float | None = None,
    reduction: Reduction = "mean",
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``-target * log(input) - (1 - target) * log(1 - input)``, on probabilities.

    torch's raises for a probability that has rounded past 1, and its slope at a wrong edge is
    1e12. If you have the logits, :func:`binary_cross_entropy_with_logits` keeps more digits.

    >>> p, label = torch.ones(1, requires_grad=True), torch.zeros(1)
    >>> torch.autograd.grad(torch.nn.functional.binary_cross_entropy(p, label), p)
    (tensor([1.0000e+12]),)
    >>> torch.autograd.grad(so.binary_cross_entropy(p, label), p)
    (tensor([1.]),)

    Args:
        input: The predicted probabilities.
        target: The true probabilities or 0/1 labels, which broadcast to the input's shape.
        weight: Multiplies each term. As in torch, and unlike ``mask``, it leaves the mean's
            denominator alone. It gets no gradient.
        max_slope: Caps each term's slope, which grows without bound towards a wrong edge. The
            value doesn't change.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        mask: Which terms count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' terms all count in the mean.

    Edges:
        At or past an edge that is not the target, the input scores as the nearest probability
        inside does, plus its distance to the edge, so that a slope of 1 leads back. Past the edge
        that is the target, value and gradient are 0. A target outside [0, 1] counts as 0 or 1, and
        has gradient 0. A mean of nothing is 0.
    """
    name = "binary_cross_entropy"
    check.target(name, input, target)
    weight = optional_weight(name, "weight", weight, input)
    dtype = input.dtype if input.is_floating_point() else torch.get_default_dtype()
    max_slope = check.optional_number(name, "max_slope", max_slope, above=0)
    op = BinaryCrossEntropy(reduction=reduction, max_slope=max_slope, dtype=dtype)
    return run_loss(op, input, target, weight, mask=mask, group=group)
