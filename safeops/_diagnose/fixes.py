"""Compute what a piece of advice says to write."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .callsite import Callsite
from .formulas import Match, match, name_of
from .lineage import Call, Ref, map_refs
from .log_space import LogSpace

# Arguments of torch's that only its own Python wrappers, or an epsilon's users, need.
_DROPPED = {"_stacklevel", "eps", "compute_mode"}


class Swap(NamedTuple):
    """A formula at one line, and the expression that replaces it."""

    callsite: Callsite
    name: str  # of the formula's outermost call
    formula: str | None  # None for that call alone
    expression: str

    def find(self, call: Call) -> Match | None:
        if name_of(call) != self.name:
            return None
        return match(self.formula, call) if self.formula else Match({}, (call,))

    def compute(self, found: Match, value_of: Callable[[Ref], Tensor]) -> Tensor:
        if self.expression == "log_space":
            return LogSpace(value_of).log(found.names["x"])
        names: dict[str, Any] = {"safeops": sys.modules["safeops"], "torch": torch}
        names |= {"math": math, "functools": functools, **found.options()}
        if self.formula:
            names |= map_refs(value_of, found.names)
        else:
            call = found.calls[0]
            kwargs = {k: v for k, v in call.kwargs.items() if v is not None and k not in _DROPPED}
            if "p" in kwargs and name_of(call) == "norm":
                kwargs["p"] = names["p"]
            names["args"], names["kwargs"] = map_refs(value_of, (call.operands, kwargs))
        return eval(compile(self.expression, __file__, "eval"), names)  # always from advice.py
