"""Entropy and KL divergence, straight from logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._engine import Call, WithStatistics, cast, check, public, run, run_masked
from .._engine.arithmetic import clamp_finite, is_nan
from .._numerics.distribution import UNDERFLOW, Distribution, LogSpaceOperator, Summary, softmax_of
from .._numerics.elementary import Series
from .._numerics.rows import Masked, MaskedPair, rows_of

_SERIES_BELOW = 0.5
# (exp(-u) - 1 + u) / u**2 in that range.
_remainder = Series(lambda k: (-1) ** k / math.factorial(k + 2), 7, 13)


class Entropy(NamedTuple):
    summary: Summary
    #: E[x - peak].
    mean_gap: Tensor


class SoftmaxEntropy(LogSpaceOperator[Entropy]):
    """log(total) - E[x - peak], of which neither term is negative."""

    is_loss = True

    def statistics(self, call: Call, x: Masked) -> Entropy:
        softmax = softmax_of(call, x)
        gaps = softmax.rows.sum(softmax.mass() * softmax.gap().clamp_min(-UNDERFLOW))
        return Entropy(softmax.summary, gaps / softmax.total())

    def value(self, call: Call, x: Masked, stats: Entropy) -> Tensor:
        return softmax_of(call, x, stats.summary).log_total() - stats.mean_gap

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Masked, stats: Entropy) -> Tensor:
        softmax = softmax_of(call, x, stats.summary)
        excess = softmax.per_row(stats.mean_gap) - softmax.gap().clamp_min(-UNDERFLOW)
        return softmax.mass() * excess * softmax.rows.keep(softmax.per_row(grad / softmax.total()))


class Comparison:
    """p = softmax(input) beside q = softmax(target), by way of u = log(q / p)."""

    def __init__(self, p: Distribution, q: Distribution, log_totals: Tensor) -> None:
        self.p, self.q, dtype = p, q, p.logits.dtype
        # Halved, so that it fits however far apart the logits are.
        depths = clamp_finite(p.below_peak(0.5)) - clamp_finite(q.below_peak(0.5))
        if not p.call.can_widen:
            depths = depths + (p.below_peak_error() - q.below_peak_error())
        self.half_ratio = cast(clamp_finite(depths + log_totals * 0.5, dtype), dtype)
        self.close = self.half_ratio.abs() < _SERIES_BELOW / 2
        self.small_ratio = torch.where(self.close, self.half_ratio, 0) * 2

    def curvature(self) -> Tensor:
        """p/q - 1 + u, where they are close."""
        u = self.small_ratio
        return u * u * _remainder(u)

    def half_terms(self) -> Tensor:
        """(q u - q + p) / 2. Unlike q u, none is negative, so their sum doesn't cancel."""
        factor = torch.where(self.close, self.curvature() * 0.5, self.half_ratio - 0.5)
        apart = torch.where(self.close, 0, self.p.fresh_probabilities()) * 0.5
        return self.q.fresh_probabilities() * factor + apart

    def difference(self) -> Tensor:
        """p - q."""
        factor = torch.where(self.close, self.curvature() - self.small_ratio, -1)
        apart = torch.where(self.close, 0, self.p.fresh_probabilities())
        return self.q.fresh_probabilities() * factor + apart


class Divergence(NamedTuple):
    p: Summary
    q: Summary
    #: log(p's total / q's).
    log_totals: Tensor
    #: Half the result, which fits where that doesn't.
    half: Tensor
    #: 1 where q has a class that is impossible under p, which makes the result inf.
    unsupported: Tensor


def _softmaxes(
    call: Call, x: MaskedPair, p: Summary | None = None, q: Summary | None = None
) -> tuple[Distribution, Distribution]:
    rows = rows_of(call, x.mask)
    return Distribution(rows, x.input, p), Distribution(rows, x.target.expand_as(x.input), q)


class SoftmaxKl(WithStatistics[MaskedPair, Divergence]):
    arguments = ("input", "target")
    Operands = MaskedPair
    is_loss = True

    def statistics(self, call: Call, x: MaskedPair) -> Divergence:
        p, q = _softmaxes(call, x)
        log_totals = p.log_total_over(q)
        half = p.rows.sum(Comparison(p, q, log_totals).half_terms())
        unsupported = p.rows.amax(cast(p.is_impossible() & ~q.is_impossible(), p.logits.dtype))
        return Divergence(p.summary, q.summary, log_totals, clamp_finite(half), unsupported)

    def value(self, call: Call, x: MaskedPair, kl: Divergence) -> Tensor:
        is_number = ~is_nan(kl.half)
        result = torch.where((kl.unsupported > 0) & is_number, math.inf, clamp_finite(kl.half * 2))
        return torch.where(self.pole(call, x, kl) & is_number, 0, result)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: MaskedPair, kl: Divergence) -> Tensor:
        p, q = _softmaxes(call, x, kl.p, kl.q)
        comparison, grad = Comparison(p, q, kl.log_totals), p.rows.keep(grad)
        if wrt == 0:
            return comparison.difference() * grad
        # Not q * (u - result), which cancels where q is near 1.
        return q.softmax_backward(comparison.half_ratio, q.fresh_probabilities()) * grad * 2

    def pole(self, call: Call, x: MaskedPair, kl: Divergence) -> Tensor:
        _, q = _softmaxes(call, x, kl.p, kl.q)
        return q.is_empty()

    def zero_gradient_where(self, call: Call, wrt: int, x: MaskedPair, kl: Divergence) -> Tensor:
        p, q = _softmaxes(call, x, kl.p, kl.q)
        return q.logits == -math.inf if wrt else p.rows.or_masked_out(q.is_empty())


@public
def softmax_entropy(
    input: Tensor, dim: int | Sequence[int] | None = -1, *, mask: Tensor | None = None
) -> Tensor:
    """The entropy of ``softmax(input)`` in nats, one for each row.

    ``-(p * log_p).sum()`` is NaN for a banned class, whose logit is ``-inf``, and keeps several
    tensors of the logits' size for backward.

    >>> logits = torch.tensor([0.0, 0.0, -torch.inf])
    >>> -(logits.softmax(0) * logits.log_softmax(0)).sum()
    tensor(nan)
    >>> so.softmax_entropy(logits)
    tensor(0.6931)

    Args:
        input: The logits.
        dim: The axes of the classes.
        mask: Which classes exist, as in :func:`masked_softmax`.

    Edges:
        A masked-out or ``-inf`` logit adds 0 and gets gradient 0, and a row of only those gives 0.
        Several ``+inf`` share the mass.
    """
    return run_masked(SoftmaxEntropy(), input, mask, dim)


@public
def softmax_kl(
    input: Tensor,
    target: Tensor,
    *,
    dim: int | Sequence[int] | None = -1,
    mask: Tensor | None = None,
) -> Tensor:
    """``KL(softmax(target) ‖ softmax(input))`` in nats, one for each row.

    Written out, it is NaN for a class that both ban. For a policy close to its reference it is
    mostly rounding error, and often negative.

    >>> policy = torch.tensor([0.0, 1e-4, -torch.inf])
    >>> reference = torch.tensor([0.0, 0.0, -torch.inf])
    >>> (reference.softmax(0) * (reference.log_softmax(0) - policy.log_softmax(0))).sum()
    tensor(nan)
    >>> round(so.softmax_kl(policy, reference).item(), 13)
    1.25e-09

    Args:
        input: The logits of the approximating distribution.
        target: The logits of the true one, which broadcast to the input's shape.
        dim: The axes of the classes.
        mask: Which classes exist, as in :func:`masked_softmax`.

    Edges:
        A masked-out class has no effect and gets gradient 0, and a row whose target has no mass
        gives 0. A class that only the input bans gives ``inf``; the input's gradient is still
        ``softmax(input) - softmax(target)``, and the target's is finite.
    """
    name = "softmax_kl"
    check.target(name, input, target)
    mask = check.mask(name, mask, input.shape, weights=False)
    return run(SoftmaxKl(), input, target, mask, dims=check.dims(name, dim, input.ndim))
