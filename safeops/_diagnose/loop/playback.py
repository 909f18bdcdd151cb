"""Make recorded calls again, each from its own line and in the state that it was made in."""

import builtins
import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..rerun.replay import Unavailable
from ..torch_internals import module_call, unobserved
from ..trace.callsite import is_diagnosis_file
from ..values import any_bad, tensors_in
from . import hooks
from .calls import is_collective, targets_of
from .nested import map_leaves, tensors_of
from .record import GRADIENTS, SOURCES, Entry, Gradient, Kept, Record, Result, Source, base_of
from .recorder import AUTOCAST_DEVICES

DROPPED = "the record has reached its limit, and dropped a part of this step"
# Of the module calls without a graph, as in a rollout. For those before, the results are used.
_RERUN_WITHOUT_GRAPH = 8
_FORWARD = (lambda call, arguments: call(*arguments)).__code__


class Playback:
    """The calls that `seeds` and `results` depend on, as a step that can be run repeatedly.

    Args:
        variables: What the program calls its tensors and modules.
        parameters: Those whose gradients count. What was done to the gradients is repeated too.
        runs_modules: If false, each module's recorded results stand in for it.
    """

    def __init__(
        self,
        record: Record,
        variables: dict[str, Any],
        seeds: Iterable[Entry] = (),
        results: Sequence[Source] = (),
        parameters: list[Tensor] | None = None,
        runs_modules: bool = True,
    ) -> None:
        self.entries: list[Entry] = []
        self.stand_ins: set[Entry] = set()
        self.faulty: Entry | None = None  # the call in which the last run met its fault
        self.has_stale_fault = False  # that run was given a bad value that it should have made
        self._results, self._parameters, self._runs_modules = results, parameters, runs_modules
        self._last_read_by: defaultdict[Entry | None, list[Entry]] = defaultdict(list)
        self._positions: dict[Kept, int | None] = {}
        self._is_complete = self._select(record, set(seeds))
        copies = {id(kept.original()): kept.held for kept in self.inputs() if kept.is_copy}
        self._variables = {name: copies.get(id(value), value) for name, value in variables.items()}

    def inputs(self) -> list[Kept]:
        return [source for e in self.entries for source in e.reads if isinstance(source, Kept)]

    def _select(self, record: Record, seeds: set[Entry]) -> bool:
        wanted, bases, reruns = set(seeds), {GRADIENTS} if self._parameters else set(), 0

        def need(sources: Iterable[Source], reader: Entry | None) -> None:
            for source in sources:
                bases.add(base_of(source))
                if isinstance(source, Result) and source.entry not in wanted:
                    wanted.add(source.entry)
                    self._last_read_by[reader].append(source.entry)

        need(self._results, None)
        for entry in reversed(record.entries):
            if entry not in wanted and not (entry.writes and entry.base in bases):
                continue
            self.entries.append(entry)
            if entry.outputs and not self._runs_modules:
                self.stand_ins.add(entry)
            elif entry.outputs and not entry.nodes and entry not in seeds:
                reruns += 1
                is_gone = entry.module is not None and entry.module() is None
                if is_gone or (reruns > _RERUN_WITHOUT_GRAPH and has_good_outputs(entry)):
                    self.stand_ins.add(entry)
            if entry not in self.stand_ins or not has_good_outputs(entry):
                need(entry.reads, entry)
            if entry in seeds:
                seeds.remove(entry)
                if not seeds:  # before the first pass, gradients are only cleared
                    bases.discard(GRADIENTS)
        self.entries.reverse()
        return wanted <= set(self.entries)

    def run(self) -> list[Tensor]:
        """Call this under `dry_run`. Returns the values of `results`."""
        monitor: Any = hooks.current()
        if not self._is_complete or not all(entry.arguments for entry in self.entries):
            raise Unavailable(DROPPED)
        if self._parameters:
            monitor.replay_for(self._parameters)
        values: dict[Any, Any] = {}  # an entry's results, and the stand-in for a part of a graph
        self.faulty = None
        for entry in self.entries:
            values[entry] = self._run_entry(entry, values)
            self.faulty = self.faulty or (monitor.found and entry)
            for earlier in self._last_read_by[entry]:
                del values[earlier]
        return [self._value(source, values).detach() for source in self._results]

    def _value(self, source: Any, values: dict[Any, Any]) -> Any:
        if isinstance(source, torch.Generator):
            return source.clone_state()
        if isinstance(source, Result):
            return values[source.entry][source.position]
        if isinstance(source, Gradient):
            return getattr(source.of(), "grad", None)
        if (tensor := source.value()) is None:
            is_changed = source.held is not None or source.original() is not None
            raise Unavailable("an input has been changed in place" if is_changed else DROPPED)
        if not source.is_computed:
            return tensor
        if source not in values:
            with unobserved():
                values[source] = tensor.detach().requires_grad_()
                self.has_stale_fault |= any_bad([tensor])
        return values[source]

    def _run_entry(self, entry: Entry, values: dict[Any, Any]) -> list[Tensor]:
        if entry in self.stand_ins:
            return self._call_from_its_line(entry, self._stand_in, (entry, values), {})
        value = functools.partial(self._value, values=values)
        args, kwargs = (map_leaves((*SOURCES, torch.Generator), value, a) for a in entry.arguments)
        if not self._runs_modules and is_collective(entry.func):  # the others aren't replaying
            return targets_of(entry.func, args, kwargs)
        func, made = entry.func, _Made(entry.escaped)
        if entry.module and (module := entry.module()) is not None:
            func = func or module_call(module)
            _prepare(module, entry)
        if entry.random_state:
            entry.random_state.restore()
        with torch.set_grad_enabled(entry.has_grad), contextlib.ExitStack() as stack:
            for device in AUTOCAST_DEVICES:
                if (dtype := dict(entry.autocast).get(device)) or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            if entry.escaped:
                stack.enter_context(made)
            result = self._call_from_its_line(entry, func, args, kwargs)
        results = targets_of(func, args, kwargs) if entry.writes else tensors_of(result)
        for kept in reversed(entry.escaped):
            if kept not in self._positions:  # a later run, with a fix in it, has other values
                self._positions[kept] = made.position_of(kept)
            position = self._positions[kept]
            results.append(value(kept) if position is None else made.tensors[position])
        return results

    def _stand_in(self, entry: Entry, values: dict[Any, Any]) -> list[Tensor]:
        kept = (*entry.outputs, *reversed(entry.escaped))
        results = [self._value(output, values).clone() for output in kept]
        if not has_good_outputs(entry):
            # A NaN that the module was given is taken to be the one that it returned.
            given = [self._value(source, values) for source in entry.reads]
            for tensor in (tensor for tensor in given if tensor.isnan().any()):
                nan = tensor.detach().sum()
                results = [r.where(~r.isnan(), nan.to(r.device, r.dtype)) for r in results]
        return results

    def _call_from_its_line(self, entry: Entry, func: Any, args: Any, kwargs: Any) -> Any:
        """Through frames that pass for the recorded ones, which is where the tracer looks."""
        call: Any = functools.partial(func, **kwargs)
        arguments = args
        for code, line in entry.frames:
            if not is_diagnosis_file(code.co_filename):
                names = self._variables if code is entry.frames[-1][0] else {}
                twin = _FORWARD.replace(
                    co_filename=code.co_filename,
                    co_firstlineno=line or 0,
                    co_name=code.co_name,
                    co_qualname=code.co_qualname,
                    co_names=tuple(names),
                )
                call, arguments = (
                    FunctionType(twin, names | {"__builtins__": builtins}),
                    (call, arguments),
                )
        return call(*arguments)


def has_good_outputs(entry: Entry) -> bool:
    outputs = [kept.value() for kept in entry.outputs]
    with unobserved():
        return all(output is not None and not any_bad([output]) for output in outputs)


def _prepare(module: torch.nn.Module, entry: Entry) -> None:
    has_switched = module.training != entry.is_training
    for part in module.modules():
        hooks.current().will_change(part)
        part.training = entry.is_training if has_switched else part.training
    if entry.forward:
        vars(module.module)["forward"] = entry.forward


class _Made(TorchFunctionMode):
    """Finds, among all that a module computes, the tensors that it left in attributes or hooks."""

    def __init__(self, escaped: tuple[Kept, ...]) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self._shapes = {tensor.shape for kept in escaped if (tensor := kept.value()) is not None}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with unobserved():
            self.tensors += [t for t in tensors_in([result]) if t.shape in self._shapes]
        return result

    def position_of(self, kept: Kept) -> int | None:
        """The one with the same values and, where several have them, the same kind of node."""
        if (wanted := kept.value()) is None:
            return None
        with unobserved():
            close = math.sqrt(torch.finfo(wanted.dtype).eps)  # compiled code rounds differently
            ranked = [
                (type(tensor.grad_fn) is not kept.node_type, position)
                for position, tensor in enumerate(self.tensors)
                if (tensor.shape, tensor.dtype) == (wanted.shape, wanted.dtype)
                and tensor.requires_grad
                and torch.allclose(tensor, wanted.to(tensor.device), close, 1e-6, equal_nan=True)
            ]
        return min(ranked)[1] if ranked else None
