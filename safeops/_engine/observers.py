"""The hook through which `watch` sees every call. An empty list costs nothing."""

from collections.abc import Callable

import torch

from . import compat
from .arithmetic import either, expand_to
from .call import Call
from .definition import Operator, Tensors, named, statistics_of
from .dtypes import LARGEST
from .rules import promote
from .trees import as_tuple

#: Each is told an operator's name and how many of its elements met an edge.
active: list[Callable[[str, int], None]] = []


def notify(op: Operator, call: Call, operands: Tensors) -> None:
    # A checkpoint's replay was counted the first time, and a tracer has no values.
    if compat.is_in_backward() or compat.is_recording_graph() or operands[0].is_meta:
        return
    if count := _count_events(op, call, operands):
        for observer in list(active):
            observer(op.name, count)


@torch.no_grad()
def _count_events(op: Operator, call: Call, operands: Tensors) -> int:
    """How many elements lay outside the domain, or were filled or saturated."""
    # Other ranks may not be watching, so no collective can run.
    is_shared, call = call.group is not None, call._replace(group=None)
    operands = promote(call, operands)
    args = named(op, operands, statistics_of(op, call, operands))
    results, pole, count = as_tuple(op.value(call, *args)), op.pole(call, *args), 0
    for raw in results:
        unsaturated = either(pole, op.infinite_where(call, raw, *args))
        count += int(((raw.abs() >= LARGEST[call.dtype]) & ~unsaturated).sum())
    # The first flags mark empty rows. With a group, other ranks may have elements for those.
    for flags in as_tuple(op.outside_domain(call, *args))[is_shared:]:
        if flags is not None:
            count += int((expand_to(flags, results[0]) if op.results == 1 else flags).sum())
    return count
