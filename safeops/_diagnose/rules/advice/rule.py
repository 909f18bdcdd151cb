"""The form of a piece of advice."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from ..kinds import Kind

REPLACE = "in place of {formula}, write {fix}"


@dataclass(frozen=True)
class Rule:
    """What to do about some kinds of fault.

    Attributes:
        text: The advice. It may use the verdict's facts, and `{op}`, `{x}` (the operand at fault),
            `{lines}` (from the first line to blame to the one at fault), `{formula}`, and `{fix}`
            or, where that may be too long to show, the sentence `{in_code}`.
        fix: What `{fix}` shows and `verify` tries. With `formulas`, it takes their variables, the
            facts, and the reductions' `dim`, `keepdim`, `p` and `correction`, by name. Without, it
            takes the arguments of the call at fault. A dtype is one to compute `{lines}` in.
        formulas: One of these must be computed around the call at fault; see `terms.match`.
        when: Each of these facts must have one of these values. `op` is that of the call at fault.
        inside: This Python code of torch's must have made that call.
        reaches_back: The formula may come some calls after the fault or the loss of precision.
        needs_limit: The fix is right only where the step has a limit that agrees with it.
        is_for_whole_step: The dtype is for every line.
    """

    name: str
    kinds: Kind
    text: str = REPLACE
    _: KW_ONLY
    fix: Callable[..., Any] | torch.dtype | None = None
    formulas: tuple[str, ...] = ()
    when: Mapping[str, Collection[Any]] = field(default_factory=dict)
    inside: str = ""
    reaches_back: bool = False
    needs_limit: bool = False
    is_for_whole_step: bool = False


def formula(name: str, kinds: Kind, fix: Callable[..., Any], *formulas: str) -> Rule:
    return Rule(name, kinds, fix=fix, formulas=formulas)
