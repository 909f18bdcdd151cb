"""Turn a diagnosis into a report."""

import linecache
import math
import re
import textwrap
from dataclasses import dataclass
from typing import Any

from ..report import Report
from ..trace.callsite import Callsite
from ..trace.evidence import dtype_name, number
from ..trace.ledger import Origin
from ..trace.sites import Site
from .kinds import TOO_LARGE, Kind, Verdict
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
    step: int | None = None

    def report(
        self,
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
            details += [f"called from {site.caller}", *source_of(site.caller)]
        # Whatever goes wrong inside an optimizer, the update has made it.
        cause = "update" if site.phase == "update" and verdict.cause != "divergence" else None
        cause = cause or verdict.cause
        details += [*self.evidence, *_cause(cause, verdict, site)]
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
            step=self.step,
            cause=cause,
            suggestion=suggestion,
            verified=verified,
            _text="\n  ".join([self.headline + in_step(self.step), *details]),
        )


def headline(origin: Origin, site: Site, verdict: Verdict) -> str:
    what = "a value too large to square" if math.isfinite(origin.value) else number(origin.value)
    if site.kernel == "step" and site.phase == "input":
        return f"{_HOLDERS.get(origin.holder, 'a tensor')} holds {what} that no traced line made"
    if site.phase == "input":
        holder = _HOLDERS.get(origin.holder, "an input")
        return f"{holder} already holds {what} when {site.op} reads it"
    when = "the update" if site.phase == "update" else f"the {site.phase} pass"
    overflows = verdict.kind in TOO_LARGE | Kind.MASK_VALUE | Kind.UNUSED | Kind.UNDERFLOW
    if origin.is_overflow and overflows and not math.isfinite(origin.value):
        return f"{site.op} overflows {dtype_name(origin.dtype)} in {when}"
    return f"{site.op} makes {what} in {when}"


def in_step(step: int | None) -> str:
    return "" if step is None else f", in step {step}"


def wrap(text: str) -> list[str]:
    """Code to write starts a line, so that it is seldom broken."""
    parts = text.replace(", write safeops.", ", write\nsafeops.", 1).splitlines()
    options: dict[str, Any] = {"break_on_hyphens": False, "break_long_words": False}
    first, *rest = (line for part in parts for line in textwrap.wrap(part, 93, **options))
    return [first, *(f"     {line}" for line in rest)]


def source_of(callsite: Callsite) -> list[str]:
    source = linecache.getline(callsite.file, callsite.line).strip()
    return [f"  {source}"] if source else []


def _cause(cause: str, verdict: Verdict, site: Site) -> list[str]:
    """The reason, and the lines that it ends by pointing to."""
    callsites = [call.site.callsite for call in verdict.earlier if call.site]
    others = [callsite for callsite in callsites[1:] if callsite[:2] != site.callsite[:2]]
    if callsites and callsites[0][:2] == site.callsite[:2]:
        reason = re.sub(r"\bat$", "on", verdict.reason)
        lines = wrap(f"cause: {cause}; {reason} this line")
    else:
        lines = wrap(f"cause: {cause}; {verdict.reason}")
        for callsite in callsites[:1]:
            lines = [*lines[:-1], f"{lines[-1]} {callsite}", *source_of(callsite)]
    return lines + [line for other in others for line in (f"from {other}", *source_of(other))]
