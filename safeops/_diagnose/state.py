"""Save and restore what a step changes."""

import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .torch_internals import own_buffers


class RandomState:
    """The present state of the global generators of torch, Python and NumPy."""

    def __init__(self) -> None:
        self._setters: list[Callable[[], object]] = [
            partial(torch.set_rng_state, torch.get_rng_state()),
            partial(random.setstate, random.getstate()),
        ]
        if numpy_random := sys.modules.get("numpy.random"):
            state = numpy_random.get_state(legacy=False)
            self._setters.append(partial(numpy_random.set_state, state))
        if (accelerator := torch.accelerator.current_accelerator()) is not None:
            backend = torch.get_device_module(accelerator)
            # Reading the state of an accelerator that is not in use would start it.
            if getattr(backend, "is_initialized", backend.is_available)():
                for index in range(backend.device_count()):
                    state = backend.get_rng_state(index)
                    self._setters.append(partial(backend.set_rng_state, state, index))

    def restore(self) -> None:
        for setter in self._setters:
            setter()


class Rollback(ExitStack):
    """Is told of each change before it happens, and undoes them all on exit, last first."""

    def __init__(self) -> None:
        super().__init__()
        self._saved: set[object] = set()
        self.callback(RandomState().restore)

    def _is_new(self, key: object) -> bool:
        # Ids are safe as keys, since the callbacks keep their objects alive.
        is_new = key not in self._saved
        self._saved.add(key)
        return is_new

    def set_gradient_aside(self, tensor: Tensor) -> None:
        # torch gives a CSR parameter a dense gradient, which it would refuse to take back.
        is_dense = tensor.grad is not None and tensor.grad.layout == torch.strided
        if not (is_dense and tensor.layout != torch.strided) and self._is_new(id(tensor)):
            self.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None

    def save_values(self, tensor: Tensor) -> None:
        if self._is_new((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())):
            size = tensor.untyped_storage().nbytes()
            self.callback(_write_back, tensor.data, tensor.detach().clone(), size)

    def save_data(self, tensor: Tensor, replacement: Tensor) -> None:
        """Prepare for `tensor.data = replacement`."""
        if not torch.nn.parameter.is_lazy(tensor) and _is_update(tensor, replacement):
            self.callback(setattr, tensor, "data", tensor.data)

    def save_generator(self, generator: torch.Generator) -> None:
        self.callback(generator.set_state, generator.get_state())

    def save_attributes(self, owner: object) -> None:
        """Prepare for a step of an optimizer, a scheduler or a scaler."""
        if self._is_new(id(owner)):
            self._save_container(vars(owner))
            self.callback(id, owner)  # keeps the key alive

    def _save_container(self, container: Any) -> None:
        if isinstance(container, dict | list):
            self.callback(_refill, container, container.copy())
            for item in container.values() if isinstance(container, dict) else container:
                self._save_container(item)

    def save_buffers(self, module: torch.nn.Module) -> None:
        """Prepare for `module.buffer = replacement`."""
        if buffers := own_buffers(module):
            self.callback(_rebind, buffers, dict(buffers))


def _write_back(tensor: Tensor, values: Tensor, storage_size: int) -> None:
    # FSDP frees the storage of its parameters, and writing to that would crash the process.
    if tensor.untyped_storage().nbytes() >= storage_size:
        tensor.copy_(values)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(items)
    else:
        container.extend(items)


def _is_update(old: Tensor, new: Tensor) -> bool:
    # A cache that was rebuilt in another form stays: its owner has noted the new size elsewhere.
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)


def _rebind(buffers: dict[str, Tensor | None], saved: dict[str, Tensor | None]) -> None:
    for name, old in saved.items():
        new = buffers.get(name)
        if old is not None and new is not None and new is not old and _is_update(old, new):
            buffers[name] = old
