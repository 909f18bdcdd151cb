"""Hear of every backward pass and every update, whoever owns the training loop."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .torch_internals import ENGINE_ENTRY, OPTIMIZER_CALL, engine_arguments, running_node
from .values import tensors_in


class Listener:
    """Is told what a training loop does. Where several listen, only the innermost is."""

    hears_other_threads = False

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.scaler: GradScaler | None = None  # while it decides on an update
        self.has_stepped = False
        self.unscaled_losses: list[Tensor] = []

    def suspend(self) -> None:
        """Another listener takes over, until `resume`."""

    def resume(self) -> None:
        """The listener that took over has left."""

    def differentiate(self, roots: list[Tensor], run: Callable[[], Any]) -> Any:
        """Run a backward pass that is only a part of the computation, as `autograd.grad`'s is."""
        return run()

    def backward(
        self, roots: list[Tensor], losses: list[Tensor], run: Callable[[], Any], retains: bool
    ) -> Any:
        """Run the backward pass of `roots`, which are `losses` before any scaling."""
        return run()

    def will_change(self, owner: object) -> None:
        """An optimizer, a scheduler or a scaler is about to change its attributes."""

    def closure_starts(self) -> None:
        """An optimizer is about to run its closure."""

    def gradients_ready(self, optimizer: Optimizer) -> None:
        """An optimizer is about to use its gradients, unless `self.scaler` stops it."""

    def update_done(self, optimizer: Optimizer) -> None:
        """An optimizer has taken its step, or a scaler has skipped that."""


class _Installation:
    """Stays in place for as long as any thread needs it."""

    def __init__(self, install: Callable[[contextlib.ExitStack], None]) -> None:
        self._install, self._undo = install, contextlib.ExitStack()
        self._users, self._lock = 0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._install(self._undo)
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


_listeners: list[Listener] = []
_recorders: list[tuple[int, Callable[[list[Tensor]], None]]] = []


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    outer = _current()
    with contextlib.ExitStack() as stack:
        if outer and outer.thread == listener.thread:
            outer.suspend()
            stack.callback(outer.resume)
        stack.enter_context(_ENGINE)
        stack.enter_context(_UPDATES)
        _listeners.append(listener)
        stack.callback(_listeners.remove, listener)
        yield


@contextlib.contextmanager
def recording_backward(record: Callable[[list[Tensor]], None]) -> Iterator[None]:
    """Tells `record` the roots of each `backward` in this thread, whoever else listens."""
    _recorders.append(recorder := (threading.get_ident(), record))
    try:
        with _ENGINE:
            yield
    finally:
        _recorders.remove(recorder)


def _current() -> Listener | None:
    thread, listeners = threading.get_ident(), _listeners[::-1]
    own = (listener for listener in listeners if listener.thread == thread)
    return next(own, None) or next((one for one in listeners if one.hears_other_threads), None)


def _hook_engine(undo: contextlib.ExitStack) -> None:
    _intercept(undo, torch.autograd, ENGINE_ENTRY, _run_engine)  # torch has no hook for it


def _hook_updates(undo: contextlib.ExitStack) -> None:
    undo.enter_context(register_optimizer_step_pre_hook(_uncompiled(_before_step)))
    undo.enter_context(register_optimizer_step_post_hook(_uncompiled(_after_step)))
    _intercept(undo, GradScaler, "scale", _scale)
    _intercept(undo, GradScaler, "step", _scaler_step)
    for kind in vars(lr_scheduler).values():
        is_scheduler = isinstance(kind, type) and issubclass(kind, lr_scheduler.LRScheduler)
        if is_scheduler and "step" in vars(kind):
            _intercept(undo, kind, "step", _scheduler_step)


_ENGINE, _UPDATES = _Installation(_hook_engine), _Installation(_hook_updates)


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Without Dynamo nothing is compiled, and importing it takes seconds.
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def _intercept(
    undo: contextlib.ExitStack, owner: object, name: str, handler: Callable[..., Any]
) -> None:
    original = getattr(owner, name)

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return handler(_current() or Listener(), original, *args, **kwargs)

    setattr(owner, name, functools.wraps(original)(_uncompiled(intercepted)))
    undo.callback(setattr, owner, name, original)


def _run_engine(listener: Listener, original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    run, roots = functools.partial(original, outputs, *args, **kwargs), tensors_in(outputs)
    accumulates, retains = engine_arguments(args, kwargs)
    if not accumulates or running_node() is not None:  # a reentrant checkpoint's
        return listener.differentiate(roots, run)
    for thread, record in _recorders[:]:
        if thread == threading.get_ident():
            record(roots)
    # What is given a gradient of its own, as a pipeline's stage is, may hold a mask's -inf.
    losses = listener.unscaled_losses or [root for root in roots if root.numel() == 1]
    listener.unscaled_losses = []
    return listener.backward(roots, losses, run, retains)


def _scale(listener: Listener, original: Any, scaler: GradScaler, outputs: Any) -> Any:
    if scaler.is_enabled():
        listener.will_change(scaler)
        listener.unscaled_losses = [loss for loss in tensors_in([outputs]) if loss.numel() == 1]
    return original(scaler, outputs)


def _scaler_step(
    listener: Listener,
    original: Any,
    scaler: GradScaler,
    optimizer: Optimizer,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not scaler.is_enabled():
        return original(scaler, optimizer, *args, **kwargs)
    listener.scaler, listener.has_stepped = scaler, False
    try:
        result = original(scaler, optimizer, *args, **kwargs)
        if not listener.has_stepped:
            listener.gradients_ready(optimizer)
            listener.update_done(optimizer)
        return result
    finally:
        listener.scaler = None


def _scheduler_step(
    listener: Listener, original: Any, owner: Any, *args: Any, **kwargs: Any
) -> Any:
    listener.will_change(owner)
    listener.will_change(owner.optimizer)
    return original(owner, *args, **kwargs)


def _before_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    if (listener := _current()) is None:
        return None
    listener.will_change(optimizer)
    if _is_nested():
        return None
    listener.has_stepped = True
    is_positional = len(args) > 1 and callable(args[1])
    if (closure := args[1] if is_positional else kwargs.get("closure")) is None:
        listener.gradients_ready(optimizer)
        return None
    closure_starts = _uncompiled(listener.closure_starts)
    gradients_ready = _uncompiled(listener.gradients_ready)

    def checked_closure(*args: Any, **kwargs: Any) -> Any:
        closure_starts()
        loss = closure(*args, **kwargs)
        gradients_ready(optimizer)
        return loss

    if is_positional:
        return (args[0], checked_closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": checked_closure}


def _after_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
    if (listener := _current()) and not _is_nested():
        listener.update_done(optimizer)


def _is_nested() -> bool:
    """Whether this step is part of another optimizer's, which wraps it or inherits from it."""
    frame, steps = sys._getframe(1), 0
    while frame.f_back and frame.f_code.co_name != "checked_closure":
        steps += frame.f_code is OPTIMIZER_CALL
        frame = frame.f_back
    return steps > 1
