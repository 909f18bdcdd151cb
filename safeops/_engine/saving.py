"""The one way from a forward pass to its backward pass.

Autograd saves the operands. Whatever else forward worked out is kept only while no saved-tensor
hook is set, and goes to the first backward pass. Without it, backward works out the same bits
again. So hooks see all that is held, a checkpoint's replay saves the same list on every path, a
result may be changed in place, and a graph may be run twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import compat
from .definition import Operands

#: Who made the forward pass, and what they would like to have again. That may end with the result.
Work = tuple[Any, Sequence[Any]]
NO_WORK: Work = None, ()


def save(ctx: Any, operands: Operands, work: Work, result: Any) -> None:
    ctx.save_for_backward(*operands)
    (maker, kept), version = work, None
    if kept and not compat.saves_tensors_as_they_are():
        kept = ()
    elif kept and kept[-1] is result:
        # The result itself would refer back to its own node.
        kept = () if result.is_inference() else (*kept[:-1], result.detach())
        version = compat.version(result) if kept else None
    ctx.work = maker, kept, version


def take(ctx: Any) -> Work:
    """What `save` kept, which the caller may use up, unless it is the result."""
    maker, kept, version = ctx.work
    if not kept:
        return maker, ()
    ctx.work = maker, (), None
    return maker, kept if version is None or compat.version(kept[-1]) == version else ()
