"""Hear of every backward pass and every update, whoever owns the training loop."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..torch_internals import (
    ENGINE_ENTRY,
    engine_arguments,
    outside_dynamo,
    running_node,
    step_cells,
)
from ..values import tensors_in
from .patches import Installation, replace
from .recorder import active_recorder, unrecorded
from .retake import Retake


class Listener:
    """Is told what a training loop does. Where several listen, only the innermost is."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.outer_node = running_node()  # if it began to listen during a backward pass
        self.scaler: GradScaler | None = None  # while it decides on an update
        self.has_stepped = False
        self.retake: Retake | None = None  # of the optimizer's step that is under way
        self.updating_threads: set[int] = set()
        self.unscaled_losses: list[Tensor] = []

    def in_another_thread(self) -> "Listener | None":
        """Who hears of the loop in a thread that has no listener of its own."""
        return None

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        """For the time in which another listener takes over."""
        return contextlib.nullcontext()

    def differentiate(self, roots: list[Tensor], run: Callable[[], Any]) -> Any:
        """Run a backward pass that is only a part of the computation, as `autograd.grad`'s is."""
        return run()

    def backward(
        self, roots: list[Tensor], losses: list[Tensor], run: Callable[[], Any], retains: bool
    ) -> Any:
        """Run the backward pass of `roots`, which are `losses` before any scaling."""
        return run()

    def guard_has_raised(self) -> None:
        """The program has been told of a fault in its latest backward passes."""

    def will_change(self, owner: object) -> None:
        """An optimizer, a scheduler, a scaler or a module is about to change its attributes."""

    def allows_update(self, optimizer: Optimizer) -> bool:
        """An optimizer is about to use its gradients, unless this or `self.scaler` stops it."""
        return True

    def update_done(self, optimizer: Optimizer) -> None:
        """An update that was allowed has been made, or a scaler has skipped it."""


class _Dropped(BaseException):
    """Leaves an optimizer's step from inside its closure, with what that returned."""


_listeners: list[Listener] = []
_observers: list[tuple[int, Callable[[list[Tensor]], None]]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_listeners.clear)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    with unrecorded(), current().suspended(), _ENGINE, _UPDATES:
        _listeners.append(listener)
        try:
            yield
        finally:
            _listeners[:] = [other for other in _listeners if other is not listener]


@contextlib.contextmanager
def observing_backward(observe: Callable[[list[Tensor]], None]) -> Iterator[None]:
    """Tells `observe` the roots of each `backward` in this thread, whoever else listens."""
    _observers.append(observer := (threading.get_ident(), observe))
    try:
        with _ENGINE:
            yield
    finally:
        _observers.remove(observer)


def current() -> Listener:
    thread, listeners = threading.get_ident(), _listeners[::-1]
    for listener in listeners:
        if listener.thread == thread:
            return listener
    others = (listener.in_another_thread() for listener in listeners)
    return next(filter(None, others), None) or Listener()


def _hook_engine(undo: contextlib.ExitStack) -> None:
    _intercept(undo, torch.autograd, ENGINE_ENTRY, _run_engine)  # torch has no hook for it


def _hook_updates(undo: contextlib.ExitStack) -> None:
    wrapped: set[type] = set()

    def wrap_step(_: object, optimizer: Optimizer, *arguments: object) -> None:
        # A hook can't call a step off, so it puts `_step` around the function that follows it.
        if type(optimizer) not in wrapped:
            wrapped.add(type(optimizer))
            for cell in step_cells(type(optimizer)):
                _intercept(undo, cell, "cell_contents", _step)

    def hook_scaler(kind: type) -> None:
        for name, handler in ("scale", _scale), ("step", _scaler_step):
            if name in vars(kind):
                _intercept(undo, kind, name, handler)
        subclasses: list[type] = kind.__subclasses__()
        for subclass in subclasses:
            hook_scaler(subclass)

    undo.enter_context(register_optimizer_step_pre_hook(outside_dynamo(wrap_step, wrap_step)))
    hook_scaler(GradScaler)
    replace(undo, GradScaler, "__init_subclass__", classmethod(hook_scaler))
    for kind in vars(lr_scheduler).values():
        is_scheduler = isinstance(kind, type) and issubclass(kind, lr_scheduler.LRScheduler)
        if is_scheduler and "step" in vars(kind):
            _intercept(undo, kind, "step", _scheduler_step)


_ENGINE, _UPDATES = Installation(_hook_engine), Installation(_hook_updates)


def _intercept(
    undo: contextlib.ExitStack, owner: object, name: str, handler: Callable[..., Any]
) -> None:
    original = getattr(owner, name)
    replace(undo, owner, name, functools.wraps(original)(outside_dynamo(handler, original)))


def _run_engine(original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    run, roots = functools.partial(original, outputs, *args, **kwargs), tensors_in(outputs)
    listener, (accumulates, retains) = current(), engine_arguments(args, kwargs)
    if not accumulates or running_node() is not listener.outer_node:  # a reentrant checkpoint's
        return listener.differentiate(roots, run)
    for thread, observe in _observers[:]:
        if thread == threading.get_ident():
            observe(roots)
    # What is given a gradient of its own, as a pipeline's stage is, may hold a mask's -inf.
    losses = listener.unscaled_losses or [root for root in roots if root.numel() == 1]
    listener.unscaled_losses = []
    return listener.backward(roots, losses, run, retains)


def _scale(original: Any, scaler: GradScaler, outputs: Any) -> Any:
    if scaler.is_enabled():
        if recorder := active_recorder():  # as one call, so that a replay comes through here too
            return recorder.call(scaler.scale, (outputs,), {})
        listener = current()
        listener.will_change(scaler)
        listener.unscaled_losses = [loss for loss in tensors_in([outputs]) if loss.numel() == 1]
    return original(scaler, outputs)


def _scaler_step(
    original: Any, scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any
) -> Any:
    listener = current()
    if not scaler.is_enabled() or listener.scaler is scaler:  # a subclass has called its base
        return original(scaler, optimizer, *args, **kwargs)
    listener.scaler, listener.has_stepped = scaler, False
    try:
        with unrecorded():
            result = original(scaler, optimizer, *args, **kwargs)
            if not listener.has_stepped and listener.allows_update(optimizer):
                listener.update_done(optimizer)
        return result
    finally:
        listener.scaler = None


def _scheduler_step(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
    current().will_change(owner)
    current().will_change(owner.optimizer)
    return original(owner, *args, **kwargs)


def _step(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    listener, thread, recorder = current(), threading.get_ident(), active_recorder()
    listener.will_change(optimizer)
    if thread in listener.updating_threads:  # in another optimizer, which wraps it or inherits
        return original(optimizer, *args, **kwargs)
    listener.has_stepped = True
    listener.retake = retake = Retake(optimizer, args, kwargs)

    def begin() -> None:
        listener.updating_threads.add(thread)
        if recorder:
            recorder.pause()

    def end() -> None:
        listener.updating_threads.discard(thread)
        if recorder:
            recorder.resume()

    def checked(closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        end()
        try:
            retake.loss = loss = closure(*args, **kwargs)
        finally:
            begin()
        if not listener.allows_update(optimizer):
            raise _Dropped(loss)
        return loss

    begin()
    try:
        if args and callable(args[0]):
            args = outside_dynamo(checked, args[0]), *args[1:]
        elif kwargs.get("closure") is not None:
            kwargs["closure"] = outside_dynamo(checked, kwargs["closure"])
        elif not listener.allows_update(optimizer):
            return None
        result = original(optimizer, *args, **kwargs)
        listener.update_done(optimizer)
        return result
    except _Dropped as dropped:
        return dropped.args[0]
    finally:
        listener.retake = None
        end()
