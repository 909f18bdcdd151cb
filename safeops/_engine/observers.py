"""The hook through which `watch` sees every call. An empty list costs nothing."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch

from . import careful, compat
from .operator import Operands, Operator

#: Each is told an operator's name and how many of its elements met an edge.
active: list[Callable[[str, int], None]] = []


def notify(op: Operator, operands: Operands) -> None:
    # A checkpoint's replay was counted the first time, and a tracer has no values.
    if compat.is_in_backward() or compat.is_recording_graph() or operands[0].is_meta:
        return
    if op.group is not None:
        # Other ranks may not be watching, so no collective can run, and a row that is empty here
        # may not be empty everywhere.
        op = copy.copy(op)
        op.group, op.outside = None, lambda *_: None
    with torch.no_grad():
        count = careful.count_events(op, operands)
    if count:
        for observer in list(active):
            observer(op.name, count)
