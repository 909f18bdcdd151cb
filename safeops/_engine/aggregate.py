"""The base of masked sums and means of elementwise terms, which most losses are."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .arithmetic import any_of, expand_to, freeze, is_finite, is_infinite, saturate
from .dtypes import cast, has_headroom, wide_dtype, widen
from .operator import Operands, Operator, count, divided_sum
from .quick import as_gate, as_weights, distrust_below, gated, number, where_positive


class Aggregate(Operator):
    """Sums or averages weighted terms along `dims`; with no `dims` and no mean, leaves them.

    The operands are the inputs, of which the first has the full shape, and last a mask or None.
    A mean of nothing is the option `fill`, or 0 without one.
    """

    mean: bool

    #: (weight, *inputs): weight times the term. `weight` is in the widest float; multiply it in
    #: first, so that nothing overflows early. A masked-out input arrives as 0, with weight 0.
    term: ClassVar[Callable[..., Tensor]]
    #: (wrt, grad, *inputs), (wrt, *inputs) and (*inputs): `gradient`, `flat` and `outside`.
    term_gradient: ClassVar[Callable[..., Tensor]]
    term_flat: ClassVar[Callable[..., Tensor | None]] = Operator._nowhere
    term_outside: ClassVar[Callable[..., Tensor | None]] = Operator._nowhere
    #: (*inputs, *shared) and (wrt, grad, *inputs, *shared): the optional shortcut. `grad` may be
    #: smaller than the inputs.
    quick_term: ClassVar[Callable[..., Tensor | None]] = Operator._nowhere
    quick_term_gradient: ClassVar[Callable[..., Tensor | None]] = Operator._nowhere
    #: (*inputs): the work that those two share, and must leave as it is.
    quick_term_shared: ClassVar[Callable[..., tuple[Any, ...]]] = Operator._no_statistics

    def denominator(self, *operands: Any) -> Tensor | None:
        if not self.mean:
            return None
        x, mask = operands[0], operands[-1]
        if mask is None and self.group is None:
            size = math.prod(x.shape[dim] for dim in self.dims)
            return x.new_full((1,) * x.ndim, size, dtype=wide_dtype(x))
        return self.sum(self._weights(x, mask).expand_as(x))

    def statistics(self, *operands: Any) -> tuple[Tensor, ...]:
        total = self.denominator(*operands) if self.whole is None else self.whole
        return () if total is None else (total,)

    def divisible_axes(self, operands: Operands) -> list[int]:
        # Ranks exchange sums, where blocks would give them shares of the mean.
        return list(range(-operands[0].ndim, 0)) if self.group is None else []

    def value(self, *operands: Any) -> Tensor:
        inputs, mask, divisor = self._unpack(operands)
        weights = self._weights(inputs[0], mask)

        def add_up(scale: float) -> Tensor:
            return self.sum(self.term(weights if scale == 1 else weights * scale, *inputs))

        return divided_sum(add_up, divisor, like=inputs[0])

    def infinite(self, value: Tensor, operands: Operands, statistics: Operands) -> Tensor:
        *inputs, mask = operands
        if has_headroom(inputs[0]):
            return is_infinite(value)
        flags = any_of(is_infinite(x) for x in inputs if x is not None)
        flags = flags if mask is None else flags & kept(mask)
        return self.amax(flags.to(value.dtype)) > 0

    def pole(self, *operands: Any) -> Tensor | None:
        return operands[-1] == 0 if self.mean else None

    def gradient(self, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
        inputs, mask, divisor = self._unpack(operands)
        share = grad if divisor is None else widen(grad) / divisor
        if mask is not None and mask.is_floating_point():
            share = widen(share) * self._weights(inputs[0], mask)
            share = saturate(share, unless=~is_finite(grad), dtype=grad.dtype)
        share = expand_to(cast(share, grad.dtype), inputs[0])
        if torch.is_grad_enabled() and (flat := self.flat(wrt, *operands)) is not None:
            share = freeze(share, flat)
        return self.term_gradient(wrt, share, *inputs)

    def flat(self, wrt: int, *operands: Any) -> Tensor | None:
        inputs, mask, _ = self._unpack(operands)
        flat = self.term_flat(wrt, *inputs)
        if mask is None:
            return flat
        return ~kept(mask) if flat is None else flat | ~kept(mask)

    def count_outside(self, operands: Operands, shape: Sequence[int]) -> Tensor | int:
        inputs, mask, _ = self._unpack(operands)
        total = super().count_outside(operands, shape)
        outside = self.term_outside(*inputs)
        if outside is None:
            return total
        return total + count(outside if mask is None else outside & kept(mask), inputs[0].shape)

    def quick_value(self, *operands: Any) -> Tensor | None:
        *inputs, mask = operands
        weights, weight, shared = everything = self.quick_shared(*operands)
        terms = self.quick_term(*inputs, *shared)
        if terms is None:
            return None
        self.remember(*everything, size=terms.numel())
        if mask is None:
            if not self.dims:
                return terms.clone() if terms is inputs[0] else terms
            total = self._quick_sum(terms)
            return total.div_(weight) if self.mean else total

        terms = where_positive(weights, terms)
        if mask.dtype is torch.bool:
            total = self._quick_sum(terms)
        else:
            total = self._quick_sum(terms.mul_(weights))
            # Underflow costs each product up to a subnormal step, times its weight.
            size = terms.numel() // total.numel()
            distrust_below(total, where_positive(weight, total.abs() / (weight + size), 1.0))
            if self.mean:
                distrust_below(total, weight.reciprocal())
        return gated(weight, total.div_(weight), getattr(self, "fill", 0.0)) if self.mean else total

    def quick_shared(self, *operands: Any) -> tuple[Any, ...]:
        """The mask, what it adds up to if that is needed, and `quick_term_shared`."""
        *inputs, mask = operands
        x, weights, weight = inputs[0], None, None
        if mask is None:
            shape = x.shape
            weight = number(math.prod([shape[dim] for dim in self.dims]), x)
        elif self.mean or mask.dtype is not torch.bool:
            weights = expand_to(as_weights(mask, x.dtype), x)
            weight = self._quick_sum(weights)
        else:
            weights = expand_to(as_gate(mask, x), x)
        if self.whole is not None:
            weight = cast(self.whole, x.dtype)
        return weights, weight, self.quick_term_shared(*inputs)

    def quick_gradient(self, wrt: int, grad: Tensor, *operands: Any) -> Tensor | None:
        *inputs, mask, weights, weight, shared = operands
        if mask is None or mask.dtype is torch.bool:
            share = grad / weight if self.mean else grad
        elif self.mean:
            # A total that overflows would turn every share into a finite, wrong 0.
            share = distrust_below((weights / weight).mul_(grad), weight.reciprocal())
        else:
            share = grad * weights
        result = self.quick_term_gradient(wrt, share, *inputs, *shared)
        if result is None:
            return None
        return expand_to(result, inputs[0]) if mask is None else where_positive(weights, result)

    def _quick_sum(self, x: Tensor) -> Tensor:
        return x.sum(self.dims, keepdim=True) if self.dims else x

    def _unpack(self, operands: Operands) -> tuple[list[Tensor], Tensor | None, Tensor | None]:
        """The inputs with masked-out elements zeroed, the mask, and a divisor that isn't 0."""
        *inputs, mask = operands[:-1] if self.mean else operands
        if mask is not None:
            inputs = [x if x is None else torch.where(kept(mask), x, 0) for x in inputs]
        return inputs, mask, torch.where(operands[-1] == 0, 1, operands[-1]) if self.mean else None

    def _weights(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return x.new_ones((1,) * x.ndim, dtype=wide_dtype(x))
        mask = mask.expand_as(x)
        if not mask.is_floating_point():
            return widen(mask.to(x.dtype))
        weights = mask.clamp_min(0)
        if self.mean and not has_headroom(x):
            peak = self.amax(weights)
            return weights / torch.where(peak == 0, 1, peak)
        return widen(weights)


def kept(mask: Tensor) -> Tensor:
    """Which elements a mask keeps. A NaN weight is used, so that it shows."""
    return ~(mask <= 0) if mask.is_floating_point() else mask
