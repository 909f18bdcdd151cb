"""Try a fault's advice on the step itself, and keep only what holds."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .dry_run import Outcome, dry_run
from .fixes import Swap
from .kinds import Verdict
from .lineage import Lineage
from .replay import Unavailable
from .report import Report
from .suggest import Advice, suggest
from .trials import Mended, Trial, Widened
from .truth import Run, Truth, in_float64, limit
from .values import any_bad, readable
from .wording import Diagnosis

_FAULTS_MENDED = 4  # in one step, one after the other
_AGREEMENT = {
    "float64": "with it, the loss and gradients are those of the step in float64",
    "limit": "with it, the loss and gradients are the step's limit, wherever it has one",
    "partial": "with it, the loss is that of the step in float64, and the gradients are finite",
    "none": "with it, the step is finite. Even in float64 it has no result to compare with",
}
_NO_FIX = "each one that was tried leaves a NaN or inf, or changes the loss or the gradients"
_POLE = (
    "the loss grows without bound towards these inputs, so no finite result is right: keep the "
    "input of this line away from the pole, or mask these elements out"
)


def verified_report(diagnosis: Diagnosis, run: Callable[[], list[Tensor]], bound: float) -> Report:
    if diagnosis.advice[0].verdict.cause not in ("edge", "precision", "domain"):
        return diagnosis.report()
    return _Verification(diagnosis, run, bound).report()


class _Verification:
    def __init__(self, diagnosis: Diagnosis, run: Callable[[], list[Tensor]], bound: float) -> None:
        self._diagnosis, self._step, self._bound = diagnosis, run, bound
        self._wide = in_float64(self._run)
        self._limit = functools.cache(functools.partial(limit, self._run))
        self._met_pole = False

    def report(self) -> Report:
        diagnosis, candidates = self._diagnosis, self._candidates()
        best = candidates[0]
        for advice in candidates:
            if advice.fix is not None:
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
        advice = self._diagnosis.advice
        if self._wide.source != "float64" or any(a.fix == torch.float64 for a in advice):
            return advice
        verdict = advice[0].verdict
        if verdict.cause != "precision":
            verdict = Verdict("cancellation", "in float64 the step is finite")
            advice = [a._replace(verdict=verdict) for a in advice if a.fix is not None]
        site = self._diagnosis.site._replace(inside=())
        wider = suggest(site, [verdict._replace(kind="cancellation")], Lineage())
        return advice + [a._replace(verdict=verdict) for a in wider if a.fix == torch.float64]

    def _try(self, advice: Advice) -> tuple[bool | None, str | None]:
        """Whether the advice holds, or None if that can't be told; and a remark for the report."""
        swaps, further = [advice.fix] if isinstance(advice.fix, Swap) else [], []
        while True:
            trial = Widened(advice.fix) if isinstance(advice.fix, torch.dtype) else Mended(swaps)
            outcome = dry_run(self._step, "the loss", self._bound, trial)
            is_unused = isinstance(trial, Mended) and swaps[0] not in trial.used
            if is_unused or isinstance(outcome.error, Unavailable):
                return None, "it could not be put in place: is the step repeatable?"
            if (remaining := outcome.diagnosis) is None or not swaps:
                break
            place = remaining.site.callsite
            if (
                any(place[:2] == swap.callsite[:2] for swap in swaps)
                and remaining.site.callsite.function
            ):
                return False, None
            following = remaining.advice[0]
            if not isinstance(following.fix, Swap) or len(swaps) == _FAULTS_MENDED:
                return (
                    None,
                    f"with it, the step goes on to a fault in {remaining.site.op} at {place}",
                )
            if following.fix in swaps:
                return False, None
            swaps = [*swaps, following.fix]
            further.append(f"it was tried together with this, at {place}: {following.text}; ")
        if outcome.error or outcome.diagnosis:
            return False, None
        values = _values(outcome, trial)
        if advice.fix == torch.float64 and any_bad(value.float() for value in values.values()):
            return False, None  # float32 parameters have no room for such a gradient
        truth = self._truth(advice)
        self._met_pole |= truth.source == "pole"
        if truth.source == "pole" or not truth.agrees_with(values, trial.eps):
            return False, None
        if not truth.knows_loss() and (advice.entry.needs_limit or not swaps):
            return None, "the step is finite with it, but has no true value to compare with"
        return True, "".join(further) + _AGREEMENT[truth.source]

    def _truth(self, advice: Advice) -> Truth:
        if self._wide.source == "float64" or advice.verdict.cause == "precision":
            return self._wide
        # Data is moved only for a quotient's limit: a mask that is moved is no mask any more.
        found = self._limit(False) or (advice.entry.needs_limit and self._limit(True))
        return found or self._wide

    def _run(self, trial: Trial) -> Run:
        outcome = dry_run(self._step, "the loss", intervention=trial)
        return Run(not (outcome.error or outcome.diagnosis), _values(outcome, trial))


def _values(outcome: Outcome, trial: Trial) -> dict[tuple[int, int], Tensor]:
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
