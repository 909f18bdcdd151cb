"""Turn the origin of a fault into a report."""

import linecache
import math
import textwrap

from .advice import suggest
from .evidence import number
from .ledger import Origin
from .report import Report
from .sites import Sites


def report_on(origin: Origin, sites: Sites, reaches: str | None) -> Report:
    site = origin.site
    file, line, _ = site.callsite
    path = None if site.module is None else sites.path_of(site.module)
    suggestion = suggest(origin)

    place = f"at {file}:{line}"
    if site.module is not None:
        kind = type(site.module).__name__
        place += f", in module {path} ({kind})" if path else f", in {kind}"
    details = [place]
    if source := linecache.getline(file, line).strip():
        details.append(f"  {source}")
    if site.caller:
        details.append(f"called from {site.caller.file}:{site.caller.line}")
    details += origin.evidence
    if reaches:
        details.append(f"it reaches {reaches}")
    details += textwrap.wrap(f"fix: {suggestion}", 96, subsequent_indent="     ")
    return Report(
        ok=False,
        phase=site.phase,
        op=site.op,
        file=file,
        line=line,
        module=path,
        suggestion=suggestion,
        _text="\n  ".join([_headline(origin), *details]),
    )


def _headline(origin: Origin) -> str:
    site = origin.site
    what = "a value too large to square" if math.isfinite(origin.value) else number(origin.value)
    if site.phase == "input":
        holder = "a parameter" if origin.is_parameter else "an input"
        return f"{holder} already holds {what} when {site.op} reads it"
    if origin.is_overflow and not math.isfinite(origin.value):
        dtype = str(origin.dtype).removeprefix("torch.")
        return f"{site.op} overflows {dtype} in the {site.phase} pass"
    return f"{site.op} makes {what} in the {site.phase} pass"
