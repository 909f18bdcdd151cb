"""Try a fault's advice on the step itself, and keep only what holds."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..report import Report
from ..rules.kinds import Kind, Verdict
from ..rules.suggest import Advice, suggest
from ..rules.wording import Diagnosis
from ..trace.lineage import Lineage
from ..values import any_bad, readable
from .dry_run import Outcome, dry_run
from .fixes import Swap, Widen
from .limits import Source, Truth, Values, limit
from .replay import Unavailable
from .trials import Emphasis, Mended, Nudge, Trial, Widened

_FAULTS_MENDED = 4  # in one step, one after the other
_FAR, _NEAR = 1e-4, 1e-6
_NO_FIX = (
    "each one that was tried leaves a NaN or inf, or changes the loss or the gradients. Keep the "
    "input of this line away from that value, or mask these elements out"
)
_FLAT_ON_EDGE = (
    "with it, the loss matches a float64 run. Where rounding has put an input on the "
    "edge, the gradient is 0, and in float64 it is not"
)
_POLE = f"{Source.POLE.value}: keep the input of this line away from the pole, or mask it out"


def verified_report(diagnosis: Diagnosis, run: Callable[[], list[Tensor]], bound: float) -> Report:
    if diagnosis.advice[0].verdict.cause not in ("edge", "precision", "domain"):
        return diagnosis.report()
    try:
        return _Verification(diagnosis, run, bound).report()
    except MemoryError:
        return diagnosis.report(remark="there was not enough memory to try it")


class _Verification:
    def __init__(self, diagnosis: Diagnosis, run: Callable[[], list[Tensor]], bound: float) -> None:
        self._diagnosis, self._step, self._bound = diagnosis, run, bound
        self._in_float64 = functools.cache(self._float64)
        self._met_pole = False

    def report(self) -> Report:
        diagnosis, candidates = self._diagnosis, self._candidates()
        best = candidates[0]
        for advice in candidates:
            if advice.fix is None:
                # Words are kept unless a wider dtype is known to do as well.
                if advice is best and advice.verdict.cause != "precision":
                    break
                continue
            holds, remark = self._try(advice)
            if holds and best.fix is None:
                remark = f"{remark}. Not tried, and often better: {best.text}"
            if holds or (holds is None and best.fix is not None):
                return diagnosis.report(advice=advice, verified=holds, remark=remark)
        if best.fix is None:
            return diagnosis.report(advice=best)
        failed = best._replace(text=_POLE if self._met_pole else _NO_FIX)
        return diagnosis.report(advice=failed, verified=False)

    def _candidates(self) -> list[Advice]:
        """If the step is finite in float64, the cause is precision, whatever the trace has said."""
        advice, verdict = self._diagnosis.advice, self._diagnosis.advice[0].verdict
        # On an edge with a finite value, a wider dtype would only put the fault off.
        is_settled = verdict.cause == "precision" or verdict.kind is Kind.ON_EDGE
        if is_settled or self._in_float64(None).source is not Source.FLOAT64:
            return advice
        verdict = Verdict(Kind.CANCELLATION, "in float64 the step is finite")
        site = self._diagnosis.site._replace(inside=(), call=None)
        wider = suggest(site, [verdict], Lineage())[-1]
        whole = Widen(torch.float64, None)
        wider = wider._replace(text="compute this step in torch.float64", fix=whole)
        return [a._replace(verdict=verdict) for a in advice if a.fix is not None] + [wider]

    def _try(self, advice: Advice) -> tuple[bool | None, str | None]:
        """Whether the advice holds, or None if that can't be told; and a remark for the report."""
        fix = advice.fix
        swaps, further = [fix] if isinstance(fix, Swap) else [], []
        while True:
            trial = Widened(*fix) if isinstance(fix, Widen) else Mended(swaps)
            outcome = dry_run(self._step, "the loss", self._bound, trial)
            is_unused = isinstance(trial, Mended) and swaps[0] not in trial.used
            if is_unused or isinstance(outcome.error, Unavailable):
                return None, "it could not be put in place: is the step repeatable?"
            if (remaining := outcome.diagnosis) is None or not swaps:
                break
            place, following = remaining.site.callsite, remaining.advice[0]
            is_in_fix = place.function and any(place[:2] == swap.callsite[:2] for swap in swaps)
            if is_in_fix or following.fix in swaps:
                return False, None
            if not isinstance(following.fix, Swap) or len(swaps) == _FAULTS_MENDED:
                return (
                    None,
                    f"with it, the step goes on to a fault in {remaining.site.op} at {place}",
                )
            swaps = [*swaps, following.fix]
            further.append(f"it was tried together with this, at {place}: {following.text}; ")
        if outcome.error or outcome.diagnosis:
            return False, None
        values = _values(outcome, trial)
        if isinstance(fix, Widen) and fix.dtype is torch.float64:
            # float32 parameters may have no room for the gradients.
            if any_bad(value.float() for value in values.values()):
                return False, None
            return None, "the step is finite with it, but there is no wider dtype to compare with"
        truth = self._truth(advice, trial.emphasis)
        self._met_pole |= truth.source is Source.POLE
        if truth.source is Source.POLE or not truth.agrees_with(values, trial.eps):
            is_rounded = truth.source is Source.FLOAT64 and advice.verdict.kind is Kind.ON_EDGE
            if is_rounded and truth.of_loss_alone().agrees_with(values, trial.eps):
                return None, _FLAT_ON_EDGE
            return False, None
        if not truth.knows_loss() and (advice.rule.needs_limit or not swaps):
            return None, "the step is finite with it, but has no true value to compare with"
        return True, "".join(further) + truth.source.value

    def _truth(self, advice: Advice, emphasis: Emphasis | None) -> Truth:
        wide = self._in_float64(emphasis)
        if wide.source is Source.FLOAT64 or advice.verdict.cause == "precision":
            return wide

        def nudged(size: float, seed: int) -> Values | None:
            values, is_finite = self._run(Nudge(size, seed, moves_data), emphasis)
            return values if is_finite else None

        # Data is moved only for a quotient's limit: a mask that is moved is no mask any more.
        for moves_data in (False, True)[: 1 + advice.rule.needs_limit]:  # noqa: B007
            if found := limit(nudged, _FAR, _NEAR):
                # The program discards these elements, so their pole is not its own.
                is_discarded = found.source is Source.POLE and advice.verdict.kind is Kind.UNUSED
                return wide if is_discarded else found
        return wide

    def _float64(self, emphasis: Emphasis | None) -> Truth:
        """The step's result in float64, if that is finite for a better reason than luck."""
        values, is_finite = self._run(None, emphasis)
        truth = Truth(Source.FLOAT64, values)
        if is_finite:
            moved, stays_finite = self._run(Nudge(1e-13, is_relative=True), emphasis)
            if stays_finite and truth.agrees_with(moved, 0.0):
                return truth
        partial = truth.of_loss_alone() if is_finite else Truth(Source.LOSS_ALONE, values)
        return partial if partial.knows_loss() else Truth(Source.NONE)

    def _run(self, nudge: Nudge | None, emphasis: Emphasis | None) -> tuple[Values, bool]:
        """The values in float64, and whether all went well."""
        trial = Widened(torch.float64, None, nudge, emphasis)
        outcome = dry_run(self._step, "the loss", intervention=trial)
        return _values(outcome, trial), not (outcome.error or outcome.diagnosis)


def _values(outcome: Outcome, trial: Trial) -> Values:
    values = {}
    for number, (losses, gradients) in enumerate(outcome.passes):
        for position, loss in enumerate(losses):
            values[number, -1 - position] = loss
        for leaf, gradient in gradients:
            if id(leaf) in trial.leaves:
                values[number, trial.leaves[id(leaf)][0]] = gradient
    return {key: _as_real(value) for key, value in values.items()}


def _as_real(tensor: Tensor) -> Tensor:
    tensor = readable(tensor.detach().to_dense()).cpu()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()
