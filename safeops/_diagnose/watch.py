"""Shows where safe operators stepped in, so that they can't hide a bug."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Iterator

import torch

from .._engine import check, observers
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
    """Under ``watch(strict=True)``, an operator had to step in."""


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

    def observe(name: str, count: int) -> None:
        site = find_callsite()
        event = Event(site.function or name, site.file, site.line, count)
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
        observers.active.append(observe)
        stack.callback(observers.active.remove, observe)
        yield log


def _shorten(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)
