"""What a compile needs of the machine, and where torch's versions differ in compiling."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import compat

_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def collective_ops() -> tuple[Any, Any]:
    """The two ops that `all_reduce` puts into a graph."""
    collectives = torch.ops._c10d_functional
    return collectives.all_reduce.default, collectives.wait_tensor.default


class UnsupportedError(Exception):
    """No kernel can be built here, as is known without trying."""


def check_support(device: torch.device, dtypes: Collection[torch.dtype]) -> None:
    if not compat.CAN_FUSE:
        raise UnsupportedError(
            f"it needs torch {compat.OLDEST_FOR_FUSION}, got {torch.__version__}"
        )
    if device.type != "cuda":
        return
    if not importlib.util.find_spec("triton"):
        raise UnsupportedError("Triton is not installed")
    major = torch.cuda.get_device_properties(device).major
    if major < 7:
        raise UnsupportedError("Triton needs a GPU of compute capability 7.0")
    if major < 8 and torch.bfloat16 in dtypes:
        raise UnsupportedError("bfloat16 kernels need a GPU of compute capability 8.0")


@contextlib.contextmanager
def free_to_wait() -> Iterator[None]:
    """Lifts `torch.cuda.set_sync_debug_mode`."""
    mode = torch.cuda.get_sync_debug_mode() if torch.cuda.is_initialized() else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


@contextlib.contextmanager
def compiling_alone() -> Iterator[bool]:
    """Keeps `torch.compile` from starting in other threads. False if it is already under way.

    On torch 2.11, Inductor's options and the table of decompositions are process-wide.
    """
    lock = importlib.import_module("torch._dynamo.convert_frame").compile_lock
    alone = lock.acquire(blocking=False)
    try:
        yield alone
    finally:
        if alone:
            lock.release()


@functools.cache
def pin_device_guard() -> None:
    """Lets threads that end use fake tensors, on a CUDA build of torch 2.11 with no GPU.

    The first to do so installs a device guard for the whole process, and frees it when it ends.
    """
    if compat.VERSION >= (2, 13) or not torch.version.cuda or torch.cuda.is_available():
        return
    installed = threading.Event()

    def install_and_stay() -> None:
        torch._C._ensureCUDADeviceGuardSet()
        installed.set()
        threading.Event().wait()

    threading.Thread(target=install_and_stay, daemon=True).start()
    installed.wait()


@contextlib.contextmanager
def compiling_for(device: torch.device) -> Iterator[None]:
    """For a thread of its own, which would otherwise start a context on the first GPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if device.type != "cuda" or compat.VERSION < (2, 13) or not torch.version.cuda:
        yield
        return
    # From torch 2.13, `emulate_precision_casts` has the whole process look for the CUDA toolkit's
    # libdevice, unless one has been chosen. The kernels are checked with Triton's own.
    knobs = importlib.import_module("triton.knobs").nvidia
    backend: Any = importlib.import_module("triton.backends.nvidia").__path__[0]
    with knobs.scope():
        own = os.path.join(backend, "lib", "libdevice.10.bc")
        knobs.libdevice_path = knobs.libdevice_path or own
        yield


@contextlib.contextmanager
def inductor_cache_in(folder: str) -> Iterator[None]:
    """Points Inductor and Triton at another cache, and has them forget what failed to load."""
    previous = {name: os.environ.get(name) for name in _CACHE_VARIABLES}
    os.environ.update(dict.fromkeys(_CACHE_VARIABLES, folder))
    try:
        if utils := sys.modules.get("torch._inductor.utils"):
            utils.clear_caches()
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def exact_decompositions() -> dict[Any, Callable[..., Tensor]]:
    """Before torch 2.13, Triton's code for a reciprocal is an approximate division."""
    if compat.VERSION >= (2, 13):
        return {}
    return {torch.ops.aten.reciprocal.default: lambda x: x.new_ones(()) / x}


def store_op() -> Callable[[Tensor], Tensor]:
    """The identity, at which Inductor writes a value to memory rather than inline its formula."""
    importlib.import_module("torch._inductor.test_operators")
    op: Callable[[Tensor], Tensor] = torch.ops._inductor_test.realize.default
    return op
