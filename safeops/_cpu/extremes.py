"""The shortcut for the largest and the smallest element of each row."""

import math
from typing import Any

import torch
from torch import Tensor

from .._engine import Call, Operator, Tensors
from .._engine.backends.shortcuts import Found, register
from .._ops.extremes import MaskedAmax, MaskedAmin
from .._ops.segments import SegmentAmax
from .guards import nan_unless_finite
from .rows import quick_rows
from .tools import as_gate, if_small, lowest, mask_logits, where_positive


def _peaks(op: MaskedAmax, call: Call, x: Tensor, mask: Any) -> Tensors:
    """The rows, their candidates and peaks, and their counts if one may be empty."""
    rows, candidates = quick_rows(call, mask), op.signed(x)
    if rows.mask is not None:
        candidates = mask_logits(as_gate(rows.mask, x), candidates)
    peak = rows.peak(candidates)
    return rows, candidates, peak, None if lowest(peak) > -math.inf else rows.size(x)


def _value(op: MaskedAmax, call: Call, x: Tensor, mask: Any) -> Found:
    *_, peak, count = shared = _peaks(op, call, x, mask)
    extreme = peak.clone() if op.sign > 0 else -peak
    result = extreme if count is None else torch.where(count > 0, extreme, op.fill)
    return result, if_small(x, shared)


def _gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    rows, candidates, peak, count = operands[2:]
    hits: Tensor = torch.eq(candidates, rows.broadcast(peak), out=torch.empty_like(candidates))
    # Masked-out elements tie with a peak of -inf.
    share = nan_unless_finite(grad / rows.total(hits), peak)
    return hits.mul_(rows.broadcast(share if count is None else where_positive(count, share)))


register((MaskedAmax, MaskedAmin, SegmentAmax), _value, _gradient, _peaks)
