"""The buffers of a step's modules, as they were before it."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..rerun.state import is_update
from ..torch_internals import is_plain, own_buffers, own_modules, unobserved, version_of


class Buffer(NamedTuple):
    owner: weakref.ref[Module]
    name: str
    tensor: Tensor  # the owner may since have been given another

    def key(self) -> tuple[int, str]:
        return id(self.owner()), self.name

    def now(self) -> Tensor | None:
        """None if it is gone, or has been rebuilt in another form, as a cache is."""
        buffers = own_buffers(self.owner())
        tensor = buffers[self.name] if self.name in buffers else None  # noqa: SIM401  (TorchScript's has no `get`)
        return tensor if tensor is not None and is_update(self.tensor, tensor) else None


class Buffers:
    """Copies are made in one piece for each dtype and device, up to `limit` bytes in all."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.clear()

    def clear(self) -> None:
        self.size = 0
        self._copies: list[tuple[list[Buffer], Tensor]] = []
        self._too_large: list[tuple[weakref.ref[Tensor], int]] = []  # and each one's version
        self._seen: dict[int, weakref.ref[Module]] = {}

    def save(self, module: Module) -> list[Tensor]:
        """Copy the buffers in `module` that have no copy yet, and return them."""
        if not (unseen := list(self._unseen(module))):
            return []
        groups: defaultdict[Any, list[Buffer]] = defaultdict(list)
        for buffer in sorted(unseen, key=lambda buffer: buffer.tensor.numel()):
            tensor = buffer.tensor
            if self.size + tensor.nbytes <= self._limit:
                self.size += tensor.nbytes
                groups[tensor.device, tensor.dtype].append(buffer)
            else:
                self._too_large.append((weakref.ref(tensor), version_of(tensor)))
        for group in groups.values():
            with unobserved():
                self._copies.append((group, torch.cat([b.tensor.flatten() for b in group])))
        return [buffer.tensor for group in groups.values() for buffer in group]

    def current(self) -> list[Tensor]:
        buffers = [buffer for group, _ in self._copies for buffer in group]
        return [tensor for buffer in buffers if (tensor := buffer.now()) is not None]

    def before_and_after(self) -> Iterator[tuple[Buffer, Tensor, Tensor]]:
        for group, copy in self._copies:
            pieces = copy.split([buffer.tensor.numel() for buffer in group])
            for buffer, piece in zip(group, pieces, strict=True):
                if (now := buffer.now()) is not None:
                    yield buffer, piece.view(now.shape), now

    def restore(self) -> None:
        with unobserved():
            for buffer, old, _ in self.before_and_after():
                if not torch.equal(buffer.tensor, old):
                    buffer.tensor.data.copy_(old)  # else a graph that has saved it would fail
                own_buffers(buffer.owner())[buffer.name] = buffer.tensor

    def can_restore(self) -> bool:
        pairs = [(reference(), version) for reference, version in self._too_large]
        return all(tensor is not None and version_of(tensor) == v for tensor, v in pairs)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Restores them for a while."""
        after = Buffers(self._limit)
        for reference in self._seen.values():
            if (owner := reference()) is not None:
                after.save(owner)
        self.restore()
        try:
            yield
        finally:
            after.restore()

    def _unseen(self, root: Module) -> Iterator[Buffer]:
        modules = [root]
        for module in modules:  # grows as it is read; `Module.modules` is several times slower
            modules += [child for child in own_modules(module).values() if child is not None]
            buffers = own_buffers(module)
            if buffers and not ((seen := self._seen.get(id(module))) and seen() is module):
                owner = self._seen[id(module)] = weakref.ref(module)
                for name, tensor in buffers.items():
                    if type(tensor) is Tensor and is_plain(tensor) and not tensor.is_quantized:
                        yield Buffer(owner, name, tensor)
