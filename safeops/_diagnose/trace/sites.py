"""Tell which line, module and call of the user's code an aten operator belongs to."""

import functools
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..rerun.state import Rollback
from ..torch_internals import (
    BACKWARD_CALL,
    MODULE_CALL,
    is_built,
    leaves_memory_unfilled,
    running_node,
    strided_parts,
)
from ..values import tensors_in
from .callsite import (
    Callsite,
    find_caller,
    find_callsite,
    is_operator_file,
    is_user_file,
    user_frames,
)
from .lineage import Call
from .node_sites import NodeSites
from .operation import Operands
from .spelling import as_written

_TORCH = os.path.dirname(torch.__file__) + os.sep
_CHECKPOINT_FILE = os.path.join(_TORCH, "utils", "checkpoint.py")
# Python code in torch whose operators the user can't replace, and the public module that it is in.
_CLOSED = {
    os.path.join(_TORCH, "distributions", ""): "torch.distributions",
    os.path.join(_TORCH, "nn", "utils", "clip_grad.py"): "torch.nn.utils",
}


class Site(NamedTuple):
    """Where an operator ran. In the backward pass, that is where its forward call stands."""

    phase: str
    op: str  # as the user wrote it
    kernel: str  # the aten operator, which for a composite `op` is one of several
    callsite: Callsite
    caller: Callsite | None  # if `callsite` is in an installed package, the line that called that
    module: Module | None
    operands: Operands | None = None
    call: Call | None = None
    inside: tuple[str, ...] = ()  # torch's Python functions from `callsite` down to the operator


class Sites:
    """Locates operators. It looks up the stack as far as the function whose code is `entry`.

    Tensors and modules get their names from `variables`, or else from the variables on that stack.
    """

    def __init__(
        self,
        entry: CodeType | None,
        rollback: Rollback | None,
        variables: list[tuple[str, Any]] | None = None,
    ) -> None:
        self.call: Call | None = None  # the torch function that is running
        self.nodes = NodeSites()
        self._entry, self._given_variables = entry, variables
        self._rollback = rollback
        # Weak, since a long run may make a module for each step.
        self._models: weakref.WeakKeyDictionary[Module, None] = weakref.WeakKeyDictionary()
        self._paths: weakref.WeakKeyDictionary[Module, str] = weakref.WeakKeyDictionary()

    def current(self, kernel: str) -> Site:
        """The site of the aten operator that is running."""
        start = sys._getframe(1)
        frame: FrameType | None = start
        modules: list[Module] = []
        inside: tuple[str, ...] = ()
        in_user_code = in_checkpoint = False
        while frame and (code := frame.f_code) is not self._entry and code is not BACKWARD_CALL:
            if code is MODULE_CALL:
                modules.append(frame.f_locals["self"])
            if not in_user_code:
                in_user_code = is_user_file(code.co_filename)
                if package := _closed_package(code.co_filename):
                    inside = (f"{package}.{code.co_qualname}", *inside)
            in_checkpoint = in_checkpoint or code.co_filename == _CHECKPOINT_FILE
            frame = frame.f_back
        for module in reversed(modules):
            if module not in self._paths:
                self.add_model_of(module)

        callsite = find_callsite(start)
        op = callsite.function or (as_written(self.call.spelling) if self.call else kernel)
        innermost = modules[0] if modules else None
        caller = find_caller(callsite, self._entry)
        site = Site("forward", op, kernel, callsite, caller, innermost, None, self.call, inside)
        if code is not BACKWARD_CALL or (node := running_node()) is None:
            return site

        if (forward := self.nodes.site_of(node)) is None:  # made before tracing began
            name = node.name().partition("Backward")[0].lower()
            forward = site._replace(op=name, kernel=name)
        if not (in_user_code or in_checkpoint):
            # Memory that is yet to be filled, as for a collective, is not the node's own result.
            return forward._replace(
                phase="backward",
                kernel=kernel if leaves_memory_unfilled(kernel) else forward.kernel,
            )
        if not in_user_code:
            site = site._replace(callsite=forward.callsite, caller=forward.caller)
        return site._replace(
            phase="forward" if in_checkpoint else "backward",
            module=forward.module if innermost is None else innermost,
        )

    def has_unseen_threads(self) -> bool:
        """Whether a model runs in threads of its own, which no mode of this thread sees."""
        parallel = (part for part in self._paths if isinstance(part, torch.nn.DataParallel))
        return any(len(part.device_ids) > 1 for part in parallel)

    def models(self) -> list[Module]:
        """The outermost modules that hold those that have run."""
        return list(self._models)

    def path_of(self, module: Module) -> str:
        return self._paths[module]

    def name_of(self, tensor: Tensor) -> str | None:
        """What the user calls `tensor`: "parameter 'head.bias'", "tensor 'x'" and so on."""
        storage = tensor.untyped_storage()
        variables = self._variables()
        named: list[tuple[str, str, Any]] = []
        for model in [*self._models, *(value for _, value in variables if is_built(value))]:
            named += [("parameter", name, value) for name, value in model.named_parameters()]
            named += [("buffer", name, value) for name, value in model.named_buffers()]
        named += [("tensor", name, value) for name, value in reversed(variables)]
        named = [entry for entry in named if _is_a(entry[2], Tensor)]
        named += [("gradient of", name, value.grad) for _, name, value in named if value.is_leaf]
        for kind, name, value in named:
            if (
                value is not None
                and not torch.nn.parameter.is_lazy(value)
                and any(part.untyped_storage() is storage for part in strided_parts(value))
            ):
                return f"{kind} '{_uncompiled(name)}'"
        return None

    def _variables(self) -> list[tuple[str, Any]]:
        return self._given_variables or list(variables_in(user_frames(self._entry)))

    def add_model_of(self, module: Module) -> None:
        # In `model.loss(x)` or `model.encoder(x)` the model itself is never called.
        model = module
        for _, value in self._variables():
            if is_built(value) and any(part is model for part in value.modules()):
                model = value
        self._models[model] = None
        for path, part in model.named_modules():
            if part not in self._paths:
                self._paths[part] = _uncompiled(path)
                if self._rollback is not None:
                    self._rollback.save_buffers(part)


def variables_in(frames: Iterable[FrameType]) -> Iterator[tuple[str, Any]]:
    """The variables that the code in these frames can name, and the models in each `self`."""
    for frame in frames:
        yield from list(frame.f_locals.items())
        for name in frame.f_code.co_names:
            if name in frame.f_globals:
                yield name, frame.f_globals[name]
        attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
        yield from [(name, value) for name, value in attributes.items() if is_built(value)]


def safe_operator_arguments() -> list[Tensor]:
    """The tensors held by the outermost frame of the safeops operator that is running."""
    frame: FrameType | None = sys._getframe(1)
    outermost = None
    while frame and not is_user_file(frame.f_code.co_filename):
        if is_operator_file(frame.f_code.co_filename):
            outermost = frame
        frame = frame.f_back
    return tensors_in(outermost.f_locals.values()) if outermost else []


def _is_a(value: object, kind: type) -> bool:
    # `isinstance` would wake up the lazy modules and proxies among a framework's variables.
    return issubclass(type(value), kind)


@functools.cache
def _closed_package(file: str) -> str | None:
    return next((package for path, package in _CLOSED.items() if file.startswith(path)), None)


def _uncompiled(path: str) -> str:
    return ".".join(name for name in path.split(".") if name != "_orig_mod")
