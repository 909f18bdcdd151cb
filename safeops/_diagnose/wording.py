"""Turn a diagnosis into a report."""

import linecache
import math
import textwrap
from dataclasses import dataclass

from .callsite import Callsite
from .evidence import dtype_name, number
from .kinds import Verdict
from .ledger import Origin
from .report import Report
from .sites import Site
from .suggest import Advice

_LABELS = {None: "fix (not tried)", True: "fix (tried, and it holds)", False: "no fix held"}
_HOLDERS = {"parameter": "a parameter", "buffer": "a buffer", "gradient": "a gradient"}


@dataclass
class Diagnosis:
    """All that is known about one fault."""

    headline: str
    site: Site
    module: str | None  # its path
    evidence: list[str]
    advice: list[Advice]  # the best first
    is_remote: bool = False

    def report(
        self,
        step: int | None = None,
        advice: Advice | None = None,
        verified: bool | None = None,
        remark: str | None = None,
    ) -> Report:
        site = self.site
        _, verdict, suggestion, _ = advice or self.advice[0]
        place = f"at {site.callsite}"
        if site.module is not None:
            kind = type(site.module).__name__
            place += f", in module {self.module} ({kind})" if self.module else f", in {kind}"
        details = [place, *source_of(site.callsite)]
        if site.inside:
            inner = site.inside[-1].rpartition(".")[0].rpartition(".")[2]
            through = (
                f", in its {inner}" if inner[:1].isupper() and inner not in site.inside[0] else ""
            )
            details.append(f"inside {site.inside[0]}{through}")
        if site.caller:
            details.append(f"called from {site.caller}")
        details += [*self.evidence, *_cause(verdict, site)]
        label = "fix (not confirmed)" if remark and verified is None else _LABELS[verified]
        details += wrap(f"{label}: {suggestion}")
        details += wrap(remark) if remark else []
        return Report(
            ok=False,
            phase=site.phase,
            op=site.op,
            file=site.callsite.file,
            line=site.callsite.line,
            module=self.module,
            step=step,
            cause=verdict.cause,
            suggestion=suggestion,
            verified=verified,
            _text="\n  ".join([self.headline + in_step(step), *details]),
        )


def headline(origin: Origin, verdict: Verdict) -> str:
    site = origin.site
    what = "a value too large to square" if math.isfinite(origin.value) else number(origin.value)
    if site.kernel == "step" and site.phase == "input":
        return f"{_HOLDERS.get(origin.holder, 'a tensor')} holds {what} that no traced line made"
    if site.phase == "input":
        holder = _HOLDERS.get(origin.holder, "an input")
        return f"{holder} already holds {what} when {site.op} reads it"
    if origin.is_overflow and verdict.cause != "domain" and not math.isfinite(origin.value):
        return f"{site.op} overflows {dtype_name(origin.dtype)} in the {site.phase} pass"
    return f"{site.op} makes {what} in the {site.phase} pass"


def in_step(step: int | None) -> str:
    return "" if step is None else f", in step {step}"


def wrap(text: str) -> list[str]:
    return textwrap.wrap(text, 96, subsequent_indent="     ", break_on_hyphens=False)


def source_of(callsite: Callsite) -> list[str]:
    source = linecache.getline(callsite.file, callsite.line).strip()
    return [f"  {source}"] if source else []


def _cause(verdict: Verdict, site: Site) -> list[str]:
    lines = wrap(f"cause: {verdict.cause}; {verdict.reason}")
    callsites = [call.site.callsite for call in verdict.earlier if call.site]
    for position, callsite in enumerate(callsites):
        if position:
            lines.append(f"from {callsite}")
        else:
            lines[-1] += f" {callsite}"
        if callsite[:2] != site.callsite[:2]:
            lines += source_of(callsite)
    return lines
