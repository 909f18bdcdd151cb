"""Compute the logarithm of a tensor from the logarithms of its parts."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import safeops as so

from ..rules.terms import Match, Term, evaluate, term_of
from ..trace.lineage import Call, Ref, map_refs
from .replay import seen_through

# These only move elements, so they do the same to their logarithms.
_MOVES = {"getitem", "gather", "index_select", "take_along_dim", "clone", "reshape", "flip"}
_MOVES |= {"repeat", "amax", "amin", "masked_select", "take", "roll", "tile"}


def log_of(found: Match, value_of: Callable[[Ref], Any]) -> Any:
    """Of the formula's `x`. `value_of` gives tensors, or stand-ins for writing the code."""

    def log(value: Any) -> Any:
        if isinstance(value, Term):
            result = of_term(value, None)
        elif not isinstance(value, Ref):
            return math.log(value)
        elif (call := value.maker) and call.inputs() and len(call.outputs) == 1:
            result = of_term(term_of(call), call)
            result = seen_through(value, [result]) if isinstance(result, Tensor) else result
        else:
            result = None
        return torch.log(evaluate(value, value_of)) if result is None else result

    def of_term(term: Term, call: Call | None) -> Any:
        x, *others = term.operands
        match term.head, *others:
            case ("exp",):
                return evaluate(x, value_of)
            case ("sigmoid",):
                return so.stable_logsigmoid(evaluate(x, value_of))
            case "mul", Term("reciprocal", (divisor,)):
                return log(x) - log(divisor)
            case "mul", other if x != -1:
                return log(x) + log(other)
            case ("reciprocal",):
                return -log(x)
            case "add", other if not isinstance(other, Term):
                return so.safe_logaddexp(log(x), log(other))
            case "pow", int() | float() as power if power % 2:
                return log(x) * power
        if call is None:
            return None
        rest, kwargs = map_refs(value_of, (call.args[1:], call.kwargs))
        match call.name:
            case "softmax":
                return value_of(x).log_softmax(call.options()["dim"])
            case "prod":
                return log(x).sum(*rest, **kwargs)
            case "cumprod":
                return log(x).cumsum(*rest, **kwargs)
            case "cumsum":
                return torch.logcumsumexp(log(x), *rest, **kwargs)
            case "sum" | "mean":
                total = so.safe_logsumexp(log(x), **call.options())
                count = x.place.shape.numel() // call.outputs[0].place.shape.numel()
                return total - math.log(count) if call.name == "mean" else total
            case "stack" | "cat":
                return call.func([log(part) for part in x], *rest, **kwargs)
            case "diag" if len(x.place.shape) == 2:
                return log(x).diag(*rest, **kwargs)
            case "cast" if x.place.dtype.is_floating_point:
                return log(x)
            case name if name in _MOVES:
                return getattr(log(x), call.spelling)(*rest, **kwargs)
        return None

    return log(found.variables["x"])
