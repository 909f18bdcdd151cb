"""A gradient that may be differentiated again, as one node of the graph.

It costs what an ordinary backward pass does, and holds only the operands. The smooth formulas run
if a second derivative is really asked for.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import compat, derivatives, shortcuts
from .call import Call
from .definition import Operands, Operator
from .mending import is_finite_throughout
from .rules import promote


def gradients(
    op: Operator,
    call: Call,
    wanted: Sequence[int],
    grads: Sequence[Tensor],
    operands: Operands,
    first_order: Callable[[], list[Tensor]],
) -> list[Tensor]:
    """`grads` has one for each result, with the reduced axes."""
    return list(SecondOrder.apply((op, call, wanted, first_order), *grads, *operands))


class SecondOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, ...]:
        *ctx.job, first_order = job
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(first_order())

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        (op, call, wanted), tensors = ctx.job, ctx.saved_tensors
        needed = ctx.needs_input_grad[1:]
        with compat.autocast_off():
            found = _by_shortcut(op, call, incoming[0], tensors)
            return None, *(found or _by_autograd(op, call, wanted, incoming, tensors, needed))


def _by_shortcut(op: Operator, call: Call, incoming: Any, tensors: Operands) -> list[Tensor] | None:
    shortcut = shortcuts.find(op, call)
    if shortcut.bend is None or incoming is None or torch.is_grad_enabled():
        return None
    grad, x = tensors
    if not (compat.are_ordinary((incoming, grad, x)) and shortcuts.apply_to(op, call, (x,))):
        return None
    incoming, grad, x = promote(call, (incoming, grad, x))
    (by_grad,) = shortcuts.gradients(op, call, (0,), incoming, (x,), shortcut)
    by_input = shortcut.bend(x).mul_(by_grad).mul_(grad)
    return [by_grad, by_input] if is_finite_throughout(by_input) else None


def _by_autograd(
    op: Operator,
    call: Call,
    wanted: Sequence[int],
    incoming: Sequence[Any],
    tensors: Operands,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    goes_on = torch.is_grad_enabled()
    with torch.enable_grad(), _without_false_alarms():
        # An alias each, since one tensor may come twice, or depend on another.
        own = [x.view_as(x) if need else x for x, need in zip(tensors, needed, strict=True)]
        grad = tuple(own[: op.results]) if op.results > 1 else own[0]
        first = derivatives.gradients(op, call, wanted, grad, own[op.results :], smooth=True)
        used = [pair for pair in zip(first, incoming, strict=True) if pair[1] is not None]
        if not (used := [pair for pair in used if pair[0].requires_grad]):
            return [None] * len(own)
        results, weights = zip(*used, strict=True)
        inputs = [x for x, need in zip(own, needed, strict=True) if need]
        found = iter(
            torch.autograd.grad(results, inputs, weights, create_graph=goes_on, allow_unused=True)
        )
    return [next(found) if need else None for need in needed]


def _without_false_alarms() -> contextlib.AbstractContextManager[Any]:
    """A branch that isn't chosen may be NaN. Anomaly mode still checks what comes out."""
    if torch.is_anomaly_enabled():
        return torch.autograd.set_detect_anomaly(False)
    return contextlib.nullcontext()
