"""The autograd Functions of an operator, which hand each pass to a backend."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import compat, derivatives, passes, private, rules, saving, second_order
from .backends import BACKENDS, formulas
from .call import Call
from .definition import Elementwise, Operator, Tensors
from .passes import Backend, Backward, Forward, Saved
from .portable import Portable
from .trees import as_tuple, tree_map

#: Each is shown every call before it runs. `watch` adds one.
observers: list[Callable[[Operator, Call, Tensors], None]] = []


def apply(op: Operator, call: Call, operands: Tensors) -> Tensor:
    """Runs an operator on checked, promoted operands. Several results come as a tuple."""
    if call.under_autocast and compat.autocast_is_on():
        with compat.autocast_off():
            return apply(op, call, operands)
    definition: type = type(op)
    apply_directly, apply_eager, apply_transformable = _functions(definition)
    if private.are_ordinary(operands):
        if torch.is_grad_enabled():
            return apply_directly((op, call, True), *operands)
        return _forward(op, call, operands, is_ordinary=True)[0]
    if compat.is_shipping() and not private.transform_is_active():
        return _inline(op, call, operands)
    if private.transform_is_active() or private.forward_mode_is_on():
        # In a closure, since `torch.func` would flatten a tuple and lose the types in it.
        return apply_transformable(lambda: (op, call), *operands)
    return apply_eager((op, call, False), *operands)


def _inline(op: Operator, call: Call, operands: Tensors) -> Any:
    """An exported or traced model can't hold a Function, so it gets the value's formula alone."""
    rules.assert_valid(op, call, operands)
    with Portable():
        if isinstance(op, Elementwise) and compat.may_run_backward():
            operands = rules.detach_zero_gradients(op, call, operands)
        result = rules.value(op, call, operands)[0]
        if compat.must_stand_alone() or not compat.has_assertions(operands[0]):
            result = rules.nan_unless_valid(op, call, operands, result)
    for dim in sorted(call.dropped):
        result = result.squeeze(dim)
    return result


def _forward(
    op: Operator, call: Call, operands: Tensors, is_ordinary: bool
) -> tuple[Any, Saved, Backend]:
    for observe in observers[:]:
        observe(op, call, operands)
    # The public function has read the values of ordinary CPU tensors, and raised on wrong ones.
    is_validated = is_ordinary and operands[0].is_cpu
    job = Forward(op, call, operands, is_ordinary, is_validated)
    if compat.has_assertions(operands[0]):
        return passes.forward(BACKENDS, job)
    result, saved, backend = passes.forward(BACKENDS, job)
    return rules.nan_unless_valid(op, call, operands, result), saved, backend


def _backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    if compat.autocast_is_on():
        with compat.autocast_off():
            return _backward(ctx, *grads)
    op, call, needed, grad = ctx.op, ctx.call, ctx.needs_input_grad, grads[0]
    if op.results > 1:
        call = call._replace(used_results=tuple([x is not None for x in grads]))
        grad = grads = _with_zeros(grads, ctx.shapes)
    results: list[Tensor | None] = [None] * len(needed)
    if grads[0] is not None:
        operands, saved = ctx.saved_tensors, saving.take(ctx)
        is_ordinary = private.are_ordinary(grads if ctx.is_ordinary else (*grads, *operands))
        wanted = _wanted(needed, len(op.arguments))
        job = Backward(op, call, operands, is_ordinary, wanted, grad, saved.statistics)
        for position, gradient in enumerate(_gradients(job, saved, ctx.backend)):
            results[wanted[position] + 1] = gradient
    return tuple(results)


def _gradients(job: Backward, saved: Saved, saved_by: Backend | None) -> list[Tensor]:
    """Runs a backward pass, with care for higher derivatives, transforms and process groups."""
    has_group = job.call.group is not None
    if torch.is_grad_enabled() and job.is_ordinary and not has_group:
        return second_order.gradients(job, lambda: _gradients(job, saved, saved_by))
    if torch.is_grad_enabled() or (not job.is_ordinary and _is_transformed(job.grad)):
        # Only the formulas can be differentiated or batched, and they must start from the inputs.
        # A compiled first derivative is neither, and would otherwise compute its statistics twice.
        is_first = not (compat.is_differentiated() or private.transform_is_active())
        known = job.statistics if is_first and compat.is_recording_graph() else None
        return formulas.backward(replace(job, statistics=known), None)
    if has_group and not saved.tensors and saved.statistics is None:
        # The statistics were dropped, and a kernel gets them back only by running forward again.
        # All ranks must make the same collectives, so those on other backends run it again too.
        again = Forward(job.op, job.call, job.operands, job.is_ordinary)
        _, saved, saved_by = passes.forward(BACKENDS, again)
        job = replace(job, statistics=saved.statistics)
    return passes.backward(BACKENDS, job, saved, saved_by)


def _is_transformed(grad: Any) -> bool:
    """Whether backward runs in forward mode or under `torch.func`, or on a subclass or a batch."""
    is_plain = compat.is_plain_tensor(as_tuple(grad)[0])
    return compat.is_differentiated() or private.transform_is_active() or not is_plain


def _with_zeros(grads: Tensors, shapes: Sequence[torch.Size]) -> tuple[Any, ...]:
    """The gradients of several results, with zeros for those that the loss doesn't use."""
    if (like := next((grad for grad in grads if grad is not None), None)) is None:
        return tuple(grads)
    zeros = functools.partial(torch.zeros, dtype=like.dtype, device=like.device)
    return tuple(zeros(n) if grad is None else grad for grad, n in zip(grads, shapes, strict=True))


@functools.cache
def _wanted(needed: tuple[bool, ...], inputs: int) -> tuple[int, ...]:
    """The inputs that need a gradient. The Function's first argument is no operand."""
    return tuple(wrt for wrt in range(inputs) if needed[wrt + 1])


class _Eager(torch.autograd.Function):
    """A `forward` that takes `ctx` is several times cheaper to call, and can save intermediates."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Operator, Call, bool], *operands: Any) -> Any:
        ctx.op, ctx.call, ctx.is_ordinary = op, call, is_ordinary = job
        result, saved, ctx.backend = _forward(op, call, operands, is_ordinary)
        saving.save(ctx, operands, result, saved)
        if op.results > 1:
            ctx.shapes = [x.shape for x in result]
            ctx.set_materialize_grads(False)
        return result if is_ordinary else tree_map(private.untracked_alias, result)

    backward = staticmethod(_backward)


class _Transformable(torch.autograd.Function):
    """For `torch.func` and forward mode."""

    @staticmethod
    def forward(job: Callable[[], tuple[Operator, Call]], *operands: Any) -> Any:
        return tree_map(private.untracked_alias, _forward(*job(), operands, is_ordinary=False)[0])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        job, *operands = inputs
        (ctx.op, ctx.call), ctx.is_ordinary, ctx.backend = job(), False, None
        ctx.shapes = [x.shape for x in as_tuple(output)]
        ctx.set_materialize_grads(False)
        saving.save(ctx, operands, output, Saved())
        ctx.save_for_forward(*operands)

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        op, call = ctx.op, ctx.call
        with compat.inside_jvp():
            # torch has one level of forward mode, and under `torch.compile` forgets that it is on.
            primals = tree_map(lambda x: forward_ad.unpack_dual(x, level=0)[0], ctx.saved_tensors)
            shapes = [call.keepdim_shape(shape) for shape in ctx.shapes]
            found = derivatives.tangents(op, call, tangents[: len(op.arguments)], shapes, primals)
            triples = zip(found, shapes, ctx.shapes, strict=True)
            found = [x.expand(kept).reshape(shape).clone() for x, kept, shape in triples]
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
        # The public function couldn't read the batched values, and CPU backends assume it has.
        if batched[0].is_cpu and private.are_ordinary(batched):
            rules.assert_valid(op, call, batched)
        result = apply(op, call, batched)
        return result, tree_map(lambda _: 0, result)


@functools.cache
def _functions(definition: type) -> tuple[Callable[..., Any], ...]:
    """`apply` of Functions that are named after the operator, which `grad_fn` then shows."""
    eager: Any = type(definition.__name__, (_Eager,), {})
    transformable: Any = type(definition.__name__, (_Transformable,), {})
    return compat.bare_apply(eager), eager.apply, transformable.apply
