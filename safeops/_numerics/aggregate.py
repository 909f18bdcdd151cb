"""The base of masked sums and means of elementwise terms, which most losses are."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._engine import Call, Splittable, Tensors, WithStatistics, compat
from .._engine.arithmetic import any_of, detach_where, either, expand_to, is_infinite, one_if_zero
from .._engine.trees import tree_leaves
from .product import split_product
from .rows import has_weights, kept


class Summands(NamedTuple):
    #: It has the full shape, to which the other operands broadcast.
    input: Tensor
    #: The other inputs of a term, such as a loss's target. Some may be None.
    others: Tensors
    #: Bools, float weights, or None for a weight of 1 everywhere.
    mask: Tensor | None

    @classmethod
    def of(cls, input: Tensor, *rest: Any) -> Self:
        *others, mask = rest
        return cls(input, others, mask)

    def inputs(self) -> list[Any]:
        """All inputs of a term, with 0 in place of whatever is masked out."""
        inputs, mask = [self.input, *self.others], self.mask
        return [x if x is None or mask is None else torch.where(kept(mask), x, 0) for x in inputs]


class Total(NamedTuple):
    #: The sum of a mean's weights. None for a sum.
    denominator: Tensor | None

    def divisor(self) -> Tensor | None:
        return None if self.denominator is None else one_if_zero(self.denominator)


class Aggregate(WithStatistics[Summands, Total], Splittable):
    """`Σ weight * term` along `dims`, and for a mean that over `Σ weight`.

    A subclass gives the term. The weights come from the mask. Sums are taken in the widest float,
    and a mean of nothing is the option `fill`, or 0 without one.
    """

    Operands = Summands.of

    #: "mean" or "sum"; or "none", for a call that has no `dims`.
    reduction: str

    def term(self, call: Call, weight: Tensor, *inputs: Any) -> Tensor:
        """`weight * term`. Multiplying the float64 `weight` in first avoids an early overflow."""
        raise NotImplementedError

    def term_gradient(self, call: Call, wrt: int, grad: Tensor, *inputs: Any) -> Tensor:
        """`grad`, which includes the weight already, times the term's derivative by an input."""
        raise NotImplementedError

    def term_zero_gradient_where(self, wrt: int, *inputs: Any) -> Tensor | None:
        return None

    def term_outside_domain(self, *inputs: Any) -> Tensor | None:
        return None

    @property
    def mean(self) -> bool:
        return self.reduction == "mean"

    def weights(self, call: Call, x: Summands) -> Tensor:
        if x.mask is None:
            return x.input.new_ones((1,) * x.input.ndim, dtype=call.wide_dtype)
        mask = x.mask.expand_as(x.input)
        if not mask.is_floating_point():
            return call.widen(mask.to(x.input.dtype))
        weights = mask.clamp_min(0)
        if self.mean and not call.can_widen:
            # Their sum could overflow, and a mean doesn't depend on their scale.
            return weights / one_if_zero(call.amax(weights))
        return call.widen(weights)

    def denominator(self, call: Call, x: Summands) -> Tensor | None:
        if not self.mean:
            return None
        if x.mask is None and call.group is None:
            return x.input.new_full((1,) * x.input.ndim, call.size(x.input), dtype=call.wide_dtype)
        return call.sum(self.weights(call, x).expand_as(x.input))

    def statistics(self, call: Call, x: Summands) -> Total:
        return Total(self.denominator(call, x) if call.denominator is None else call.denominator)

    def value(self, call: Call, x: Summands, total: Total) -> Tensor:
        inputs, weights = x.inputs(), self.weights(call, x)
        if compat.may_run_backward():
            # In an exported model, autograd takes the gradient from this formula.
            for wrt in range(len(self.arguments)):
                if (zero := self.term_zero_gradient_where(wrt, *inputs)) is not None:
                    inputs[wrt] = detach_where(inputs[wrt], zero)

        def add_up(scale: float) -> Tensor:
            if scale == 1:
                return call.sum(self.term(call, weights, *inputs))
            if self.mean or not has_weights(x.mask):
                return call.sum(self.term(call, weights * scale, *inputs))
            # Large weights could overflow single terms, of both signs.
            peak = call.amax(weights).clamp_min(1)
            return call.sum(self.term(call, weights / peak * scale, *inputs)) * peak

        return call.divided_sum(add_up, total.divisor())

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Summands, total: Total) -> Tensor:
        weights = [self.weights(call, x)] if has_weights(x.mask) else []
        divisors = tree_leaves(total.divisor())
        # `grad * weight / denominator` may leave the range where the gradient itself doesn't.
        share, rest = grad, None
        if weights or divisors:
            share, rest = split_product(call, grad, *weights, over=divisors)
        share = expand_to(share, x.input)
        zero = self.zero_gradient_where(call, wrt, x, total) if torch.is_grad_enabled() else None
        share = share if zero is None else detach_where(share, zero)
        result = self.term_gradient(call, wrt, share, *x.inputs())
        return result if rest is None else result * rest

    def pole(self, call: Call, x: Summands, total: Total) -> Tensor | None:
        return None if total.denominator is None else total.denominator == 0

    def zero_gradient_where(self, call: Call, wrt: int, x: Summands, total: Total) -> Tensor | None:
        zero = self.term_zero_gradient_where(wrt, *x.inputs())
        return zero if x.mask is None else either(zero, ~kept(x.mask))

    def outside_domain(self, call: Call, x: Summands, total: Total) -> tuple[Any, Any]:
        if (flags := self.term_outside_domain(*x.inputs())) is not None:
            flags = expand_to(flags if x.mask is None else flags & kept(x.mask), x.input)
        return self.pole(call, x, total), flags

    def infinite_where(self, call: Call, value: Tensor, x: Summands, total: Total) -> Tensor:
        if call.can_widen:
            return is_infinite(value)
        flags = any_of(map(is_infinite, tree_leaves((x.input, x.others))))
        flags = flags if x.mask is None else flags & kept(x.mask)
        return call.amax(flags.to(value.dtype)) > 0

    def split_axes(self, call: Call, x: Summands) -> list[int]:
        # Ranks exchange sums, where blocks would give them shares of the mean.
        return list(range(-x.input.ndim, 0)) if call.group is None else []
