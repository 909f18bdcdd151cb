"""Observe every torch call and every aten operator, in both passes."""

import contextlib
import math
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..rerun.state import Rollback
from ..rules.domains import SINGULAR_KERNELS
from ..torch_internals import (
    DispatchMode,
    beneath_other_modes,
    collects_gradient,
    function_modes,
    has_no_values,
    insert_mode,
    is_plain,
    remove_mode,
    revive_dispatch_modes,
    running_node,
    schema_of,
    strided_parts,
    unobserved,
    without_function_modes,
)
from ..values import signed_peak
from .functions import enclosing_function
from .ledger import Ledger, Record
from .lineage import Call, Lineage
from .operation import Operation
from .provenance import Provenance
from .refusals import CHECKED_ON_DEVICE, Refusal, refused_by_function
from .sites import Sites

_BACKWARD_CALLS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Intervention(Protocol):
    def __call__(self, call: Call, args: Any, kwargs: dict[str, Any], lineage: Lineage) -> Any:
        """Run a call, perhaps in another way than it was written."""


class Tracer:
    """Follows bad values between `start` and `stop`, which any hook of the same thread may call.

    Args:
        entry: The code of the function that the traced lines run in, if there is one.
        rollback: Is told of every change, if they are to be undone.
        limit: A value above this in magnitude counts as bad, besides NaN and inf.
    """

    def __init__(
        self,
        entry: CodeType | None = None,
        rollback: Rollback | None = None,
        limit: float = math.inf,
        intervention: Intervention | None = None,
    ) -> None:
        self.rollback, self.intervention = rollback, intervention
        self.sites, self.ledger = Sites(entry, rollback), Ledger(limit)
        self.lineage = Lineage(keeps_tensors=intervention is not None)
        self.provenance = Provenance(self.ledger, self.sites)
        self.on_refusal: Callable[[Refusal], None] = lambda refusal: None
        self.is_on = False
        self._calls, self._kernels = _Calls(self), _Kernels(self)

    def start(self) -> None:
        if not self.is_on:
            self.is_on = True
            insert_mode(self._calls)
            with beneath_other_modes():
                self._kernels.__enter__()

    def stop(self) -> None:
        if self.is_on:
            self.is_on = False
            remove_mode(self._calls)
            with beneath_other_modes(self._kernels):
                self._kernels.__exit__(None, None, None)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """This may begin inside a torch function, for which torch has lifted the function mode."""
        was_on, was_lifted = self.is_on, self._calls not in function_modes()
        self.stop()
        try:
            yield
        finally:
            if was_on:
                self.start()
            if was_lifted:
                remove_mode(self._calls)

    def run_backward(self, run: Callable[[], Any]) -> Any:
        # torch has lifted the function mode; checkpoints, hooks and custom Functions need it.
        calls = contextlib.nullcontext() if self._calls in function_modes() else self._calls
        # On one thread, nodes are numbered in one sequence and backward sees the Python stack.
        with calls, torch.autograd.set_multithreading_enabled(False):
            return run()

    def end_step(self) -> None:
        """Let go of the values that were kept to explain it."""
        self.lineage.release_values()
        self.provenance.latest = self.provenance.sent = None

    def end_pass(self) -> None:
        """Let go of what the backward pass that has just ended has made useless."""
        self.sites.nodes.end_pass()
        self.lineage.end_pass()
        self.provenance.start_afresh()


class _Calls(TorchFunctionMode):
    """Notes which torch function the user called, since aten sees only its pieces."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        if torch.compiler.is_dynamo_compiling() or func in _BACKWARD_CALLS:
            return func(*args, **kwargs)
        revive_dispatch_modes()
        call = Call(func)
        if call.spelling == "__set__" and tracer.rollback is not None:
            if func.__self__ is Tensor.grad:
                tracer.rollback.set_gradient_aside(args[0])
            elif func.__self__ is Tensor.data:
                tracer.rollback.save_data(*args)
        outer, tracer.sites.call = tracer.sites.call, call
        try:
            if call.spelling in CHECKED_ON_DEVICE:
                self._check_ahead(call, args)
            if tracer.intervention:
                result = tracer.intervention(call, args, kwargs, tracer.lineage)
            else:
                result = func(*args, **kwargs)
        except torch.linalg.LinAlgError:
            if call.site and args:
                needs_definite = "cholesky" in call.name
                tracer.on_refusal(
                    Refusal(call.site, "its matrix", args[0], None, None, needs_definite)
                )
            raise
        finally:
            tracer.sites.call = outer
        if call.site:
            with without_function_modes():
                tracer.lineage.note_arguments(call, args, kwargs)
                tracer.lineage.note_result(call, result)
        return result

    def _check_ahead(self, call: Call, args: Any) -> None:
        with unobserved():
            if args and is_plain(args[0]):
                site = self._tracer.sites.current(call.name)
                if refusal := refused_by_function(call, site, args):
                    self._tracer.on_refusal(refusal)


class _Kernels(DispatchMode):
    """Reports every aten operator to the rollback, the sites and the provenance."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._sites, self._rollback = tracer.sites, tracer.rollback
        self._ledger, self._provenance = tracer.ledger, tracer.provenance

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_no_values():
            return func(*args, **(kwargs or {}))
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # let the subclass turn this into operators on plain tensors
        with without_function_modes():
            node = running_node()
            if node is not None:
                self._sites.nodes.note_run(node)
                is_idle = self._sites.call is None and not self._sites.nodes.has_new_node()
                if is_idle and schema_of(func).is_view:
                    return func(*args, **(kwargs or {}))  # half of a backward pass
            operation = Operation(func, args, kwargs or {})
            self._locate(operation, in_backward=node is not None)
            if operation.schema.is_collective:
                self._provenance.note_collective(operation.inputs)
                returned = operation.run()
                self._provenance.note_arrivals(operation.outputs(returned))
                return returned
            read = self._read_inputs(operation)
            self._prepare(operation, read)
            returned = operation.run()
            outputs = operation.outputs(returned)
            if not operation.schema.is_view:
                for tensor in outputs:
                    for part in strided_parts(tensor):
                        self._ledger.record_of(part, is_made=True)
                if node is not None and (site := self._sites.nodes.site_of(node)) and site.call:
                    peak = abs(signed_peak(outputs))
                    site.call.gradient_peak = max(site.call.gradient_peak, peak)
            if function := enclosing_function():
                self._provenance.note_function(*function, made=outputs)
            # What a Function leaves empty is for its kernel to fill.
            if not (operation.schema.is_view or (function and "empty" in operation.schema.name)):
                self._provenance.check_outputs(operation, outputs, read)
            return returned

    def _locate(self, operation: Operation, in_backward: bool) -> None:
        schema, sites, call = operation.schema, self._sites, self._sites.call
        has_node = sites.nodes.has_new_node()
        computes = call is not None and (not schema.is_view or schema.name == "lift_fresh")
        # Locating an operator also saves the buffers of the modules that it runs in.
        if not (has_node or computes or (self._rollback and not in_backward)):
            return
        site = call.location if call and call.location else sites.current(schema.name)
        if call:
            call.location = site
        if call and computes:
            call.site = site
            call.can_rerun &= schema.can_rerun and not schema.is_random
            call.written += operation.written
        if has_node or (operation.written and call and not in_backward):
            operands = None
            # Holding every operator's inputs would undo what checkpointing saves.
            if schema.name in SINGULAR_KERNELS:
                operation.keep_originals()
                operands = operation.operands()
            assign = sites.nodes.assign_new_node if has_node else sites.nodes.assign_node_in_place
            assign(site._replace(kernel=schema.name, operands=operands))

    def _prepare(self, operation: Operation, read: list[Record]) -> None:
        schema, rollback = operation.schema, self._rollback
        if operation.written and not schema.is_view:
            if schema.name in SINGULAR_KERNELS or any(r.blame is not None for r in read):
                operation.keep_originals()
            for tensor in operation.written if rollback else []:
                for part in strided_parts(tensor):
                    if rollback and self._ledger.record_of(part).predates_step:
                        rollback.save_values(part)
        if schema.is_random and rollback:
            for value in (*operation.args, *operation.kwargs.values()):
                if isinstance(value, torch.Generator):
                    rollback.save_generator(value)

    def _read_inputs(self, operation: Operation) -> list[Record]:
        schema, read = operation.schema, []
        for tensor in operation.inputs:
            for part in strided_parts(tensor):
                record = self._ledger.record_of(part)
                read.append(record)
                if schema.name == "lift_fresh" and part.untyped_storage().resizable():
                    record.predates_step = False  # from `torch.tensor`, not shared with NumPy
                rollback = self._rollback if record.predates_step else None
                if rollback and tensor.requires_grad and collects_gradient(tensor):
                    rollback.set_gradient_aside(tensor)
                if not schema.is_view:
                    if not record.is_checked:
                        self._provenance.check_input(part, record, schema.name)
                    if record.blame is not None:
                        self._provenance.note_read(record)
        return read
