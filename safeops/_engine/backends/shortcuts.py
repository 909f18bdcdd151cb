"""The CPU's default backend: a fast formula, after which the definition corrects what it missed.

A shortcut is the ordinary, unsafe formula. Every finite element that it returns must be right, and
it marks the others NaN or inf. The definition recomputes only those. `safeops/_cpu` has them all.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import derivatives, private, rules
from ..arithmetic import expand_to
from ..call import Call
from ..definition import Operator, Tensors, named, statistics_of
from ..dtypes import cast
from ..passes import Backward, Forward, Saved
from ..rules import fill_poles, promote
from ..trees import as_tuple, tree_leaves
from .recompute import all_finite, recompute_nonfinite


def _unguarded_value(op: Operator, call: Call, *operands: Any) -> tuple[Tensor, Tensors]:
    statistics = statistics_of(op, call, operands)
    args = named(op, operands, statistics)
    result = fill_poles(op, call, op.value(call, *args), args)
    if statistics is None:
        return result, ()
    is_shared = any(result is x for x in tree_leaves(statistics))
    return result.clone() if is_shared else result, (statistics,)


def _unguarded_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *args: Any) -> Tensor:
    result, zero = op.gradient(call, wrt, grad, *args), op.zero_gradient_where(call, wrt, *args)
    return result if zero is None else torch.where(zero, 0, result)


class Shortcut(NamedTuple):
    """Its functions may read values, and work in place on tensors that they made.

    Where one is missing or returns None, the definition's formula runs, without saturation.
    """

    #: (op, call, *operands): the result; or that and `shared`, to keep it for backward.
    value: Callable[..., Any] = _unguarded_value
    #: (op, call, wrt, grad, *operands, *shared)
    gradient: Callable[..., Tensor | None] | None = None
    #: (op, call, *operands): the intermediates that the gradients of all inputs need.
    shared: Callable[..., Tensors | None] | None = None
    #: (op, call): whether this shortcut serves the call at all.
    when: Callable[..., bool] | None = None
    #: (x): for an operator of one input, the second derivative over the first, in a new tensor.
    second_over_first: Callable[[Tensor], Tensor] | None = None
    #: Whether the second input's gradient is minus the first's.
    antisymmetric: bool = False
    #: Whether `shared` is just the result, which is then kept rather than computed again.
    reads_result: bool = False
    #: Whether its temporaries are several times the input's size, so that it is split sooner.
    needs_memory: bool = False


#: What a shortcut's `value` returns.
Found = Tensor | tuple[Tensor, Tensors] | None
REGISTERED: dict[type[Operator], list[Shortcut]] = {}
_DEFINITION = Shortcut(needs_memory=True)
_ZERO = torch.zeros((), device="cpu")


def register(definitions: Any, *functions: Any, **settings: Any) -> None:
    """Gives a `Shortcut` to a definition or a tuple of them. A subclass doesn't inherit it."""
    for definition in as_tuple(definitions):
        REGISTERED.setdefault(definition, []).append(Shortcut(*functions, **settings))


def find(op: Operator, call: Call) -> Shortcut:
    for shortcut in REGISTERED.get(type(op), ()):
        if shortcut.when is None or shortcut.when(op, call):
            return shortcut
    return _DEFINITION


def accepts(op: Operator, call: Call, operands: Tensors) -> bool:
    """Of ordinary tensors, it takes those on the CPU that aren't empty, for a single result."""
    # Ranks that recomputed different elements would disagree on the number of collectives.
    if not operands[0].is_cpu or call.group is not None or call.segments == 0 or op.results > 1:
        return False
    return 0 not in [x.numel() for x in operands if x is not None]


def forward(job: Forward) -> tuple[Tensor, Saved] | None:
    op, call, operands = job.op, job.call, job.operands
    if not (job.is_ordinary and accepts(op, call, operands)):
        return None
    shortcut, promoted = find(op, call), promote(call, operands)
    found = shortcut.value(op, call, *promoted)
    if found is None:
        shortcut, found = _DEFINITION, _unguarded_value(op, call, *promoted)
    result, shared = found if type(found) is tuple else (found, ())
    result = cast(result, call.dtype)
    if not all_finite(result):
        result = recompute_nonfinite(job, result, partial(_exact_value, op))
    elif shortcut.reads_result and not shared and call.dtype is call.compute_dtype:
        shared = (result,)
    return result.squeeze_(call.dropped) if call.dropped else result, Saved(shortcut, shared)


def backward(job: Backward, saved: Saved | None) -> list[Tensor] | None:
    op, call, operands = job.op, job.call, job.operands
    if not job.is_ordinary:
        return None
    if saved is None:
        # With the statistics at hand, the formulas are the cheaper way.
        if job.statistics is not None or not accepts(op, call, operands):
            return None
        saved = Saved(find(op, call))
    shortcut, shared = saved.plan, saved.tensors
    promoted, grad = promote(call, operands), cast(call.restore_axes(job.grad), call.compute_dtype)
    if not shared and shortcut.shared:
        shared = shortcut.shared(op, call, *promoted)
    statistics = shared[0] if shortcut is _DEFINITION and shared else None
    results: list[Tensor] = []
    for wrt in job.wanted:
        x, result = operands[wrt], None
        if results and shortcut.antisymmetric and _are_alike(x, results[0]):
            # Unlike `neg`, this makes no -0.
            results.append(torch.sub(_ZERO, results[0]))
            continue
        if shortcut.gradient and shared is not None:
            result = shortcut.gradient(op, call, wrt, grad, *promoted, *shared)
        if result is None:
            statistics = statistics_of(op, call, promoted, statistics)
            result = _unguarded_gradient(op, call, wrt, grad, *named(op, promoted, statistics))
        if result.shape != x.shape:
            result = expand_to(result, x).sum_to_size(x.shape)
        result = cast(result, x.dtype)
        if not all_finite(result):
            result = recompute_nonfinite(job, result, partial(_exact_gradient, op, wrt), grad)
        results.append(result)
    return results


def double_backward(op: Operator, call: Call, incoming: Any, tensors: Tensors) -> Tensors | None:
    """The gradients of `grad * f'(x)` by `tensors`, which are grad and x. None to decline."""
    second_over_first = find(op, call).second_over_first
    if second_over_first is None or incoming is None or torch.is_grad_enabled():
        return None
    incoming, grad, x = promote(call, (incoming, *tensors))
    job = Backward(op, call, (x,), private.are_ordinary((incoming, grad, x)), (0,), incoming)
    if not (by_grad := backward(job, None)):
        return None
    by_input = second_over_first(x).mul_(by_grad[0]).mul_(grad)
    return [by_grad[0], by_input] if all_finite(by_input) else None


def _are_alike(x: Tensor, y: Tensor) -> bool:
    return x.dtype is y.dtype and x.shape == y.shape and x.ndim > 0


def _exact_value(op: Operator, call: Call, *operands: Tensor) -> Tensor:
    return rules.value(op, call, operands)[0]


def _exact_gradient(op: Operator, wrt: int, call: Call, grad: Tensor, *operands: Tensor) -> Tensor:
    return derivatives.gradients(op, call, (wrt,), grad, operands)[0]
