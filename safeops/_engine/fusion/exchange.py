"""Lets a compiled kernel make a collective between two of its loops.

A rank whose kernel failed, or whose batch is empty, takes the plain path while the others fuse.
So a kernel makes the very collectives that the plain formulas do, in their order and layout.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import private
from . import toolchain
from .layout import Layout

#: Stands for the process group in a kernel, which thus serves any.
ANY_GROUP = "any"


class _Running(threading.local):
    #: None while a kernel is probed, which other ranks take no part in.
    call: tuple[str, Layout] | None = None


_running = _Running()


@contextlib.contextmanager
def across(group: str, layout: Layout) -> Iterator[None]:
    """The kernels that this thread runs meanwhile talk to `group`."""
    _running.call = group, layout
    try:
        yield
    finally:
        _running.call = None


def _exchange(x: Tensor, reduction: str, after: Tensor | None) -> Tensor:
    result = x.clone(memory_format=torch.contiguous_format)
    if _running.call:
        group, layout = _running.call
        in_order = layout.in_axes(result)
        in_order.copy_(private.all_reduce(in_order, reduction, group))
    return result


_library = torch.library.Library("safeops", "FRAGMENT")
_library.define("_exchange(Tensor x, str reduction, Tensor? after) -> Tensor")
_library.impl("_exchange", _exchange, "CompositeExplicitAutograd")
_library.impl("_exchange", lambda x, *_: x.new_empty(x.shape), "Meta")


class Chain:
    """Ties each collective of a trace to the one before, so that none is moved or dropped."""

    def __init__(self) -> None:
        #: The last collective, if there is one, which the kernel must return.
        self.end: list[Tensor] = []

    def decompositions(self) -> dict[Any, Callable[..., Tensor]]:
        reduce, wait = toolchain.collective_ops()
        return {reduce: self._link, wait: lambda x: x}

    def _link(self, x: Tensor, reduction: str, group: str) -> Tensor:
        self.end = [torch.ops.safeops._exchange(x, reduction, self.end[0] if self.end else None)]
        return self.end[0]
