"""The base of masked sums and means of elementwise terms, which most losses are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._engine.arithmetic import (
    any_of,
    divided_sum,
    expand_to,
    freeze,
    is_infinite,
)
from .._engine.call import Call
from .._engine.definition import Operands, Operator
from .._engine.dtypes import has_headroom, wide_dtype, widen
from .product import held_in_range
from .rows import kept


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

    def denominator(self, call: Call, *operands: Any) -> Tensor | None:
        if not self.mean:
            return None
        x, mask = operands[0], operands[-1]
        if mask is None and call.group is None:
            return x.new_full((1,) * x.ndim, call.size(x), dtype=wide_dtype(x))
        return call.sum(self.weights(call, x, mask).expand_as(x))

    def statistics(self, call: Call, *operands: Any) -> tuple[Tensor, ...]:
        total = self.denominator(call, *operands) if call.whole is None else call.whole
        return () if total is None else (total,)

    def divisible_axes(self, call: Call, *operands: Any) -> list[int]:
        # Ranks exchange sums, where blocks would give them shares of the mean.
        return list(range(-operands[0].ndim, 0)) if call.group is None else []

    def value(self, call: Call, *operands: Any) -> Tensor:
        inputs, mask, divisor = self._unpack(operands)
        weights = self.weights(call, inputs[0], mask)

        def add_up(scale: float) -> Tensor:
            if scale == 1 or self.mean or mask is None or not mask.is_floating_point():
                return call.sum(self.term(weights if scale == 1 else weights * scale, *inputs))
            # Heavy weights could overflow single terms, of both signs.
            peak = call.amax(weights).clamp_min(1)
            return call.sum(self.term(weights / peak * scale, *inputs)) * peak

        return divided_sum(add_up, divisor, like=inputs[0])

    def infinite(self, call: Call, value: Tensor, *operands: Any) -> Tensor:
        *inputs, mask = operands[:-1] if self.mean else operands
        if has_headroom(inputs[0]):
            return is_infinite(value)
        flags = any_of(is_infinite(x) for x in inputs if x is not None)
        flags = flags if mask is None else flags & kept(mask)
        return call.amax(flags.to(value.dtype)) > 0

    def pole(self, call: Call, *operands: Any) -> Tensor | None:
        return operands[-1] == 0 if self.mean else None

    def gradient(self, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
        inputs, mask, divisor = self._unpack(operands)
        is_weighted = mask is not None and mask.is_floating_point()
        weights = (self.weights(call, inputs[0], mask),) if is_weighted else ()
        share, lacking = grad, None
        if is_weighted or divisor is not None:
            share, lacking = held_in_range(
                grad, *weights, over=() if divisor is None else (divisor,)
            )
        share = expand_to(share, inputs[0])
        if torch.is_grad_enabled() and (flat := self.flat(call, wrt, *operands)) is not None:
            share = freeze(share, flat)
        result = self.term_gradient(wrt, share, *inputs)
        return result if lacking is None else result * lacking

    def flat(self, call: Call, wrt: int, *operands: Any) -> Tensor | None:
        inputs, mask, _ = self._unpack(operands)
        flat = self.term_flat(wrt, *inputs)
        if mask is None:
            return flat
        return ~kept(mask) if flat is None else flat | ~kept(mask)

    def outside(self, call: Call, *operands: Any) -> tuple[Tensor | None, Tensor | None]:
        inputs, mask, _ = self._unpack(operands)
        if (flags := self.term_outside(*inputs)) is not None:
            flags = expand_to(flags if mask is None else flags & kept(mask), inputs[0])
        return self.pole(call, *operands), flags

    def _unpack(self, operands: Operands) -> tuple[list[Tensor], Tensor | None, Tensor | None]:
        """The inputs with masked-out elements zeroed, the mask, and a divisor that isn't 0."""
        *inputs, mask = operands[:-1] if self.mean else operands
        if mask is not None:
            inputs = [x if x is None else torch.where(kept(mask), x, 0) for x in inputs]
        return inputs, mask, torch.where(operands[-1] == 0, 1, operands[-1]) if self.mean else None

    def weights(self, call: Call, x: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return x.new_ones((1,) * x.ndim, dtype=wide_dtype(x))
        mask = mask.expand_as(x)
        if not mask.is_floating_point():
            return widen(mask.to(x.dtype))
        weights = mask.clamp_min(0)
        if self.mean and not has_headroom(x):
            peak = call.amax(weights)
            return weights / torch.where(peak == 0, 1, peak)
        return widen(weights)
