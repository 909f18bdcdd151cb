"""Compute the logarithm of a tensor from the logarithms of its parts, as the advice says to."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .formulas import Match, name_of
from .lineage import Call, Ref, map_refs
from .replay import seen_through
from .widening import CASTS

# These only move elements, so they do the same to their logarithms.
_MOVES = {"getitem", "gather", "index_select", "take_along_dim", "clone", "contiguous", "reshape"}
_MOVES |= {"flip", "repeat", "amax", "amin", "masked_select", "take", "roll", "tile"}


class LogSpace:
    def __init__(self, value_of: Callable[[Ref], Tensor]) -> None:
        self._value_of = value_of

    def log(self, value: Any) -> Any:
        if not isinstance(value, Ref):
            return math.log(value)
        if value.maker and (result := self._log_of_result(value.maker)) is not None:
            return seen_through(value, [result])
        return self._value_of(value).log()

    def _log_of_result(self, call: Call) -> Tensor | None:
        name, operands = name_of(call), call.operands
        if not call.inputs() or len(call.outputs) != 1:
            return None
        x, shape = operands[0], call.outputs[0].place.shape
        rest, kwargs = map_refs(self._value_of, (operands[1:], call.kwargs))
        match name:
            case "exp":
                return self._value_of(x)
            case "sigmoid":
                return F.logsigmoid(self._value_of(x))
            case "softmax":
                return self._value_of(x).log_softmax(Match({}, (call,)).options()["dim"])
            case "mul":
                return self.log(x) + self.log(operands[1])
            case "div":
                return self.log(x) - self.log(operands[1])
            case "add":
                a, b = (torch.as_tensor(self.log(term)) for term in operands)
                return torch.logaddexp(a, b.to(a.device))
            case "sqrt":
                return self.log(x) / 2
            case "pow" if not isinstance(rest[0], Tensor) and rest[0] % 2:
                return self.log(x) * rest[0]
            case "prod":
                return self.log(x).sum(*rest, **kwargs)
            case "cumprod":
                return self.log(x).cumsum(*rest, **kwargs)
            case "cumsum":
                return self.log(x).logcumsumexp(*rest, **kwargs)
            case "sum" | "mean":
                terms, dim = self.log(x), Match({}, (call,)).options()["dim"]
                total = terms.logsumexp(tuple(range(terms.dim())) if dim is None else dim)
                count = terms.numel() // total.numel() if name == "mean" else 1
                return total.reshape(shape) - math.log(count)
            case "stack" | "cat":
                return call.func([self.log(part) for part in x], *rest, **kwargs)
            case "diag" if len(shape) == 1:
                return self.log(x).diag(*rest, **kwargs)
            case _ if name in _MOVES:
                return call.func(self.log(x), *rest, **kwargs)
            case _ if name in CASTS and x.place.dtype.is_floating_point:
                return self.log(x)
        return None
