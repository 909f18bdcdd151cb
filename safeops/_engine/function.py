"""The autograd Functions of an operator, which choose the path for each pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import careful, compat, fusion, holding, kernels, observers, shortcut, staging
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
    if ordinary and fusion.enabled and (plan := kernels.plan_for(op, operands)):
        result, *statistics = plan.forward([*operands])
        if plan.reads_result:
            holding.hold(op, result)
        return result, (plan, statistics), None
    if ordinary and _has_shortcut(op, operands):
        result = shortcut.value(op, operands)
        if op.dims and (dropped := op.dropped):
            result.squeeze_(dropped)
        # Left on the operator, rows that refer back to it would wait for the garbage collector.
        return result, None, op.__dict__.pop("remembered", ())
    if not ordinary and staging.applies(operands):
        operands = staging.for_forward(operands)
    return _drop_axes(op, careful.value(op, operands)[0]), None, None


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
    elif fused and (launch := fused[0].backward(wanted, grad, operands)):
        plan, statistics = fused
        arguments = [*operands, *statistics, grad]
        if plan.reads_result:
            result = holding.take(op)
            arguments.append(plan.forward([*operands])[0] if result is None else result)
        found = launch(arguments)
    else:
        formula = shortcut.gradients if _has_shortcut(op, operands) else careful.gradients
        found = formula(op, wanted, _restore_axes(op, grad), operands)
    results: list[Tensor | None] = [None] * len(needed)
    for position, wrt in enumerate(wanted):
        results[wrt + 1] = found[position]
    return tuple(results)


def _careful_backward(
    op: Operator, wanted: tuple[int, ...], grad: Tensor, operands: Operands
) -> list[Tensor]:
    """For a pass that is traced, transformed or differentiated."""
    smooth, statistics = compat.is_differentiated(), None
    if not smooth and staging.applies((grad, *operands)):
        operands, statistics = staging.for_backward(op, grad, operands)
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
        return _forward(op, operands, ordinary=False)[0]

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
        return apply(op, batched), 0


@functools.cache
def _functions(definition: type) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Both Functions under the operator's name, which is how `grad_fn` shows it."""
    eager: Any = type(definition.__name__, (_Eager,), {})
    transformable: Any = type(definition.__name__, (_Transformable,), {})
    return compat.bare_apply(eager), transformable.apply
