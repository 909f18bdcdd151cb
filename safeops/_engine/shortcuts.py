"""The plain path on the CPU: try a fast formula, and mend only what it got wrong.

An element that a shortcut returns finite must be right. The definition recomputes the others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import derivatives, rules
from .arithmetic import expand_to
from .call import Call
from .definition import Operands, Operator
from .dtypes import cast
from .mending import is_finite_throughout, mend
from .rules import as_tuple, fill_poles, promote
from .saving import Work


def _bare_value(op: Operator, call: Call, *operands: Any) -> tuple[Tensor, Operands]:
    statistics = op.statistics(call, *operands)
    operands += statistics
    result = fill_poles(op, call, op.value(call, *operands), operands)
    return result.clone() if any(result is x for x in statistics) else result, statistics


def _bare_gradient(op: Operator, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
    result, flat = op.gradient(call, wrt, grad, *operands), op.flat(call, wrt, *operands)
    return result if flat is None else torch.where(flat, 0, result)


class Shortcut(NamedTuple):
    """Its functions may look at values, and work in place on tensors of their own.

    Each may return None, which stands for the definition's formula without the rules around it.
    """

    #: (op, call, *operands): the result; or that and `shared`, if backward had better keep it.
    value: Callable[..., Any] = _bare_value
    #: (op, call, wrt, grad, *operands, *shared)
    gradient: Callable[..., Tensor | None] = _bare_gradient
    #: (op, call, *operands): the work that the gradients share.
    shared: Callable[..., Operands | None] | None = None
    #: (op, call): whether this shortcut serves the call at all.
    when: Callable[..., bool] | None = None
    #: (x): for one argument, the second derivative over the first, in a tensor of its own.
    bend: Callable[[Tensor], Tensor] | None = None
    #: Whether the second input's gradient is minus the first's.
    antisymmetric: bool = False
    #: Whether the result can be all of `shared`.
    reads_result: bool = False
    #: Whether it holds several times the input, and so needs `blocks` sooner.
    is_bulky: bool = False
    #: For CPU kernels: whether to finish one row before the next, and a definition whose gradient
    #: takes the result as its last statistic.
    is_memory_bound: bool = False
    from_result: Operator | None = None


_BARE = Shortcut(shared=lambda op, call, *operands: op.statistics(call, *operands), is_bulky=True)
#: What a shortcut's `value` returns.
Found = Tensor | tuple[Tensor, Operands] | None
REGISTERED: dict[type[Operator], list[Shortcut]] = {}


def register(definitions: Any, *functions: Any, **settings: Any) -> None:
    """Gives a `Shortcut` to a definition or a tuple of them. A subclass doesn't inherit it."""
    for definition in as_tuple(definitions):
        REGISTERED.setdefault(definition, []).append(Shortcut(*functions, **settings))


def find(op: Operator, call: Call) -> Shortcut:
    for shortcut in REGISTERED.get(type(op), ()):
        if shortcut.when is None or shortcut.when(op, call):
            return shortcut
    return _BARE


def apply_to(op: Operator, call: Call, operands: Operands) -> bool:
    """For ordinary tensors: whether there are values to look at, in one result."""
    # Ranks that mended different elements would disagree on the number of collectives.
    if not operands[0].is_cpu or call.group is not None or call.segments == 0 or op.results > 1:
        return False
    for x in operands:  # noqa: SIM110 (a generator costs a microsecond more)
        if x is not None and not x.numel():
            return False
    return True


def value(op: Operator, call: Call, operands: Operands) -> tuple[Tensor, Work]:
    """The result has its reduced axes, and is a tensor of its own."""
    shortcut, promoted = find(op, call), promote(call, operands)
    found = shortcut.value(op, call, *promoted)
    if found is None:
        shortcut, found = _BARE, _bare_value(op, call, *promoted)
    result, kept = found if type(found) is tuple else (found, ())
    result = cast(result, call.dtype)
    if not is_finite_throughout(result):
        result = mend(
            op, call, result, operands, lambda part, *rows: rules.value(op, part, rows)[0]
        )
    elif shortcut.reads_result and not kept and call.dtype is call.compute_dtype:
        kept = (result,)
    return result, (shortcut, kept)


def gradients(
    op: Operator,
    call: Call,
    wanted: Sequence[int],
    grad: Tensor,
    operands: Operands,
    shortcut: Shortcut,
    kept: Operands = (),
) -> list[Tensor]:
    promoted, grad = promote(call, operands), cast(grad, call.compute_dtype)
    shared = kept or (shortcut.shared(op, call, *promoted) if shortcut.shared else ())
    statistics: Operands = ()
    results: list[Tensor] = []
    for wrt in wanted:
        x = operands[wrt]
        if results and shortcut.antisymmetric and _are_alike(x, results[0]):
            # Unlike `neg`, this makes no -0.
            results.append(torch.sub(_ZERO, results[0]))
            continue
        result = (
            None if shared is None else shortcut.gradient(op, call, wrt, grad, *promoted, *shared)
        )
        if result is None:
            statistics = statistics or op.statistics(call, *promoted)
            result = _bare_gradient(op, call, wrt, grad, *promoted, *statistics)
        if result.shape != x.shape:
            result = expand_to(result, x).sum_to_size(x.shape)
        result = cast(result, x.dtype)
        if not is_finite_throughout(result):
            result = mend(op, call, result, operands, partial(_gradient, op, wrt), grad)
        results.append(result)
    return results


_ZERO = torch.zeros((), device="cpu")


def _are_alike(x: Tensor, y: Tensor) -> bool:
    return x.dtype is y.dtype and x.shape == y.shape and x.ndim > 0


def _gradient(op: Operator, wrt: int, call: Call, grad: Tensor, *operands: Tensor) -> Tensor:
    return derivatives.gradients(op, call, (wrt,), grad, operands)[0]
