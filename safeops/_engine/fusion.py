"""The switch between the plain and the fused path."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from typing import Literal

import torch

from . import check, compat


def _is_on(function: str, name: str, mode: object) -> bool:
    on = check.choice(function, name, mode, ("on", "off")) == "on"
    if on and not compat.CAN_FUSE:
        raise RuntimeError(
            f"{function}: fusion needs torch {compat.OLDEST_FOR_FUSION} or later, got "
            f"{torch.__version__}. Upgrade torch, or set {name} to 'off'."
        )
    return on


_VARIABLE = "SAFEOPS_FUSION"
enabled = _is_on("safeops", f"{_VARIABLE} in the environment", os.environ.get(_VARIABLE) or "off")


class _Restore(AbstractContextManager[None]):
    def __init__(self, previous: bool) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        global enabled
        enabled = self._previous

    def __repr__(self) -> str:
        return f"<safeops fusion is {'on' if enabled else 'off'}>"


def set_fusion(mode: Literal["on", "off"]) -> AbstractContextManager[None]:
    """Runs the operators as compiled kernels, or as ordinary torch ops.

    Fusion makes one pass over memory each way. The first call of an operator compiles for a
    second or more and needs a C++ compiler, or Triton on CUDA; kernels are then cached on disk.
    The setting holds for the whole process from the moment of the call, and a backward pass
    follows its forward. The environment variable ``SAFEOPS_FUSION`` sets the default.

    >>> with so.set_fusion("on"):
    ...     so.safe_sqrt(torch.tensor([4.0, -1.0]))
    tensor([2., 0.])

    Args:
        mode: ``"on"`` or ``"off"``.

    Returns:
        A context manager that puts the previous setting back on exit.
    """
    global enabled
    restore = _Restore(enabled)
    enabled = _is_on("set_fusion", "mode", mode)
    return restore
