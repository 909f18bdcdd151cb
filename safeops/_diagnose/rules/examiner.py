"""Make a diagnosis out of what a tracer has seen."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..loop.history import History
from ..rerun.replay import Replay
from ..torch_internals import unobserved
from ..trace import evidence
from ..trace.ledger import Origin
from ..trace.lineage import Call
from ..trace.refusals import Refusal, is_refusal, refusal_behind
from ..trace.sites import Site
from ..trace.tracer import Tracer
from .causes import judge, judge_operand
from .domains import read_worst
from .growth import Growth
from .kinds import CAUSES, LOST_DIGITS, RANGE, Kind, Verdict
from .matrices import judge_definiteness
from .sources import lines_before
from .suggest import Advice, suggest
from .updates import diagnose_update, site_of_update
from .wording import Diagnosis, headline

# A run may well have grown before one of these, but that is not why it happened.
_NEVER_FROM_GROWTH = CAUSES["data"] & ~Kind.PARAMETER | Kind.ZERO_SETTING | Kind.CONSTANT
_NEVER_FROM_GROWTH |= Kind.UNUSED | Kind.HOLE | Kind.PLACEHOLDER


class Examiner:
    def __init__(self, tracer: Tracer, history: History) -> None:
        self._tracer, self._history = tracer, history
        self._refused: Diagnosis | None = None
        tracer.on_refusal = self._note_refusal

    def origins_of(self, tensors: list[Tensor]) -> list[Origin]:
        with unobserved():
            return self._tracer.provenance.origins_of(tensors)

    def diagnose(self, origin: Origin, reaches: str | None, loss_is_finite: bool) -> Diagnosis:
        """`reaches` is what the value got to, such as "the loss"."""
        if origin.is_remote and self._tracer.provenance.sent:
            origin = self._tracer.provenance.sent
        with unobserved():
            verdicts = judge(origin, self._tracer.lineage, loss_is_finite)
        site, kind, lines = origin.site, verdicts[0].kind, [*origin.evidence]
        if origin.first_use and (kind is Kind.LATE_MASK or not _computes(site)):
            if site.call and site.call.name in ("setitem", "masked_fill", "full", "where"):
                lines = [f"the {evidence.number(origin.value)} is written at {site.callsite}"]
            site = origin.first_use._replace(phase="input")
        title = headline(origin, site, verdicts[0])
        if kind is Kind.CLIPPING:
            op = next(name.rpartition(".")[2] for name in site.inside if "clip_grad" in name)
            site = site._replace(phase="update", op=op, inside=())
            title = f"{op} turns a gradient of {evidence.number(origin.value)} into NaN"
        lines += [f"it reaches {reaches}"] if reaches else []
        diagnosis = self._advise(title, site, lines, verdicts, site.call)
        diagnosis.is_remote = origin.is_remote
        return diagnosis

    def diagnose_update(self, optimizer: Optimizer, spoiled: Tensor) -> Diagnosis:
        """In an optimizer written by hand this names the line, and in torch's the whole step."""
        origins, step = self.origins_of([spoiled]), site_of_update(optimizer)
        if origins and origins[0].site.phase == "forward":
            origin = origins[0]
            if origin.site.callsite != step.callsite or origin.is_deliberate:
                origin.site = origin.site._replace(phase="update")
                return self.diagnose(origin, f"what {step.op} keeps", loss_is_finite=False)
        return diagnose_update(optimizer, spoiled, self._tracer.sites, self._history)

    def diagnose_error(self, error: BaseException) -> Diagnosis | None:
        """Where the value came from that `error` is about, if it is about one."""
        with unobserved():
            if refusal := refusal_behind(error):
                return self._diagnose_refusal(refusal)
        # A failed assertion on the device surfaces as an error of any later call.
        is_about_it = is_refusal(error) or "assert" in str(error)
        return self._refused if is_about_it else None

    def describe_latest(self) -> str | None:
        """A note for an error that may or may not be about a NaN."""
        if (latest := self._tracer.provenance.latest) is None:
            return None
        seen = self.diagnose(latest, None, loss_is_finite=False).report()
        return f"The last NaN or inf that safeops saw before this:\n{seen}"

    def _note_refusal(self, refusal: Refusal) -> None:
        with unobserved():
            self._refused = self._diagnose_refusal(refusal)

    def _diagnose_refusal(self, refusal: Refusal) -> Diagnosis:
        site, what, value, domain, failed, needs_definite = refusal
        lineage = self._tracer.lineage
        origins = self._tracer.provenance.origins_of([value])
        if origins and (not origins[0].is_deliberate or domain is None):
            return self.diagnose(origins[0], f"{site.op}, which refuses it", loss_is_finite=False)
        ref = lineage.ref(value)
        lines = [f"given {evidence.summary(value)}"]
        if domain and failed is not None and failed.any():
            reading = read_worst(domain, value, failed)._replace(
                name=self._tracer.sites.name_of(value)
            )
            origin = Origin(site._replace(call=None), reading.value, value.dtype, [])
            verdicts = judge_operand(origin, lineage, ref, reading)
        elif needs_definite or what == "its matrix":
            replay = Replay(lineage, ref.maker if ref else None)
            verdicts = judge_definiteness(ref, needs_definite, replay)
        else:
            made = lines_before(ref)
            reason = "the value is made at" if made else "the value is an input of the step"
            verdicts = [Verdict(Kind.OUTSIDE, reason, made)]
            if value.dtype in (torch.float16, torch.bfloat16) and "Simplex" in what:
                facts = {"dtype": evidence.dtype_name(value.dtype)}
                if (value.float().sum(-1) - 1).abs().max() < 0.02 and value.min() >= 0:
                    verdicts = [Verdict(Kind.CANCELLATION, f"it is rounded; {reason}", made, facts)]
        title, site = f"{site.op} refuses {what}", site._replace(call=None)
        return self._advise(title, site, lines, verdicts, ref and ref.maker)

    def _advise(
        self, title: str, site: Site, lines: list[str], verdicts: list[Verdict], call: Call | None
    ) -> Diagnosis:
        """`call` is the last one on the way to the fault."""
        with unobserved():
            advice = suggest(site, verdicts, self._tracer.lineage)
            may_have_grown = verdicts[0].kind not in _NEVER_FROM_GROWTH
            if may_have_grown and (growth := self._growth(site, call, advice[0])):
                for first in verdicts[0].earlier[: verdicts[0].kind in LOST_DIGITS]:
                    lines = [*lines, f"{verdicts[0].reason} {first.site and first.site.callsite}"]
                advice = suggest(site, [growth], self._tracer.lineage)
        path = None if site.module is None else self._tracer.sites.path_of(site.module)
        if site.phase == "input" and self._tracer.sites.has_unseen_threads():
            lines = [*lines, "DataParallel's threads were not followed, and may have made it"]
        return Diagnosis(title, site, path, lines, advice)

    def _growth(self, site: Site, call: Call | None, advice: Advice) -> Verdict | None:
        tracer, is_out_of_range = self._tracer, advice.verdict.kind in RANGE | Kind.PARAMETER
        growth = Growth(self._history, is_out_of_range, tracer.lineage, call, tracer.sites.name_of)
        found = growth.over_steps() or growth.in_a_loop(site)
        # A formula that is exact at any size is the better cure for a parameter that has drifted.
        return found or (None if advice.rule.formulas and advice.fix else growth.of_a_parameter())


def _computes(site: Site) -> bool:
    """Unlike a line that only asks which elements of an input are missing."""
    return site.phase != "input" or site.op not in ("isnan", "isinf", "isfinite", "ne", "eq")
