"""Choose the advice that fits a fault."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._engine.fusion import set_fusion
from .advice import ADVICE, FOR_ANY_BRANCH, IN_A_PACKAGE
from .callsite import is_installed
from .entry import Entry
from .fixes import Swap
from .formulas import Match, match, name_of
from .kinds import Verdict
from .lineage import Call, Lineage, Ref
from .replay import Replay, Unavailable, if_possible
from .sites import Site

_DTYPES = {"float32": torch.float32, "float64": torch.float64}
_LOSSES_OF_PRECISION = ("underflow", "rounding", "cancellation")
_CALLS_AFTER = 16  # how far after the operator at fault a formula may end
_SPELLINGS = {"max": "amax", "min": "amin"}


class Advice(NamedTuple):
    entry: Entry
    verdict: Verdict
    text: str
    fix: Swap | torch.dtype | None


def suggest(site: Site, verdicts: list[Verdict], lineage: Lineage) -> list[Advice]:
    """All the advice that fits, the best first."""
    found = []
    for entry in ADVICE:
        for verdict in verdicts:
            if _is_for(entry, verdict, site) and (advice := _fit(entry, verdict, site, lineage)):
                found.append(advice)
                break
    return found


def _op_of(site: Site) -> str:
    return name_of(site.call) if site.call and not site.callsite.function else site.op


def _following(site: Site) -> list[Call]:
    return site.call.descendants()[:_CALLS_AFTER] if site.call else []


def _divides_by_a_constant(call: Call) -> bool:
    """As a mean does, which cancels nothing."""
    if name_of(call) != "div" or len(call.operands) < 2:
        return False
    dividend, divisor = (isinstance(x, Ref) and x.requires_grad for x in call.operands[:2])
    return dividend and not divisor


def _is_for(entry: Entry, verdict: Verdict, site: Site) -> bool:
    if site.inside and (entry.formulas or (entry.ops and entry.fix)):
        return False  # the user can't edit that line
    if entry.before:
        later = {name_of(call) for call in _following(site) if not _divides_by_a_constant(call)}
        if later.isdisjoint(entry.before):
            return False
    return (
        verdict.kind in entry.when
        and (not entry.ops or _op_of(site) in entry.ops)
        and (not entry.first or verdict.facts.get("first") in entry.first)
        and (not entry.dtypes or verdict.facts.get("dtype") in entry.dtypes)
        and (not entry.inside or any(entry.inside in function for function in site.inside))
    )


def _fit(entry: Entry, verdict: Verdict, site: Site, lineage: Lineage) -> Advice | None:
    op = _op_of(site)
    facts = {"op": _SPELLINGS.get(op, op), **verdict.facts}
    expression = (entry.fix or "").format_map(facts)

    def advice(fix: Swap | torch.dtype | None, formula: str | None = None) -> Advice:
        text = entry.text.format(**facts, formula=formula, fix=expression)
        if verdict.kind == "unused" and entry.ops:
            text += FOR_ANY_BRANCH
        if isinstance(fix, Swap) and is_installed(fix.callsite.file):
            text += IN_A_PACKAGE
        return Advice(entry, verdict, text, fix)

    if not entry.formulas and (not expression or expression in _DTYPES or site.call is None):
        return advice(_DTYPES.get(expression))
    for formula, found in _matches(entry, verdict, site):
        if not expression:
            return advice(None, formula)
        root = found.calls[0]
        assert root.site
        swap = Swap(root.site.callsite, name_of(root), formula, expression)
        try:
            if _holds_here(swap, found, site.phase, lineage):
                return advice(swap, formula)
        except Unavailable:
            return advice(swap, formula)
        except (TypeError, ValueError, IndexError, RuntimeError, AttributeError):
            if formula is None:  # the operator has a twin, whose arguments are spelled otherwise
                return advice(None)
    return None


def _matches(entry: Entry, verdict: Verdict, site: Site) -> Iterator[tuple[str | None, Match]]:
    if (call := site.call) is None or site.callsite.function:
        return
    if not entry.formulas:
        yield None, Match({}, (call,))
    # A formula can't bring back what was lost before it.
    needed = {call, *verdict.earlier[: verdict.kind in _LOSSES_OF_PRECISION]}
    for root in _following(site):
        for formula in entry.formulas:
            found = match(formula, root)
            if not found or not all(map(_is_editable, found.calls)):
                continue
            if entry.reaches_back or needed <= set(found.calls):
                yield formula, found


def _is_editable(call: Call) -> bool:
    return bool(call.site and not call.site.inside and not call.site.callsite.function)


def _holds_here(swap: Swap, found: Match, phase: str, lineage: Lineage) -> bool:
    """Whether the fix is finite on the formula's own inputs, and computes the same function."""
    root = found.calls[0]
    if not root.outputs:
        raise Unavailable
    replay, result = Replay(lineage, root), root.outputs[0]
    inputs: list[torch.Tensor] = []

    def value_of(ref: Ref) -> torch.Tensor:
        inputs.append(replay.value(ref))
        return inputs[-1]

    with set_fusion("off"):
        mended = swap.compute(found, value_of).reshape(result.place.shape)
        numbers = [x for x in root.args if isinstance(x, float)]
        is_given_inf = any(x.isinf().any() for x in inputs) or any(map(math.isinf, numbers))
        is_bad = mended.isnan() if phase == "backward" or is_given_inf else ~mended.isfinite()
        if is_bad.any() and not any(x.isnan().any() for x in inputs):
            return False
        with if_possible():
            exact = replay.exact(result)
            wide = swap.compute(found, replay.exact).reshape(exact.shape)
            return bool((torch.isclose(wide, exact, 1e-2, 1e-3) | ~exact.isfinite()).all())
    return True
