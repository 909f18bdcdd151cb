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
from .quick import as_weights, distrust_below, where_positive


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
    #: (*inputs) and (wrt, grad, *inputs): the optional shortcut. `grad` may be smaller than they.
    quick_term: ClassVar[Callable[..., Tensor | None]] = Operator._nowhere
    quick_term_gradient: ClassVar[Callable[..., Tensor | None]] = Operator._nowhere
    #: (*inputs): `quick_shared` for `quick_term_gradient`.
    quick_term_shared: ClassVar[Callable[..., tuple[Any, ...]]] = Operator._no_statistics

    def statistics(self, *operands: Any) -> tuple[Tensor, ...]:
        if not self.mean:
            return ()
        x, mask = operands[0], operands[-1]
        if mask is None and self.group is None:
            size = math.prod(x.shape[dim] for dim in self.dims)
            return (x.new_full((1,) * x.ndim, size, dtype=wide_dtype(x)),)
        return (self.sum(self._weights(x, mask).expand_as(x)),)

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
        terms = self.quick_term(*inputs)
        if terms is None:
            return None
        if mask is None:
            if self.mean and self.dims:
                return terms.mean(self.dims, keepdim=True)
            return self._quick_sum(terms) if self.dims or terms is not inputs[0] else terms.clone()

        weights = as_weights(mask, terms.dtype)
        terms = where_positive(weights, terms)
        total = self._quick_sum(terms.mul_(weights) if weights is mask else terms)
        if not self.mean and weights is not mask:
            return total
        weight = self._quick_sum(weights.expand_as(terms))
        if weights is mask:
            # Underflow costs each product up to a subnormal step, times its weight.
            size = terms.numel() // total.numel()
            margin = where_positive(weight, total.abs() / (weight + size), 1.0)
            distrust_below(total, margin)
        if not self.mean:
            return total
        if weights is mask:
            distrust_below(total, weight.reciprocal())
        return where_positive(weight, total.div_(weight), getattr(self, "fill", 0.0))

    def quick_shared(self, *operands: Any) -> tuple[Any, ...]:
        return (self.quick_term_shared(*operands[:-1]),)

    def quick_gradient(self, wrt: int, grad: Tensor, *operands: Any) -> Tensor | None:
        *inputs, mask, shared = operands
        inputs += shared
        x = inputs[0]
        if mask is None:
            share = grad / (x.numel() // grad.numel()) if self.mean else grad
            result = self.quick_term_gradient(wrt, share, *inputs)
            return result if result is None or result.shape == x.shape else result.expand_as(x)

        weights = as_weights(mask, x.dtype).expand_as(x)
        if weights.dtype is not mask.dtype:
            share = grad / self._quick_sum(weights) if self.mean else grad
        elif self.mean:
            # A total that overflows would turn every share into a finite, wrong 0.
            total = self._quick_sum(weights)
            share = (weights / total).mul_(grad)
            distrust_below(share, total.reciprocal())
        else:
            share = grad * weights
        result = self.quick_term_gradient(wrt, share, *inputs)
        return None if result is None else where_positive(weights, result)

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
