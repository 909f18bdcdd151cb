"""A gradient that may be differentiated again, as one node of the graph.

It costs what an ordinary backward pass does, and holds only the operands. The slower formulas that
autograd can differentiate run only if a second derivative is really asked for.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import compat, derivatives
from .backends import shortcuts
from .definition import Tensors
from .passes import Backward
from .trees import as_tuple


def gradients(job: Backward, first_order: Callable[[], list[Tensor]]) -> list[Tensor]:
    """What `first_order` computes for the job, as the outputs of one differentiable node."""
    op, call, grads = job.op, job.call, as_tuple(job.call.restore_axes(job.grad))
    return list(SecondOrder.apply((op, call, job.wanted, first_order), *grads, *job.operands))


class SecondOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, ...]:
        *ctx.job, first_order = job
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(first_order())

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        (op, call, _), tensors = ctx.job, ctx.saved_tensors
        with compat.autocast_off():
            found = shortcuts.double_backward(op, call, incoming[0], tensors)
            return None, *(found or _by_autograd(ctx, incoming, tensors))


def _by_autograd(ctx: Any, incoming: Tensors, tensors: Tensors) -> list[Tensor | None]:
    (op, call, wanted), needed = ctx.job, ctx.needs_input_grad[1:]
    again = torch.is_grad_enabled()
    with torch.enable_grad(), _without_anomaly_mode():
        # Views give partial derivatives, even if a tensor comes twice or depends on another.
        own = [x.view_as(x) if need else x for x, need in zip(tensors, needed, strict=True)]
        grad, operands = tuple(own[: op.results]) if op.results > 1 else own[0], own[op.results :]
        first = derivatives.gradients(op, call, wanted, grad, operands, differentiable=True)
        used = [pair for pair in zip(first, incoming, strict=True) if pair[1] is not None]
        if not (used := [pair for pair in used if pair[0].requires_grad]):
            return [None] * len(own)
        results, weights = zip(*used, strict=True)
        inputs = [x for x, need in zip(own, needed, strict=True) if need]
        grads = torch.autograd.grad(results, inputs, weights, create_graph=again, allow_unused=True)
    found = iter(grads)
    return [next(found) if need else None for need in needed]


def _without_anomaly_mode() -> contextlib.AbstractContextManager[Any]:
    """A branch that isn't chosen may be NaN. Anomaly mode still checks what comes out."""
    if torch.is_anomaly_enabled():
        return torch.autograd.set_detect_anomaly(False)
    return contextlib.nullcontext()
