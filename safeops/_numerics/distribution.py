"""The softmax of each row, in the form that every log-space operator and loss builds on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine import compat
from .._engine.arithmetic import SUM_SCALE, clamp_finite
from .._engine.call import Call
from .._engine.dtypes import LARGEST, cast, has_headroom, widen
from .elementary import difference_error, log1p
from .rows import RowOperator, Rows, rows_of

# exp(-x) is 0 in every dtype from here on.
UNDERFLOW = 1024.0
#: Logits up to here need no shift: a million of their exponentials add up to a finite number.
ROOM = {dtype: math.log(largest) - 14 for dtype, largest in LARGEST.items()}


class Summary(NamedTuple):
    """What a row's softmax needs beside its logits. Masses are relative to the largest."""

    #: The largest logit, and never -inf, so that no logit of an empty row equals it.
    peak: Tensor
    #: exp(x - peak) is exp(x - shift) * rescale.
    shift: Tensor
    rescale: Tensor
    #: The mass of a logit that is alone at the peak, or 0, and that of the others. Added up, a
    #: small rest would lose its digits.
    top: Tensor
    rest: Tensor


SUMMARY_SIZE = len(Summary._fields)


def exact_shift(peak: Tensor) -> Tensor:
    """A number to subtract before `exp`, which unlike the peak leaves the logits unrounded.

    Rounding `x - peak` at -70 would cost the result 60 ULP. A whole number between x and 0
    subtracts exactly, and so does a peak within a factor of two of x.
    """
    whole = (peak - peak.clamp(0, ROOM[peak.dtype])).ceil()
    return torch.where(peak.abs() > 2 * UNDERFLOW, peak, whole)


class Distribution:
    """softmax(x) over `rows`. -inf is a zero probability, and several +inf share the mass."""

    def __init__(self, rows: Rows, x: Tensor, summary: Sequence[Tensor] = ()) -> None:
        self.rows = rows
        self.logits = rows.keep(x, -math.inf)
        self.summary = Summary(*summary[:SUMMARY_SIZE]) if summary else self._summarise()

    def _summarise(self) -> Summary:
        peak = self.rows.amax(self.logits).clamp_min(-LARGEST[self.logits.dtype])
        shift = exact_shift(peak)
        rescale = torch.where(shift == peak, 0, shift - peak).exp()
        at_peak = self.logits == self.rows.spread(peak)
        ties = self.rows.single(torch.where(at_peak, torch.ones_like(self.logits), 0))
        top = cast(ties == 1, peak.dtype)
        self.summary = Summary(peak, shift, rescale, top, top)
        if compat.is_differentiated():
            return Summary(peak, shift, rescale, *self._split_sum(self.mass()))
        # Both sums need only the peak, so a kernel takes them in one pass.
        below = self.rows.sum(torch.where(at_peak, 0, self.mass()))
        return Summary(peak, shift, rescale, top, below + (ties - top))

    def _split_sum(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x at the logit that leads, or 0 without one, and the sum of the others."""
        leads = self._leads()
        lead = self.rows.single(torch.where(leads, x, 0))
        return lead, self.rows.sum(torch.where(leads, 0, x))

    def _leads(self) -> Tensor:
        """Where a logit is alone at the peak. Only there can 1 - p cancel."""
        lone_peak = torch.where(self.summary.top > 0.5, self.summary.peak, math.nan)
        return self.logits == self.rows.spread(lone_peak)

    def each(self, statistic: Tensor) -> Tensor:
        """A value per row, ready for arithmetic with the logits."""
        return self.rows.spread(cast(statistic, self.logits.dtype))

    def mass(self, logits: Tensor | None = None) -> Tensor:
        """exp(x - peak), exactly 1 at the peak, for all logits or the given ones."""
        x = self.logits if logits is None else logits
        peak, shift, rescale = map(self.rows.spread, self.summary[:3])
        at_peak = x == peak
        if not compat.is_differentiated():
            return torch.where(at_peak, 1, (x - shift).exp() * rescale)
        exponent = torch.where(x == math.inf, 0, x - torch.where(at_peak, peak, shift))
        return exponent.exp() * torch.where(at_peak, 1, rescale)

    def fresh_probabilities(self) -> Tensor:
        """`probabilities` within two roundings, by a formula that a compiler can't share with
        the summary's, and so won't store in full between the two passes.
        """
        exponent = torch.where(
            self.logits == math.inf, 0, self.logits - self.each(self.summary.shift)
        )
        mass = exponent.exp() * self.each(self.summary.rescale)
        return mass * self.each(self.total().reciprocal())

    def is_empty(self) -> Tensor:
        return self.summary.top + self.summary.rest == 0

    def is_impossible(self, logits: Tensor | None = None) -> Tensor:
        """Where the probability is truly 0, and hasn't only underflowed."""
        x = self.logits if logits is None else logits
        peak = self.summary.peak
        floor = torch.where(peak == math.inf, peak.clamp_max(LARGEST[peak.dtype]), -math.inf)
        return x <= self.rows.spread(floor)

    def total(self) -> Tensor:
        """The sum of the masses, and 1 for an empty row."""
        return torch.where(self.is_empty(), 1, self.summary.top + self.summary.rest)

    def log_total(self) -> Tensor:
        return log1p(torch.where(self.is_empty(), 0, self.summary.top - 1 + self.summary.rest))

    def log_total_over(self, other: Distribution) -> Tensor:
        """The difference of both `log_total`s, which keeps its digits where they are close."""
        apart = self.log_total() - other.log_total()
        if has_headroom(self.logits):
            return apart
        own, others = self.summary, other.summary
        excess = ((own.top - others.top) + (own.rest - others.rest)) / other.total()
        close = (excess.abs() < 0.5) & ~(self.is_empty() | other.is_empty())
        return torch.where(close, log1p(torch.where(close, excess, 0)), apart)

    def probabilities(self) -> Tensor:
        return self.mass() * self.each(self.total().reciprocal())

    def gap(self) -> Tensor:
        """x - peak. It is -inf also where that overflows."""
        return torch.where(self.logits == math.inf, 0, self.logits - self.each(self.summary.peak))

    def depth(self, scale: float = 1.0, logits: Tensor | None = None) -> Tensor:
        """(peak - x) * scale in the widest float, where only a scale of 1 can overflow."""
        x = self.logits if logits is None else logits
        peak, wide = self.rows.spread(widen(self.summary.peak)), widen(x)
        depth = peak - wide if scale == 1 else peak * scale - wide * scale
        return torch.where(x == math.inf, 0, depth)

    def half_depth_error(self) -> Tensor:
        """What rounding takes from `depth(0.5)` without a wider dtype."""
        return difference_error(self.rows.spread(self.summary.peak) * 0.5, self.logits * 0.5)

    def pull_probabilities(self, grad: Tensor, p: Tensor | None = None) -> Tensor:
        """A gradient of the probabilities, `p` if they are known, pulled back to the logits."""
        grad, unit = self._in_units(grad)
        p = self.probabilities() if p is None else p
        at_lead, elsewhere = self._split_sum(p * grad)
        lead = (at_lead * self.summary.rest - elsewhere * self.summary.top) / self.total()
        # Halves, since the difference can overflow.
        others = (p + p) * (grad * 0.5 - self.each((at_lead + elsewhere) * 0.5))
        result = torch.where(self._leads(), self.each(lead), others)
        return result if unit is None else result * self.each(unit)

    def pull_log_probabilities(self, grad: Tensor) -> Tensor:
        """A gradient of the log-probabilities, pulled back to the logits."""
        grad, unit = self._in_units(grad)
        total = self.total()
        at_lead, elsewhere = self._split_sum(grad)
        lead = (at_lead * self.summary.rest - elsewhere * self.summary.top) / total
        # The mean can be too large for the logits' dtype where its product with a mass is not.
        mean = (at_lead + elsewhere) / total
        scale = torch.where(mean.abs() > 1 / SUM_SCALE, 1 / SUM_SCALE, torch.ones_like(mean))
        others = grad - self.mass() * self.each(mean / scale) * self.each(scale)
        result = torch.where(self._leads(), self.each(lead), others)
        return result if unit is None else result * unit

    def without_impossible(self, grad: Tensor) -> Tensor:
        """The result at a -inf logit is a constant, so a gradient that comes in there stops."""
        return torch.where(self.logits == -math.inf, 0, grad)

    def _in_units(self, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        if has_headroom(grad):
            return grad, None
        unit = self.rows.gradient_unit(grad)
        return grad * self.each(unit.reciprocal()), unit


def softmax_of(call: Call, x: Tensor, mask: Any, *statistics: Tensor) -> Distribution:
    return Distribution(rows_of(call, mask), x, statistics)


class LogSpaceOperator(RowOperator):
    """Its statistics begin with the rows' `Summary`."""

    def statistics(self, call: Call, x: Tensor, mask: Any) -> tuple[Tensor, ...]:
        return softmax_of(call, x, mask).summary

    def flat(self, call: Call, wrt: int, *operands: Any) -> Tensor:
        return softmax_of(call, *operands).logits == -math.inf

    def outside(self, call: Call, *operands: Any) -> Tensor:
        softmax = softmax_of(call, *operands)
        return softmax.is_empty() if self.reduces else softmax.each(softmax.is_empty()) > 0


def scaled_product(factor: Tensor, term: Tensor, scale: float, infinite: Tensor) -> Tensor:
    """A term for `divided_sum`, which at its small scale must be infinite only if it truly is.

    A factor of 0 gives 0, whatever the term.
    """
    result = torch.where(factor == 0, 0, factor * term)
    if scale == 1:
        return result
    limit = LARGEST[result.dtype] * math.sqrt(scale)
    return torch.where(infinite, result, result.clamp(-limit, limit))


def bounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x in `dtype`, and finite unless it is NaN."""
    return cast(clamp_finite(x, dtype), dtype)
