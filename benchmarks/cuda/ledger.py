"""Adds up what a step on meta tensors would cost a GPU."""

import contextlib
import math
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from safeops._engine import compat, private
from safeops._engine.fusion import kernels

from . import stand_in

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view)
# op: the argument that it reads only where another one points.
_LOOKUPS = {aten.gather: (0, 2), aten.nll_loss_forward: (0, 1), aten.nll_loss_backward: (1, 2)}


def _distinct(x):
    return math.prod(size for size, step in zip(x.shape, x.stride(), strict=True) if step)


def _on_device(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.is_meta]


class Ledger(TorchDispatchMode):
    """A launch reads each of its tensors once and writes each result once, with no cache."""

    def __init__(self, given):
        super().__init__()
        self.launches = self.bytes = self.peak = self._held = 0
        #: Each generated kernel that ran, with the number of elements that it went through.
        self.kernels = []
        self.bytes_of_kernels = []
        self._known = weakref.WeakSet(x.untyped_storage() for x in given)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        results, op = _on_device(result), func.overloadpacket
        for x in results:
            self._hold(x.untyped_storage())
        if results and not (func.is_view or op in _ALLOCATIONS or "inplace_view" in str(func.tags)):
            reads = not (op.__name__.startswith("new_") or op.__name__.endswith("_like"))
            counts = {x: _distinct(x) for x in _on_device((args, kwargs)) * reads}
            if op in _LOOKUPS:
                table, index = (args[i] for i in _LOOKUPS[op])
                counts[table] = min(counts[table], index.numel())
            self._launch([*counts.items(), *((x, _distinct(x)) for x in results)])
        return result

    def launch(self, kernel, arguments):
        elements = math.prod(n for name, n in arguments.items() if name.endswith("numel"))
        self.kernels.append((kernel, elements))
        moved = []
        for name, x in arguments.items():
            if _on_device(x):
                reads = kernel.source.count(f"tl.load({name} ")
                writes = name.startswith(("out", "in_out"))
                moved += [(x, min(_distinct(x), elements * max(reads, 1)))] * (bool(reads) + writes)
        self.bytes_of_kernels.append(self._launch(moved))

    def _launch(self, moved):
        self.launches += 1
        self.bytes += (size := sum(count * x.element_size() for x, count in moved))
        return size

    def _hold(self, storage):
        if storage not in self._known:
            self._known.add(storage)
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())

    def _change(self, size):
        self._held += size
        self.peak = max(self.peak, self._held)


@contextlib.contextmanager
def meta_gpu():
    """Meta tensors get CUDA's kernels, which aren't run. Gives a function that costs a step."""
    open_ledgers = []

    def launch(kernel, arguments):
        for ledger in open_ledgers:
            ledger.launch(kernel, arguments)

    def cost(step, given):
        with Ledger(given) as ledger:
            open_ledgers.append(ledger)
            try:
                step()
            finally:
                open_ledgers.pop()
        return ledger

    with (
        stand_in.gpu("meta", launch),
        mock.patch.object(private, "are_ordinary", lambda _: not compat.is_recording_graph()),
        mock.patch.object(kernels.Kernel, "try_out", lambda *_: True),
    ):
        yield cost
