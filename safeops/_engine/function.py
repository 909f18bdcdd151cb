"""The autograd Functions of an operator, which choose the path for each pass."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import blocks, careful, compat, fusion, holding, observers, shortcut, staging
from .fusion import plans
from .operator import Operands, Operator


def apply(op: Operator, operands: Operands) -> Tensor:
    """Runs an operator on checked, promoted operands."""
    definition: type = type(op)
    eager, transformable = _functions(definition)
    if not compat.are_ordinary(operands):
        return transformable(op, *operands)
    if torch.is_grad_enabled():
        return eager(op, *operands)
    return _forward(op, operands, ordinary=True)[0]


def _forward(op: Operator, operands: Operands, ordinary: bool) -> tuple[Tensor, Any, Any]:
    """The result, and for backward a kernel's plan and statistics or what a shortcut remembered.

    Each of the two is None unless the pass took that path.
    """
    if observers.active:
        observers.notify(op, operands)
    first = operands[0]
    plan = plans.plan_for(op, operands) if ordinary and fusion.covers(first) else None
    if plan and (found := plan.forward([*operands], op.group)):
        result, *statistics = found
        if plan.reads_result:
            holding.hold(op, result)
        if op.group is not None:
            op.agreed = plan.in_axes(statistics)
        return result, (plan, statistics), None

    if not (ordinary and first.is_cpu):
        careful.assert_valid(op, operands)
    if _is_large(first) and (cut := blocks.cut(op, operands)):
        return _drop_axes(op, cut.value(_block_value)), None, None
    if ordinary and _has_shortcut(op, operands):
        result = shortcut.value(op, operands)
        if op.dims and (dropped := op.dropped):
            result.squeeze_(dropped)
        # Left on the operator, rows that refer back to it would wait for the garbage collector.
        remembered = op.__dict__.pop("remembered", ())
        # They may be the operands themselves, which a hook wants to be the one to keep.
        return result, None, remembered if compat.saves_tensors_as_they_are() else ()
    if not ordinary and staging.applies(operands):
        operands = staging.for_forward(operands)
    result, kept = careful.value(op, operands)
    if op.group is not None:
        op.agreed = kept
    return _drop_axes(op, result), None, None


def _is_large(x: Tensor) -> bool:
    # Comparing a symbol would tie a traced graph to one side of the limit.
    return type(size := x.numel()) is int and size > blocks.WHOLE_ON_CPU


def _block_value(op: Operator, operands: Operands) -> Tensor:
    if compat.are_ordinary(operands) and _has_shortcut(op, operands):
        result = shortcut.value(op, operands)
        op.__dict__.pop("remembered", ())
        return result
    return careful.value(op, operands)[0]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if compat.autocast_is_on():
        with compat.autocast_off():
            return _backward(ctx, grad)
    op, operands, fused, remembered = ctx.op, ctx.saved_tensors, ctx.fused, ctx.remembered
    needed = ctx.needs_input_grad
    wanted = _wanted(needed, len(op.arguments))
    # Only a kernel must fear what a saved-tensor hook hands back.
    unknown = (grad, *operands) if remembered is None else (grad,)
    if torch.is_grad_enabled() or not compat.are_ordinary(unknown):
        found = _careful_backward(op, wanted, grad, operands)
    elif remembered is not None:
        # A gradient may change it in place, and backward may run again.
        ctx.remembered = ()
        found = shortcut.gradients(op, wanted, _restore_axes(op, grad), operands, remembered)
    elif not (fused and (found := _fused_backward(op, wanted, grad, operands, *fused))):
        found = _plain_backward(op, wanted, _restore_axes(op, grad), operands)
    results: list[Tensor | None] = [None] * len(needed)
    for position, wrt in enumerate(wanted):
        results[wrt + 1] = found[position]
    return tuple(results)


def _fused_backward(
    op: Operator,
    wanted: tuple[int, ...],
    grad: Tensor,
    operands: Operands,
    plan: plans.Plan,
    statistics: Sequence[Tensor],
) -> list[Tensor]:
    """Nothing if the plain path must."""
    if not (launch := plan.backward(wanted, grad, operands)):
        return []
    arguments = [*operands, *statistics, grad]
    if plan.reads_result:
        result = holding.take(op)
        arguments.append(plan.result([*operands]) if result is None else result)
    return launch(arguments, op.group) or []


def _plain_backward(
    op: Operator, wanted: Sequence[int], grad: Tensor, operands: Operands
) -> list[Tensor]:
    if _is_large(operands[0]) and (cut := blocks.cut(op, operands, wanted)):
        return cut.gradients(_block_gradients, wanted, grad)
    return _block_gradients(op, wanted, grad, operands)


def _block_gradients(
    op: Operator, wanted: Sequence[int], grad: Tensor, operands: Operands
) -> list[Tensor]:
    if compat.are_ordinary((grad, *operands)) and _has_shortcut(op, operands):
        return shortcut.gradients(op, wanted, grad, operands)
    return careful.gradients(op, wanted, grad, operands, op.agreed)


def _careful_backward(
    op: Operator, wanted: tuple[int, ...], grad: Tensor, operands: Operands
) -> list[Tensor]:
    """For a pass that is traced, transformed, differentiated or watched by a dispatch mode."""
    smooth, statistics = compat.is_differentiated(), None
    if not smooth and op.group is None and staging.applies((grad, *operands)):
        operands, statistics = staging.for_backward(op, grad, operands)
    elif not (smooth or compat.transform_is_active()) and compat.is_plain_tensor(grad):
        return _plain_backward(op, wanted, _restore_axes(op, grad), operands)
    elif op.whole is not None:
        # Ranks that didn't cut their call exchange the denominator again.
        op = copy.copy(op)
        op.whole = None
    grad = _restore_axes(op, grad)
    return careful.gradients(op, wanted, grad, operands, statistics, smooth=smooth)


@functools.cache
def _wanted(needed: tuple[bool, ...], inputs: int) -> tuple[int, ...]:
    """The inputs that need a gradient. The Function's first argument is the operator."""
    return tuple(wrt for wrt in range(inputs) if needed[wrt + 1])


def _has_shortcut(op: Operator, operands: Operands) -> bool:
    # Ranks that mended different elements would disagree on the number of collectives.
    if op.group is not None or not operands[0].is_cpu or not op.has_shortcut():
        return False
    for x in operands:  # noqa: SIM110 (a generator costs a microsecond more)
        if x is not None and not x.numel():
            return False
    return True


def _drop_axes(op: Operator, result: Tensor) -> Tensor:
    if not (dropped := op.dropped):
        return result
    shape = [size for dim, size in enumerate(result.shape, -result.ndim) if dim not in dropped]
    if type(result) is Tensor:
        return compat.untracked_view(result, shape)
    return result.reshape(shape).clone()


def _kept_shape(op: Operator, shape: Sequence[int]) -> list[int]:
    kept = list(shape)
    for dim in sorted(op.dropped, reverse=True):
        kept.insert(len(kept) + 1 + dim, 1)
    return kept


def _restore_axes(op: Operator, grad: Tensor) -> Tensor:
    if not (op.dims and (dropped := op.dropped)):
        return grad
    if len(dropped) == 1:
        return grad.unsqueeze(dropped[0])
    return grad.reshape(_kept_shape(op, grad.shape))


class _Eager(torch.autograd.Function):
    """For ordinary tensors. Its old-style `forward` is several times cheaper to call."""

    @staticmethod
    def forward(ctx: Any, op: Operator, *operands: Any) -> Tensor:
        # Statistics stay off the saved list, which a checkpoint's replay must match on any path.
        result, ctx.fused, ctx.remembered = _forward(op, operands, ordinary=True)
        ctx.op = op
        ctx.save_for_backward(*operands)
        return result

    backward = staticmethod(_backward)


class _Transformable(torch.autograd.Function):
    """For everything else: `torch.func`, forward mode, tracing and tensor subclasses."""

    @staticmethod
    def forward(op: Operator, *operands: Any) -> Tensor:
        return compat.as_no_view(_forward(op, operands, ordinary=False)[0])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.op, *operands = inputs
        ctx.fused, ctx.remembered, ctx.shape = None, None, output.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None,) * len(ctx.needs_input_grad) if grad is None else _backward(ctx, grad)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        op = ctx.op
        with compat.inside_jvp():
            primals = [x if x is None else forward_ad.unpack_dual(x)[0] for x in ctx.saved_tensors]
            shape = _kept_shape(op, ctx.shape)
            tangent = careful.tangent(op, tangents[: len(op.arguments)], shape, primals)
            return tangent.expand(shape).reshape(ctx.shape).clone()

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], op: Operator, *operands: Any) -> Any:
        # Formulas count axes from the end, so a batch is one more axis in front.
        pairs = list(zip(operands, in_dims[1:], strict=True))
        rank = max(x.ndim - (dim is not None) for x, dim in pairs if x is not None)
        batched = []
        for x, dim in pairs:
            if x is not None and (dim is not None or not op.takes_numbers):
                x = x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
                x = x[(slice(None), *[None] * (rank + 1 - x.ndim))]
            batched.append(x)
        # `check` can't read a batched tensor, and on the CPU nothing after it looks.
        if batched[0].is_cpu and compat.are_ordinary(batched):
            careful.assert_valid(op, batched)
        return apply(op, batched), 0


@functools.cache
def _functions(definition: type) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Both Functions under the operator's name, which is how `grad_fn` shows it."""
    eager: Any = type(definition.__name__, (_Eager,), {})
    transformable: Any = type(definition.__name__, (_Transformable,), {})
    return compat.bare_apply(eager), transformable.apply
