"""Make a diagnosis out of what a tracer has seen."""

import torch
from torch import Tensor

from . import evidence
from .causes import judge, judge_operand
from .domains import read_worst
from .growth import Growth
from .kinds import Verdict
from .ledger import Origin
from .matrices import judge_definiteness
from .refusals import Refusal, is_refusal, refused_by_distribution
from .replay import Replay
from .sites import Site
from .sources import lines_before
from .suggest import suggest
from .torch_internals import unobserved
from .tracer import Tracer
from .wording import Diagnosis, headline

# A run may well have grown before one of these, but that is not why it happened.
_NEVER_FROM_GROWTH = {"tensor", "buffer", "uninitialised", "zero setting", "constant", "unused"}


class Examiner:
    def __init__(self, tracer: Tracer, growth: Growth) -> None:
        self._tracer, self._growth = tracer, growth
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
        site, title = origin.site, headline(origin, verdicts[0])
        if verdicts[0].kind == "clipping":
            op = next(name.rpartition(".")[2] for name in site.inside if "clip_grad" in name)
            site = site._replace(phase="update", op=op, inside=())
            title = f"{op} turns a gradient of {evidence.number(origin.value)} into NaN"
        lines = [*origin.evidence, *([f"it reaches {reaches}"] if reaches else [])]
        diagnosis = self._advise(title, site, lines, verdicts)
        diagnosis.is_remote = origin.is_remote
        return diagnosis

    def diagnose_error(self, error: BaseException) -> Diagnosis | None:
        """Where the value came from that `error` is about, if it is about one."""
        with unobserved():
            if refusal := refused_by_distribution(error):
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
            verdicts = [Verdict("outside", reason, made)]
            if value.dtype in (torch.float16, torch.bfloat16) and "Simplex" in what:
                facts = {"dtype": evidence.dtype_name(value.dtype)}
                if (value.float().sum(-1) - 1).abs().max() < 0.02 and value.min() >= 0:
                    verdicts = [Verdict("cancellation", f"it is rounded; {reason}", made, facts)]
        return self._advise(f"{site.op} refuses {what}", site._replace(call=None), lines, verdicts)

    def _advise(
        self, title: str, site: Site, lines: list[str], verdicts: list[Verdict]
    ) -> Diagnosis:
        if verdicts[0].kind not in _NEVER_FROM_GROWTH:
            is_overflow = verdicts[0].cause == "precision" or verdicts[0].kind == "parameter"
            if diverged := self._growth.verdict(is_overflow):
                verdicts = [diverged]
        with unobserved():
            advice = suggest(site, verdicts, self._tracer.lineage)
        path = None if site.module is None else self._tracer.sites.path_of(site.module)
        return Diagnosis(title, site, path, lines, advice)
