"""Save and restore what a step changes."""

import pickle
import random
from collections import OrderedDict, defaultdict
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..torch_internals import own_buffers, unobserved

_CPU = torch.device("cpu")
_PIECE = 460  # bytes, which with an object's header are at most 512
_ACCELERATOR: Any = torch.accelerator.current_accelerator()
_BACKEND: Any = _ACCELERATOR and torch.get_device_module(_ACCELERATOR)


class RandomState:
    """The present state of the global generators of torch, Python and NumPy."""

    def __init__(self, only_torch: bool = False) -> None:
        self._of_torch: dict[torch.device, Any] = {_CPU: torch.default_generator.get_state()}
        # Reading the state of an accelerator that is not in use would start it.
        if _BACKEND and getattr(_BACKEND, "is_initialized", _BACKEND.is_available)():
            for index in range(_BACKEND.device_count()):
                self._of_torch[torch.device(_ACCELERATOR.type, index)] = _BACKEND.get_rng_state(
                    index
                )
        self._others: Any = None if only_torch else _other_states()
        self.nbytes = self._of_torch[_CPU].nbytes + len(self._others or b"")

    @property
    def of_torch(self) -> dict[torch.device, Tensor]:
        return {
            device: torch.frombuffer(bytearray().join(state), dtype=torch.uint8)
            if isinstance(state, list)
            else state
            for device, state in self._of_torch.items()
        }

    def pack(self) -> None:
        """Move torch's states into pieces small enough for Python's own allocator.

        Thousands of them on the C heap would each keep a freed batch's memory from being reused.
        """
        with unobserved():
            for device, state in self._of_torch.items():
                data = state.numpy().tobytes()
                self._of_torch[device] = [data[i : i + _PIECE] for i in range(0, len(data), _PIECE)]

    def have_others_moved(self) -> bool:
        """Whether Python's or NumPy's state was saved, and has changed since."""
        return self._others is not None and self._others != _other_states()

    def restore(self) -> None:
        for device, state in self.of_torch.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                _BACKEND.set_rng_state(state, device.index)
        if self._others:
            python, numpy = pickle.loads(self._others)
            random.setstate(python)
            np.random.set_state(numpy)


def _other_states() -> bytes:
    # As Python integers, they would take eight times the memory.
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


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
        if not torch.nn.parameter.is_lazy(tensor) and is_update(tensor, replacement):
            self.callback(setattr, tensor, "data", tensor.data)

    def save_generator(self, generator: torch.Generator) -> None:
        self.callback(generator.set_state, generator.get_state())

    def save_attributes(self, owner: object) -> None:
        """Prepare for a step of an optimizer, a scheduler, a scaler or a module."""
        self._save_container(vars(owner))

    def _save_container(self, container: Any) -> None:
        if type(container) in (dict, OrderedDict, defaultdict, list) and self._is_new(
            id(container)
        ):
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


def is_update(old: Tensor, new: Tensor) -> bool:
    # A cache that was rebuilt in another form stays: its owner has noted the new size elsewhere.
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)


def _rebind(buffers: dict[str, Tensor | None], saved: dict[str, Tensor | None]) -> None:
    for name, old in saved.items():
        new = buffers.get(name)
        if old is not None and new is not None and new is not old and is_update(old, new):
            buffers[name] = old
