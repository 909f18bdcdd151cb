"""Compute what a piece of advice says to write."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..rules.terms import Match, evaluate, match
from ..trace.callsite import Callsite
from ..trace.lineage import Call, Ref, map_refs

# Arguments of torch's that only its own Python wrappers, or an epsilon's users, need.
_DROPPED = {"_stacklevel", "eps", "compute_mode"}


@dataclass(frozen=True)
class Swap:
    """A formula at one line, and the function that replaces it."""

    callsite: Callsite
    name: str  # of the formula's outermost call
    formula: str | None  # None for that call alone
    function: Callable[..., Any]
    facts: dict[str, Any] = field(compare=False)

    def find(self, call: Call) -> Match | None:
        return match(self.formula, call) if self.formula else Match((call,))

    def compute(self, found: Match, value_of: Callable[[Ref], Any]) -> Any:
        call = found.calls[0]
        if self.formula is None:
            kwargs = {k: v for k, v in call.kwargs.items() if v is not None and k not in _DROPPED}
            operands = call.operands[: len(call.args)]
            if call.name == "norm":
                operands, kwargs = operands[:1], call.options()
            return self.function(*map_refs(value_of, operands), **map_refs(value_of, kwargs))
        known = {"p": 2, **self.facts, "found": found, "value_of": value_of}
        for inner in reversed(found.calls):
            known |= inner.options()
        wanted = inspect.signature(self.function).parameters
        known |= {k: evaluate(v, value_of) for k, v in found.variables.items() if k in wanted}
        return found.with_rest(self.function(**{name: known[name] for name in wanted}), value_of)


class Widen(NamedTuple):
    dtype: torch.dtype
    lines: tuple[Callsite, ...] | None  # None for all

    @staticmethod
    def lines_between(first: Callsite, last: Callsite) -> tuple[Callsite, ...]:
        """Both ends and, if they are near each other, what lies between."""
        if first.file != last.file:
            return Callsite(*first[:2], None), Callsite(*last[:2], None)
        low, high = sorted((first.line, last.line))
        return tuple(Callsite(last.file, line, None) for line in range(low, high + 1))
