"""Run a step with every operator observed, and undo its side effects."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .advice import SINGULAR_KERNELS
from .leaves import Leaves
from .ledger import Ledger, Record
from .operation import Operation
from .provenance import Provenance
from .report import Report
from .sites import Sites
from .state import Rollback
from .torch_internals import (
    DispatchMode,
    collects_gradient,
    run_backward_under,
    running_node,
    strided_parts,
    without_function_modes,
)
from .wording import report_on

_BACKWARD_CALLS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_OPERATOR_SYMBOLS = {
    "__rdiv__": "div",
    "__rtruediv__": "div",
    "__rpow__": "pow",
    "__ipow__": "pow",
    "__rsub__": "sub",
    "__rmatmul__": "matmul",
    "__floordiv__": "floor_divide",
    "__rfloordiv__": "floor_divide",
    "__rmod__": "remainder",
}


class _Calls(TorchFunctionMode):
    """Notes which torch function the user called, since aten sees only its pieces."""

    def __init__(self, sites: Sites, rollback: Rollback) -> None:
        super().__init__()
        self._sites, self._rollback = sites, rollback

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BACKWARD_CALLS:
            # Stay on for checkpoints, hooks and custom Functions.
            return run_backward_under(self, func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        if name == "__set__":
            if func.__self__ is Tensor.grad:
                self._rollback.set_gradient_aside(args[0])
            elif func.__self__ is Tensor.data:
                self._rollback.save_data(*args)
        outer = self._sites.call
        self._sites.call = _OPERATOR_SYMBOLS.get(name) or _plain_name(name)
        try:
            return func(*args, **kwargs)
        finally:
            self._sites.call = outer


def _plain_name(name: str) -> str:
    """`sqrt_` is "sqrt", `special_logit` is "logit", and `sqrt.default` is "sqrt"."""
    return name.partition(".")[0].strip("_").removeprefix("special_").removeprefix("linalg_")


class _Kernels(DispatchMode):
    """Reports every aten operator to the rollback, the sites and the provenance."""

    def __init__(self, sites: Sites, rollback: Rollback, limit: float) -> None:
        super().__init__()
        self._sites, self._rollback, self._ledger = sites, rollback, Ledger(limit)
        self.provenance = Provenance(self._ledger, sites)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # let the subclass turn this into operators on plain tensors
        with without_function_modes():
            operation = Operation(func, args, kwargs or {})
            read = self._before(operation)
            returned = operation.run()
            if not operation.schema.is_view:
                self._after(operation, operation.outputs(returned), read)
            return returned

    def _before(self, operation: Operation) -> list[Record]:
        schema, sites = operation.schema, self._sites
        has_node = sites.has_new_node()
        # Locating an operator also saves the buffers of the modules that it runs in.
        site = sites.current(schema.name) if has_node or running_node() is None else None
        read = self._read_inputs(operation)
        if operation.written and not schema.is_view:
            for tensor in operation.written:
                for part in strided_parts(tensor):
                    if self._ledger.record_of(part).predates_step:
                        self._rollback.save_values(part)
            if schema.name in SINGULAR_KERNELS or any(r.blame is not None for r in read):
                operation.keep_originals()
        if schema.is_random:
            for value in (*operation.args, *operation.kwargs.values()):
                if isinstance(value, torch.Generator):
                    self._rollback.save_generator(value)
        if site and has_node:
            # Holding every operator's inputs would undo what checkpointing saves.
            operands = operation.operands() if schema.name in SINGULAR_KERNELS else None
            sites.assign_new_node(site._replace(operands=operands))
        return read

    def _read_inputs(self, operation: Operation) -> list[Record]:
        schema, read = operation.schema, []
        for tensor in operation.inputs:
            for part in strided_parts(tensor):
                record = self._ledger.record_of(part)
                read.append(record)
                if schema.name == "lift_fresh" and part.untyped_storage().resizable():
                    record.predates_step = False  # from `torch.tensor`, not shared with NumPy
                if record.predates_step and tensor.requires_grad and collects_gradient(tensor):
                    self._rollback.set_gradient_aside(tensor)
                if not schema.is_view:
                    if not record.is_checked:
                        self.provenance.check_input(part, record, schema.name)
                    if record.blame is not None:
                        is_divisor = schema.name == "div" and tensor is operation.args[1]
                        self.provenance.note_read(
                            record, "reciprocal" if is_divisor else schema.name
                        )
        return read

    def _after(self, operation: Operation, outputs: list[Tensor], read: list[Record]) -> None:
        for tensor in outputs:
            for part in strided_parts(tensor):
                self._ledger.record_of(part, maker=self._sites.call or operation.schema.name)
        self.provenance.check_outputs(operation, outputs, read)


def trace(run: Callable[[], list[Tensor]], result: str, limit: float = math.inf) -> Report:
    """Run `run` and the backward pass of what it returns, and report on what went wrong.

    Args:
        run: Returns the tensors to check and differentiate.
        result: What the report calls those tensors, such as "the loss".
        limit: A value above this in magnitude counts as bad, besides NaN and inf. It is held
            against the gradients only.
    """
    with Rollback() as rollback:
        # A cached cast would hide the parameter behind it, or outlive the step's graph.
        torch.clear_autocast_cache()
        rollback.callback(torch.clear_autocast_cache)
        sites = Sites(trace.__code__, rollback)
        calls, kernels = _Calls(sites, rollback), _Kernels(sites, rollback, limit)
        provenance = kernels.provenance
        # On one thread, nodes are numbered in one sequence and backward sees the Python stack.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            try:
                with calls, kernels:
                    outputs = run()
                with torch.no_grad():
                    in_outputs = provenance.origins_of(outputs) if limit == math.inf else []
                if not in_outputs or _other_ranks_may_wait():
                    with calls, kernels:
                        gradients = _gradients(outputs, rollback)
            except Exception as error:
                if provenance.latest:
                    seen = report_on(provenance.latest, sites, reaches=None)
                    error.add_note(f"The last NaN or inf that safeops saw before this:\n{seen}")
                raise
        if in_outputs:
            return report_on(in_outputs[0], sites, reaches=result)
        with torch.no_grad():
            in_gradients = provenance.origins_of(gradients)
        if in_gradients:
            return report_on(in_gradients[0], sites, f"a gradient, though {result} is finite")
        return Report(ok=True, _text=f"No NaN or inf reaches {result} or a gradient.")


def _other_ranks_may_wait() -> bool:
    """Whether the backward pass may hold a collective, and so has to run in any case."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _gradients(outputs: list[Tensor], rollback: Rollback) -> list[Tensor]:
    outputs = [output for output in outputs if output.requires_grad]
    leaves = Leaves(outputs)
    if not outputs or (leaves.is_complete and not list(leaves)):
        return []
    for leaf in leaves:
        rollback.set_gradient_aside(leaf)
    # Passing gradients of ones instead would import SymPy, which takes longer than an audit.
    totals = [(x.real + x.imag if x.is_complex() else x).sum() for x in outputs]
    # The graph is retained because part of it may have been built before the step.
    if not leaves.is_complete:
        torch.autograd.backward(totals, retain_graph=True)
        return leaves.gradients()
    # Unlike `backward`, `grad` sets off no all-reduce and no optimizer that runs in a hook.
    found = torch.autograd.grad(totals, list(leaves), retain_graph=True, allow_unused=True)
    return [gradient for gradient in found if gradient is not None]
