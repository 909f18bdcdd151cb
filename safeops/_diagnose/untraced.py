"""Report a fault in a step that was only checked."""

from .callsite import Callsite
from .kinds import Verdict
from .lineage import Lineage
from .report import Report
from .sites import Site
from .suggest import suggest
from .wording import in_step, wrap


def untraced_report(
    what: str, phase: str, step: int, trace_from: int, callsite: Callsite, growth: Verdict | None
) -> Report:
    suggestion = (
        f"to find the line, run again with the same seed and trace_from={trace_from} "
        f"(python -m safeops --trace-from {trace_from})"
    )
    lines = [what + in_step(step)]
    if growth:
        site = Site(phase, "", "", callsite, None, None)
        fix = suggest(site, [growth], Lineage())[0].text
        lines += wrap(f"cause: {growth.cause}; {growth.reason}") + wrap(f"fix (not tried): {fix}")
    lines.append(suggestion)
    return Report(
        ok=False,
        phase=phase,
        step=step,
        cause=growth.cause if growth else None,
        suggestion=f"{fix}; {suggestion}" if growth else suggestion,
        _text="\n  ".join(lines),
    )
