"""What torch is doing around a call, such as tracing or autocast, and where its versions differ."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import private

#: The oldest torch whose Inductor can be told to divide exactly and keep subnormals.
OLDEST_FOR_FUSION = "2.11"
VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
CAN_FUSE = VERSION >= (2, 11)

# (values, gate, t): values, with 0 where gate <= t. Vectorised on the CPU, unlike `where`.
zero_at_or_below: Callable[[Tensor, Tensor, float], Tensor]
zero_at_or_below = torch.ops.aten.threshold_backward.default

# The accelerator is the one that this torch was built for, whether or not it is present.
_ACCELERATOR = torch.accelerator.current_accelerator() or torch.device("cuda")
_AUTOCAST_DEVICES = "cpu", _ACCELERATOR.type, "xla"


def autocast_is_on() -> bool:
    return any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES))


class autocast_off:
    """As `torch.autocast(enabled=False)` for every device, in a tenth of the time."""

    def __enter__(self) -> None:
        self._kinds = list(filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES))
        for kind in self._kinds:
            torch.set_autocast_enabled(kind, False)

    def __exit__(self, *exception: object) -> None:
        for kind in self._kinds:
            torch.set_autocast_enabled(kind, True)


def is_differentiated() -> bool:
    """Whether the ops now running may be differentiated, in reverse or in forward mode."""
    return torch.is_grad_enabled() or private.forward_mode_is_on() or is_shipping()


def needs_derivative(x: Tensor) -> bool:
    """Whether a derivative by x may be asked for, in any mode."""
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    return is_tracked or private.forward_mode_is_on() or private.transform_is_active()


def detach(x: Tensor) -> Tensor:
    """`x.detach()`, which the gradients under `is_grads_batched` lack."""
    if not private.is_legacy_batch(x):
        return x.detach()
    with torch.no_grad():
        return x.clone()


def is_recording_graph() -> bool:
    """Whether the ops now running go into a graph, which Inductor may compile."""
    if torch.compiler.is_compiling():
        return True
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


def is_traced_or_transformed() -> bool:
    return is_recording_graph() or private.transform_is_active() or torch.jit.is_tracing()


def is_shipping() -> bool:
    """Whether the ops now running go into a model for another runtime, such as ONNX's."""
    return bool(torch.jit.is_tracing() or torch.compiler.is_exporting())


def may_run_backward() -> bool:
    """Whether autograd may go back through the ops now running.

    An exported or traced model may be trained, whatever the grad mode was when it was made.
    """
    return not torch.onnx.is_in_onnx_export() if is_shipping() else torch.is_grad_enabled()


def must_stand_alone() -> bool:
    """Whether they go into a model that can't call safeops, as one from `torch.export` can."""
    return bool(torch.jit.is_tracing() or (is_shipping() and torch.onnx.is_in_onnx_export()))


def has_assertions(x: Tensor) -> bool:
    """Whether x's device stops at a failed one. ROCm builds compile them out, and MPS has none."""
    return x.is_cpu or x.is_meta or (x.is_cuda and not torch.version.hip)


def is_plain_tensor(x: Tensor | None) -> bool:
    """Whether x is absent, or a tensor that is no subclass and stands for no batch."""
    if x is None:
        return True
    return type(x) in private.ORDINARY_TYPES and not private.is_legacy_batch(x)


def holds_values(x: Tensor) -> bool:
    """Whether x can be read, at worst after a wait for its device."""
    intercepts = type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (intercepts or x.is_meta or private.is_legacy_batch(x))


def is_distributed(x: Tensor) -> bool:
    """Whether x is a DTensor, without importing that."""
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def is_capturing_cuda_graph() -> bool:
    # The public call raises unless CUDA has been initialised.
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` less its Python preamble, which only `torch.func` needs."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def autocast_widens(overload: str, device: torch.device) -> bool:
    """Whether autocast has a rule for this aten overload on this kind of device."""
    name, _, variant = overload.partition(".")
    op = getattr(getattr(torch.ops.aten, name), variant or "default")
    keys: Any = torch.DispatchKey
    key = getattr(keys, f"Autocast{device.type.upper()}", keys.AutocastPrivateUse1)
    return bool(op.has_kernel_for_dispatch_key(key))


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """`torch.func` refuses to run under such hooks, as those of a checkpoint."""
    with contextlib.ExitStack() as stack:
        while pair := private.saved_tensor_hooks():
            hooks = torch.autograd.graph.saved_tensors_hooks(*pair)
            hooks.__exit__()
            stack.callback(hooks.__enter__)
        yield


@contextlib.contextmanager
def inside_jvp() -> Iterator[None]:
    """Lets a `jvp` be differentiated in turn, and use `torch.func`.

    torch turns forward mode off in there, so `jacfwd(jacfwd(f))` would be 0. Leaving inference mode
    is the public way to turn it on, and turns grad mode on too.
    """
    has_grad = torch.is_grad_enabled()
    with (
        without_saved_tensor_hooks(),
        torch.inference_mode(False),
        torch.set_grad_enabled(has_grad),
    ):
        yield
