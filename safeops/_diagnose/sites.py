"""Tell which line, module and call of the user's code an aten operator belongs to."""

import bisect
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .callsite import Callsite, find_callsite, is_operator_file, is_user_file
from .operation import Operands
from .state import Rollback
from .torch_internals import (
    BACKWARD_CALL,
    MODULE_CALL,
    next_node_number,
    node_number,
    running_node,
    strided_parts,
)
from .values import tensors_in

_CHECKPOINT_FILE = os.path.join(os.path.dirname(torch.__file__), "utils", "checkpoint.py")
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


class Site(NamedTuple):
    """Where an operator ran. In the backward pass, that is where its forward call stands."""

    phase: str
    op: str  # as the user wrote it
    kernel: str  # the aten operator, which for a composite `op` is one of several
    callsite: Callsite
    caller: Callsite | None  # if `callsite` is in an installed package, the line that called that
    module: Module | None
    operands: Operands | None = None


class Sites:
    """Locates the operators of one step, which runs inside the function whose code is `entry`."""

    def __init__(self, entry: CodeType, rollback: Rollback) -> None:
        self.call: str | None = None  # the torch function that is running
        self._entry = entry
        self._rollback = rollback
        self._models: list[Module] = []
        self._paths: dict[int, str] = {}
        self._node_numbers: list[int] = []
        self._node_sites: list[Site] = []
        self._next_node = next_node_number()

    def has_new_node(self) -> bool:
        """Whether autograd has made a node for the operator that is about to run."""
        return next_node_number() != self._next_node

    def assign_new_node(self, site: Site) -> None:
        self._next_node = next_node_number()
        self._node_numbers.append(self._next_node - 1)
        self._node_sites.append(site)

    def current(self, kernel: str) -> Site:
        """The site of the aten operator that is running."""
        start = sys._getframe(1)
        frame: FrameType | None = start
        modules: list[Module] = []
        in_user_code = in_checkpoint = False
        while frame and (code := frame.f_code) is not self._entry and code is not BACKWARD_CALL:
            if code is MODULE_CALL:
                modules.append(frame.f_locals["self"])
            in_user_code = in_user_code or is_user_file(code.co_filename)
            in_checkpoint = in_checkpoint or code.co_filename == _CHECKPOINT_FILE
            frame = frame.f_back
        for module in reversed(modules):
            if id(module) not in self._paths:
                self._add_model_of(module)

        callsite = find_callsite(start)
        op = callsite.function or self.call or kernel
        innermost = modules[0] if modules else None
        site = Site("forward", op, kernel, callsite, self._caller_of(callsite), innermost)
        if code is not BACKWARD_CALL or (node := running_node()) is None:
            return site

        # A node made just after its operator, for an in-place op on a view, has the next number.
        position = bisect.bisect_right(self._node_numbers, node_number(node)) - 1
        if position < 0:  # made before the step
            name = node.name().partition("Backward")[0].lower()
            forward = site._replace(op=name, kernel=name)
        else:
            forward = self._node_sites[position]
        if not (in_user_code or in_checkpoint):
            return forward._replace(phase="backward")
        if not in_user_code:
            site = site._replace(callsite=forward.callsite, caller=forward.caller)
        return site._replace(
            phase="forward" if in_checkpoint else "backward",
            module=forward.module if innermost is None else innermost,
        )

    def path_of(self, module: Module) -> str:
        return self._paths[id(module)]

    def name_of(self, tensor: Tensor) -> str | None:
        """What the user calls `tensor`: "parameter 'head.bias'", "tensor 'x'" and so on."""
        storage = tensor.untyped_storage()
        variables = list(self._variables())
        named: list[tuple[str, str, Any]] = []
        for model in self._models + [value for _, value in variables if isinstance(value, Module)]:
            named += [("parameter", name, value) for name, value in model.named_parameters()]
            named += [("buffer", name, value) for name, value in model.named_buffers()]
        named += [("tensor", name, value) for name, value in reversed(variables)]
        for kind, name, value in named:
            if (
                isinstance(value, Tensor)
                and not torch.nn.parameter.is_lazy(value)
                and any(part.untyped_storage() is storage for part in strided_parts(value))
            ):
                return f"{kind} '{_uncompiled(name)}'"
        return None

    def _user_frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not self._entry:
            if is_user_file(frame.f_code.co_filename):
                yield frame
            frame = frame.f_back

    def _variables(self) -> Iterator[tuple[str, Any]]:
        """The variables that the running user code can name, innermost first."""
        for frame in self._user_frames():
            yield from frame.f_locals.items()
            for name in frame.f_code.co_names:
                if name in frame.f_globals:
                    yield name, frame.f_globals[name]

    def _caller_of(self, callsite: Callsite) -> Callsite | None:
        if _is_installed(callsite.file):
            for frame in self._user_frames():
                if not _is_installed(frame.f_code.co_filename):
                    return find_callsite(frame)
        return None

    def _add_model_of(self, module: Module) -> None:
        # In `model.loss(x)` or `model.encoder(x)` the model itself is never called.
        model = module
        for _, value in self._variables():
            if isinstance(value, Module) and any(part is model for part in value.modules()):
                model = value
        self._models.append(model)
        for path, part in model.named_modules():
            if id(part) not in self._paths:
                self._paths[id(part)] = _uncompiled(path)
                self._rollback.save_buffers(part)


def safe_operator_arguments() -> list[Tensor]:
    """The tensors held by the outermost frame of the safeops operator that is running."""
    frame: FrameType | None = sys._getframe(1)
    outermost = None
    while frame and not is_user_file(frame.f_code.co_filename):
        if is_operator_file(frame.f_code.co_filename):
            outermost = frame
        frame = frame.f_back
    return tensors_in(outermost.f_locals.values()) if outermost else []


def _is_installed(file: str) -> bool:
    return _INSTALLED[0] in file or _INSTALLED[1] in file


def _uncompiled(path: str) -> str:
    return ".".join(name for name in path.split(".") if name != "_orig_mod")
