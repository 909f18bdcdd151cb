"""Check a training loop at every update, and trace it from a given step on."""

import contextlib
import dataclasses
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .callsite import find_callsite
from .examiner import Examiner
from .growth import Growth
from .guard import NonFiniteError
from .hooks import Listener
from .leaves import Leaves
from .ranks import Ranks
from .refusals import is_refusal
from .report import Report
from .scaling import LOWEST_SCALE, is_mendable
from .sites import Site
from .sizes import together, total_norm
from .torch_internals import running_node, unobserved
from .tracer import Tracer
from .untraced import untraced_report
from .updates import diagnose_update, name_in, site_of_update, updated_by
from .values import any_bad, float_parts, summed

# A loop with no torch optimizer has no update to check at.
_PASSES_BETWEEN_CHECKS = 100
# Where ranks disagree, the fault that came first is reported.
_UPDATE, _LOSS, _GRADIENT, _SECONDHAND = range(4)


class _Fault(NamedTuple):
    order: int
    report: Report


class _Update(NamedTuple):
    """An update whose result has been measured, but not yet read."""

    optimizer: Optimizer
    parameters: list[Tensor]
    norm: Tensor
    site: Site
    step: int


@dataclasses.dataclass
class _History:
    number: int
    cycle_starts: int = 0  # the step after this optimizer's last one
    never_finite: set[int] = dataclasses.field(default_factory=set)  # such as a CRF's -inf


class Detector(Listener):
    hears_other_threads = True

    def __init__(self, trace_from: int | None) -> None:
        super().__init__()
        self.has_checked = False
        self._trace_from = math.inf if trace_from is None else trace_from
        self._step = self._passes = 0
        self._growth, self._ranks, self._tracer = Growth(), Ranks(), Tracer()
        self._examiner = Examiner(self._tracer, self._growth)
        self._eager: contextlib.ExitStack | None = None  # while tracing
        self._histories: weakref.WeakKeyDictionary[Optimizer, _History]
        self._histories = weakref.WeakKeyDictionary()
        self._optimizers_seen = 0
        self._loss: Tensor | None = None  # the largest since the last check
        self._leaves: Leaves | None = None  # of the last backward pass, until an optimizer is seen
        self._updating: list[Tensor] = []
        self._update: _Update | None = None
        self._held: _Fault | None = None  # until the other ranks can be told
        self._stalled: Report | None = None  # while a scaler skips steps at a scale below 1

    def resume(self) -> None:
        if self._step >= self._trace_from and self._can_switch():
            if self._eager is None:
                self._eager = contextlib.ExitStack()
                self._eager.enter_context(torch.compiler.set_stance("force_eager"))
            self._tracer.start()

    def suspend(self) -> None:
        if self._can_switch():
            self._tracer.stop()

    closure_starts = resume

    def close(self) -> None:
        if self._eager:
            self._tracer.start()  # a compiled function may have left the dispatch keys on
            self._tracer.stop()
            self._eager.close()

    def differentiate(self, roots: list[Tensor], run: Callable[[], Any]) -> Any:
        if not self._is_tracing():
            return run()
        if running_node() is None:
            Leaves(roots)  # makes a deep graph safe to free
        return self._tracer.run_backward(run)

    def backward(
        self, roots: list[Tensor], losses: list[Tensor], run: Callable[[], Any], retains: bool
    ) -> Any:
        self.has_checked = True
        self._passes += 1
        with unobserved():
            for part in float_parts(losses):
                size = part.reshape(()).float().abs()
                self._loss = size if self._loss is None else together([self._loss, size]).max()
        if not self._optimizers_seen:
            self._leaves = Leaves(roots)
        is_open = self._is_tracing() and not self._held
        if is_open and (origins := self._examiner.origins_of(losses)):
            found = self._examiner.diagnose(origins[0], "the loss", loss_is_finite=False)
            order = _SECONDHAND if found.is_remote else _LOSS
            self._fail(_Fault(order, found.report(self._step)))
        result = self.differentiate(roots, run)
        if not self._optimizers_seen and not Ranks.exist():
            self._check_without_optimizer()
        if self._is_tracing() and not retains:
            self._tracer.end_pass()
        self.resume()  # an optimizer that steps in a hook can't start the tracing
        return result

    def gradients_ready(self, optimizer: Optimizer) -> None:
        self.has_checked, self._leaves = True, None
        self.suspend()  # the update itself is judged by its result
        try:
            with unobserved():
                self._check(optimizer)
        except BaseException:
            self.resume()  # the loop may go on with the next batch
            raise

    def update_done(self, optimizer: Optimizer) -> None:
        with unobserved():
            norm, site = total_norm(self._updating), site_of_update(optimizer)
            self._update = _Update(optimizer, self._updating, norm, site, self._step)
            fault = self._fault_of_update() if self._eager else None
        self._updating = []
        self._step += 1
        if history := self._histories.get(optimizer):
            history.cycle_starts = self._step
        self._tracer.lineage.release_values()
        self._tracer.provenance.latest = self._tracer.provenance.sent = None
        self.resume()
        if fault:
            self._fail(fault)

    def last_report(self) -> Report | None:
        """A fault that no update came after."""
        with unobserved():
            fault = self._held or self._fault_of_update() or self._fault_of_loss(self._step)
            return fault.report if fault else self._stalled or self._fault_in_leaves()

    def note_on(self, error: Exception) -> str | None:
        """What is known about the value that the loop's own exception may be about."""
        if self._eager and (found := self._examiner.diagnose_error(error)):
            return f"safeops: {found.report(self._step)}"
        if not isinstance(error, ValueError | RuntimeError | AssertionError | ArithmeticError):
            return None
        with contextlib.suppress(RuntimeError):  # the error may have left the device unusable
            if report := self.last_report():
                return f"Before this, safeops found:\n{report}"
            if self._eager:
                return self._examiner.describe_latest()
        if is_refusal(error) or "device-side assert" in str(error):
            starts = (history.cycle_starts for history in self._histories.values())
            start = min(starts, default=self._step)
            return f"safeops: {self._untraced('torch refused a value', 'forward', start)}"
        return None

    def _can_switch(self) -> bool:
        # Modes belong to a thread, and a backward pass puts them back as it found them.
        return threading.get_ident() == self.thread and running_node() is None

    def _is_tracing(self) -> bool:
        return self._tracer.is_on and threading.get_ident() == self.thread

    def _fail(self, fault: _Fault) -> None:
        if not Ranks.exist():
            self._loss = self._leaves = None
            raise NonFiniteError(fault.report)
        self._held = self._held or fault

    def _check(self, optimizer: Optimizer) -> None:
        parameters = updated_by(optimizer)
        gradients = [summed(p.grad) for p in parameters if p.grad is not None]
        measures = {"gradients": total_norm(gradients)}
        if self._loss is not None:
            measures["loss"] = self._loss
        if self._update:
            measures["update"] = self._update.norm
        if (history := self._histories.get(optimizer)) is None:
            history = self._histories[optimizer] = _History(self._optimizers_seen)
            self._optimizers_seen += 1
            measures["start"] = total_norm(parameters)

        vector, is_shared = together(list(measures.values())), self._ranks.are_together()
        if is_shared:
            numbers, is_alarmed = self._ranks.read(vector, self._held is not None)
        else:
            numbers = vector.tolist()
            is_alarmed = self._held is not None or not all(map(math.isfinite, numbers))
        values = dict(zip(measures, numbers, strict=True))
        if not math.isfinite(values.get("start", 0)):
            history.never_finite = {id(p) for p in parameters if any_bad([p])}
        self._updating = [p for p in parameters if id(p) not in history.never_finite]
        self._stalled = None
        try:
            if is_alarmed:
                self._raise_first(self._find_fault(optimizer, history, gradients), is_shared)
        finally:
            self._loss = self._update = self._held = None
        self._growth.add("the loss", self._step, values.get("loss", math.nan))
        if getattr(optimizer, "grad_scale", None) is None and history.number < 8:  # else scaled
            name = "the gradients' norm" + f" of optimizer {history.number}" * (history.number > 0)
            self._growth.add(name, self._step, values["gradients"])

    def _raise_first(self, fault: _Fault | None, is_shared: bool) -> None:
        if is_shared:
            faults = [
                (f.order, rank, f.report) for rank, f in enumerate(self._ranks.gather(fault)) if f
            ]
            if faults:
                _, rank, report = min(faults, key=lambda entry: entry[:2])
                raise NonFiniteError(dataclasses.replace(report, _text=f"on rank {rank}: {report}"))
        elif fault:
            raise NonFiniteError(fault.report)

    def _find_fault(
        self, optimizer: Optimizer, history: _History, gradients: list[Tensor]
    ) -> _Fault | None:
        """The exact check, after a norm that is not finite here or on another rank."""
        fault = self._held or self._fault_of_update() or self._fault_of_loss(history.cycle_starts)
        if fault:
            return fault
        pairs = zip(updated_by(optimizer), gradients, strict=True)
        spoiled = next((p for p, gradient in pairs if any_bad([gradient])), None)
        scale = self.scaler.get_scale() if self.scaler else 0.0
        can_back_off = scale > LOWEST_SCALE
        if self._eager and threading.get_ident() == self.thread:
            origins = self._examiner.origins_of(gradients)
            origins += filter(None, [self._tracer.provenance.sent])
            real = [origin for origin in origins if not (can_back_off and is_mendable(origin))]
            if not (real or (origins and scale <= 1)):
                return None
            reaches = "a gradient, though the loss is finite"
            found = self._examiner.diagnose((real or origins)[0], reaches, loss_is_finite=True)
            fault = _Fault(_SECONDHAND if found.is_remote else _GRADIENT, found.report(self._step))
            can_back_off = not real
        elif spoiled is not None:
            what = f"the gradient of {name_in(optimizer, spoiled)} is not finite"
            what += f", even at a loss scale of {scale:g}" if self.scaler else ""
            fault = _Fault(_GRADIENT, self._untraced(what, "backward", history.cycle_starts))
        if fault and can_back_off:
            self._stalled = fault.report if scale <= 1 else None
            return None
        return fault

    def _fault_of_update(self) -> _Fault | None:
        update, self._update = self._update, None
        if update is None or math.isfinite(update.norm.item()):
            return None
        found = diagnose_update(update.optimizer, update.parameters, update.site, self._growth)
        return _Fault(_UPDATE, found.report(update.step)) if found else None

    def _fault_of_loss(self, trace_from: int) -> _Fault | None:
        if self._loss is None or math.isfinite(self._loss.item()):
            return None
        return _Fault(_LOSS, self._untraced("the loss is not finite", "forward", trace_from))

    def _fault_in_leaves(self) -> Report | None:
        """For a loop that updates by hand, or after the block."""
        leaves = list(self._leaves or [])
        gradients = [summed(leaf.grad) for leaf in leaves if leaf.grad is not None]
        if self._eager:
            origins = self._examiner.origins_of(gradients + leaves)
            if origins := [o for o in origins if o.holder != "parameter" and not o.is_deliberate]:
                reaches = "a gradient" if any_bad(gradients) else "a parameter"
                return self._examiner.diagnose(origins[0], reaches, True).report(self._step)
        elif any_bad(gradients):
            return self._untraced("a gradient is not finite", "backward", self._step)
        return None

    def _check_without_optimizer(self) -> None:
        if self._is_tracing() or self._passes % _PASSES_BETWEEN_CHECKS == 0:
            with unobserved():
                if fault := self._fault_of_loss(self._step):
                    self._fail(fault)

    def _untraced(self, what: str, phase: str, trace_from: int) -> Report:
        verdict = self._growth.verdict(is_overflow=True)
        return untraced_report(what, phase, self._step, trace_from, find_callsite(), verdict)
