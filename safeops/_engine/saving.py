"""Carries what a forward pass saved to its backward pass, on the autograd node.

The operands go through `save_for_backward`. A backend's other tensors bypass it, because a
checkpoint's recomputation must save the same list whichever backend runs. They are only a cache:
backward computes the same bits without them. So they are dropped if a saved-tensor hook is set, as
checkpointing and offloading do to free memory, and only the first backward pass gets them.
"""

from typing import Any

from . import private
from .definition import Tensors
from .passes import Saved


def save(ctx: Any, operands: Tensors, result: Any, saved: Saved) -> None:
    ctx.save_for_backward(*operands)
    version = None
    if private.saved_tensor_hooks() != ():  # a checkpoint or offloading may want memory freed
        # What a hook hands back may be any kind of tensor, so backward must check it again.
        saved, ctx.is_ordinary = Saved(saved.plan), False
    elif saved.tensors and saved.tensors[-1] is result:
        # Unless it is detached, the result and its node would keep each other alive.
        tensors = () if result.is_inference() else (*saved.tensors[:-1], result.detach())
        saved, version = Saved(saved.plan, tensors), private.version(result) if tensors else None
    ctx.saved = saved, version


def take(ctx: Any) -> Saved:
    """The backend may overwrite these tensors, except for the result."""
    saved, version = ctx.saved
    if not saved.tensors and saved.statistics is None:
        return saved
    ctx.saved = (emptied := Saved(saved.plan)), None
    was_changed_in_place = version is not None and private.version(saved.tensors[-1]) != version
    return emptied if was_changed_in_place else saved
