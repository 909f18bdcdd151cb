"""The shortcut for the largest and the smallest element of each row."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._engine.call import Call
from .._engine.definition import Operands, Operator
from .._engine.shortcuts import Found, register
from .._ops.extremes import MaskedAmax, MaskedAmin
from .._ops.segments import SegmentAmax
from .rows import quick_rows
from .tools import as_gate, banned, distrust_with, if_small, lowest, where_positive


def _peaks(op: MaskedAmax, call: Call, x: Tensor, mask: Any) -> Operands:
    """The rows, their candidates and peaks, and their counts if one may be empty."""
    rows, candidates = quick_rows(call, mask), op.signed(x)
    if rows.mask is not None:
        candidates = banned(as_gate(rows.mask, x), candidates)
    peak = rows.peak(candidates)
    return rows, candidates, peak, None if lowest(peak) > -math.inf else rows.size(x)


def _value(op: MaskedAmax, call: Call, x: Tensor, mask: Any) -> Found:
    *_, peak, count = shared = _peaks(op, call, x, mask)
    extreme = peak.clone() if op.sign > 0 else -peak
    result = extreme if count is None else torch.where(count > 0, extreme, op.fill)
    return result, if_small(x, shared)


def _gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    rows, candidates, peak, count = operands[2:]
    hits: Tensor = torch.eq(candidates, rows.spread(peak), out=torch.empty_like(candidates))
    # Masked-out elements tie with a peak of -inf.
    share = distrust_with(grad / rows.total(hits), peak)
    return hits.mul_(rows.spread(share if count is None else where_positive(count, share)))


register((MaskedAmax, MaskedAmin, SegmentAmax), _value, _gradient, _peaks)
