"""The fused path, and the switch that says where it is taken."""

import os
from contextlib import AbstractContextManager
from typing import Literal

import torch

from .. import check, compat

#: The devices that get kernels made for a GPU, and get them by default.
GPU_TYPES: tuple[str, ...] = ("cuda",)


def _checked(function: str, name: str, given: object) -> str:
    chosen = check.choice(function, name, given, ("auto", "on", "off"))
    if chosen == "on" and not compat.CAN_FUSE:
        raise RuntimeError(
            f"{function}: fusion needs torch {compat.OLDEST_FOR_FUSION} or later, got "
            f"{torch.__version__}. Upgrade torch, or set {name} to 'auto' or 'off'."
        )
    return chosen


_VARIABLE = "SAFEOPS_FUSION"
setting = _checked(
    "safeops", f"{_VARIABLE} in the environment", os.environ.get(_VARIABLE) or "auto"
)


def is_gpu(x: torch.Tensor) -> bool:
    # Asking for a tensor's device type takes ten times as long as `is_cpu`.
    return ("cpu" if x.is_cpu else x.device.type) in GPU_TYPES


def covers(x: torch.Tensor) -> bool:
    """Whether calls on this tensor's device are to be fused."""
    return is_gpu(x) if setting == "auto" else setting == "on"


class _Restore(AbstractContextManager[None]):
    def __init__(self, previous: str) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        global setting
        setting = self._previous

    def __repr__(self) -> str:
        return f"<safeops fusion is {setting}>"


def set_fusion(mode: Literal["auto", "on", "off"]) -> AbstractContextManager[None]:
    """Chooses where the operators run as compiled kernels, and where as ordinary torch ops.

    Fusion makes one pass over memory each way. The first call of an operator compiles for a
    second or more and needs Triton on CUDA, or a C++ compiler; kernels are then cached on disk.
    The setting holds for the whole process from the moment of the call, and a backward pass
    follows its forward. The environment variable ``SAFEOPS_FUSION`` sets the default.

    >>> with so.set_fusion("on"):
    ...     so.safe_sqrt(torch.tensor([4.0, -1.0]))
    tensor([2., 0.])

    Args:
        mode: ``"auto"``, the default, fuses on CUDA: a call on 2**22 elements or more at once,
            and smaller ones from an operator's 1,000th. If a kernel fails there, one warning gives
            the cause and the call runs unfused. ``"on"`` fuses every call, on the CPU too, and a
            kernel that fails is an error. ``"off"`` never fuses.

    Returns:
        A context manager that puts the previous setting back on exit.
    """
    global setting
    restore = _Restore(setting)
    setting = _checked("set_fusion", "mode", mode)
    return restore
