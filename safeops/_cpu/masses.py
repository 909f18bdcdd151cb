"""The softmax of each row for shortcuts: masses in the logits' own dtype, seldom shifted."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._engine.call import Call
from .._engine.dtypes import LARGEST, SMALLEST_NORMAL
from .._numerics.distribution import ROOM, exact_shift
from .rows import QuickRows
from .tools import as_gate, banned, is_within, number, or_nan, where_positive

# With peaks below `ROOM`, fewer masses than this can't overflow their sum.
_SHORT = 2**20


class Masses:
    """`masses` is the caller's to change. A row that holds +inf comes out NaN."""

    def __init__(self, call: Call, x: Tensor, mask: Any, peak: Tensor | None = None) -> None:
        self.rows = rows = QuickRows(call, mask)
        self.gate = gate = None if mask is None else as_gate(mask, x)
        self.logits = x if gate is None else banned(gate, x)
        self.peak = rows.peak(self.logits) if peak is None else peak
        self.is_plain = is_within(self.peak, -0.99, ROOM[x.dtype])
        exponent = self.logits
        if not self.is_plain:
            exponent = exponent - exact_shift(self.peak.clamp_min_(-LARGEST[x.dtype]))
        if gate is None or not gate.is_floating_point():
            self.masses = exponent.exp() if self.is_plain else exponent.exp_()
        else:
            # torch's exp is several times slower at -inf.
            self.masses = where_positive(gate, exponent).exp_().mul_(gate)

    def excess(self) -> Tensor:
        """Divides `masses` by the largest of their row, and gives their sum less 1."""
        rows, largest = self.rows, self.rows.peak(self.masses)
        if not self.is_plain:
            largest.clamp_min_(SMALLEST_NORMAL[largest.dtype])
        # Those at the peak are now exactly 1, and have no fraction.
        rest = rows.total(self.masses.div_(largest).frac())
        return rows.total(self.masses).sub_(rest).round_().sub_(number(1, rest)).add_(rest)

    def probabilities(self) -> Tensor:
        """Takes the place of `masses`."""
        total = self.rows.total(self.masses)
        if not self.is_plain or self.masses.numel() >= _SHORT:
            or_nan(total.clamp_min_(SMALLEST_NORMAL[total.dtype]))
        return self.masses.div_(total)

    def gap(self) -> Tensor:
        return self.logits - self.peak
