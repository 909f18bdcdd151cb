"""Note what a step calls: each loose torch function, and each outermost module as a whole.

Inside a module, a compiled function or an `autograd.Function` the recorder is off torch's stack of
modes, so these run exactly as they would without it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ..rerun.state import RandomState
from ..torch_internals import (
    function_modes,
    has_function_modes,
    insert_mode,
    is_plain,
    is_transforming,
    next_node_number,
    own_modules,
    own_parameters,
    remove_mode,
    runs_plainly,
    unobserved,
    without_function_modes,
)
from ..trace.callsite import is_own_file
from ..values import tensors_in
from .calls import Kind, is_random, kind_of, targets_of
from .nested import tensors_of
from .record import GRADIENTS, Entry, Gradient, Record, Result, base_of
from .sizes import ORDINARY

AUTOCAST_DEVICES = ["cpu"]
if accelerator := torch.accelerator.current_accelerator():
    AUTOCAST_DEVICES.append(accelerator.type)

_WITHOUT_MODULES = ("safeops._engine", "torch.amp")
_CALLS_BETWEEN_LOOKS, _CALLS_COUNTED = 128, 4096
_IGNORED, _PLAIN = Kind.IGNORED, Kind.PLAIN  # looking these up would slow every call


class Observer(Protocol):
    """What the recorder tells of a loop, besides recording it."""

    def will_clear(self, parameters: Iterator[Tensor]) -> None: ...
    def will_write_parameter(self, operands: list[Tensor]) -> None: ...


class Recorder(TorchFunctionMode):
    """`on_scalar` hears of each number that the program may read, and if it is surely NaN."""

    def __init__(
        self, record: Record, observer: Observer, on_scalar: Callable[[Tensor, Result, bool], None]
    ) -> None:
        super().__init__()
        self.record, self.observer, self._on_scalar = record, observer, on_scalar
        self.running: Entry | None = None  # a call that may have a backward pass inside
        self.failed: Entry | None = None  # the last call that raised
        self.input_norm: Tensor | None = None
        self._is_closed = False
        self._calls_without_draws: dict[object, int] = {}
        _recorders.add(self)

    def close(self) -> None:
        self._is_closed = True
        self.pause()

    def next_step(self, steps_kept: int) -> None:
        with without_function_modes():
            self.record.next_step(steps_kept)
            self.input_norm = self.failed = None
            if entry := self.running:  # it has the update inside, and can't be made again
                entry.arguments = None
                if entry.module and (module := entry.module()) is not None:
                    self.record.save_buffers(module)

    def pause(self) -> None:
        remove_mode(self)

    def resume(self) -> None:
        if not self._is_closed:
            insert_mode(self)

    def call(
        self, func: Any, args: Any, kwargs: dict[str, Any], module: Module | None = None
    ) -> Any:
        """Run a call, and record it as a whole."""
        entry, result = self.begin(func, args, kwargs, module), None
        try:
            result = func(*args, **kwargs)
            return result
        finally:
            self.end(entry, result)

    def begin(self, func: Any, args: Any, kwargs: dict[str, Any], module: Module | None) -> Entry:
        self.pause()
        entry = _new_entry(func)
        entry.key = (id(module), module.training) if module is not None else _name_of(func)
        calls = self._calls_without_draws.get(entry.key, 0)
        entry.random_state = RandomState(only_torch=calls % _CALLS_BETWEEN_LOOKS >= 2)
        if runs_plainly():
            with without_function_modes():
                self.record.note_arguments(entry, args, kwargs)
                if module is not None:
                    self.record.note_module(entry, module)
                    self._measure_input(entry, (args, kwargs))
            self.record.add(entry)
        entry.nodes = range(next_node_number(), 0)
        self.running = entry
        return entry

    def end(self, entry: Entry, result: Any) -> None:
        self.running, entry.nodes = None, range(entry.nodes.start, next_node_number())
        self._count_draws(entry)
        if result is None:
            self.failed = entry
        elif entry.arguments:
            with without_function_modes():
                self._note_whole(entry, tensors_of(result))
        self.resume()

    def _count_draws(self, entry: Entry) -> None:
        """Python's and NumPy's states are slow to copy, and few calls draw from them."""
        counts, state = self._calls_without_draws, entry.random_state
        if len(counts) > _CALLS_COUNTED:
            counts.clear()
        has_drawn = state is not None and state.have_others_moved()
        counts[entry.key] = 0 if has_drawn else counts.get(entry.key, 0) + 1

    def _note_whole(self, entry: Entry, results: list[Tensor]) -> None:
        module = entry.module() if entry.module else None
        package = str(getattr(entry.func, "__module__", ""))
        if module is not None and not entry.nodes:
            if not entry.reads:  # such as the transform of an image, which may be large
                entry.arguments = entry.func = None
                return
            if own_modules(module) or own_parameters(module):
                entry.func = None  # so that a model that is only evaluated can be freed
        if results:
            self.record.note_results(entry, results)
        if not package.startswith(_WITHOUT_MODULES):
            self.record.keep_outputs(entry, results)
        for position, tensor in enumerate(results if entry.module and not entry.has_grad else ()):
            if not tensor.dim() and tensor.is_floating_point():  # as a validation loss is
                self._on_scalar(tensor, Result(entry, position), False)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or (kind := kind_of(func)) is _IGNORED or is_transforming():
            return func(*args, **kwargs)
        if kind is not _PLAIN or (kwargs and targets_of(func, args, kwargs)):
            return self._run_special(kind, func, args, kwargs)
        entry = _new_entry(func)
        with without_function_modes():
            self.record.note_arguments(entry, args, kwargs)
        return self._run(entry, args, kwargs)

    def _run(self, entry: Entry, args: Any, kwargs: Any, targets: Sequence[Tensor] = ()) -> Any:
        func: Any = entry.func
        self.record.add(entry)
        outer, self.running = self.running, entry
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.failed = entry
            raise
        finally:
            self.running = outer
        if results := targets or ((result,) if type(result) is Tensor else tensors_in([result])):
            with without_function_modes():
                self.record.note_results(entry, results)
                if self.input_norm is None and entry.needs_grad:
                    self._measure_input(entry, args)
        return result

    def _run_special(self, kind: Kind, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kind is Kind.GET_GRADIENT:
            if (gradient := func(*args)) is not None:
                self.record.note_gradient(args[0], gradient)
            return gradient
        if kind is Kind.READ:
            value = func(*args, **kwargs)
            self._note_read(args[0], value)
            return value
        with without_function_modes():
            targets = targets_of(func, args, kwargs)
            entry = self._entry_for(kind, func, args, kwargs, targets)
        return self._run(entry, args, kwargs, targets) if entry else func(*args, **kwargs)

    def _entry_for(
        self, kind: Kind, func: Any, args: Any, kwargs: dict[str, Any], targets: list[Tensor]
    ) -> Entry | None:
        """None for a call that a replay doesn't repeat."""
        if kind is Kind.FROM_DATA and not (args and isinstance(args[0], Tensor)):
            return None
        if kind is Kind.SET_GRADIENT and args[1] is None:
            self.observer.will_clear(iter(args[:1]))
            return None
        if kind is Kind.SET_DATA:
            self.record.forget(args[0])
            if args[0].requires_grad:
                self.observer.will_write_parameter(tensors_in(args[1:]))
            return None
        if kind is Kind.TEST and args:
            self._note_read(args[0], None)
        entry = _new_entry(func)
        entry.random_state = RandomState(only_torch=True) if is_random(func) else None
        self.record.note_arguments(entry, args, kwargs)
        first = entry.reads[0] if entry.reads else None
        if targets and isinstance(first, Gradient) and "zero_" in func.__name__:
            self.observer.will_clear(iter(tensors_in([first.of()])))
        if uncopied := [kept for tensor in targets for kept in self.record.prepare_write(tensor)]:
            if any(kept.requires_grad for kept in uncopied):
                self.observer.will_write_parameter(tensors_in([args[1:], *kwargs.values()]))
            return None  # a replay finds the new values in place
        entry.writes = bool(targets) or kind is Kind.SET_GRADIENT
        if kind is Kind.SET_GRADIENT:
            entry.base = GRADIENTS
        elif kind is Kind.ALIAS and first:
            entry.base = base_of(first)
        return entry

    def _note_read(self, tensor: Any, value: Any) -> None:
        """The program has read `value` from a tensor, or with None, asks whether it is finite."""
        if isinstance(source := self.record.source_of(tensor), Result):
            with without_function_modes():
                is_number = tensor.numel() == 1 and tensor.is_floating_point()
            if is_number and (value is None or "nan" in str(value)):
                self._on_scalar(tensor, source, value is not None)

    def _measure_input(self, entry: Entry, arguments: Any) -> None:
        if self.input_norm is None and entry.has_grad:
            for tensor in tensors_of(arguments):
                is_data = type(tensor) is Tensor and tensor.dim() and not tensor.requires_grad
                if is_data and tensor.dtype in ORDINARY and is_plain(tensor) and runs_plainly():
                    with unobserved():
                        self.input_norm = torch.linalg.vector_norm(
                            tensor, dtype=ORDINARY[tensor.dtype]
                        )
                    return


def _name_of(func: Any) -> object:
    return func.args[0] if isinstance(func, functools.partial) else getattr(func, "__code__", None)


def _new_entry(func: Any) -> Entry:
    frames: list[tuple[CodeType, int]] = []
    frame: FrameType | None = sys._getframe(2)
    while frame:
        frames.append((code := frame.f_code, frame.f_lineno))
        frame = None if is_own_file(code.co_filename) else frame.f_back
    entry = Entry(func, frames, torch.is_grad_enabled())
    for device in AUTOCAST_DEVICES:
        if torch.is_autocast_enabled(device):
            entry.autocast += ((device, torch.get_autocast_dtype(device)),)
    return entry


def active_recorder() -> Recorder | None:
    for mode in function_modes() if has_function_modes() else ():
        if type(mode) is Recorder:
            return mode
    return None


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    if recorder := active_recorder():
        recorder.pause()
    try:
        yield
    finally:
        if recorder:
            recorder.resume()


def _close_all() -> None:
    for recorder in _recorders:
        recorder.close()


_recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)  # such as a worker of a DataLoader
