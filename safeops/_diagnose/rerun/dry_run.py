"""Trace one step, and undo its side effects."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..loop.history import History, Step
from ..loop.hooks import listening
from ..loop.leaves import Leaves
from ..loop.monitor import Monitor
from ..report import Report
from ..rules.wording import Diagnosis
from ..torch_internals import unobserved
from ..trace.tracer import Intervention, Tracer
from ..values import float_parts, summed
from .state import Rollback

# What autograd says of a graph that a backward pass or an update has used up.
_USED_UP = ("a second time", "modified by an inplace operation")


class Outcome(NamedTuple):
    diagnosis: Diagnosis | None  # None if nothing is wrong, or `error` is not about a value
    error: Exception | None
    all_clear: str  # what was checked
    passes: list[tuple[list[Tensor], list[tuple[Tensor, Tensor]]]]  # losses; leaves and gradients
    has_excused_overflow: bool = False  # one that a `GradScaler` is there for

    def report(self) -> Report:
        """The report, or the step's own exception with the report as a note."""
        return self.deliver(self.diagnosis.report() if self.diagnosis else None)

    def deliver(self, report: Report | None) -> Report:
        if self.error:
            if report:
                self.error.add_note(f"safeops: {report}")
            raise self.error
        return report or Report(ok=True, _text=self.all_clear)


def dry_run(
    run: Callable[[], list[Tensor]],
    result: str,
    limit: float = math.inf,
    intervention: Intervention | None = None,
    history: History | None = None,
) -> Outcome:
    """Run `run` and the backward pass of what it returns, and find what went wrong first.

    Args:
        run: Returns the tensors to check and differentiate.
        result: What the report calls those tensors, such as "the loss".
        limit: A value above this in magnitude counts as bad, besides NaN and inf. It is held
            against the gradients only.
        intervention: Changes how calls run. With one, the outcome has the losses and gradients.
        history: Of the steps before this one.

    Raises:
        MemoryError: If there is too little memory for the intervention.
    """
    with Rollback() as rollback:
        # A cached cast would hide the parameter behind it, or outlive the step's graph.
        torch.clear_autocast_cache()
        rollback.callback(torch.clear_autocast_cache)
        tracer = Tracer(dry_run.__code__, rollback, limit, intervention)
        step = DryStep(tracer, rollback, result, history)
        with torch.enable_grad(), listening(step):
            tracer.start()
            try:
                step.finish(run())
            except _ReachedUpdate:
                pass
            except Exception as error:
                tracer.stop()
                if intervention and _is_out_of_memory(error):
                    raise MemoryError from None
                return step.outcome_of(error)
            finally:
                tracer.stop()
        return Outcome(step.found, None, step.all_clear, step.passes, step.has_excused_overflow)


class _ReachedUpdate(BaseException):
    """Ends the replay of a call that goes on to update the weights."""


class DryStep(Monitor):
    """A monitor that has every change undone, and differentiates what the step returns."""

    def __init__(
        self, tracer: Tracer, rollback: Rollback, result: str, history: History | None
    ) -> None:
        self._own_history = History()
        super().__init__(tracer, history or self._own_history)
        self.all_clear = f"No NaN or inf reaches {result} or a gradient."
        self.passes: list[tuple[list[Tensor], list[tuple[Tensor, Tensor]]]] = []
        self._rollback, self._result = rollback, result
        self._backward_passes = 0
        self._leaves: dict[int, Tensor] = {}
        self._updated: list[Tensor] | None = None

    def replay_for(self, parameters: list[Tensor]) -> None:
        """Only the gradients of these count, and the step ends before any update."""
        self._updated = parameters
        for parameter in parameters:
            self._rollback.set_gradient_aside(parameter)

    def will_change(self, owner: object) -> None:
        self._rollback.save_attributes(owner)

    def note_leaves(self, leaves: Leaves) -> None:
        for leaf in leaves:
            self._rollback.set_gradient_aside(leaf)
            self._leaves[id(leaf)] = leaf

    def end_pass(self, losses: list[Tensor], leaves: Leaves, retains: bool) -> None:
        with unobserved():
            pairs = [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None]
            for loss in float_parts(losses):
                self._own_history.add(Step(self._backward_passes, loss.item()))
        self._leaves |= {id(leaf): leaf for leaf in leaves}
        self._backward_passes += 1
        self.check_gradients(self._updated or leaves, "a gradient, though the loss is finite")
        self._keep(losses, pairs)

    def allows_update(self, optimizer: Optimizer) -> bool:
        super().allows_update(optimizer)
        if self._updated is not None:
            raise _ReachedUpdate
        return True

    def finish(self, outputs: list[Tensor]) -> None:
        """Check what the step returned, and its gradients."""
        self.is_scaled &= not outputs
        self.check_losses(outputs, self._result)
        pairs: list[tuple[Tensor, Tensor]] = []
        if self.found is None or _other_ranks_may_wait():
            try:
                pairs = self._differentiate(outputs)
            except RuntimeError as error:
                if not (self._backward_passes and any(text in str(error) for text in _USED_UP)):
                    raise
            reaches = f"a gradient, though {self._result} is finite"
            self.check_values([summed(gradient) for _, gradient in pairs], reaches)
        self.check_gradients(self._updated or [], "the optimizer")
        self._keep(outputs, pairs)
        if self.found is None:  # an update that is written by hand
            origins = self.examiner.origins_of(list(self._leaves.values()))
            if made := [origin for origin in origins if origin.site.phase != "input"]:
                self.found = self.examiner.diagnose(made[0], "a parameter", loss_is_finite=False)
        with unobserved():
            has_values = bool(float_parts(outputs))
        if not has_values:
            self.all_clear = f"Nothing was checked: {self._result} holds no floating-point value."
        elif not pairs:
            self.all_clear = f"No NaN or inf reaches {self._result}" + (
                ", or the gradients of the step's own backward pass."
                if self._backward_passes
                else ". It doesn't require grad, so no gradient was checked."
            )

    def outcome_of(self, error: Exception) -> Outcome:
        found = self.found or self.examiner.diagnose_error(error)
        if found is None and (note := self.examiner.describe_latest()):
            error.add_note(note)
        return Outcome(found, error, "", [])

    def _keep(self, losses: list[Tensor], pairs: list[tuple[Tensor, Tensor]]) -> None:
        if self.tracer.intervention:
            with unobserved():
                copies = [(leaf, gradient.clone()) for leaf, gradient in pairs]
                self.passes.append(([loss.clone() for loss in losses], copies))

    def _differentiate(self, outputs: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        outputs = [output for output in outputs if output.requires_grad]
        leaves = Leaves(outputs)
        if not outputs or (leaves.is_complete and not list(leaves)):
            return []
        for leaf in leaves:
            self._rollback.set_gradient_aside(leaf)
        # Passing gradients of ones instead would import SymPy, which takes longer than an audit.
        totals = [(x.real + x.imag if x.is_complex() else x).sum() for x in outputs]
        # The graph is retained because part of it may have been built before the step.
        if not leaves.is_complete:
            torch.autograd.backward(totals, retain_graph=True)
            return [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None]
        # Unlike `backward`, `grad` sets off no all-reduce and no optimizer that runs in a hook.
        found = torch.autograd.grad(totals, list(leaves), retain_graph=True, allow_unused=True)
        return [pair for pair in zip(leaves, found, strict=True) if pair[1] is not None]


def _other_ranks_may_wait() -> bool:
    """Whether the backward pass may hold a collective, and so has to run in any case."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
        error
    )
