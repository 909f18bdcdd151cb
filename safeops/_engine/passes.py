"""Chooses the path for each pass: a kernel, blocks, a shortcut, or the formulas op by op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import blocks, compat, derivatives, fusion, observers, rules, second_order, shortcuts
from .blocks import Blocks
from .call import Call
from .definition import Operands, Operator
from .fusion import plans, user_graph
from .fusion.plans import Plan
from .rules import as_tuple
from .saving import Work
from .shortcuts import Shortcut


def forward(op: Operator, call: Call, operands: Operands, ordinary: bool) -> tuple[Any, Work]:
    """`ordinary` is what `compat.are_ordinary` says of the operands."""
    if observers.active:
        observers.notify(op, call, operands)
    plan = plans.plan_for(op, call, operands) if ordinary and fusion.covers(operands[0]) else None
    if plan and (found := plan.forward([*operands], call.group)):
        return found[0], (plan, plan.worth_keeping(found))
    result, work = _plain_forward(op, call, operands, ordinary)
    if not call.dropped:
        return result, work
    if type(work[0]) is Shortcut:
        return result.squeeze_(call.dropped), work
    shape = [size for dim, size in enumerate(result.shape, -result.ndim) if dim not in call.dropped]
    is_plain = type(result) is Tensor
    return compat.untracked_view(result, shape) if is_plain else result.reshape(shape).clone(), work


def _plain_forward(
    op: Operator, call: Call, operands: Operands, ordinary: bool
) -> tuple[Any, Work]:
    if not (ordinary and operands[0].is_cpu):
        rules.assert_valid(op, call, operands)
    if cut := blocks.cut(op, call, operands):
        result, whole = cut.value()
        return result, (Blocks, whole)
    if ordinary and shortcuts.apply_to(op, call, operands):
        return shortcuts.value(op, call, operands)
    if not ordinary and user_graph.takes(operands):
        operands = user_graph.for_forward(operands)
    result, statistics = rules.value(op, call, operands)
    return result, (None, statistics)


def backward(
    op: Operator, call: Call, wanted: tuple[int, ...], grad: Any, operands: Operands, work: Work
) -> list[Tensor]:
    maker, kept = work
    grads = grad if op.results > 1 else (grad,)
    if torch.is_grad_enabled() and call.group is None and compat.are_ordinary((*grads, *operands)):
        first_order = partial(backward, op, call, wanted, grad, operands, work)
        grads = as_tuple(with_axes(call, grad))
        return second_order.gradients(op, call, wanted, grads, operands, first_order)
    # Only a kernel must fear what a saved-tensor hook hands back.
    unknown = grads if type(maker) is Shortcut else (*grads, *operands)
    if torch.is_grad_enabled() or not compat.are_ordinary(unknown):
        smooth, statistics = compat.is_differentiated(), ()
        if staged := not smooth and call.group is None and user_graph.takes((*grads, *operands)):
            operands, statistics = user_graph.for_backward(op, call, grads[0], operands)
        if staged or smooth or compat.transform_is_active() or not compat.is_plain_tensor(grads[0]):
            grad = with_axes(call, grad)
            return derivatives.gradients(
                op, call, wanted, grad, operands, statistics, smooth=smooth
            )
    elif type(maker) is Shortcut:
        return shortcuts.gradients(op, call, wanted, with_axes(call, grad), operands, maker, kept)
    elif type(maker) is Plan:
        found, kept = maker.gradients(wanted, grad, operands, kept, call.group)
        if found:
            return found
    return _plain_backward(op, call, wanted, with_axes(call, grad), operands, (maker, kept))


def _plain_backward(
    op: Operator, call: Call, wanted: Sequence[int], grad: Any, operands: Operands, work: Work
) -> list[Tensor]:
    maker, kept = work
    if call.group is not None:
        # Every rank makes the same collectives, on whichever path: forward's again, or none.
        if not kept:
            maker, kept = _plain_forward(op, call, operands, ordinary=False)[1]
        elif type(maker) is Plan:
            kept, maker = maker.in_axes(kept), None
    cut = blocks.cut(op, call, operands, wanted)
    if kept and (maker is Blocks or (cut and call.group is not None)):
        call = call._replace(whole=kept[0])
    if cut:
        return cut.gradients(wanted, grad, call.whole)
    if maker is None and kept:
        return derivatives.gradients(op, call, wanted, grad, operands, kept)
    return blocks.gradients_of(op, call, wanted, grad, operands)


def kept_shape(call: Call, shape: Sequence[int]) -> list[int]:
    """The shape of a result, with the axes that were dropped."""
    kept = list(shape)
    for dim in sorted(call.dropped, reverse=True):
        kept.insert(len(kept) + 1 + dim, 1)
    return kept


def with_axes(call: Call, grad: Any) -> Any:
    if len(call.dropped) == 1:
        return grad.unsqueeze(call.dropped[0])
    return grad.reshape(kept_shape(call, grad.shape)) if call.dropped else grad
