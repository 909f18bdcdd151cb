"""The hook through which `watch` sees every call. An empty list costs nothing."""

from __future__ import annotations

from collections.abc import Callable

import torch

from . import compat
from .arithmetic import either, expand_to
from .call import Call
from .definition import Operands, Operator
from .dtypes import LARGEST
from .rules import as_tuple, promote

#: Each is told an operator's name and how many of its elements met an edge.
active: list[Callable[[str, int], None]] = []


def notify(op: Operator, call: Call, operands: Operands) -> None:
    # A checkpoint's replay was counted the first time, and a tracer has no values.
    if compat.is_in_backward() or compat.is_recording_graph() or operands[0].is_meta:
        return
    if count := _count_events(op, call, operands):
        for observer in list(active):
            observer(op.name, count)


@torch.no_grad()
def _count_events(op: Operator, call: Call, operands: Operands) -> int:
    """How many elements lay outside the domain, or were filled or saturated."""
    # Other ranks may not be watching, so no collective can run.
    is_shared, call = call.group is not None, call._replace(group=None)
    operands = promote(call, operands)
    operands += op.statistics(call, *operands)
    results, pole, count = as_tuple(op.value(call, *operands)), op.pole(call, *operands), 0
    for raw in results:
        unsaturated = either(pole, op.infinite(call, raw, *operands))
        count += int(((raw.abs() >= LARGEST[call.dtype]) & ~unsaturated).sum())
    # The first flags are of rows, and one that is empty here may not be empty everywhere.
    for flags in as_tuple(op.outside(call, *operands))[is_shared:]:
        if flags is not None:
            count += int((expand_to(flags, results[0]) if op.results == 1 else flags).sum())
    return count
