"""The calls of the latest step, and the tensors that it would take to make them again.

A tensor that a recorded call made is known only as that call's result, so no activation is kept.
"""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from ..rerun.state import RandomState
from ..torch_internals import is_view, node_number, storage_of, unobserved, version_of
from .buffers import Buffers
from .nested import SIMPLE, map_leaves

LIMIT = 256_000_000  # bytes in all, of which these are the most for one purpose:
_FOR_ENTRIES, _FOR_OUTPUTS, _FOR_BUFFERS = LIMIT // 4, LIMIT // 8, LIMIT // 2
_ENTRY_BYTES, _GENERATOR_BYTES = 1500, 5000
# Inputs that may be overwritten are copied, as long as that costs a step next to nothing.
_LARGEST_COPY, _LARGEST_ARRAY_COPY, _COPIES_PER_STEP = 2**22, 2**16, 64
# torch frees the nodes that Python has seen by recursion, so a long chain of them would crash it.
_NODES_PER_STEP = 500
_LONG = 100  # entries, as in a rollout or an evaluation
_RECORDED = (Tensor, torch.Generator, np.ndarray)


class Kept:
    """A tensor that can't be computed again. Once released, it lasts while the program has it."""

    def __init__(self, tensor: Tensor, step: int) -> None:
        self.original, self.step = weakref.ref(tensor), step
        self.requires_grad, self.is_computed = tensor.requires_grad, not tensor.is_leaf
        # Weights and buffers change in place, and a replay takes them as they are.
        self.is_state = (self.requires_grad and not self.is_computed) or _is_parameter(tensor)
        self.node_type: type | None = None  # of one that has escaped from a module
        self.version, self.is_copy = version_of(tensor), False
        self.held: Tensor | None = None

    def value(self) -> Tensor | None:
        """None if it has been freed, or overwritten."""
        tensor = self.original() if self.held is None else self.held
        if tensor is None or self.is_copy or self.is_state:
            return tensor
        return tensor if version_of(tensor) == self.version else None


class Result(NamedTuple):
    """A tensor that `entry` returned, or below 0, one that it left in an attribute or a hook."""

    entry: Entry
    position: int


class Gradient(NamedTuple):
    of: weakref.ref[Tensor]


Source = Kept | Result | Gradient
SOURCES = (Kept, Result, Gradient)
GRADIENTS = 0  # the base of them all
_new_tuple: Any = tuple.__new__  # three times as fast as calling the class


class Entry:
    """One call, with a `Source` in the place of each tensor. Most keep most of these defaults."""

    step = 0
    autocast: tuple[tuple[str, torch.dtype], ...] = ()  # by device
    random_state: RandomState | None = None
    arguments: Any = None  # None once it has been dropped
    reads: Sequence[Source] = ()
    base: int | None = None  # if its result shares an argument's memory; see `base_of`
    writes = False
    needs_grad = False  # its first result
    size = _ENTRY_BYTES
    # For a module, or another call that isn't recorded piece by piece:
    module: weakref.ref[Module] | None = None
    key: object = None  # the same for all calls of one module or function
    is_training = True
    forward: Any = None  # what the module in a `DistributedDataParallel` has been told to run
    nodes = range(0)  # the numbers of the autograd nodes that it made
    outputs: tuple[Kept, ...] = ()
    escaped: tuple[Kept, ...] = ()

    def __init__(self, func: Any, frames: list[tuple[CodeType, int]], has_grad: bool) -> None:
        self.func, self.has_grad = func, has_grad
        self.frames = frames  # and lines, from the call out to the user's own code


class _Store:
    """Keeps tensors alive, by storage, and releases the oldest."""

    def __init__(self) -> None:
        self.storages: dict[int, tuple[int, list[Kept]]] = {}
        self._size = 0

    def add(self, kept: Kept, tensor: Tensor, limit: int) -> None:
        key, size = storage_of(tensor)
        # What the program deletes must go, and what can't fit must not push out all the rest.
        if size > limit or _is_parameter(tensor):
            size = 0
        elif kept.is_computed:
            kept.held = tensor.detach()  # without its graph
        else:
            kept.held = tensor
        counted, sharing = self.storages.pop(key, (0, []))
        sharing.append(kept)
        self.storages[key] = max(size, counted), sharing
        self._size += max(size - counted, 0)
        while self._size > limit:
            size, released = self.storages.pop(next(iter(self.storages)))
            self._size -= size
            for old in released:
                old.held, old.is_copy = None, False

    def keep_from(self, step: int) -> None:
        old, self.storages = self.storages, {}
        for key, (size, sharing) in old.items():
            if sharing[-1].step >= step:
                self.storages[key] = size, [kept for kept in sharing if kept.step >= step]
        self._size = sum(size for size, _ in self.storages.values())


class Record:
    def __init__(self) -> None:
        self.step = 0
        self.entries: deque[Entry] = deque()
        self.buffers = Buffers(_FOR_BUFFERS)
        self.has_overflowed = False  # in this step
        self._sources: dict[int, tuple[weakref.ref[Tensor], Source]] = {}
        self._inputs, self._outputs = _Store(), _Store()
        self._batch: list[Tensor] = []  # what the latest module was given, whatever its size
        self._size = self._copies = self._nodes_seen = 0

    def source_of(self, tensor: Tensor) -> Source | None:
        reference, source = self._sources.get(id(tensor), (None, None))
        return source if reference and reference() is tensor else None

    def forget(self, tensor: Tensor) -> None:
        self._sources.pop(id(tensor), None)

    def note_arguments(self, entry: Entry, args: Any, kwargs: dict[str, Any]) -> None:
        entry.step, entry.reads, noted = self.step, (reads := []), []
        for value in args:
            if type(value) is Tensor or type(value) is Parameter:
                reads.append(source := self._read(value))
                value = source
            elif type(value) not in SIMPLE:
                value = map_leaves(_RECORDED, functools.partial(self._note, entry, reads), value)
            noted.append(value)
        if kwargs:
            kwargs = map_leaves(_RECORDED, functools.partial(self._note, entry, reads), kwargs)
        entry.arguments = noted, kwargs

    def _note(self, entry: Entry, reads: list[Source], value: Any) -> Any:
        if isinstance(value, Tensor):
            reads.append(source := self._read(value))
            return source
        if isinstance(value, torch.Generator):
            entry.size += _GENERATOR_BYTES
            return value.clone_state()
        entry.size += value.nbytes
        return value.copy() if value.nbytes <= _LARGEST_ARRAY_COPY else value

    def note_module(self, entry: Entry, module: Module) -> None:
        """Prepare for a module that changes its buffers, or its inputs."""
        entry.module, entry.is_training = weakref.ref(module), module.training
        if entry.has_grad and isinstance(module, DistributedDataParallel):
            entry.forward = vars(module.module).get("forward")
        self.save_buffers(module)
        inputs = [source for source in entry.reads if isinstance(source, Kept)]
        if batch := [tensor for kept in inputs if (tensor := kept.value()) is not None]:
            self._batch = [tensor for tensor in batch if not tensor.requires_grad]
        if entry.has_grad:
            for kept in inputs:
                self._copy(kept)

    def save_buffers(self, module: Module) -> None:
        for buffer in self.buffers.save(module):
            if not isinstance(kept := self.source_of(buffer), Kept):
                kept = Kept(buffer, self.step)
                self._sources[id(buffer)] = weakref.ref(buffer), kept
            kept.is_state = True

    def note_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        self._sources[id(gradient)] = weakref.ref(gradient), Gradient(weakref.ref(parameter))

    def prepare_write(self, tensor: Tensor) -> list[Kept]:
        """Copy the inputs that share memory with `tensor`. Returns those that can't be copied."""
        _, sharing = self._inputs.storages.get(storage_of(tensor)[0], (0, []))
        return [kept for kept in sharing if not self._copy(kept)]

    def add(self, entry: Entry) -> None:
        if entry.random_state:
            entry.size += entry.random_state.nbytes
            if len(self.entries) > _LONG:
                entry.random_state.pack()
        self.entries.append(entry)
        self._size += entry.size
        if self._size > _FOR_ENTRIES:
            while self._size > _FOR_ENTRIES * 3 // 4:
                self._drop_oldest()
            self.has_overflowed = True
            self._keep_sources(lambda tensor, source: isinstance(source, Result))

    def note_results(self, entry: Entry, results: Sequence[Tensor]) -> None:
        sources, first = self._sources, results[0]
        entry.needs_grad = first.requires_grad
        is_argument = (known := sources.get(id(first))) and known[0]() is first
        if (is_argument or is_view(first)) and entry.reads:
            entry.base = base_of(entry.reads[0])
        for position, tensor in enumerate(results):
            sources[id(tensor)] = weakref.ref(tensor), _new_tuple(Result, (entry, position))

    def keep_outputs(self, entry: Entry, results: list[Tensor]) -> None:
        """So that the lines after a module can be replayed without it."""
        entry.outputs = tuple([Kept(tensor, self.step) for tensor in results])
        for kept, tensor in zip(entry.outputs, results, strict=True):
            self._outputs.add(kept, tensor, _FOR_OUTPUTS)

    def next_step(self, steps_kept: int) -> None:
        """With several optimizers, a graph may be built some updates before it is used."""
        self.step += 1
        self.buffers.clear()
        self._batch, self._copies, self._nodes_seen, self.has_overflowed = [], 0, 0, False
        self._outputs = _Store()
        if not steps_kept:
            self.entries, self._sources, self._inputs, self._size = deque(), {}, _Store(), 0
            return
        while self.entries and self.entries[0].step < self.step - steps_kept:
            self._drop_oldest()
        for entry in self.entries:
            entry.outputs = ()
        self._inputs.keep_from(self.step - steps_kept)
        # Other values are taken as they are, since the weights that made them have changed.
        self._keep_sources(lambda tensor, source: isinstance(source, Result) and not tensor.is_leaf)

    def clear(self) -> None:
        while self.entries:
            self._drop_oldest()
        self.next_step(0)

    def _drop_oldest(self) -> None:
        entry = self.entries.popleft()
        self._size -= entry.size
        entry.__dict__ = {name: vars(entry)[name] for name in ("step", "frames", "has_grad")}

    def _keep_sources(self, is_wanted: Callable[[Tensor, Any], bool]) -> None:
        self._sources = {
            key: (reference, source)
            for key, (reference, source) in self._sources.items()
            if (tensor := reference()) is not None
            and is_wanted(tensor, source)
            and source.entry.arguments  # type: ignore[union-attr]
        }

    def _read(self, tensor: Tensor) -> Source:
        if (known := self._sources.get(id(tensor))) and known[0]() is tensor:
            if type(source := known[1]) is Kept:
                if source.value() is not None:
                    return source
            elif not (tensor.is_leaf and tensor.requires_grad):
                return source
        source = kept = Kept(tensor, self.step)
        room = LIMIT - _FOR_OUTPUTS - self._size - self.buffers.size
        # Tensors that come and go by the thousand leave gaps in the heap.
        is_evaluating = len(self.entries) > _LONG and not torch.is_grad_enabled()
        self._inputs.add(kept, tensor, room // 4 if is_evaluating else room)
        if kept.is_computed and (maker := self._maker_of(tensor)):
            maker.escaped, kept.node_type = (*maker.escaped, kept), type(tensor.grad_fn)
            source = Result(maker, -len(maker.escaped))
        self._sources[id(tensor)] = weakref.ref(tensor), source
        return source

    def _maker_of(self, tensor: Tensor) -> Entry | None:
        """The module that made a part of the graph, and didn't return it."""
        self._nodes_seen += 1
        if self._nodes_seen > _NODES_PER_STEP:
            return None
        number = node_number(tensor.grad_fn)
        latest = (e for e in reversed(self.entries) if e.nodes and e.nodes.start <= number)
        return entry if (entry := next(latest, None)) and number in entry.nodes else None

    def _copy(self, kept: Kept) -> bool:
        tensor = kept.value()
        if tensor is None or kept.is_copy:
            return True
        if kept.is_state or kept.held is None or self._copies >= _COPIES_PER_STEP:
            return False
        if tensor.numel() * tensor.itemsize <= _LARGEST_COPY:
            with unobserved():
                kept.held, kept.is_copy = tensor.clone(), True
            self._copies += 1
        return kept.is_copy


def _is_parameter(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, Parameter)  # the second is slow


def base_of(source: Source) -> int:
    """A number that is the same for all the tensors that may share memory."""
    if isinstance(source, Result):
        return id(source.entry) if source.entry.base is None else source.entry.base
    return id(source) if isinstance(source, Kept) else GRADIENTS
