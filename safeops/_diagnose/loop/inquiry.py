"""Find out, by replays, what lies behind a check that has failed.

With several ranks, each method that replays is called by all of them, and gives all one answer.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..report import Report
from ..rerun.replay import Unavailable
from ..rules.growth import Growth
from ..rules.kinds import Kind
from ..rules.updates import diagnose_update, name_in, site_of_update, updated_by
from ..rules.wording import Diagnosis
from ..torch_internals import backward_would_deadlock, is_built, is_sharded, reshard, unobserved
from ..trace.refusals import ABOUT_A_VALUE, Refused, is_refusal, refusal_behind
from ..trace.sites import Sites, variables_in
from ..values import any_bad, float_parts, has_nan
from . import hooks
from .buffers import Buffer
from .history import History
from .playback import DROPPED, Playback
from .ranks import Ranks
from .record import Entry, Record, Result
from .replay import Replayed, replay, unexplained
from .sizes import state_of

# A trial keeps several copies of the gradients in float64, and the system kills what takes more.
_LARGEST_VERIFIED = 2**27


class Fault(NamedTuple):
    report: Report
    seeds: list[Entry]  # the calls to save
    can_be_dropped: bool = True
    is_secondhand: bool = False  # it was made elsewhere, perhaps on another rank


class Symptom(NamedTuple):
    """What a check has found on this rank."""

    what: str
    phase: str


@dataclasses.dataclass
class Inquiry:
    record: Record
    history: History
    ranks: Ranks | None  # if all of them take part
    step: int
    start: int | None  # the first step in which its graph may have been built, if it is recorded
    frames: Iterable[FrameType]  # of the program, the innermost first
    traced: Diagnosis | None  # what was found as the step ran
    verifies: Callable[[Diagnosis], bool]

    def __post_init__(self) -> None:
        self.frames = list(self.frames)

    @functools.cached_property
    def variables(self) -> dict[str, Any]:
        """The program's tensors and modules, the innermost first. Later names get a suffix."""
        found: dict[str, Any] = {}
        for name, value in variables_in(self.frames):
            if is_built(value) and found.get(name, value) is not value:
                name = f"{name} {len(found)}"
            if is_built(value) or issubclass(type(value), Tensor):
                found.setdefault(name, value)
        return found

    @functools.cached_property
    def sites(self) -> Sites:
        sites = Sites(None, None, list(self.variables.items()))
        for module in self.modules():
            sites.add_model_of(module)
        return sites

    @functools.cached_property
    def is_sharded(self) -> bool:
        return any(map(is_sharded, self.modules()))

    def modules(self) -> list[Module]:
        called = (entry.module() for entry in self.record.entries if entry.module)
        return [module for module in dict.fromkeys(called) if module is not None]

    def name_of(self, optimizer: Optimizer | None, parameter: Tensor) -> str:
        return name_in(optimizer, parameter, self.sites)

    def has_all_ranks(self) -> bool:
        return self.ranks is not None or not Ranks.exist()

    def anywhere(self, is_true: bool) -> bool:
        return any(self.ranks.gather(is_true)) if self.ranks else is_true

    def agree(self, fault: Fault | None) -> Fault | None:
        """The fault of the rank that made it."""
        if not self.ranks:
            return fault
        gathered = self.ranks.gather(fault and fault._replace(seeds=[]))
        faults = {rank: found for rank, found in enumerate(gathered) if found}
        if not faults:
            return None
        rank = min(faults, key=lambda r: (faults[r].is_secondhand, faults[r].report.op is None))
        report = faults[rank].report
        report = dataclasses.replace(report, _text=f"on rank {rank}: {report}")
        can_be_dropped = all(found.can_be_dropped for found in faults.values())
        return Fault(report, fault.seeds if fault else [], can_be_dropped)

    def replay_passes(
        self,
        seeds: list[Entry],
        parameters: list[Tensor],
        limit: float = math.inf,
        scaler_can_back_off: bool = True,
    ) -> tuple[Playback, Replayed]:
        playback = Playback(self.record, self.variables, seeds, parameters=parameters)

        def run() -> list[Tensor]:
            monitor: Any = hooks.current()
            monitor.scaler_can_back_off = scaler_can_back_off
            if not playback.entries:
                raise Unavailable(DROPPED if seeds else "its backward pass was not recorded")
            return playback.run()

        return playback, self.replay(run, limit=limit)

    def replay(self, run: Callable[[], list[Tensor]], **options: Any) -> Replayed:
        """With the buffers as they were before the step."""
        # One that ends at its first collective would leave the shards in disorder.
        if self.is_sharded and not self.has_all_ranks():
            run = _refusal("its model is sharded, and the other ranks can't replay it too")
        elif backward_would_deadlock():
            run = _refusal("its optimizer runs inside the backward pass, which needs torch 2.11")
        with self.record.buffers.rewound():
            replayed = replay(run, history=self.history, ranks=self.ranks, **options)
        for module in self.modules() if self.is_sharded else []:
            reshard(module)  # a forward pass alone leaves gathered weights, which would go stale
        return replayed

    def fault_in_passes(
        self,
        symptom: Symptom | None,
        seeds: list[Entry],
        parameters: list[Tensor],
        limit: float = math.inf,
        scaler_can_back_off: bool = True,
    ) -> Fault | None:
        """For a bad loss or gradient. Without a symptom, only what the replay shows counts."""
        options = parameters, limit, scaler_can_back_off
        playback, replayed = self.replay_passes(seeds, *options)
        found, obstacle = replayed.outcome.diagnosis, replayed.obstacle()
        if playback.has_stale_fault:
            found, obstacle = None, "the value comes from calls that could not be recorded"
        if self.traced and not _is_at_same_line(found, self.traced):
            return self.fault(self.traced, seeds)
        if found is None:
            if symptom is None or replayed.outcome.has_excused_overflow:
                return None
            return self.unexplained(symptom, obstacle, seeds)
        is_too_large = sum(parameter.numel() for parameter in parameters) > _LARGEST_VERIFIED
        # Each rank would try other fixes, so they could not stay together.
        is_shared = replayed.has_communicated or self.is_sharded
        if is_too_large or is_shared or not self.verifies(found):
            return self.fault(found, seeds)
        if playback.faulty in seeds and len(seeds) > 1:  # one micro-batch is enough for a trial
            alone = dataclasses.replace(self, ranks=None)
            _, one = alone.replay_passes([playback.faulty], *options)
            replayed = one if _is_at_same_line(one.outcome.diagnosis, found) else replayed
        return self.fault(found, seeds, replayed)

    def fault_in_buffer(self, buffer: Buffer | None, was_finite: Tensor | None) -> Fault | None:
        """None if the step has written an infinite constant, or if this rank has no such buffer."""
        tensor = buffer.now() if buffer else None
        owner = buffer.owner() if buffer else None
        seeds = [
            entry
            for entry in self.record.entries
            if entry.step == self.record.step and entry.module and (module := entry.module())
            if owner is None or any(part is owner for part in module.modules())
        ]
        source = None if tensor is None else self.record.source_of(tensor)
        results = [source] if isinstance(source, Result) else []  # it was made outside the module
        playback = Playback(self.record, self.variables, seeds, results)

        def run() -> list[Tensor]:
            values: list[Any] = playback.run() or ([buffer.now()] if buffer else [])
            return [value[was_finite] for value in values]

        name = "a buffer" if tensor is None else self.sites.name_of(tensor) or "a buffer"
        replayed = self.replay(run, result=name)
        if tensor is None:
            return None
        if found := replayed.outcome.diagnosis:
            return None if _is_constant(found) else self.fault(found, seeds)
        if not replayed.outcome.error and not has_nan(tensor[was_finite]):
            return None
        symptom = Symptom(f"{name} is no longer finite", "forward")
        return self.unexplained(symptom, replayed.obstacle(), seeds)

    def fault_in_weights(
        self, optimizer: Optimizer, spoiled: list[Tensor], seeds: list[Entry]
    ) -> Fault | None:
        if not spoiled:
            return None
        symptom = Symptom(f"{self.name_of(optimizer, spoiled[0])} holds NaN", "input")
        return self.unexplained(symptom, "it was written after the last update", seeds)

    def replay_update(self, optimizer: Optimizer, spoiled: list[Tensor]) -> Replayed:
        """Take the optimizer's step once more, and undo it. 1 stands for what it has spoiled."""
        retake = hooks.current().retake or optimizer.step

        def run() -> list[Tensor]:
            hooks.current().will_change(optimizer)
            for parameter in updated_by(optimizer):
                parameter.grad = parameter.grad  # or the dry run would set it aside
            with torch.no_grad():
                for part in float_parts(spoiled):
                    part.data.nan_to_num_(1.0, 1.0, 1.0)
            with unobserved():
                excused = {id(tensor) for tensor in state_of(optimizer) if any_bad([tensor])}
            retake()
            return [tensor.detach() for tensor in state_of(optimizer) if id(tensor) not in excused]

        return self.replay(run, result="the optimizer's state")

    def fault_in_update(self, optimizer: Optimizer, spoiled: list[Tensor]) -> Fault | None:
        """None if the optimizer has written an infinite constant, or spoiled nothing here."""
        outcome = self.replay_update(optimizer, spoiled).outcome
        found = self.traced or outcome.diagnosis
        if not spoiled or (found and _is_constant(found)):
            return None
        is_state = not any(spoiled[0] is parameter for parameter in updated_by(optimizer))
        if is_state and not (found or outcome.error or has_nan(spoiled[0])):
            return None  # it was there when the state was made
        is_inside = found and found.site.callsite != site_of_update(optimizer).callsite
        if not found or not is_inside or found.site.phase == "input":
            found = diagnose_update(optimizer, spoiled[0], self.sites, self.history)
        elif not self.traced:
            found.evidence.append("this is from a second run of the update, after the one at fault")
        return self.fault(found, [])._replace(can_be_dropped=False)

    def fault_behind(self, error: Exception, calls: list[Entry | None]) -> Fault | None:
        """For an exception that may be about a value. A less certain finding becomes its note."""
        symptom = Symptom("torch refused a value", "forward")
        if self.traced:
            return self.fault(self.traced, [])
        if "device-side assert" in str(error):
            return self.unexplained(symptom, "after this error the device can replay nothing", [])
        is_assertion = isinstance(error, AssertionError | ArithmeticError)
        if not (is_refusal(error) or is_assertion or ABOUT_A_VALUE.search(str(error))):
            return None
        recent = [entry for entry in self.record.entries if entry.step == self.record.step]
        last = [entry for entry in recent if entry.needs_grad][-1:] + recent[-1:]
        seeds = [entry for entry in (*calls, *last) if entry and entry.arguments]
        refusal = refusal_behind(error)
        source = refusal and self.record.source_of(refusal.value)
        results = [source] if isinstance(source, Result) else []
        playback = Playback(self.record, self.variables, seeds, results)

        def run() -> list[Tensor]:
            values = playback.run()
            if refusal:
                raise Refused(refusal._replace(value=values[0]) if values else refusal)
            raise Unavailable("it has not raised again")

        replayed = self.replay(run)
        if found := replayed.outcome.diagnosis:
            return self.fault(found, seeds + [result.entry for result in results])
        for note in getattr(replayed.outcome.error, "__notes__", []):
            error.add_note(note)
        return self.unexplained(symptom, replayed.obstacle(), seeds) if is_refusal(error) else None

    def fault(
        self, found: Diagnosis, seeds: list[Entry], verifier: Replayed | None = None
    ) -> Fault:
        found.step, kind = self.step, found.advice[0].verdict.kind
        if found.site.phase == "input" and self.record.has_overflowed:
            found.evidence.append(DROPPED)
        if kind is Kind.PARAMETER and self.start:
            found.evidence.append(_how_to_find(self.start - 1))
        if verifier:
            with self.record.buffers.rewound():
                report = verifier.verified(found)
        else:
            report = found.report()
        return Fault(report, seeds, kind not in Kind.PARAMETER | Kind.BUFFER, found.is_remote)

    def unexplained(self, symptom: Symptom, obstacle: str, seeds: list[Entry]) -> Fault:
        growth = Growth(self.history, is_out_of_range=True).over_steps()
        report = unexplained(*symptom, obstacle, _how_to_find(self.start), self.step, growth)
        return Fault(report, seeds, is_secondhand=symptom.phase == "backward")


def _how_to_find(step: int | None) -> str:
    if step is None:
        return "to find the line, put safeops.detect in the thread that trains"
    return (
        f"to find the line, run again with the same seed and trace_from={step} "
        f"(python -m safeops --trace-from {step})"
    )


def _refusal(reason: str) -> Callable[[], list[Tensor]]:
    def refuse() -> list[Tensor]:
        raise Unavailable(reason)

    return refuse


def _is_at_same_line(one: Diagnosis | None, other: Diagnosis) -> bool:
    return one is not None and one.site.callsite == other.site.callsite


def _is_constant(diagnosis: Diagnosis) -> bool:
    return diagnosis.advice[0].verdict.kind is Kind.CONSTANT
