"""The root of the mean squared error."""

from typing import NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from .._engine import Call, WithStatistics, cast, check, public, run
from .._engine.arithmetic import one_if_zero
from .._numerics.lengths import Lengths, Norm, difference, prescale_for
from .._numerics.rows import MaskedPair, Rows, has_weights


class Errors(NamedTuple):
    #: What the differences were multiplied by, so that none overflows.
    prescale: Tensor
    norm: Norm
    #: The sum of the weights.
    weight: Tensor


class RmseLoss(WithStatistics[MaskedPair, Errors]):
    """The norm of the differences, each times its weight's root, over the root of the count."""

    arguments = ("input", "target")
    Operands = MaskedPair
    is_loss = True

    def statistics(self, call: Call, x: MaskedPair) -> Errors:
        rows, roots = Rows(call, x.mask), _root_weights(call, x)
        prescale = prescale_for(call, rows.keep(x.input), rows.keep(x.target))
        norm = Lengths(call).measure(_weighted_errors(call, x, prescale))
        weight = rows.count(x.input) if roots is None else call.sum(roots * roots)
        return Errors(prescale, norm, weight)

    def value(self, call: Call, x: MaskedPair, stats: Errors) -> Tensor:
        return Lengths(call).length(stats.norm, stats.weight, stats.prescale)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: MaskedPair, stats: Errors) -> Tensor:
        slope = Lengths(call).scaled(_weighted_errors(call, x, stats.prescale), stats.norm.scale)
        if (roots := _root_weights(call, x)) is not None:
            slope = slope * roots
        factor = one_if_zero(stats.norm.total).rsqrt() * one_if_zero(stats.weight).rsqrt()
        result = cast(slope * factor * grad, grad.dtype)
        return -result if wrt else result

    def zero_gradient_where(self, call: Call, wrt: int, x: MaskedPair, stats: Errors) -> Tensor:
        return Rows(call, x.mask).or_masked_out(stats.norm.total == 0)

    def outside_domain(self, call: Call, x: MaskedPair, stats: Errors) -> Tensor:
        return stats.weight == 0


def _root_weights(call: Call, x: MaskedPair) -> Tensor | None:
    if not has_weights(x.mask):
        return None
    roots = call.widen(x.mask.clamp_min(0)).sqrt().expand_as(x.input)
    return roots if call.can_widen else roots / Lengths(call).peak(roots)


def _weighted_errors(call: Call, x: MaskedPair, prescale: Tensor) -> Tensor:
    rows, roots = Rows(call, x.mask), _root_weights(call, x)
    gap = difference(call, rows.keep(x.input), rows.keep(x.target), prescale)
    return gap if roots is None else gap * roots


@public
def rmse_loss(
    input: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``sqrt(mean((input - target)**2))``, for errors of any size.

    The root of ``F.mse_loss`` has a NaN gradient at a perfect fit, and its squares overflow.

    >>> x, label = torch.tensor([1.0, 2.0], requires_grad=True), torch.tensor([1.0, 2.0])
    >>> torch.autograd.grad(torch.nn.functional.mse_loss(x, label).sqrt(), x)
    (tensor([nan, nan]),)
    >>> torch.autograd.grad(so.rmse_loss(x, label), x)
    (tensor([0., 0.]),)

    Args:
        input: The predictions.
        target: The labels, which broadcast to the input's shape.
        mask: Which terms count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' terms all count in the mean.

    Edges:
        A perfect fit, or a mean of nothing, gives 0 with gradient 0.
    """
    name = "rmse_loss"
    check.target(name, input, target)
    mask, dims = check.mask(name, mask, input.shape, weights=True), tuple(range(-input.ndim, 0))
    return run(RmseLoss(), input, target, mask, dims=dims, group=check.group(name, group))
