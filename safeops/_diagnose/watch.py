"""Shows where safe operators met an edge, so that they can't hide a bug."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Iterator

import torch
from torch.utils.module_tracker import ModuleTracker

from .._engine import LARGEST, Call, Operator, Tensors, check, compat
from .._engine.arithmetic import either, expand_to
from .._engine.definition import named, statistics_of
from .._engine.function import observers
from .._engine.rules import promote
from .._engine.trees import as_tuple
from .trace.callsite import find_callsite


@dataclasses.dataclass(frozen=True)
class Event:
    """The elements that met an edge at one call site, over all its calls."""

    op: str
    file: str
    line: int
    count: int

    def __str__(self) -> str:
        elements = "1 element" if self.count == 1 else f"{self.count} elements"
        return (
            f"{self.op} at {self.file}:{self.line}: {elements} lay outside the domain, "
            "or got a filled or saturated result."
        )


class DomainError(ValueError):
    """Under ``watch(strict=True)``: an input outside the domain, or a filled or clamped result."""


class Log:
    """What :func:`watch` saw. It prints as a table."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str, int], int] = {}
        self._lock = threading.Lock()

    @property
    def events(self) -> list[Event]:
        """One per call site, in the order in which they first met an edge."""
        with self._lock:
            return [Event(*site, count) for site, count in self._counts.items()]

    def _add(self, event: Event) -> None:
        site = event.op, event.file, event.line
        with self._lock:
            self._counts[site] = self._counts.get(site, 0) + event.count

    def __repr__(self) -> str:
        rows = [(e.op, str(e.count), f"{_shorten(e.file)}:{e.line}") for e in self.events]
        if not rows:
            return "No operator met an edge."
        rows.insert(0, ("operator", "elements", "line"))
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{op:<{first}}  {count:>{second}}  {line}" for op, count, line in rows)


def watch(strict: bool = False) -> contextlib.AbstractContextManager[Log]:
    """Logs each call whose input lay outside the domain, or whose result was filled or saturated.

    A safe operator gives a finite answer to a wrong input too, which can hide a bug. While the
    block runs, every call in every thread is checked, which waits for the device, and code under
    ``torch.compile`` runs eagerly. Results don't change.

    >>> squares = torch.tensor([1.0, 4.0, 9.0])
    >>> with so.watch() as log:
    ...     distances = so.safe_sqrt(-squares)  # a sign error
    >>> [(event.op, event.count) for event in log.events]
    [('safe_sqrt', 3)]

    Args:
        strict: Raises :class:`DomainError` at the first such call instead.

    Returns:
        A context manager that yields the log. Its ``events`` each have ``op``, ``file``, ``line``
        and ``count``, a number of elements.
    """
    return _watching(check.flag("watch", "strict", strict))


@contextlib.contextmanager
def _watching(strict: bool) -> Iterator[Log]:
    log = Log()

    def observe(op: Operator, call: Call, operands: Tensors) -> None:
        # A checkpoint's replay was counted the first time, and a tracer has no values.
        if ModuleTracker().is_bw or compat.is_recording_graph() or operands[0].is_meta:
            return
        if not (count := _count_events(op, call, operands)):
            return
        site = find_callsite()
        event = Event(site.function or op.name, site.file, site.line, count)
        log._add(event)
        if strict:
            raise DomainError(
                f"{event} Check what feeds this call. If that is expected here, "
                "use watch() without strict, which only counts."
            )

    with contextlib.ExitStack() as stack:
        # A compiled graph has no Python left to observe. Loading Dynamo to say so takes seconds.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        observers.append(observe)
        stack.callback(observers.remove, observe)
        yield log


@torch.no_grad()
def _count_events(op: Operator, call: Call, operands: Tensors) -> int:
    """How many elements lay outside the domain, or were filled or saturated."""
    # Other ranks may not be watching, so no collective can run.
    is_shared, call = call.group is not None, call._replace(group=None)
    operands = promote(call, operands)
    args = named(op, operands, statistics_of(op, call, operands))
    results, pole, count = as_tuple(op.value(call, *args)), op.pole(call, *args), 0
    for raw in results:
        unsaturated = either(pole, op.infinite_where(call, raw, *args))
        count += int(((raw.abs() >= LARGEST[call.dtype]) & ~unsaturated).sum())
    # The first flags mark empty rows. With a group, other ranks may have elements for those.
    for flags in as_tuple(op.outside_domain(call, *args))[is_shared:]:
        if flags is not None:
            count += int((expand_to(flags, results[0]) if op.results == 1 else flags).sum())
    return count


def _shorten(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)
