"""Variance, standard deviation and standardisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._engine import Call, cast, check, public, run_masked
from .._engine.arithmetic import clamp_finite, one_if_zero
from .._numerics.deviations import Deviations, Moments
from .._numerics.product import product
from .._numerics.rows import Masked, RowOperator, rows_of


class VarianceOperator(RowOperator[Moments]):
    correction: float

    def deviations(self, call: Call, x: Masked, moments: Moments | None = None) -> Deviations:
        return Deviations(rows_of(call, x.mask), x.input, self.correction, moments)

    def statistics(self, call: Call, x: Masked) -> Moments:
        return self.deviations(call, x).moments

    def zero_gradient_where(self, call: Call, wrt: int, x: Masked, moments: Moments) -> Tensor:
        deviations = self.deviations(call, x, moments)
        rows = deviations.rows
        return rows.or_masked_out(rows.broadcast(self.has_zero_gradient(deviations)))

    def pole(self, call: Call, x: Masked, moments: Moments) -> Tensor:
        return self.deviations(call, x, moments).is_undefined()

    def has_zero_gradient(self, deviations: Deviations) -> Tensor:
        return deviations.is_degenerate()


class MaskedVar(VarianceOperator):
    fill: float

    def value(self, call: Call, x: Masked, moments: Moments) -> Tensor:
        deviations = self.deviations(call, x, moments)
        return deviations.unscaled(moments.squares / deviations.divisor(), power=2)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Masked, moments: Moments) -> Tensor:
        deviations = self.deviations(call, x, moments)
        rows = deviations.rows
        slope = deviations.weigh(deviations.values(), moments.max_weight)
        slope = slope * rows.broadcast(2 / deviations.divisor())
        over = () if moments.scale is None else (rows.broadcast(moments.scale),)
        return product(call, rows.keep(rows.broadcast(grad)), slope, over=over)

    def has_zero_gradient(self, deviations: Deviations) -> Tensor:
        # Constant data is no edge here: its second derivative isn't 0.
        return deviations.is_undefined()


class MaskedStd(VarianceOperator):
    fill: float

    def value(self, call: Call, x: Masked, moments: Moments) -> Tensor:
        return self.deviations(call, x, moments).std()

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Masked, moments: Moments) -> Tensor:
        deviations = self.deviations(call, x, moments)
        rows = deviations.rows
        slope = deviations.weigh(deviations.values(), moments.max_weight)
        divisor = deviations.divisor() * deviations.nonzero_std()
        slope = slope * rows.broadcast(divisor.reciprocal())
        return rows.keep(rows.broadcast(grad)) * cast(slope, grad.dtype)


class MaskedStandardize(VarianceOperator):
    reduces = False

    min_std: float | None

    def value(self, call: Call, x: Masked, moments: Moments) -> Tensor:
        deviations = self.deviations(call, x, moments)
        std, scale = deviations.nonzero_std(), moments.scale
        if self.min_std is not None:
            floor = (torch.ones_like(std) if scale is None else scale) * self.min_std
            std = torch.where((deviations.std() < self.min_std) & (floor > 0), floor, std)
        inverse = torch.where(self.has_zero_gradient(deviations), 0, clamp_finite(std.reciprocal()))
        return deviations.rows.keep(deviations.values() * inverse)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Masked, moments: Moments) -> Tensor:
        deviations = self.deviations(call, x, moments)
        rows = deviations.rows
        grad = rows.keep(grad)
        unit = None if call.can_widen else rows.gradient_scale(grad)
        grad = call.widen(grad) if unit is None else grad / unit

        inverse, values = deviations.nonzero_std().reciprocal(), deviations.values()
        through_mean = rows.sum(grad) / one_if_zero(moments.weight)
        through_std = rows.sum(grad * rows.keep(values)) * inverse / deviations.divisor()
        shared = through_mean + values * (through_std * inverse)
        result = (grad - deviations.weigh(shared, moments.max_weight)) * inverse
        result = result if moments.scale is None else result * moments.scale
        if self.min_std is not None:
            centred = grad - deviations.weigh(through_mean, moments.max_weight)
            result = torch.where(deviations.std() < self.min_std, centred / self.min_std, result)
        return result if unit is None else result * unit

    def has_zero_gradient(self, deviations: Deviations) -> Tensor:
        return deviations.is_degenerate() if self.min_std is None else deviations.is_undefined()

    def outside_domain(self, call: Call, x: Masked, moments: Moments) -> Tensor:
        return self.has_zero_gradient(self.deviations(call, x, moments))


class SafeVar(MaskedVar):
    pass


class SafeStd(MaskedStd):
    pass


def variance_options(function: str, correction: float | None, fill: float) -> dict[str, Any]:
    # torch reads None as its default.
    correction = _checked(function, 1.0 if correction is None else correction)
    return {"correction": correction, "fill": check.number(function, "fill", fill)}


def _either(function: str, correction: float | None, unbiased: bool | None) -> float | None:
    if unbiased is None:
        return correction
    meant = float(check.flag(function, "unbiased", unbiased))
    if correction not in (None, 1, meant):
        raise ValueError(
            f"{function}: got both correction={correction} and unbiased={unbiased}. Drop unbiased."
        )
    return meant


def _checked(function: str, correction: float) -> float:
    return check.number(function, "correction", correction, at_least=0)


@public
def masked_var(
    input: Tensor,
    mask: Tensor | None,
    dim: int | Sequence[int] | None = None,
    *,
    correction: float = 1,
    keepdim: bool = False,
    fill: float = 0.0,
    group: ProcessGroup | None = None,
) -> Tensor:
    """The variance of the kept elements: ``Σw(x - mean)² / (Σw - correction·Σw²/Σw)``.

    Written out, it is NaN for a row with one element or none, and NaN in the padding gets in.

    >>> x, mask = torch.tensor([[1.0, 3.0], [5.0, 9.0]]), torch.tensor([[1, 1], [1, 0]])
    >>> mean = (x * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
    >>> ((x - mean).square() * mask).sum(1) / (mask.sum(1) - 1)
    tensor([2., nan])
    >>> so.masked_var(x, mask, 1)
    tensor([2., 0.])

    Args:
        input: The values.
        mask: As in :func:`masked_mean`. Only the ratios between float weights matter.
        dim: The axes to reduce, by default all.
        correction: Without weights, the sum of squares is divided by the count less this.
        keepdim: Whether reduced axes stay, with size 1.
        fill: The result where the denominator is 0 or negative.
        group: A process group whose ranks' elements all count.

    Edges:
        Constant data gives exactly 0, with gradient 0. Masked-out elements and filled rows get
        gradient 0.
    """
    op = MaskedVar(**variance_options("masked_var", correction, fill))
    return run_masked(op, input, mask, dim, keepdim, weights=True, group=group)


@public
def masked_std(
    input: Tensor,
    mask: Tensor | None,
    dim: int | Sequence[int] | None = None,
    *,
    correction: float = 1,
    keepdim: bool = False,
    fill: float = 0.0,
    group: ProcessGroup | None = None,
) -> Tensor:
    """The square root of :func:`masked_var`.

    Taking that root by hand gives constant data a NaN gradient, and overflows with the variance.

    >>> x = torch.tensor([2.0, 2.0, 7.0], requires_grad=True)
    >>> mask = torch.tensor([True, True, False])
    >>> torch.autograd.grad(x[mask].var().sqrt(), x)
    (tensor([nan, nan, 0.]),)
    >>> torch.autograd.grad(so.masked_std(x, mask), x)
    (tensor([0., 0., 0.]),)

    Args:
        input: The values.
        mask: As in :func:`masked_mean`. Only the ratios between float weights matter.
        dim: The axes to reduce, by default all.
        correction: As in :func:`masked_var`.
        keepdim: Whether reduced axes stay, with size 1.
        fill: The result where the variance's denominator is 0 or negative.
        group: A process group whose ranks' elements all count.

    Edges:
        Constant data gives exactly 0, with gradient 0. Masked-out elements and filled rows get
        gradient 0.
    """
    op = MaskedStd(**variance_options("masked_std", correction, fill))
    return run_masked(op, input, mask, dim, keepdim, weights=True, group=group)


@public
def masked_standardize(
    input: Tensor,
    mask: Tensor | None,
    dim: int | Sequence[int] | None,
    *,
    correction: float = 0,
    min_std: float | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``(input - mean) / std`` over the elements that ``mask`` keeps, and 0 at the others.

    For constant data, such as equal rewards, that is 0/0. With an epsilon it is the mean's
    rounding error, blown up to a signal.

    >>> rewards = torch.full((7,), 0.1)
    >>> ((rewards - rewards.mean()) / (rewards.std() + 1e-8)).abs().max() > 0.1
    tensor(True)
    >>> so.masked_standardize(rewards, None, 0)
    tensor([0., 0., 0., 0., 0., 0., 0.])

    Args:
        input: The values.
        mask: As in :func:`masked_mean`. Float weights count in the mean and the variance.
        dim: The axes that share a mean and a variance, or ``None`` for all.
        correction: As in :func:`masked_var`.
        min_std: Where the standard deviation is below this, the divisor is this constant, so that
            rounding noise isn't blown up to 1.
        group: A process group whose ranks' elements all count in the mean and the variance.

    Edges:
        Value and gradient are 0 at masked-out elements, for constant data, and where the
        variance's denominator is 0 or negative. With ``min_std``, constant data is no edge.
    """
    min_std = check.optional_number("masked_standardize", "min_std", min_std, above=0)
    op = MaskedStandardize(correction=_checked("masked_standardize", correction), min_std=min_std)
    return run_masked(op, input, mask, dim, weights=True, group=group)


@public
def safe_var(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    *,
    correction: float | None = 1,
    unbiased: bool | None = None,
    keepdim: bool = False,
    fill: float = 0.0,
) -> Tensor:
    """``Σ(x - mean)² / (n - correction)``, and ``fill`` where that denominator isn't positive.

    torch's is NaN for a single sample, such as the last batch of an epoch.

    >>> sample = torch.tensor([1.5])
    >>> (sample - sample.mean()).square().sum() / (len(sample) - 1)
    tensor(nan)
    >>> so.safe_var(sample)
    tensor(0.)

    Args:
        input: The values.
        dim: The axes to reduce, by default all.
        correction: What is taken off the count: 1 for a sample, 0 for a population.
        unbiased: torch's older spelling: ``False`` is ``correction=0``.
        keepdim: Whether reduced axes stay, with size 1.
        fill: The result for too few elements.

    Edges:
        Constant data gives exactly 0. It and a filled result have gradient 0.
    """
    correction = _either("safe_var", correction, unbiased)
    op = SafeVar(**variance_options("safe_var", correction, fill))
    return run_masked(op, input, None, dim, keepdim)


@public
def safe_std(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    *,
    correction: float | None = 1,
    unbiased: bool | None = None,
    keepdim: bool = False,
    fill: float = 0.0,
) -> Tensor:
    """The square root of :func:`safe_var`.

    torch's is NaN for a single sample. For constant data it can be a rounding error, with a
    gradient that is far from 0.

    >>> x = torch.full((7,), 0.1)
    >>> (x - x.mean()).square().mean().sqrt() > 0
    tensor(True)
    >>> so.safe_std(x)
    tensor(0.)

    Args:
        input: The values.
        dim: The axes to reduce, by default all.
        correction: What is taken off the count: 1 for a sample, 0 for a population.
        unbiased: torch's older spelling: ``False`` is ``correction=0``.
        keepdim: Whether reduced axes stay, with size 1.
        fill: The result for too few elements.

    Edges:
        Constant data gives exactly 0. It and a filled result have gradient 0.
    """
    correction = _either("safe_std", correction, unbiased)
    op = SafeStd(**variance_options("safe_std", correction, fill))
    return run_masked(op, input, None, dim, keepdim)
