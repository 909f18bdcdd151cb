"""The Kullback-Leibler divergence between given probabilities."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._engine import Call, cast, check, public
from .._engine.arithmetic import clamp_finite, is_infinite
from .._engine.trees import tree_map
from .._numerics.aggregate import Summands, Total
from .._numerics.product import product
from .checks import check_reduction
from .pointwise import PointwiseLoss, floored, run_loss

KlReduction = Literal["mean", "batchmean", "sum", "none"]
KL_MEANS = ("mean", "batchmean")


class KlDiv(PointwiseLoss):
    log_target: bool
    #: For "batchmean", how many terms make one sample.
    sample_size: float | None

    def statistics(self, call: Call, x: Summands) -> Total:
        if self.sample_size is None:
            return super().statistics(call, x)
        if call.group is None:
            return tree_map(lambda terms: terms / self.sample_size, super().statistics(call, x))
        # Each rank's samples may have another length.
        return Total(call.sum(self.weights(call, x).expand_as(x.input) / self.sample_size))

    def needs_float64(self) -> bool:
        # A float32 logarithm would drown the small `log_ratio` of a good prediction.
        return not self.log_target

    def impossible(self, y: Tensor) -> Tensor:
        return y == -math.inf if self.log_target else y <= 0

    def log_ratio(self, call: Call, x: Tensor, y: Tensor) -> Tensor:
        """`log(target) - input` in the widest float, since it cancels near the optimum."""
        impossible = self.impossible(y)
        y = call.widen(torch.where(impossible, 1, y))
        return (y if self.log_target else y.log()) - torch.where(impossible, clamp_finite(x), x)

    def times_target(self, call: Call, y: Tensor, *factors: Tensor) -> Tensor:
        """The product of the target's probability and finite factors."""
        if not self.log_target:
            return product(call, *factors, y.clamp_min(0))
        root = clamp_finite((clamp_finite(y) * 0.5).exp())
        return product(call, *factors, root, root)

    def term(self, call: Call, weight: Tensor, x: Tensor, y: Tensor) -> Tensor:
        ratio = self.log_ratio(call, x, y)
        if call.can_widen and not self.log_target:
            return weight * y.clamp_min(0) * ratio
        term = floored(call, self.times_target(call, y, weight, clamp_finite(ratio)), weight, x, y)
        return torch.where(is_infinite(ratio) & (is_infinite(x) | is_infinite(y)), ratio, term)

    def term_gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        if wrt == 0:
            if self.log_target:
                root = clamp_finite((clamp_finite(y) * 0.5).exp())
                return -grad * root * root
            return -grad * clamp_finite(y)
        slope = clamp_finite(self.log_ratio(call, x, y) + 1)
        result = self.times_target(call, y, grad, slope) if self.log_target else grad * slope
        return cast(result, grad.dtype)

    def term_zero_gradient_where(self, wrt: int, x: Tensor, y: Tensor) -> Tensor:
        return self.impossible(y)

    def term_outside_domain(self, x: Tensor, y: Tensor) -> Tensor | None:
        return None if self.log_target else y < 0


@public
def kl_div(
    input: Tensor,
    target: Tensor,
    *,
    reduction: KlReduction = "mean",
    log_target: bool = False,
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``target * (log(target) - input)``, for log-probabilities ``input``.

    ``F.kl_div`` is NaN for a class that both sides rule out, and its gradient for a zero target is
    NaN. For two sets of logits, :func:`softmax_kl` needs less memory.

    >>> p = torch.tensor([0.5, 0.5, 0.0])
    >>> torch.nn.functional.kl_div(p.log(), p, reduction="sum")
    tensor(nan)
    >>> so.kl_div(p.log(), p, reduction="none")[2]
    tensor(0.)

    Args:
        input: The model's log-probabilities.
        target: The true probabilities, which broadcast to the input's shape.
        reduction: ``"batchmean"`` divides the sum by the size of the first axis, which gives the
            mean divergence. As in torch, ``"mean"`` divides by the number of terms. Or ``"sum"``
            or ``"none"``.
        log_target: Whether ``target`` holds log-probabilities.
        mask: Which terms count, or their weights, as in :func:`masked_mean`. For
            ``"batchmean"``, a sample counts by the share of its terms that the mask keeps.
        group: A process group whose ranks' terms all count in the mean.

    Edges:
        A target at or below probability 0 adds 0, whatever the input short of NaN, and has
        gradient 0. Any other target on an input of -inf gives inf, with gradient ``-target``. A
        mean of nothing is 0.
    """
    name = "kl_div"
    check.tensor(name, "input", input)
    sample_size = None
    check_reduction(name, reduction, group, KL_MEANS)
    if reduction == "batchmean":
        reduction = "mean"
        sample_size = 1.0 * max(1, math.prod(input.shape[1:]))
    log_target = check.flag(name, "log_target", log_target)
    op = KlDiv(reduction=reduction, log_target=log_target, sample_size=sample_size)
    return run_loss(op, input, target, mask=mask, group=group)
