"""Report the NaNs that stop nothing: in a step that the program discards, or a number it reads.

The run is healthy, so no module is run again. That could change its Python state.
"""

import math
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from ..report import Report
from ..rules.kinds import Kind
from ..rules.updates import updated_by
from ..rules.wording import in_step, source_of, wrap
from ..torch_internals import unobserved
from ..trace.callsite import Callsite, is_user_file
from ..values import has_nan
from .inquiry import Inquiry
from .passes import Passes
from .playback import DROPPED, Playback, has_good_outputs
from .record import Entry, Gradient, Kept, Record, Result
from .replay import Replayed, replay
from .run import Log
from .sizes import read, total_norm

_MOST_UNREAD = 256


class Asides:
    """Each has a number, which is read along with the next check so as not to wait for it."""

    def __init__(self, record: Record, log: Log, inquire: Callable[[], Inquiry]) -> None:
        self._record, self._log, self._inquire = record, log, inquire
        self._reported: set[Callsite] = set()
        self.clear()

    def clear(self) -> None:
        self._unread: list[tuple[Tensor, Result | Passes]] = []
        self._bad: list[Result | Passes] = []
        self._discarded: list[tuple[int, Passes]] = []  # each with a parameter that was cleared

    def add_scalar(self, scalar: Tensor, result: Result, is_nan: bool) -> None:
        if result.entry.step == self._record.step and _callsite(result.entry) not in self._reported:
            with unobserved():
                self._unread.append((scalar.reshape(()).float().clone(), result))
            # A training loss may yet be trained on, and then gets a full report.
            if (is_nan and not result.entry.has_grad) or len(self._unread) >= _MOST_UNREAD:
                self.settle()

    def add_discarded(self, passes: Passes, cleared: Tensor, gradients: list[Tensor]) -> None:
        losses = [] if passes.total_loss is None else [passes.total_loss]
        with unobserved():
            self._unread.append((total_norm(losses + gradients * (not passes.are_scaled)), passes))
        self._discarded.append((id(cleared), passes))
        if len(self._unread) >= _MOST_UNREAD:
            self.settle()

    def still_pending_for(self, optimizer: Optimizer) -> list[Entry]:
        """Clearing another optimizer's gradients has not discarded a pass for this one."""
        own = set(map(id, updated_by(optimizer)))
        return [
            e for cleared, passes in self._discarded if cleared not in own for e in passes.entries
        ]

    def numbers(self) -> list[Tensor]:
        return [number for number, _ in self._unread]

    def take_values(self, values: list[float]) -> None:
        for (_, source), value in zip(self._unread, values, strict=True):
            if math.isnan(value) or (isinstance(source, Passes) and math.isinf(value)):
                self._bad.append(source)
        self._unread = []

    def settle(self) -> None:
        if self._unread:
            with unobserved():
                self.take_values(read(self.numbers()))
        self.report(has_trained_on_reads=False)

    def report(self, has_trained_on_reads: bool) -> None:
        if not (self._bad or self._discarded):
            return
        bad = self._bad
        self.clear()
        for source in bad:
            read_at = _callsite(source.entry) if isinstance(source, Result) else None
            if read_at and (has_trained_on_reads or read_at in self._reported):
                continue
            if report := _report_on(source, self._inquire()):
                self._log.add(report, is_aside=True)
                self._reported |= {read_at} if read_at else set()


def _report_on(source: Result | Passes, inquiry: Inquiry) -> Report | None:
    """None if the NaN was written on purpose, or is only an echo of an earlier step's."""
    is_read, record = isinstance(source, Result), inquiry.record
    seeds, results = ([], [source]) if isinstance(source, Result) else (list(source.entries), [])
    playback = Playback(record, inquiry.variables, seeds, results, runs_modules=False)
    if is_read and any(_is_echo(entry, record) for entry in playback.entries):
        return None
    reaches = "a number that the program reads" if is_read else "the loss"
    ending = "nothing trains on it" if is_read else "the program discards this step's gradients"
    ending += ", so the run goes on"
    replayed = replay(playback.run, reaches)
    found = (
        None if record.has_overflowed and _is_of_an_input(replayed) else replayed.outcome.diagnosis
    )
    modules = [entry for entry in playback.entries if entry in playback.stand_ins]
    spoiled = [entry for entry in modules if not has_good_outputs(entry)]
    if found and not (spoiled and _is_of_an_input(replayed)):
        if found.advice[0].verdict.kind in Kind.CONSTANT | Kind.WRITTEN_NAN:
            return None
        found.step = inquiry.step
        found.evidence.append(ending)
        return found.report()
    what = f"NaN reaches {reaches}" if is_read else "the loss or a gradient is not finite"
    phase = "forward" if spoiled or is_read else "backward"
    suspects = spoiled[:1] or [entry for entry in modules if entry.nodes]
    last = [source.entry] if isinstance(source, Result) else seeds[-1:]
    lines = [what + in_step(inquiry.step), *(f"at {_callsite(entry)}" for entry in last), ending]
    if record.has_overflowed or replayed.outcome.error:
        lines += wrap(DROPPED if record.has_overflowed else replayed.obstacle())
    return _naming(suspects, lines, phase, inquiry)


def _is_of_an_input(replayed: Replayed) -> bool:
    found = replayed.outcome.diagnosis
    return found is not None and found.site.phase == "input"


def _is_echo(entry: Entry, record: Record) -> bool:
    """Whether a call reads a gradient, or what is left of an earlier step, such as a mean loss."""
    for source in entry.reads:
        is_old = isinstance(source, Result) and source.entry.step < record.step
        tensor = source.value() if isinstance(source, Kept) and not record.has_overflowed else None
        with unobserved():
            is_nan = tensor is not None and tensor.numel() == 1 and has_nan(tensor)
        if is_old or is_nan or isinstance(source, Gradient):
            return True
    return False


def _naming(suspects: list[Entry], lines: list[str], phase: str, inquiry: Inquiry) -> Report:
    """A report that names a module, or each that may be at fault."""
    places, path = {_callsite(entry): entry for entry in suspects}, None
    for callsite, entry in places.items():
        module = entry.module() if entry.module else None
        path = None if module is None else inquiry.sites.path_of(module)
        name = "the call" if module is None else type(module).__name__
        name = f"module {path} ({name})" if path else name
        is_sure = phase == "forward" and all(kept.value() is not None for kept in entry.outputs)
        lines += [f"it {'comes' if is_sure else 'may come'} from {name}, at {callsite}"]
        lines += source_of(callsite)
        with unobserved():
            given = [source.value() for source in entry.reads if isinstance(source, Kept)]
            if any(has_nan(tensor) for tensor in given if tensor is not None):
                lines.append("which is given data that holds NaN")
    suggestion = "to find the line, pass this computation to safeops.explain"
    file, line, _ = next(iter(places)) if len(places) == 1 else (None, None, None)
    return Report(
        ok=False,
        phase=phase,
        file=file,
        line=line,
        module=path if file else None,
        step=inquiry.step,
        suggestion=suggestion,
        _text="\n  ".join([*lines, *wrap(suggestion)]),
    )


def _callsite(entry: Entry) -> Callsite:
    lines = [(code.co_filename, line) for code, line in entry.frames]
    return Callsite(*next((line for line in lines if is_user_file(line[0])), lines[-1]), None)
