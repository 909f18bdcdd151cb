"""Follow a training loop from update to update, and decide what comes after a fault."""

import contextlib
import dataclasses
import math
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..._engine.compat import is_capturing_cuda_graph
from ..report import NonFiniteError
from ..rules.updates import updated_by
from ..rules.wording import Diagnosis
from ..torch_internals import eagerly, running_node, unobserved
from ..trace.callsite import is_user_file, user_frames
from ..trace.tracer import Tracer
from ..values import any_bad
from .asides import Asides
from .checker import BufferChecks, Updates, symptom_of
from .history import History, Step
from .hooks import Listener
from .inquiry import Fault, Inquiry
from .leaves import Leaves
from .monitor import Monitor
from .passes import Passes
from .ranks import Ranks
from .record import Record
from .recorder import Recorder
from .run import Log, Settings
from .saving import save_step
from .sizes import gradients_of, read, total_norm

_SKIPS_IN_A_ROW = 20
# A loop with no torch optimizer may have no update to check at.
_PASSES_BETWEEN_CHECKS = 100
_MOST_STEPS_KEPT = 3


class Detector(Listener):
    def __init__(self, log: Log, settings: Settings) -> None:
        super().__init__()
        self.log, self._settings, self._step = log, settings, 0
        self._history, self._ranks, self._record = History(), Ranks(), Record()
        self._asides = Asides(self._record, log, self._inquiry)
        self._buffers = BufferChecks(self._record.buffers)
        self._recorder = Recorder(self._record, self, self._asides.add_scalar)
        self._monitor: Monitor | None = None  # while tracing
        self._closing: contextlib.ExitStack | None = None  # unless it only checks
        self._threads = threading.local()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, Updates]
        self._optimizers = weakref.WeakKeyDictionary()
        self._optimizers_seen = 0
        self._passes = Passes()  # since the last check
        self._last_passes = Passes()  # which a second optimizer may use too
        self._dropped_in: int | None = None  # the step, if their update was dropped
        self._leaves: Leaves | None = None  # of the last backward pass, until an optimizer is seen

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as self._closing, contextlib.closing(self._recorder):
            self._trace_if_due()
            self._recorder.resume()
            yield

    def in_another_thread(self) -> Listener:
        if running_node() is not None:  # a device's thread, for which this one is waiting
            return self
        if not hasattr(self._threads, "detector"):
            self._threads.detector = Detector(self.log, self._settings)
        return self._threads.detector

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        return ((monitor := self._tracing()) and monitor.suspended()) or contextlib.nullcontext()

    def differentiate(self, roots: list[Tensor], run: Callable[[], Any]) -> Any:
        monitor = self._tracing()
        return monitor.differentiate(roots, run) if monitor else run()

    def backward(
        self, roots: list[Tensor], losses: list[Tensor], run: Callable[[], Any], retains: bool
    ) -> Any:
        if is_capturing_cuda_graph():
            return run()
        self.log.backward_passes += 1
        self._dropped_in = None
        with unobserved():
            self._passes.add(self._recorder.running, roots, losses)
            self._leaves = None if self._optimizers_seen else Leaves(roots)
        monitor = self._tracing()
        result = monitor.backward(roots, losses, run, retains) if monitor else run()
        if self._leaves and self._passes.count >= _PASSES_BETWEEN_CHECKS:
            self.will_write_parameter(gradients_of(self._parameters()))
        self._trace_if_due()  # an optimizer that steps in a hook can't start the tracing
        return result

    def guard_has_raised(self) -> None:
        self._last_passes, self._passes = self._passes, Passes()  # a fault only if they are used
        self._asides.clear()

    def will_clear(self, parameters: Iterator[Tensor]) -> None:
        """The program clears gradients. If no update has used them, it discards that step."""
        if self._passes.count and not is_capturing_cuda_graph():
            with unobserved():
                first = next((p for p in parameters if p.grad is not None), None)
                gradients = gradients_of(self._parameters())
            if first is not None:
                passes, self._passes = self._passes, Passes()
                self._forget_traced()
                self._asides.add_discarded(passes, first, gradients)

    def will_write_parameter(self, operands: list[Tensor]) -> None:
        """A loop without a torch optimizer updates by hand, so this is the time to check it."""
        passes = self._passes
        if not passes.count or self._optimizers_seen or Ranks.exist() or is_capturing_cuda_graph():
            return
        with unobserved():
            losses = [] if passes.total_loss is None else [passes.total_loss]
            tensors = [*losses, *gradients_of(self._parameters())]
            sizes = read([total_norm(tensors), *self._buffers.sizes().values()])
            is_healthy = all(map(math.isfinite, sizes))
            # The program may clean a gradient before it uses it.
            passes.are_cleaned = not (is_healthy or any_bad([*losses, *operands]))
        if is_healthy:
            self._passes = Passes()
            self._asides.settle()
        elif passes.are_cleaned:
            return
        else:
            self.finish()
        self._next_step(0)

    def allows_update(self, optimizer: Optimizer) -> bool:
        if is_capturing_cuda_graph():
            return True
        if (updates := self._optimizers.get(optimizer)) is None:
            updates = self._optimizers[optimizer] = Updates(self._optimizers_seen)
            self._optimizers_seen += 1
            with unobserved():
                self._history.begin(optimizer, updates.number)
        if self._dropped_in is not None and updates.next_starts <= self._dropped_in:
            return self._drop(updates)  # one bad backward pass, for several optimizers
        if monitor := self._tracing():
            monitor.allows_update(optimizer)
        passes, self._passes, self._leaves = self._passes, Passes(), None
        self._last_passes = passes if passes.count else self._last_passes
        updates.checks, updates.stalled = updates.checks + 1, None
        with unobserved():
            parameters = updated_by(optimizer)
            sizes, is_alarmed = self._measure(optimizer, updates, parameters, passes)
        if not is_alarmed:
            updates.scaler_skips = 0
        else:
            inquiry = self._inquiry(updates)
            if fault := self._fault_before(inquiry, optimizer, updates, passes):
                return self._skip_or_stop(fault, inquiry, updates)
        self._asides.report(has_trained_on_reads=updates.scaler_skips > 0)
        self._forget_traced()
        updates.parameters = parameters
        if updates.checks == 1:
            self._history.add(sizes, updates.number)
        return True

    def update_done(self, optimizer: Optimizer) -> None:
        if is_capturing_cuda_graph():
            self.log.captured_updates += 1
        elif updates := self._optimizers.get(optimizer):  # unless it never ran its closure
            if monitor := self._tracing():
                monitor.update_done(optimizer)
            with unobserved():
                _, is_alarmed = self._ranks.read([updates.size_after(optimizer)], 1)
            inquiry = self._inquiry(updates) if is_alarmed else None
            if inquiry and (fault := updates.fault_in_update(inquiry, optimizer)):
                seeds = list(self._last_passes.entries)
                self._skip_or_stop(fault._replace(seeds=seeds), inquiry, updates)
            updates.drops = 0
            self._count(updates)

    def finish(self) -> None:
        """Check what no update has come after."""
        passes, self._passes, inquiry = self._passes, Passes(), self._inquiry()
        parameters = self._parameters() if passes.count else []
        stalled = (updates.stalled for updates in self._optimizers.values())
        fault = next(filter(None, stalled), None)
        if not fault and (symptom := symptom_of(inquiry, None, parameters, passes)):
            fault = inquiry.fault_in_passes(symptom, list(passes.entries), parameters)
            if fault and (self._optimizers_seen or passes.are_cleaned):  # nothing has used them
                self.log.add(fault.report, is_aside=True)
                fault = None
        if fault := fault or self._buffers.fault(inquiry):
            self._stop(fault, inquiry, "there is no optimizer step to drop")
        self._asides.settle()

    def add_note(self, error: Exception) -> None:
        """Say what is known about the value that the loop's own exception may be about."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
        inquiry = self._inquiry(frames=[f for f in frames if is_user_file(f.f_code.co_filename)])
        inquiry.traced = self._monitor.examiner.diagnose_error(error) if self._monitor else None
        if fault := inquiry.fault_behind(error, [*self._passes.entries, self._recorder.failed]):
            error.add_note(f"safeops: {fault.report}")
            self.log.add(fault.report, is_quiet=True)
            self._save_once(fault, inquiry)

    def _measure(
        self, optimizer: Optimizer, updates: Updates, parameters: list[Tensor], passes: Passes
    ) -> tuple[Step, bool]:
        """The step's sizes, and whether any rank has a bad one, in one wait."""
        sizes = updates.sizes_before(optimizer, parameters) | self._buffers.sizes()
        if passes.total_loss is not None:
            sizes["loss"] = passes.total_loss
        checked = len(sizes)
        if self._recorder.input_norm is not None:
            sizes["inputs"] = self._recorder.input_norm
        vector = [*sizes.values(), *self._asides.numbers()]
        numbers, is_alarmed = self._ranks.read(vector, checked)
        self._asides.take_values(numbers[len(sizes) :])
        values = dict(zip(sizes, numbers, strict=False))
        is_scaled = getattr(optimizer, "grad_scale", None) is not None  # it unscales them itself
        return Step(
            self._step,
            values.get("loss", math.nan) / max(passes.count, 1),
            math.nan if is_scaled else values["gradients"],
            values.get("inputs", math.nan),
            values["weights"],
        ), is_alarmed

    def _fault_before(
        self, inquiry: Inquiry, optimizer: Optimizer, updates: Updates, passes: Passes
    ) -> Fault | None:
        seeds = [*self._asides.still_pending_for(optimizer), *passes.entries]
        seeds = seeds or list(self._last_passes.entries)
        spoiled = updates.spoiled_since_update(optimizer)
        fault = updates.fault_in_passes(inquiry, optimizer, passes, seeds, self.scaler)
        if inquiry.anywhere(bool(spoiled)):
            fault = fault or inquiry.agree(inquiry.fault_in_weights(optimizer, spoiled, seeds))
            return fault and fault._replace(can_be_dropped=False)
        return fault or self._buffers.fault(inquiry)

    def _skip_or_stop(self, fault: Fault, inquiry: Inquiry, updates: Updates) -> bool:
        # After the first run of a closure, its optimizer may have moved the weights.
        is_done = updates.checks > 1 or not self._record.buffers.can_restore()
        refusal = None
        if not inquiry.has_all_ranks():
            refusal = "the other ranks are not under detect, and would not skip it"
        elif inquiry.anywhere(is_done) or not fault.can_be_dropped:
            refusal = "dropping the update would not undo this"
        elif updates.drops == _SKIPS_IN_A_ROW:
            refusal = f"{_SKIPS_IN_A_ROW} updates in a row have been skipped"
        if refusal or not self._settings.skips:
            updates.checks = 0
            self._stop(fault, inquiry, refusal)
        self.log.add(fault.report)
        self._save_once(fault, inquiry)
        self._asides.report(has_trained_on_reads=True)
        self._record.buffers.restore()
        self._dropped_in = self._step
        return self._drop(updates)

    def _drop(self, updates: Updates) -> bool:
        updates.drops += 1
        self.log.run.skipped += 1
        self._count(updates)
        return False

    def _stop(self, fault: Fault, inquiry: Inquiry, refusal: str | None) -> None:
        report, not_skipped = fault.report, refusal if self._settings.skips else None
        if not_skipped:
            report = dataclasses.replace(report, _text=f"{report}\n  not skipped: {not_skipped}")
        self.log.stop(report, not_skipped)
        self._save_once(fault, inquiry)
        self._asides.clear()
        self._next_step(0)  # the loop may go on with the next batch
        raise NonFiniteError(report) from None

    def _save_once(self, fault: Fault, inquiry: Inquiry) -> None:
        if self._settings.save and not self.log.has_saved:
            self.log.has_saved = True
            self.log.say(save_step(self._settings.save, fault, inquiry))

    def _count(self, updates: Updates) -> None:
        is_first = updates.next_starts == 0  # so there may be an optimizer that is yet to be seen
        self._step += 1
        self.log.run.updates += 1
        updates.next_starts, updates.checks = self._step, 0
        self._next_step(min(len(self._optimizers) - 1 + is_first, _MOST_STEPS_KEPT))
        self._trace_if_due()

    def _next_step(self, steps_kept: int) -> None:
        self._recorder.next_step(steps_kept)
        if not steps_kept:
            self._last_passes = self._passes
        self._forget_traced()
        if self._monitor:
            self._monitor.tracer.end_step()

    def _parameters(self) -> list[Tensor]:
        """Those that may have gradients."""
        known = [p for optimizer in self._optimizers for p in updated_by(optimizer)]
        return list(self._leaves) if self._leaves else known

    def _inquiry(self, updates: Updates | None = None, frames: Any = None) -> Inquiry:
        """With `updates`, all ranks are at that optimizer's step; without, this one is alone."""
        known = [updates] if updates else self._optimizers.values()
        start = min((updates.next_starts for updates in known), default=self._step)
        return Inquiry(
            self._record,
            self._history,
            self._ranks if updates and self._ranks.are_together() else None,
            self._step,
            start if self._closing else None,
            user_frames(None) if frames is None else frames,
            self._monitor.found if self._monitor else None,
            self._verifies,
        )

    def _verifies(self, found: Diagnosis) -> bool:
        is_known = self._settings.skips and self.log.knows(*found.site.callsite[:2])
        return self._settings.verify and not is_known

    def _tracing(self) -> Monitor | None:
        return self._monitor if threading.get_ident() == self.thread else None

    def _forget_traced(self) -> None:
        if self._monitor:
            self._monitor.found = None

    def _trace_if_due(self) -> None:
        start = self._settings.trace_from
        is_due = self._monitor is None and start is not None and self._step >= start
        if is_due and self._closing and running_node() is None:  # which would undo the modes
            self._monitor = Monitor(Tracer(), self._history)
            self._closing.enter_context(eagerly())
            self._closing.callback(self._monitor.tracer.stop)
            self._monitor.tracer.start()
