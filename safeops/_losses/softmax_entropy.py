"""Entropy and KL divergence, straight from logits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import clamp_finite, is_nan
from .._engine.call import Call
from .._engine.dtypes import cast, has_headroom
from .._engine.entry import run, run_masked
from .._engine.public import public
from .._numerics.distribution import (
    SUMMARY_SIZE,
    UNDERFLOW,
    Distribution,
    LogSpaceOperator,
    bounded,
    softmax_of,
)
from .._numerics.elementary import Series
from .._numerics.rows import RowOperator, rows_of

_SERIES_BELOW = 0.5
# (exp(-u) - 1 + u) / u**2 in that range.
_remainder = Series(lambda k: (-1) ** k / math.factorial(k + 2), 7, 13)


class SoftmaxEntropy(LogSpaceOperator):
    """log(total) - E[x - peak], of which neither term is negative."""

    is_loss = True

    def statistics(self, call: Call, x: Tensor, mask: Any) -> tuple[Tensor, ...]:
        softmax = softmax_of(call, x, mask)
        gaps = softmax.rows.sum(softmax.mass() * softmax.gap().clamp_min(-UNDERFLOW))
        return *softmax.summary, gaps / softmax.total()

    def value(self, call: Call, *operands: Any) -> Tensor:
        return softmax_of(call, *operands).log_total() - operands[-1]

    def gradient(self, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
        softmax = softmax_of(call, *operands)
        excess = softmax.each(operands[-1]) - softmax.gap().clamp_min(-UNDERFLOW)
        return softmax.mass() * excess * softmax.rows.keep(softmax.each(grad / softmax.total()))


class Comparison:
    """p = softmax(input) beside q = softmax(target), by way of u = log(q / p)."""

    def __init__(self, p: Distribution, q: Distribution, log_totals: Tensor) -> None:
        self.p, self.q = p, q
        # Halved, so that it fits however far apart the logits are.
        depths = clamp_finite(p.depth(0.5)) - clamp_finite(q.depth(0.5))
        if not has_headroom(p.logits):
            depths = depths + (p.half_depth_error() - q.half_depth_error())
        self.half_ratio = bounded(depths + log_totals * 0.5, p.logits.dtype)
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
        return self.q.fresh_probabilities() * factor + torch.where(
            self.close, 0, self.p.fresh_probabilities()
        )


class SoftmaxKl(RowOperator):
    """After both summaries come log(p's total / q's), half the result, and whether it is inf."""

    arguments = ("input", "target")
    is_loss = True

    def _pair(
        self, call: Call, x: Tensor, target: Tensor, mask: Any, *statistics: Tensor
    ) -> tuple[Distribution, Distribution]:
        rows = rows_of(call, mask)
        p = Distribution(rows, x, statistics)
        return p, Distribution(rows, target.expand_as(x), statistics[SUMMARY_SIZE:])

    def statistics(self, call: Call, *operands: Any) -> tuple[Tensor, ...]:
        p, q = self._pair(call, *operands)
        log_totals = p.log_total_over(q)
        half = p.rows.sum(Comparison(p, q, log_totals).half_terms())
        unsupported = p.rows.amax(cast(p.is_impossible() & ~q.is_impossible(), p.logits.dtype))
        return *p.summary, *q.summary, log_totals, clamp_finite(half), unsupported

    def value(self, call: Call, *operands: Any) -> Tensor:
        half, unsupported = operands[-2:]
        result = torch.where((unsupported > 0) & ~is_nan(half), math.inf, clamp_finite(half * 2))
        return torch.where(self.pole(call, *operands) & ~is_nan(half), 0, result)

    def gradient(self, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
        p, q = self._pair(call, *operands)
        comparison, grad = Comparison(p, q, operands[-3]), p.rows.keep(grad)
        if wrt == 0:
            return comparison.difference() * grad
        # Not q * (u - result), which cancels where q is near 1.
        return q.pull_probabilities(comparison.half_ratio, q.fresh_probabilities()) * grad * 2

    def pole(self, call: Call, *operands: Any) -> Tensor:
        return self._pair(call, *operands)[1].is_empty()

    def flat(self, call: Call, wrt: int, *operands: Any) -> Tensor:
        p, q = self._pair(call, *operands)
        return q.logits == -math.inf if wrt else p.rows.or_dropped(q.is_empty())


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
