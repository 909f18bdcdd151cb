"""Hand the recorder the calls that it takes as a whole, which no torch function mode sees."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ..._engine import function
from .. import torch_internals as internals
from .patches import AfterImport, Installation, replace
from .recorder import Recorder, active_recorder


class _ModuleCall:
    """A module runs its `_compiled_call_impl`, if it has one. Only an outermost one gets this.

    Replacing `Module.__call__` instead would change how Dynamo compiles every module.
    """

    def __get__(self, module: Module | None, owner: type) -> Callable[..., Any] | None:
        if torch.compiler.is_dynamo_compiling() or not internals.has_function_modes():
            return None
        recorder = active_recorder()
        if recorder is None or sys._getframe(1).f_code is not internals.MODULE_ENTRY:
            return None
        run = internals.module_call(module)
        return lambda *args, **kwargs: recorder.call(run, args, kwargs, module)


def _divert(undo: ExitStack, owner: object, name: str, handler: Callable[..., Any]) -> None:
    """While a recorder is active, `handler` gets that, the original function and its arguments."""
    original = getattr(owner, name)

    def diverted(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not internals.has_function_modes():
            return original(*args, **kwargs)
        if recorder := active_recorder():
            return handler(recorder, original, args, kwargs)
        return original(*args, **kwargs)

    internals.never_compile(diverted)
    replace(undo, owner, name, functools.wraps(original)(diverted))


def _apply(kind: type, *args: Any, **kwargs: Any) -> Any:
    if internals.has_function_modes() and (recorder := active_recorder()):
        return recorder.call(functools.partial(_apply, kind), args, kwargs)
    return super(internals.FunctionBase, kind).apply(*args, **kwargs)


def _zero_grad(recorder: Recorder, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    owner = args[0]
    if isinstance(owner, Module):
        recorder.observer.will_clear(owner.parameters())
    else:
        recorder.observer.will_clear(p for group in owner.param_groups for p in group["params"])
    return _unrecorded(recorder, original, args, kwargs)


def _unrecorded(recorder: Recorder, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    recorder.pause()
    try:
        return original(*args, **kwargs)
    finally:
        recorder.resume()


def _swap(recorder: Recorder, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    recorder.record.clear()  # torch refuses to swap a tensor that has a weak reference
    return _unrecorded(recorder, original, args, kwargs)


def _hook_compiled_functions(undo: ExitStack) -> None:
    """Dynamo switches itself on as a compiled function begins, and off as it ends."""
    owner, name = sys.modules[internals.DYNAMO_MODULE], internals.DYNAMO_SWITCH
    original = getattr(owner, name)
    running: dict[Any, Callable[[Any], None]] = {}

    def switch(callback: Any) -> Any:
        frame = sys._getframe(1)
        if running and (end := running.pop(frame, None)):
            end(frame.f_locals.get("result"))
        elif (recorder := active_recorder()) and (call := internals.compiled_call(frame)):
            bound = getattr(call[0], "__self__", None)
            entry = recorder.begin(*call, bound if isinstance(bound, Module) else None)
            running[frame] = functools.partial(recorder.end, entry)
        return original(callback)

    internals.never_compile(switch)
    replace(undo, owner, name, switch)


def _install(undo: ExitStack) -> None:
    internals.never_compile(_ModuleCall.__get__, _apply)
    replace(undo, Module, internals.MODULE_OVERRIDE, _ModuleCall())
    replace(undo, internals.FunctionBase, "apply", classmethod(_apply))
    # Importing Dynamo takes seconds, and fixes settings that the program may yet want to make.
    hook = functools.partial(_hook_compiled_functions, undo)
    undo.callback(AfterImport((internals.DYNAMO_MODULE,), hook).close)
    for owner, name in (function, "apply"), *internals.REPLAYED_WHOLE:  # first, safeops's operators
        _divert(undo, owner, name, Recorder.call)
    _divert(undo, Optimizer, "zero_grad", _zero_grad)
    _divert(undo, Module, "zero_grad", _zero_grad)
    for owner, name in internals.NOT_REPLAYED:
        _divert(undo, owner, name, _unrecorded)
    _divert(undo, torch.utils, "swap_tensors", _swap)


BOUNDARIES = Installation(_install)
