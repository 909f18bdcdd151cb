"""The shortcut for an `Aggregate`, made from shortcuts for its terms."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine import Call, Tensors, cast
from .._engine.arithmetic import expand_to, sum_along
from .._engine.backends.shortcuts import register
from .._numerics.aggregate import Aggregate
from .._ops.sums import MaskedMean, MaskedSum, SafeMean
from .guards import nan_below, nan_on_underflow
from .tools import as_gate, as_weights, gated, if_small, number, where_positive

_LINEAR = MaskedSum, MaskedMean, SafeMean


class Terms(NamedTuple):
    #: (op, *inputs, *common)
    term: Callable[..., Tensor]
    #: (op, wrt, grad, *inputs, *common). `grad` may be smaller than the inputs.
    term_gradient: Callable[..., Tensor | None]
    #: (op, call, *inputs): the work that those two share, and must leave as it is.
    common: Callable[..., Tensors] = lambda *_: ()

    def register(self, definitions: Any, **settings: Any) -> None:
        register(definitions, self.value, self.gradient, self.shared, **settings)

    def shared(self, op: Aggregate, call: Call, *operands: Any) -> Tensors:
        """The mask, what it adds up to if that is needed, and `common`."""
        *inputs, mask = operands
        x, weights, weight = inputs[0], None, None
        if mask is None:
            weight = number(call.size(x), x)
        elif op.mean or mask.dtype is not torch.bool:
            weights = expand_to(as_weights(mask, x.dtype), x)
            weight = sum_along(weights, call.dims)
        else:
            weights = expand_to(as_gate(mask, x), x)
        if call.denominator is not None:
            weight = cast(call.denominator, x.dtype)
        return weights, weight, self.common(op, call, *inputs)

    def value(self, op: Aggregate, call: Call, *operands: Any) -> tuple[Tensor, Tensors]:
        *inputs, mask = operands
        weights, weight, common = shared = self.shared(op, call, *operands)
        terms = self.term(op, *inputs, *common)
        shared = if_small(terms, shared)
        if mask is None:
            if not call.dims:
                return terms.clone() if terms is inputs[0] else terms, shared
            total = terms.sum(call.dims, keepdim=True)
            return total.div_(weight) if op.mean else total, shared

        terms = where_positive(weights, terms)
        if mask.dtype is torch.bool:
            total = sum_along(terms, call.dims)
        else:
            total = sum_along(terms.mul_(weights), call.dims)
            # Underflow costs each product up to a subnormal step, times its weight.
            margin = total.abs() / (weight + call.size(terms))
            nan_below(total, where_positive(weight, margin, 1.0))
            if op.mean:
                nan_below(total, weight.reciprocal())
        if op.mean:
            total = gated(weight, total.div_(weight), getattr(op, "fill", 0.0))
        return total, shared

    def gradient(
        self, op: Aggregate, call: Call, wrt: int, grad: Tensor, *rest: Any
    ) -> Tensor | None:
        *inputs, mask, weights, weight, common = rest
        if mask is None or mask.dtype is torch.bool:
            share = grad / weight if op.mean else grad
        elif op.mean:
            # A total that overflows would turn every share into a finite, wrong 0.
            part = nan_on_underflow(weights / weight, weights)
            share = nan_below(part.mul_(grad), weight.reciprocal())
        else:
            share = grad * weights
        if share is not grad and not isinstance(op, _LINEAR):
            # A steep slope would bring a share that has underflowed back into range.
            weighted = mask is not None and mask.dtype is not torch.bool
            nan_on_underflow(share, grad.sign() * weights if weighted else grad)
        result = self.term_gradient(op, wrt, share, *inputs, *common)
        if result is None:
            return None
        return expand_to(result, inputs[0]) if mask is None else where_positive(weights, result)


Terms(lambda op, x: x, lambda op, wrt, grad, x: grad).register(_LINEAR)
