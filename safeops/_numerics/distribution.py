"""The softmax of each row, in the form that every log-space operator and loss builds on.

The peak is a row's largest logit, and a logit's mass is `exp(x - peak)`, so the probabilities are
the masses over their total. A row is the elements along `dims`, or a segment. `Rows` hides which:
its `sum` and `amax` give a value per row, `broadcast` lines one up with the elements again, and
`keep` replaces the elements that are masked out.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._engine import LARGEST, Call, S, cast, compat
from .._engine.arithmetic import SUM_SCALE
from .elementary import difference_error, log1p
from .rows import Masked, RowOperator, Rows, rows_of

# exp(-x) is 0 in every dtype from here on.
UNDERFLOW = 1024.0
#: Logits up to here need no shift: a million of their exponentials add up to a finite number.
MAX_UNSHIFTED = {dtype: math.log(largest) - 14 for dtype, largest in LARGEST.items()}


class Summary(NamedTuple):
    """What a row's softmax needs beside its logits."""

    #: The largest logit, and never -inf, so that no logit of an empty row equals it.
    peak: Tensor
    #: exp(x - peak) is exp(x - shift) * rescale.
    shift: Tensor
    rescale: Tensor
    #: The total is `top + rest`. `top` is 1 if one logit alone is at the peak, and else 0. They
    #: are kept apart since `1 - p` of that logit is `rest / total`, which would otherwise cancel.
    top: Tensor
    rest: Tensor


def exact_shift(peak: Tensor) -> Tensor:
    """A number to subtract before `exp`, which unlike the peak leaves the logits unrounded.

    Rounding `x - peak` at -70 would cost the result 60 ULP. An integer between x and 0
    subtracts exactly, and so does a peak within a factor of two of x.
    """
    integer = (peak - peak.clamp(0, MAX_UNSHIFTED[peak.dtype])).ceil()
    return torch.where(peak.abs() > 2 * UNDERFLOW, peak, integer)


class Distribution:
    """softmax(x) over `rows`. -inf is a zero probability, and several +inf share the mass."""

    def __init__(self, rows: Rows, x: Tensor, summary: Summary | None = None) -> None:
        self.rows, self.call = rows, rows.call
        self.logits = rows.keep(x, -math.inf)
        self.summary = summary or self._summarise()

    def _summarise(self) -> Summary:
        peak = self.rows.amax(self.logits).clamp_min(-LARGEST[self.logits.dtype])
        shift = exact_shift(peak)
        rescale = torch.where(shift == peak, 0, shift - peak).exp()
        at_peak = self.logits == self.rows.broadcast(peak)
        ties = self.rows.sum_one_hot(torch.where(at_peak, torch.ones_like(self.logits), 0))
        top = cast(ties == 1, peak.dtype)
        self.summary = Summary(peak, shift, rescale, top, top)  # provisional, so `mass` can run
        if compat.is_differentiated():
            return Summary(peak, shift, rescale, *self._split_sum(self.mass()))
        # Both sums need only the peak, so a kernel takes them in one pass.
        below = self.rows.sum(torch.where(at_peak, 0, self.mass()))
        return Summary(peak, shift, rescale, top, below + (ties - top))

    def _split_sum(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x at the logit that is alone at the peak, or 0 without one; and the sum of the others."""
        is_peak = self._is_lone_peak()
        at_peak = self.rows.sum_one_hot(torch.where(is_peak, x, 0))
        return at_peak, self.rows.sum(torch.where(is_peak, 0, x))

    def _is_lone_peak(self) -> Tensor:
        """Where a logit is alone at the peak. Only there can 1 - p cancel."""
        lone_peak = torch.where(self.summary.top > 0.5, self.summary.peak, math.nan)
        return self.logits == self.rows.broadcast(lone_peak)

    def per_row(self, statistic: Tensor) -> Tensor:
        """A value per row, ready for arithmetic with the logits."""
        return self.rows.broadcast(cast(statistic, self.logits.dtype))

    def mass(self, logits: Tensor | None = None) -> Tensor:
        """exp(x - peak), exactly 1 at the peak, for all logits or the given ones."""
        x, row = self.logits if logits is None else logits, self.summary
        peak, shift, rescale = map(self.rows.broadcast, (row.peak, row.shift, row.rescale))
        at_peak = x == peak
        if not compat.is_differentiated():
            return torch.where(at_peak, 1, (x - shift).exp() * rescale)
        exponent = torch.where(x == math.inf, 0, x - torch.where(at_peak, peak, shift))
        return exponent.exp() * torch.where(at_peak, 1, rescale)

    def fresh_probabilities(self) -> Tensor:
        """`probabilities` within two roundings, by a formula that a compiler can't share with
        the summary's, and so won't store in full between the two passes.
        """
        mass = self._minus(self.summary.shift).exp() * self.per_row(self.summary.rescale)
        return mass * self.per_row(self.total().reciprocal())

    def is_empty(self) -> Tensor:
        return self.summary.top + self.summary.rest == 0

    def is_impossible(self) -> Tensor:
        """Where the probability is truly 0, and hasn't only underflowed."""
        peak = self.summary.peak
        floor = torch.where(peak == math.inf, peak.clamp_max(LARGEST[peak.dtype]), -math.inf)
        return self.logits <= self.rows.broadcast(floor)

    def total(self) -> Tensor:
        """The sum of the masses, and 1 for an empty row."""
        return torch.where(self.is_empty(), 1, self.summary.top + self.summary.rest)

    def log_total(self) -> Tensor:
        return log1p(torch.where(self.is_empty(), 0, self.summary.top - 1 + self.summary.rest))

    def log_total_over(self, other: Self) -> Tensor:
        """The difference of both `log_total`s, which keeps its digits where they are close."""
        apart = self.log_total() - other.log_total()
        if self.call.can_widen:
            return apart
        own, others = self.summary, other.summary
        excess = ((own.top - others.top) + (own.rest - others.rest)) / other.total()
        close = (excess.abs() < 0.5) & ~(self.is_empty() | other.is_empty())
        return torch.where(close, log1p(torch.where(close, excess, 0)), apart)

    def probabilities(self) -> Tensor:
        return self.mass() * self.per_row(self.total().reciprocal())

    def gap(self) -> Tensor:
        """x - peak. It is -inf also where that overflows."""
        return self._minus(self.summary.peak)

    def _minus(self, offset: Tensor) -> Tensor:
        return torch.where(self.logits == math.inf, 0, self.logits - self.per_row(offset))

    def below_peak(self, scale: float = 1.0, logits: Tensor | None = None) -> Tensor:
        """(peak - x) * scale in the widest float, where only a scale of 1 can overflow."""
        x = self.logits if logits is None else logits
        peak, wide = self.rows.broadcast(self.call.widen(self.summary.peak)), self.call.widen(x)
        depth = peak - wide if scale == 1 else peak * scale - wide * scale
        return torch.where(x == math.inf, 0, depth)

    def below_peak_error(self) -> Tensor:
        """What rounding takes from `below_peak(0.5)` without a wider dtype."""
        return difference_error(self.rows.broadcast(self.summary.peak) * 0.5, self.logits * 0.5)

    def softmax_backward(self, grad: Tensor, p: Tensor | None = None) -> Tensor:
        """`p * (grad - Σ p * grad)`, rearranged for the peak's logit, where that would cancel."""
        p = self.probabilities() if p is None else p
        # In quarters, so that neither their mean nor a difference from it can overflow.
        quarter = grad * 0.25
        at_peak, elsewhere = self._split_sum(p * quarter)
        of_peak = (at_peak * self.summary.rest - elsewhere * self.summary.top) / self.total()
        others = p * 4 * (quarter - self.per_row(at_peak + elsewhere))
        return torch.where(self._is_lone_peak(), self.per_row(of_peak * 4), others)

    def log_softmax_backward(self, grad: Tensor) -> Tensor:
        """`grad - p * Σ grad`, rearranged for the peak's logit, where that would cancel."""
        # A scale at which the sums fit. Those in float64 need none.
        grad_scale = None if self.call.can_widen else self.rows.gradient_scale(grad)
        grad = grad if grad_scale is None else grad * self.per_row(grad_scale.reciprocal())
        total = self.total()
        at_peak, elsewhere = self._split_sum(grad)
        of_peak = (at_peak * self.summary.rest - elsewhere * self.summary.top) / total
        # The mean can be too large for the logits' dtype where its product with a mass is not.
        mean = (at_peak + elsewhere) / total
        scale = torch.where(mean.abs() > 1 / SUM_SCALE, 1 / SUM_SCALE, torch.ones_like(mean))
        others = grad - self.mass() * self.per_row(mean / scale) * self.per_row(scale)
        result = torch.where(self._is_lone_peak(), self.per_row(of_peak), others)
        return result if grad_scale is None else result * grad_scale

    def without_impossible(self, grad: Tensor) -> Tensor:
        """The result at a -inf logit is a constant, so a gradient that comes in there stops."""
        return torch.where(self.logits == -math.inf, 0, grad)


def softmax_of(call: Call, x: Masked, summary: Summary | None = None) -> Distribution:
    return Distribution(rows_of(call, x.mask), x.input, summary)


class LogSpaceOperator(RowOperator[S]):
    """An operator on logits. One that is -inf or masked out is absent, and has gradient 0."""

    def zero_gradient_where(self, call: Call, wrt: int, x: Masked, stats: S) -> Tensor:
        return rows_of(call, x.mask).keep(x.input, -math.inf) == -math.inf

    def outside_domain(self, call: Call, x: Masked, stats: S) -> Tensor:
        softmax = softmax_of(call, x)
        return softmax.is_empty() if self.reduces else softmax.per_row(softmax.is_empty()) > 0
