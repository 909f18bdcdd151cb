"""Every version workaround, and the private torch APIs outside `fusion/inductor.py`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C: Any = torch._C

#: The oldest torch whose Inductor can be told to divide exactly and keep subnormals.
OLDEST_FOR_FUSION = "2.11"
_VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
CAN_FUSE = _VERSION >= (2, 11)

autocast_is_on: Callable[[], bool] = _C._is_any_autocast_enabled
autocast_off = _C._DisableAutocast
is_deterministic: Callable[[], bool] = _C._get_deterministic_algorithms
transform_is_active: Callable[[], bool] = _C._are_functorch_transforms_active
# A new tensor on the same memory that autograd doesn't know as a view, so it may change in place.
reinterpret: Callable[[Tensor, Sequence[int], Sequence[int]], Tensor]
reinterpret = _C._dynamo.guards._reinterpret_tensor
untracked_view: Callable[[Tensor, Sequence[int]], Tensor] = torch.ops.aten._unsafe_view.default
# (values, gate, t): values, with 0 where gate <= t. Vectorised on the CPU, unlike `where`.
zero_at_or_below: Callable[[Tensor, Tensor, float], Tensor]
zero_at_or_below = torch.ops.aten.threshold_backward.default._op

# torch 2.7 can't say which saved-tensor hooks are set.
_CAN_SEE_HOOKS = hasattr(_C._autograd, "_top_saved_tensors_default_hooks")
_ORDINARY_KEY = re.compile(r"(Autograd|Autocast)?(CPU|CUDA)|ADInplaceOrView")
_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_ordinary_key_sets: set[int] = set()
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def forward_mode_is_on() -> bool:
    return forward_ad._current_level >= 0


def is_differentiated() -> bool:
    """Whether the ops now running may be differentiated, in reverse or in forward mode."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0 or is_shipping()


def are_ordinary(tensors: Sequence[Tensor | None]) -> bool:
    """Whether these are CPU or CUDA memory that holds their values, with nobody intercepting.

    An allow-list, since a kernel crashes or is silently wrong on anything else: fake, meta,
    batched, sharded, sparse, zero and lazily negated tensors.
    """
    if (
        forward_ad._current_level >= 0
        or transform_is_active()
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
    ):
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _ORDINARY_TYPES:
            return False
        keys = _C._dispatch_keys(tensor)
        if keys.raw_repr() not in _ordinary_key_sets:
            if not all(map(_ORDINARY_KEY.fullmatch, re.findall(r"\w+", str(keys))[1:])):
                return False
            _ordinary_key_sets.add(keys.raw_repr())
    return True


def detach(x: Tensor) -> Tensor:
    """`x.detach()`, which the gradients under `is_grads_batched` lack."""
    if not _C._functorch.is_legacy_batchedtensor(x):
        return x.detach()
    with torch.no_grad():
        return x.clone()


def is_recording_graph() -> bool:
    """Whether the ops now running go into a graph, which Inductor may compile."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None or (
        torch.compiler.is_compiling()
    )


def is_traced_or_transformed() -> bool:
    return is_recording_graph() or transform_is_active() or _C._is_tracing()


def is_shipping() -> bool:
    """Whether the ops now running go into a model for another runtime, such as ONNX's."""
    return bool(_C._is_tracing() or torch.compiler.is_exporting())


def must_stand_alone() -> bool:
    """Whether they go into a model that can't call safeops, as one from `torch.export` can."""
    return bool(_C._is_tracing() or (is_shipping() and torch.onnx.is_in_onnx_export()))


def is_plain_tensor(x: Tensor | None) -> bool:
    """Whether x is absent, or a tensor that is no subclass and stands for no batch."""
    if x is None:
        return True
    return type(x) in _ORDINARY_TYPES and not _C._functorch.is_legacy_batchedtensor(x)


def wraps_tensors(x: Tensor | None) -> bool:
    """Whether x is a subclass, such as DTensor, that a compiler takes apart."""
    return hasattr(x, "__tensor_flatten__")


def is_distributed(x: Tensor) -> bool:
    """Whether x is a DTensor, without importing that."""
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def as_no_view(x: Tensor) -> Tensor:
    """A subclass's ops return views, and a Function's result that is one can't change in place."""
    if type(x) is Tensor or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return x
    result: Tensor = Tensor._make_subclass(type(x), x)
    vars(result).update(vars(x))
    return result


def saves_tensors_as_they_are() -> bool:
    """Whether it is certain that no checkpoint or offloading wants saved tensors out of memory."""
    return _CAN_SEE_HOOKS and not _C._autograd._top_saved_tensors_default_hooks(True)


def version(x: Tensor) -> int:
    """A count of the changes in place to x and its views."""
    return x._version


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def is_capturing_cuda_graph() -> bool:
    # The public call raises unless CUDA has been initialised.
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` less its Python preamble, which only `torch.func` needs."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def autocast_widens(overload: str, device: torch.device) -> bool:
    """Whether autocast has a rule for this aten overload on this kind of device."""
    return _has_kernel(overload, "Autocast" + _C._dispatch_key_for_device(device.type))


def _has_kernel(overload: str, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(f"aten::{overload}", key))


@contextlib.contextmanager
def inside_jvp() -> Iterator[None]:
    """Lets a `jvp` be differentiated in turn, and use `torch.func`.

    torch turns forward mode off in there, so `jacfwd(jacfwd(f))` would be 0, and `torch.func`
    refuses to run under the saved-tensor hooks of a checkpoint.
    """
    hooks = []
    while _CAN_SEE_HOOKS and (top := _C._autograd._top_saved_tensors_default_hooks(True)):
        hooks.append(top)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        with forward_ad._set_fwd_grad_enabled(True):
            yield
    finally:
        for pair in reversed(hooks):
            _C._autograd._push_saved_tensors_default_hooks(*pair)


def all_reduce(tensor: Tensor, reduction: str, group_name: str) -> Tensor:
    """A traceable collective that leaves its input alone."""
    collectives = torch.ops._c10d_functional
    result: Tensor = collectives.all_reduce(tensor.contiguous(), reduction, group_name)
    return collectives.wait_tensor(result)


def collective_ops() -> tuple[Any, Any]:
    """The two ops that `all_reduce` puts into a graph."""
    collectives = torch.ops._c10d_functional
    return collectives.all_reduce.default, collectives.wait_tensor.default


def assert_async(condition: Tensor, message: str) -> None:
    """Raises on the CPU. On an accelerator it doesn't wait, and a later call fails."""
    kind = condition.device.type
    # Some accelerators, such as MPS, have no such assertion.
    if kind in ("cpu", "cuda") or _has_kernel(
        "_assert_async.msg", _C._dispatch_key_for_device(kind)
    ):
        torch._assert_async(condition, message)


class UnsupportedError(Exception):
    """No kernel can be built here, as is known without trying."""


def check_support(device: torch.device, dtypes: Collection[torch.dtype]) -> None:
    if not CAN_FUSE:
        raise UnsupportedError(f"it needs torch {OLDEST_FOR_FUSION}, got {torch.__version__}")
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
    if _VERSION >= (2, 13) or not torch.version.cuda or torch.cuda.is_available():
        return
    installed = threading.Event()

    def install_and_stay() -> None:
        _C._ensureCUDADeviceGuardSet()
        installed.set()
        threading.Event().wait()

    threading.Thread(target=install_and_stay, daemon=True).start()
    installed.wait()


@contextlib.contextmanager
def compiling_for(device: torch.device) -> Iterator[None]:
    """For a thread of its own, which would otherwise start a context on the first GPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if device.type != "cuda" or _VERSION < (2, 13) or not torch.version.cuda:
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


def mended_decompositions() -> dict[Any, Callable[..., Tensor]]:
    """Before torch 2.13, Triton's code for a reciprocal is an approximate division."""
    if _VERSION >= (2, 13):
        return {}
    return {torch.ops.aten.reciprocal.default: lambda x: x.new_ones(()) / x}


def store_op() -> Callable[[Tensor], Tensor]:
    """The identity, at which Inductor writes a value to memory rather than inline its formula."""
    importlib.import_module("torch._inductor.test_operators")
    op: Callable[[Tensor], Tensor] = torch.ops._inductor_test.realize.default
    return op
