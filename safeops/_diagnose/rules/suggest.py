"""Choose the advice that fits a fault, and put it in the user's names."""

import inspect
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..._engine.fusion import set_fusion
from ..rerun.fixes import Swap, Widen
from ..rerun.replay import Replay, Unavailable, if_possible
from ..trace.callsite import Callsite, package_of
from ..trace.lineage import Call, Lineage, Ref
from ..trace.sites import Site
from .advice import RULES
from .advice.rule import Rule
from .kinds import EDGE, LOST_DIGITS, RANGE, Kind, Verdict
from .source_code import expression_of, operand_name, written
from .terms import Match, match

_CALLS_AFTER = 16  # how far after the call at fault a formula may end
_REDUCTIONS = ("sum", "mean", "norm", "std", "var")


class Advice(NamedTuple):
    rule: Rule
    verdict: Verdict
    text: str
    fix: Swap | Widen | None


def suggest(site: Site, verdicts: list[Verdict], lineage: Lineage) -> list[Advice]:
    """All the advice that fits, the best first."""
    op = site.call.name if site.call and not site.callsite.function else site.op
    found = []
    for rule in RULES:
        for verdict in verdicts:
            facts = {"op": op, "phase": site.phase, **verdict.facts}
            fitting = _fits(rule, verdict, site, facts, lineage)
            if _is_for(rule, verdict, site, facts) and (advice := next(fitting, None)):
                found.append(advice._replace(text=advice.text + _in_a_package(site, advice)))
                break
    return found


def _is_for(rule: Rule, verdict: Verdict, site: Site, facts: dict[str, Any]) -> bool:
    if site.inside and (rule.formulas or callable(rule.fix)):
        return False  # the user can't edit that line
    return (
        verdict.kind in rule.kinds
        and all(facts.get(fact) in values for fact, values in rule.when.items())
        and (not rule.inside or any(rule.inside in function for function in site.inside))
    )


def _fits(
    rule: Rule, verdict: Verdict, site: Site, facts: dict[str, Any], lineage: Lineage
) -> Iterator[Advice]:
    first = verdict.earlier[0].site if verdict.earlier else None
    lines = Widen.lines_between((first or site).callsite, site.callsite)
    near = [*verdict.earlier[:1], *filter(None, [site.call])]
    x = verdict.operand and operand_name(verdict.operand, near)
    words = {**facts, "x": x or "x", "lines": _in_words(lines)}

    def advice(fix: Swap | Widen | None, /, **more: str) -> Advice:
        text = rule.text.format_map(defaultdict(lambda: "x", words | more))
        return Advice(rule, verdict, text + more.get("remark", ""), fix)

    if isinstance(rule.fix, torch.dtype):
        yield advice(Widen(rule.fix, None if rule.is_for_whole_step else lines))
    elif not rule.formulas and (rule.fix is None or site.call is None):
        yield advice(None, fix=f"safeops.{getattr(rule.fix, '__name__', '')}")
    else:
        for formula, found in _matches(rule, verdict, site):
            root = found.calls[0]
            assert root.site
            swap = rule.fix and Swap(root.site.callsite, root.name, formula, rule.fix, facts)
            try:
                if swap and not _holds_here(swap, found, site.phase, lineage):
                    continue
            except Unavailable:
                pass
            except (TypeError, ValueError, IndexError, RuntimeError, AttributeError):
                if formula is None:  # the twin's arguments are spelled otherwise
                    yield advice(None, fix=f"safeops.{getattr(rule.fix, '__name__', '')}")
                continue
            yield advice(swap, **_in_the_users_names(formula, found, swap, site))


def _matches(rule: Rule, verdict: Verdict, site: Site) -> Iterator[tuple[str | None, Match]]:
    if (call := site.call) is None or site.callsite.function:
        return
    if not rule.formulas:
        yield None, Match((call,))
    # A formula can't bring back what was lost before it.
    needed = {call, *verdict.earlier[: verdict.kind in LOST_DIGITS]}
    is_about_one_call = rule.needs_limit and verdict.formula_end
    for root in [verdict.formula_end] if is_about_one_call else call.descendants()[:_CALLS_AFTER]:
        for formula in rule.formulas:
            found = root and match(formula, root)
            if not (found and all(map(_is_editable, found.calls))):
                continue
            covers_the_fault = rule.reaches_back or needed <= set(found.calls)
            if covers_the_fault and _reductions_fit(found, rule):
                yield formula, found


def _reductions_fit(found: Match, rule: Rule) -> bool:
    """Whether the formula's reductions are all over the same axes, in a norm that the fix has.

    `mask.sum()` is not if the mask is broadcast. At 0/0 no value can show such a difference.
    """
    reductions = [call for call in found.calls if call.name in _REDUCTIONS]
    takes_p = callable(rule.fix) and "p" in inspect.signature(rule.fix).parameters
    return len(set(map(_reduced_axes, reductions))) < 2 and (
        takes_p or all(call.options().get("p", 2) == 2 for call in reductions)
    )


def _reduced_axes(call: Call) -> frozenset[tuple[int, int]]:
    """Each axis and its size, without those of size 1."""
    shape, dim = call.inputs()[0].place.shape, call.options()["dim"]
    dims = range(len(shape)) if dim is None else dim if isinstance(dim, tuple | list) else [dim]
    return frozenset((d % len(shape), shape[d]) for d in dims if shape and shape[d] != 1)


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
        if is_bad.any() and not (swap.formula is None and any(x.isnan().any() for x in inputs)):
            return False
        with if_possible():
            exact = replay.exact(result)
            wide = swap.compute(found, replay.exact).reshape(exact.shape)
            return bool((torch.isclose(wide, exact, 1e-2, 1e-3) | ~exact.isfinite()).all())
    return True


def _in_the_users_names(
    formula: str | None, found: Match, swap: Swap | None, site: Site
) -> dict[str, str]:
    """`{formula}`, `{fix}` and the variables. Without the source, the formula's letters stand."""
    root, unnamed = found.calls[0], []
    calls = [*found.calls, *root.ancestors()]
    letters = {id(value): name for name, value in found.variables.items()}

    def name_of(ref: Ref) -> str:
        if (name := operand_name(ref, calls)) is None:
            unnamed.append(ref)
        return name or "x"

    def code_for(found: Match, name: Callable[[Ref], str]) -> str | None:
        if swap is None:
            return None
        return written(lambda stand_in: swap.compute(found, lambda ref: stand_in(name(ref))))

    names = {k: name_of(x) if isinstance(x, Ref) else k for k, x in found.variables.items()}
    expression, code = expression_of(root), code_for(found, name_of)
    if unnamed or not expression:
        names, expression = {name: name for name in names}, formula or root.name
        alone = Match(found.calls, found.variables)
        code = formula and code_for(alone, lambda ref: letters.get(id(ref), "x"))
    if root.site and root.site.callsite[:2] != site.callsite[:2]:
        expression += f" on line {root.site.callsite.line}"
    twin = f"safeops.{swap.function.__name__}" if swap else ""
    in_code = f". That is {code}" if code and not unnamed else ""
    words = {"formula": expression, "fix": code or twin, "in_code": in_code}
    # The earlier line stays in the program, and a second call of a model is not harmless.
    for name in names.values():
        if re.search(r"\w\(", name) and name in (code or "") and name not in expression:
            words["remark"] = f". Keep {name} in a variable, so that it isn't run twice"
    return names | words


def _in_words(lines: tuple[Callsite, ...]) -> str:
    first, last = lines[0], lines[-1]
    name = os.path.basename(last.file)
    if first.file != last.file:
        return f"line {first.line} of {os.path.basename(first.file)} and line {last.line} of {name}"
    return f"{f'lines {first.line} to' if lines[1:] else 'line'} {last.line} of {name}"


def _in_a_package(site: Site, advice: Advice) -> str:
    """Where the user can act, if the advice is to edit a line that isn't theirs."""
    kind = advice.verdict.kind
    if not site.caller or kind not in EDGE | RANGE | Kind.HOLE | Kind.SINGULAR | Kind.OUTSIDE:
        return ""
    is_narrow = kind in LOST_DIGITS | Kind.HALF_OVERFLOW | Kind.SINGULAR
    change = "pass it a wider dtype, in data and model" if is_narrow else "change what you pass"
    return (
        f". That line is in {package_of(site.callsite.file)}, so there you would override its "
        f"function. Your own nearest line is {site.caller}: {change}, to avoid this value"
    )
