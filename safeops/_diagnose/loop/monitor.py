"""Find the first fault of a step while a tracer follows it."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..rules.examiner import Examiner
from ..rules.updates import updated_by
from ..rules.wording import Diagnosis
from ..torch_internals import running_node, unobserved
from ..trace.ledger import Origin
from ..trace.tracer import Tracer
from ..values import any_bad
from .history import History
from .hooks import Listener
from .leaves import Leaves
from .scaling import are_scaled, is_mendable
from .sizes import gradients_of


class Monitor(Listener):
    """Keeps the first fault, and lets the step go on."""

    def __init__(self, tracer: Tracer, history: History) -> None:
        super().__init__()
        self.tracer, self.examiner = tracer, Examiner(tracer, history)
        self.found: Diagnosis | None = None
        self.scaler_can_back_off = True
        self.has_excused_overflow = False
        self.is_scaled = False  # the last backward pass
        self._finite_before: list[Tensor] = []

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        return self.tracer.suspended()

    def differentiate(self, roots: list[Tensor], run: Callable[[], Any]) -> Any:
        if running_node() is self.outer_node:
            self.note_leaves(Leaves(roots))  # the search also makes a deep graph safe to free
        return self.tracer.run_backward(run)

    def backward(
        self, roots: list[Tensor], losses: list[Tensor], run: Callable[[], Any], retains: bool
    ) -> Any:
        self.is_scaled = are_scaled(roots, losses)
        self.check_losses(losses, "the loss")
        leaves = Leaves(roots)
        self.note_leaves(leaves)
        result = self.tracer.run_backward(run)
        self.end_pass(losses, leaves, retains)
        return result

    def note_leaves(self, leaves: Leaves) -> None:
        """These are about to get gradients."""

    def end_pass(self, losses: list[Tensor], leaves: Leaves, retains: bool) -> None:
        self.check_gradients(leaves, "a gradient, though the loss is finite")
        if not retains:
            self.tracer.end_pass()

    def allows_update(self, optimizer: Optimizer) -> bool:
        with unobserved():
            parameters = updated_by(optimizer)
            self._finite_before = [p for p in parameters if not any_bad([p])]
        self.check_gradients(parameters, "the optimizer")
        return True

    def update_done(self, optimizer: Optimizer) -> None:
        with unobserved():
            spoiled = (p for p in self._finite_before if any_bad([p]))
            if self.found is None and (parameter := next(spoiled, None)) is not None:
                self.found = self.examiner.diagnose_update(optimizer, parameter)
        self._finite_before = []

    def check_losses(self, losses: list[Tensor], name: str) -> None:
        if self.found is None and self.tracer.ledger.limit == math.inf:
            self._blame(self.examiner.origins_of(losses), name, loss_is_finite=False)

    def check_gradients(self, parameters: Iterable[Tensor], reaches: str) -> None:
        if self.found is None:
            with unobserved():
                gradients = gradients_of(parameters)
            self.check_values(gradients, reaches)

    def check_values(self, gradients: list[Tensor], reaches: str) -> None:
        if self.found is None:
            # A bad gradient may have gone to the rank that holds its shard.
            sent = filter(None, [self.tracer.provenance.sent])
            self._blame([*self.examiner.origins_of(gradients), *sent], reaches, loss_is_finite=True)

    def _blame(self, origins: list[Origin], reaches: str, loss_is_finite: bool) -> None:
        if origins and self.is_scaled and self.scaler_can_back_off:
            origins = [origin for origin in origins if not is_mendable(origin)]
            self.has_excused_overflow = True
        if origins:
            self.found = self.examiner.diagnose(origins[0], reaches, loss_is_finite)
