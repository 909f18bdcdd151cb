"""Trace one step, and undo its side effects."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .examiner import Examiner
from .growth import Growth
from .hooks import Listener, listening
from .leaves import Leaves
from .report import Report
from .scaling import is_mendable
from .state import Rollback
from .torch_internals import running_node, unobserved
from .tracer import Intervention, Tracer
from .updates import diagnose_update, site_of_update, updated_by
from .values import any_bad, float_parts, summed
from .wording import Diagnosis

# What autograd says of a graph that a backward pass or an update has used up.
_USED_UP = ("a second time", "modified by an inplace operation")


class Outcome(NamedTuple):
    diagnosis: Diagnosis | None  # None if nothing is wrong, or `error` is not about a value
    error: Exception | None
    all_clear: str  # what was checked
    passes: list[tuple[list[Tensor], list[tuple[Tensor, Tensor]]]]  # losses; leaves and gradients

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
) -> Outcome:
    """Run `run` and the backward pass of what it returns, and find what went wrong first.

    Args:
        run: Returns the tensors to check and differentiate.
        result: What the report calls those tensors, such as "the loss".
        limit: A value above this in magnitude counts as bad, besides NaN and inf. It is held
            against the gradients only.
        intervention: Changes how calls run. With one, the outcome has the losses and gradients.
    """
    with Rollback() as rollback:
        # A cached cast would hide the parameter behind it, or outlive the step's graph.
        torch.clear_autocast_cache()
        rollback.callback(torch.clear_autocast_cache)
        step = _Step(Tracer(dry_run.__code__, rollback, limit, intervention), rollback, result)
        with torch.enable_grad(), listening(step):
            step.resume()
            try:
                step.finish(run())
            except Exception as error:
                step.suspend()
                return step.outcome_of(error)
            finally:
                step.suspend()
        return Outcome(step.found, None, step.all_clear, step.passes)


class _Step(Listener):
    """Keeps the first fault, and lets the step go on."""

    def __init__(self, tracer: Tracer, rollback: Rollback, result: str) -> None:
        super().__init__()
        self.found: Diagnosis | None = None
        self.all_clear = f"No NaN or inf reaches {result} or a gradient."
        self.passes: list[tuple[list[Tensor], list[tuple[Tensor, Tensor]]]] = []
        self._tracer, self._rollback, self._result = tracer, rollback, result
        self._growth = Growth()
        self._examiner = Examiner(tracer, self._growth)
        self._backward_passes = 0
        self._leaves: dict[int, Tensor] = {}
        self._finite_before: list[Tensor] = []

    def suspend(self) -> None:
        self._tracer.stop()

    def resume(self) -> None:
        self._tracer.start()

    def will_change(self, owner: object) -> None:
        self._rollback.save_attributes(owner)

    def differentiate(self, roots: list[Tensor], run: Callable[[], Any]) -> Any:
        if running_node() is None:
            self._leaves |= {id(leaf): leaf for leaf in Leaves(roots)}
        return self._tracer.run_backward(run)

    def backward(
        self, roots: list[Tensor], losses: list[Tensor], run: Callable[[], Any], retains: bool
    ) -> Any:
        is_scaled = not any(loss is root for loss in losses for root in roots) and bool(losses)
        self._check_losses(losses, "a loss")
        leaves = Leaves(roots)
        for leaf in leaves:
            self._rollback.set_gradient_aside(leaf)
        result = self._tracer.run_backward(run)
        with unobserved():
            pairs = [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None]
            for loss in float_parts(losses):
                self._growth.add("the loss", self._backward_passes, loss.item())
        self._leaves |= {id(leaf): leaf for leaf in leaves}
        self._backward_passes += 1
        self._check_gradients([gradient for _, gradient in pairs], "the loss", is_scaled)
        self._keep(losses, pairs)
        return result

    def gradients_ready(self, optimizer: Optimizer) -> None:
        with unobserved():
            parameters = updated_by(optimizer)
            gradients = [p.grad for p in parameters if p.grad is not None]
            self._finite_before = [p for p in parameters if not any_bad([p])]
        self._check_gradients(gradients, None, is_scaled=self.scaler is not None)

    def update_done(self, optimizer: Optimizer) -> None:
        if self.found is None:
            with unobserved():
                site = site_of_update(optimizer)
                self.found = diagnose_update(optimizer, self._finite_before, site, self._growth)

    def finish(self, outputs: list[Tensor]) -> None:
        """Check what the step returned, and its gradients."""
        self._check_losses(outputs, self._result)
        pairs: list[tuple[Tensor, Tensor]] = []
        if self.found is None or _other_ranks_may_wait():
            try:
                pairs = self._differentiate(outputs)
            except RuntimeError as error:
                if not (self._backward_passes and any(text in str(error) for text in _USED_UP)):
                    raise
            self._check_gradients([gradient for _, gradient in pairs], self._result, False)
        self._keep(outputs, pairs)
        if self.found is None:  # an update that is written by hand
            origins = self._examiner.origins_of(list(self._leaves.values()))
            if made := [origin for origin in origins if origin.site.phase != "input"]:
                self.found = self._examiner.diagnose(made[0], "a parameter", loss_is_finite=False)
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
        found = self.found or self._examiner.diagnose_error(error)
        if found is None and (note := self._examiner.describe_latest()):
            error.add_note(note)
        return Outcome(found, error, "", [])

    def _check_losses(self, losses: list[Tensor], name: str) -> None:
        is_open = self.found is None and self._tracer.ledger.limit == math.inf
        if is_open and (origins := self._examiner.origins_of(losses)):
            self.found = self._examiner.diagnose(origins[0], name, loss_is_finite=False)

    def _check_gradients(self, gradients: list[Tensor], loss: str | None, is_scaled: bool) -> None:
        if self.found is None:
            origins = self._examiner.origins_of([summed(gradient) for gradient in gradients])
            if origins := [o for o in origins if not (is_scaled and is_mendable(o))]:
                reaches = f"a gradient, though {loss} is finite" if loss else "the optimizer"
                self.found = self._examiner.diagnose(origins[0], reaches, loss_is_finite=True)

    def _keep(self, losses: list[Tensor], pairs: list[tuple[Tensor, Tensor]]) -> None:
        if self._tracer.intervention:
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
