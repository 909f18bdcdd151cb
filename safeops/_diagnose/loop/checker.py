"""Decide whether a step has a fault: by a few sizes, and exactly only if one is not finite."""

import dataclasses
import math
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..rules.updates import updated_by
from ..torch_internals import unobserved
from ..values import any_bad, bad_elements, has_nan
from .buffers import Buffers
from .inquiry import Fault, Inquiry, Symptom
from .passes import Passes
from .record import Entry
from .scaling import LOWEST_SCALE
from .sizes import Excused, gradients_of, square_limit, state_of, total_norm


@dataclasses.dataclass
class Updates:
    """Checks the updates of one optimizer."""

    number: int
    next_starts: int = 0  # the step after its last one
    checks: int = 0  # in this one; a closure may be run many times
    drops: int = 0  # in a row
    scaler_skips: int = 0  # in a row
    stalled: Fault | None = None  # while a scaler skips its steps at a scale below 1
    parameters: list[Tensor] | None = None  # of the last one that was allowed
    _excused: Excused = dataclasses.field(default_factory=Excused)

    def sizes_before(self, optimizer: Optimizer, parameters: list[Tensor]) -> dict[str, Tensor]:
        weights = _kept_by(optimizer) if self.parameters is None else parameters
        return {
            "gradients": total_norm(gradients_of(parameters)),
            "weights": self._excused.norm(weights),
        }

    def size_after(self, optimizer: Optimizer) -> Tensor:
        return self._excused.norm([*(self.parameters or []), *state_of(optimizer)])

    def fault_in_passes(
        self,
        inquiry: Inquiry,
        optimizer: Optimizer,
        passes: Passes,
        seeds: list[Entry],
        scaler: GradScaler | None,
    ) -> Fault | None:
        parameters, scale = updated_by(optimizer), scaler.get_scale() if scaler else 0.0
        symptom = symptom_of(inquiry, optimizer, parameters, passes)
        if not inquiry.anywhere(symptom is not None):
            self.scaler_skips = 0
            return self._fault_in_squares(inquiry, optimizer, seeds)
        if symptom and scaler and symptom.phase == "backward":
            symptom = symptom._replace(what=f"{symptom.what}, even at a loss scale of {scale:g}")

        def find(symptom: Symptom | None, **options: Any) -> Fault | None:
            return inquiry.agree(inquiry.fault_in_passes(symptom, seeds, parameters, **options))

        if scale <= LOWEST_SCALE:
            return find(symptom, scaler_can_back_off=False)
        self.scaler_skips += 1
        bad_loss = symptom if symptom and symptom.phase == "forward" else None
        is_suspect = bool(bad_loss or inquiry.traced) or self.scaler_skips == 2
        if inquiry.anywhere(is_suspect) and (fault := find(bad_loss)):
            return fault
        if scale <= 1:
            self.stalled = find(symptom, scaler_can_back_off=False)
        return None

    def _fault_in_squares(
        self, inquiry: Inquiry, optimizer: Optimizer, seeds: list[Entry]
    ) -> Fault | None:
        """Not every optimizer squares a gradient, so a huge one has the update tried first."""
        parameters = updated_by(optimizer)
        with unobserved():
            limit = square_limit(gradients_of(parameters))
        if not inquiry.anywhere(limit is not None):
            return None
        found = inquiry.replay_update(optimizer, []).outcome.diagnosis
        if not inquiry.anywhere(found is not None):
            return None
        what = f"a gradient is so large that it would spoil the step of {type(optimizer).__name__}"
        symptom = Symptom(what, "backward") if limit else None
        return inquiry.agree(inquiry.fault_in_passes(symptom, seeds, parameters, limit or math.inf))

    def spoiled_since_update(self, optimizer: Optimizer) -> list[Tensor]:
        """The parameters with a new NaN. An infinity may be a constant, and is excused from now."""
        with unobserved():
            spoiled = [p for p in self._excused.spoiled(self.parameters or []) if has_nan(p)]
            self._excused.excuse(_kept_by(optimizer))
        return spoiled

    def fault_in_update(self, inquiry: Inquiry, optimizer: Optimizer) -> Fault | None:
        with unobserved():
            spoiled = self._excused.spoiled([*(self.parameters or []), *state_of(optimizer)])
            self._excused.excuse(_kept_by(optimizer))
        if inquiry.anywhere(bool(spoiled)):
            return inquiry.agree(inquiry.fault_in_update(optimizer, spoiled))
        return None


class BufferChecks:
    def __init__(self, buffers: Buffers) -> None:
        self._buffers, self._excused = buffers, Excused()
        self._given_constants: set[tuple[int, str]] = set()

    def sizes(self) -> dict[str, Tensor]:
        floats = [tensor for tensor in self._buffers.current() if tensor.is_floating_point()]
        return {"buffers": self._excused.norm(floats)} if floats else {}

    def fault(self, inquiry: Inquiry) -> Fault | None:
        spoiled = []
        with unobserved():
            for buffer, old, new in self._buffers.before_and_after():
                if any_bad([new]) and not new.is_complex():
                    values = new[was_finite := ~bad_elements(old)]
                    may_be_fault = buffer.key() not in self._given_constants or has_nan(values)
                    spoiled += [(buffer, was_finite)] if may_be_fault and any_bad([values]) else []
            self._excused.excuse(self._buffers.current())
        while inquiry.anywhere(bool(spoiled)):
            first = spoiled.pop(0) if spoiled else None
            if fault := inquiry.agree(inquiry.fault_in_buffer(*first or (None, None))):
                return fault
            self._given_constants |= {first[0].key()} if first else set()
        return None


def symptom_of(
    inquiry: Inquiry, optimizer: Optimizer | None, parameters: list[Tensor], passes: Passes
) -> Symptom | None:
    with unobserved():
        if passes.total_loss is not None and any_bad([passes.total_loss]):
            return Symptom("the loss is not finite", "forward")
        for parameter in parameters:
            if any_bad(gradients_of([parameter])):
                name = inquiry.name_of(optimizer, parameter)
                return Symptom(f"the gradient of {name} is not finite", "backward")
    return None


def _kept_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]] + state_of(optimizer)
