"""The negative log-likelihoods of counts: Poisson and negative binomial."""

import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._engine import Call, check, public
from .._engine.arithmetic import clamp_finite, is_nan
from .._numerics import gamma
from .._numerics.elementary import difference_error, log1p, magnitude
from .._numerics.product import times_exp, times_exp_sum
from .checks import parameter
from .pointwise import PointwiseLoss, Reduction, floored, run_loss


def _as_count(y: Tensor) -> Tensor:
    return torch.where(y < 0, 0, y)


def _weighted(call: Call, weight: Tensor, count: Tensor, each: Tensor) -> Tensor:
    if call.can_widen:
        return weight * count * each
    # A small weight multiplies the larger factor first, so that nothing overflows or underflows.
    swap = count < each.abs()
    return weight * torch.where(swap, each, count) * torch.where(swap, count, each)


def _with_rate(call: Call, rate: Tensor, rest: Tensor) -> Tensor:
    """Their sum. A rate that overflows outgrows the rest, which may have overflowed downwards."""
    if call.can_widen:
        return rate + rest
    return torch.where((rate == math.inf) & ~is_nan(rest), rate, rate + rest)


class PoissonNllLoss(PointwiseLoss):
    full: bool

    def term(self, call: Call, weight: Tensor, x: Tensor, y: Tensor) -> Tensor:
        count, rate = call.widen(_as_count(y)), times_exp(call, x, weight)
        each = -call.widen(torch.where(count == 0, clamp_finite(x), x))
        if self.full:
            each = each + gamma.log_factorial_over(clamp_finite(count), x.dtype)
            each = torch.where((count == math.inf) & ~is_nan(x), count, each)
        rest = floored(call, _weighted(call, weight, count, each), weight, x, y)
        total = _with_rate(call, rate, rest)
        return torch.where((x == math.inf) & ~is_nan(y), x, total)

    def term_gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        count = clamp_finite(_as_count(y))
        if wrt == 0:
            return times_exp_sum(call, grad, x, x.new_ones(()), -count)
        if self.full:
            return grad * (gamma.log_factorial_slope(call.widen(count), x.dtype) - x)
        return grad * -x

    def term_zero_gradient_where(self, wrt: int, x: Tensor, y: Tensor) -> Tensor | None:
        return y < 0 if wrt else None

    def term_outside_domain(self, x: Tensor, y: Tensor) -> Tensor:
        return y < 0


class NegativeBinomial:
    """One term, in float64, for a count k, a mean `exp(x)` and a shape `r = exp(s)`.

    Nothing is formed that grows with r, so the formulas tend to Poisson's.
    """

    def __init__(self, call: Call, x: Tensor, count: Tensor, s: Tensor) -> None:
        self.call = call
        self.x, self.k, self.s = (call.widen(clamp_finite(v)) for v in (x, _as_count(count), s))
        self.below = self.x < self.s
        self.lower = torch.where(self.below, self.x, self.s)
        self.gap = magnitude(clamp_finite(self.x - self.s))
        error = difference_error(self.x, self.s).clamp(-1, 1)
        half = (self.gap * -0.5).exp()
        #: The smaller of mean and shape over the larger, in two factors that underflow later.
        self.halves = half, half + half * torch.where(self.below, error, -error)
        self.ratio = self.halves[0] * self.halves[1]
        tail = (-magnitude(self.s)).exp()
        #: 1 / (r + 1) and r / (r + 1).
        self.inverse = torch.where(self.s < 0, 1, tail) / (1 + tail)
        self.complement = torch.where(self.s < 0, tail, 1) / (1 + tail)

    def count_over_shape(self) -> Tensor:
        half = clamp_finite((self.s * -0.5).clamp_max(800).exp())
        return clamp_finite(self.k * half * half)

    def value(self, weight: Tensor) -> Tensor:
        k, s, dtype = self.k, self.s, self.call.compute_dtype
        log_ratio, log_count = log1p(self.ratio), log1p(k)
        # r * log1p(mean / r), which is all there is for a count of 0.
        growth = torch.where(self.below, gamma.log1p_over(self.ratio), self.gap + log_ratio)
        rate = times_exp(self.call, self.lower, weight, growth)
        # log1p(r / mean) - log1p(r / (k + 1)), without the s that both may hold.
        each = torch.minimum(s, log_count) - self.lower
        each = each + (log_ratio - log1p((-(s - log_count).abs()).exp()))
        each = each + gamma.log_factorial_remainder(k, dtype)
        each = each - gamma.log_rising_remainder(k, self.inverse, dtype)
        share = self.count_over_shape()
        shift = torch.where(share > 1e30, k.log() - s, log1p(share))
        return _with_rate(self.call, rate, _weighted(self.call, weight, k, each) + weight * shift)

    def by_mean(self, grad: Tensor) -> Tensor:
        scale = 1 / (1 + self.ratio)
        pull = torch.where(self.below, self.k, self.k * self.halves[0] * self.halves[1])
        return times_exp_sum(self.call, grad, self.lower, scale, -pull * scale)

    def by_shape(self, grad: Tensor) -> Tensor:
        """Three parts, each of which falls as 1 / r: of the mean, of the count, and of both."""
        x, k, s, below, y = self.x, self.k, self.s, self.below, self.inverse
        scale = 1 / (1 + self.ratio)
        # r * (log1p(mean / r) - mean / (mean + r)).
        exponent = torch.where(below, x + (x - s), s)
        error = difference_error(x, s - x) - difference_error(s, x)
        small = (scale - gamma.log1p_remainder(self.ratio)) * (1 + error.clamp(-0.5, 0.5))
        of_mean = torch.where(below, small, self.gap + log1p(self.ratio) - scale)

        # r * (digamma(r + k) - digamma(r)) is `first` and `steps` more, each a little below 1.
        share = self.count_over_shape()
        first, steps = torch.where(k < 1, share / (1 + share), 1), torch.where(k < 1, k, k - 1)
        u = steps * y
        mean_step, near = gamma.log1p_over(u), torch.where(u < 1, u, 0)
        shortfall = torch.where(u < 1, near * gamma.log1p_remainder(near), 1 - mean_step)
        z = y / (1 + u)
        excess = z * gamma.digamma_excess(y, z, self.call.compute_dtype)
        rise = first + steps * self.complement * (mean_step + excess)
        missing = steps * (y + self.complement * (shortfall - excess))
        missing = missing - torch.where(k < 1, first, 0)

        of_both = k * self.halves[0] * self.halves[1] * scale
        rest = torch.where(below, missing - of_both, of_both - rise)
        return times_exp_sum(self.call, grad, exponent, of_mean, clamp_finite(rest))


class NegativeBinomialNllLoss(PointwiseLoss):
    arguments = ("input", "target", "log_shape")

    def needs_float64(self) -> bool:
        return True

    def term(self, call: Call, weight: Tensor, x: Tensor, y: Tensor, s: Tensor) -> Tensor:
        result = NegativeBinomial(call, x, y, s).value(weight)
        impossible = (y > 0) & ((x == -math.inf) | (s == -math.inf))
        impossible = impossible | (y == math.inf) | ((x == math.inf) & (s > -math.inf))
        return torch.where(impossible & ~is_nan(result), math.inf, result)

    def term_gradient(
        self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor, s: Tensor
    ) -> Tensor:
        term = NegativeBinomial(call, x, y, s)
        return term.by_shape(grad) if wrt else term.by_mean(grad)

    def term_outside_domain(self, x: Tensor, y: Tensor, s: Tensor) -> Tensor:
        return y < 0


@public
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    *,
    full: bool = False,
    reduction: Reduction = "mean",
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``exp(input) - target * input``, for a count whose log-rate is ``input``.

    torch's is NaN for a count of 0 at a rate of 0, and inf from a log-rate of 88.7 up in float32.

    >>> log_rate, count = torch.tensor([-torch.inf]), torch.zeros(1)
    >>> torch.nn.functional.poisson_nll_loss(log_rate, count)
    tensor(nan)
    >>> so.poisson_nll_loss(log_rate, count)
    tensor(0.)

    Args:
        input: The logarithms of the rates.
        target: The counts, which broadcast to the input's shape and need not be whole.
        full: Whether to add ``lgamma(target + 1)``, exactly and not by Stirling's formula.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        mask: Which terms count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' terms all count in the mean.

    Edges:
        A negative target counts as 0 and has gradient 0. On a log-rate of -inf a count of 0 adds
        0, and any other gives inf, with slope ``-target``. A loss that doesn't fit saturates and
        keeps its gradient. A mean of nothing is 0.
    """
    op = PoissonNllLoss(reduction=reduction, full=check.flag("poisson_nll_loss", "full", full))
    return run_loss(op, input, target, mask=mask, group=group)


@public
def negative_binomial_nll_loss(
    input: Tensor,
    target: Tensor,
    *,
    log_shape: Tensor | float,
    reduction: Reduction = "mean",
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Minus the log-probability of a count with mean ``mu`` and variance ``mu + mu**2 / shape``.

    Written out, its ``lgamma`` terms cancel as the shape grows, which it does for any data that
    is no more spread than Poisson's. This one tends to :func:`poisson_nll_loss` with ``full=True``.

    >>> log_mean, count, log_shape = torch.tensor([1.0, 7.0, 20.0])
    >>> naive = torch.distributions.NegativeBinomial(log_shape.exp(), logits=log_mean - log_shape)
    >>> abs(naive.log_prob(count)) > 100
    tensor(True)
    >>> so.negative_binomial_nll_loss(log_mean, count, log_shape=log_shape)
    tensor(4.2434)

    Args:
        input: The logarithms of the means.
        target: The counts, which broadcast to the input's shape and need not be whole. They get no
            gradient.
        log_shape: The logarithms of the shapes (inverse dispersions), which broadcast to the
            input's shape.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        mask: Which terms count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' terms all count in the mean.

    Edges:
        A negative target counts as 0. Where ``input`` or ``log_shape`` is -inf a count of 0 adds
        0, and any other gives inf. A ``log_shape`` of inf gives Poisson's loss. A mean of nothing
        is 0.
    """
    name = "negative_binomial_nll_loss"
    check.target(name, input, target)
    log_shape = parameter(name, "log_shape", log_shape, input)
    op = NegativeBinomialNllLoss(reduction=reduction)
    return run_loss(op, input, target.detach(), log_shape, mask=mask, group=group)
