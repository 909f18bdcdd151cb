"""The autograd Functions of an operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import compat, derivatives, passes, rules, saving
from .call import Call
from .definition import Elementwise, Operands, Operator
from .portable import Portable
from .rules import as_tuple, each


def apply(op: Operator, call: Call, operands: Operands) -> Tensor:
    """Runs an operator on checked, promoted operands. Several results come as a tuple."""
    if compat.autocast_is_on():
        with compat.autocast_off():
            return apply(op, call, operands)
    definition: type = type(op)
    quickly, eagerly, transformably = _functions(definition)
    if compat.are_ordinary(operands):
        if torch.is_grad_enabled():
            return quickly((op, call, True), *operands)
        return passes.forward(op, call, operands, ordinary=True)[0]
    if compat.is_shipping() and not compat.transform_is_active():
        return _inline(op, call, operands)
    if compat.transform_is_active() or compat.forward_mode_is_on():
        # `torch.func` would take a tuple apart.
        return transformably(lambda: (op, call), *operands)
    return eagerly((op, call, False), *operands)


def _inline(op: Operator, call: Call, operands: Operands) -> Any:
    """For an exported or traced model, which holds no Function: autograd gets the value."""
    rules.assert_valid(op, call, operands)
    with Portable():
        result = rules.value(op, call, operands)[0]
    for dim in sorted(call.dropped):
        result = result.squeeze(dim)
    return result


def _backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    if compat.autocast_is_on():
        with compat.autocast_off():
            return _backward(ctx, *grads)
    op, needed = ctx.op, ctx.needs_input_grad
    results: list[Tensor | None] = [None] * len(needed)
    if (grad := grads if op.results > 1 else grads[0]) is not None:
        wanted = _wanted(needed, len(op.arguments))
        found = passes.backward(op, ctx.call, wanted, grad, ctx.saved_tensors, saving.take(ctx))
        for position, wrt in enumerate(wanted):
            results[wrt + 1] = found[position]
    return tuple(results)


@functools.cache
def _wanted(needed: tuple[bool, ...], inputs: int) -> tuple[int, ...]:
    """The inputs that need a gradient. The Function's first argument is no operand."""
    return tuple(wrt for wrt in range(inputs) if needed[wrt + 1])


class _Eager(torch.autograd.Function):
    """Its old-style `forward` is several times cheaper to call, and can leave work for backward."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Operator, Call, bool], *operands: Any) -> Any:
        ctx.op, ctx.call, ordinary = op, call, _ = job
        result, work = passes.forward(op, call, operands, ordinary)
        saving.save(ctx, operands, work, result)
        return result if ordinary else each(compat.as_no_view, result)

    backward = staticmethod(_backward)


class _Transformable(torch.autograd.Function):
    """For `torch.func` and forward mode."""

    @staticmethod
    def forward(job: Callable[[], tuple[Operator, Call]], *operands: Any) -> Any:
        return each(compat.as_no_view, passes.forward(*job(), operands, ordinary=False)[0])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        job, *operands = inputs
        ctx.op, ctx.call = job()
        ctx.shapes = [x.shape for x in as_tuple(output)]
        ctx.set_materialize_grads(ctx.op.results > 1)
        saving.save(ctx, operands, saving.NO_WORK, output)
        ctx.save_for_forward(*operands)

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        op, call = ctx.op, ctx.call
        with compat.inside_jvp():
            primals = [x if x is None else forward_ad.unpack_dual(x)[0] for x in ctx.saved_tensors]
            shapes = [passes.kept_shape(call, shape) for shape in ctx.shapes]
            found = derivatives.tangents(op, call, tangents[: len(op.arguments)], shapes, primals)
            found = [
                x.expand(kept).reshape(shape).clone()
                for x, kept, shape in zip(found, shapes, ctx.shapes, strict=True)
            ]
            return tuple(found) if op.results > 1 else found[0]

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], job: Any, *operands: Any) -> Any:
        # Formulas count axes from the end, so a batch is one more axis in front.
        op, call = job()
        pairs = list(zip(operands, in_dims[1:], strict=True))
        rank = max(x.ndim - (dim is not None) for x, dim in pairs if x is not None)
        batched = []
        for x, dim in pairs:
            if x is not None and (dim is not None or not isinstance(op, Elementwise)):
                x = x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
                x = x[(slice(None), *[None] * (rank + 1 - x.ndim))]
            batched.append(x)
        # `check` can't read a batched tensor, and on the CPU nothing after it looks.
        if batched[0].is_cpu and compat.are_ordinary(batched):
            rules.assert_valid(op, call, batched)
        result = apply(op, call, batched)
        return result, each(lambda _: 0, result)


@functools.cache
def _functions(definition: type) -> tuple[Callable[..., Any], ...]:
    """The Functions under the operator's name, which is how `grad_fn` shows it."""
    eager: Any = type(definition.__name__, (_Eager,), {})
    transformable: Any = type(definition.__name__, (_Transformable,), {})
    return compat.bare_apply(eager), eager.apply, transformable.apply
