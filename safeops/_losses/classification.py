"""What the losses with one term per row of class logits share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._engine import check, compat
from .._engine.arithmetic import divided_sum, freeze, is_finite, is_infinite, saturate
from .._engine.call import Call
from .._engine.definition import Operands, Operator
from .._engine.dtypes import cast, has_headroom, wide_dtype, widen
from .._engine.entry import run
from .._numerics.distribution import Distribution, scaled_product
from .._numerics.rows import Rows, kept
from .pointwise import check_reduction

_OPERANDS = 5


class Batch(NamedTuple):
    """A call's operands. Those with a value per row or per class have size 1 on the other axes."""

    call: Call
    ignore_index: int
    logits: Tensor
    target: Tensor
    #: 0, 1, ... along the class axis. In a kernel, only this tells which axis that is.
    classes: Tensor
    class_weights: Tensor | None
    mask: Tensor | None

    def class_dims(self) -> tuple[int, ...]:
        return tuple([axis for axis in self.call.axes if self.classes.shape[axis] != 1])

    def rows(self) -> Rows:
        """The classes of each row, which never span ranks."""
        return Rows(self.call._replace(dims=self.class_dims(), group=None), None)

    def softmax(self, statistics: Sequence[Tensor] = ()) -> Distribution:
        return Distribution(self.rows(), self.logits, statistics)

    def at_target(self, values: Tensor) -> Tensor:
        """Each row's entry of `values` for its target class."""
        values, dims = values.expand_as(self.logits), self.class_dims()
        if not dims:
            return values
        if values.shape[dims[0]] == 0 or compat.is_distributed(values):
            return torch.where(self.is_target(), values, 0).sum(dims, keepdim=True)
        return values.gather(dims[0], torch.where(self.counts(), self.target, 0))

    def counts(self) -> Tensor:
        """Which rows are neither ignored nor masked out."""
        counts = self.target != self.ignore_index
        return counts if self.mask is None else counts & kept(self.mask)

    def is_target(self) -> Tensor:
        return self.classes == self.target.to(self.classes.dtype)


class ClassLoss(Operator):
    """Its statistics are the sum of the weights, each row's share of the result, then its own."""

    is_loss = True

    mean: bool
    ignore_index: int

    #: (batch, softmax, share): statistics beyond those, which begin with the softmax's summary.
    row_statistics: ClassVar[Callable[..., Sequence[Tensor]]]
    #: (scale, batch, statistics): each row's loss times `scale`, in the widest float.
    row_loss: ClassVar[Callable[..., Tensor]]
    #: (wrt, grad, batch, share, statistics): `gradient`, with one `grad` for each row.
    row_gradient: ClassVar[Callable[..., Tensor]]

    def batch(self, call: Call, operands: Operands) -> Batch:
        return Batch(call, self.ignore_index, *operands[:_OPERANDS])

    def row_weights(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """What multiplies each row's loss, and what the row adds to a mean's denominator."""
        weights = torch.where(batch.target != self.ignore_index, self.mask_weights(batch), 0)
        if batch.class_weights is None:
            return weights, weights
        return weights, weights * batch.at_target(batch.class_weights)

    def mask_weights(self, batch: Batch) -> Tensor:
        """The mask in the widest float, with a value for each row."""
        x, dims = batch.logits, batch.class_dims()
        shape = [1 if axis in dims else size for axis, size in enumerate(x.shape, -x.ndim)]
        if batch.mask is None:
            return x.new_ones(shape, dtype=wide_dtype(x))
        weights = widen(cast(batch.mask, x.dtype)).clamp_min(0).expand(shape)
        if self.mean and batch.mask.is_floating_point() and not has_headroom(x):
            heaviest = batch.call.amax(weights)
            return weights / torch.where(heaviest == 0, 1, heaviest)
        return weights

    def shares(self, batch: Batch) -> tuple[Tensor, Tensor]:
        weights, counts = self.row_weights(batch)
        if not self.mean:
            return weights.new_ones((1,) * weights.ndim), weights
        total = batch.call.sum(counts) if batch.call.whole is None else batch.call.whole
        return total, torch.where(total == 0, 0, weights / total)

    def denominator(self, call: Call, *operands: Any) -> Tensor | None:
        return call.sum(self.row_weights(self.batch(call, operands))[1]) if self.mean else None

    def divisible_axes(self, call: Call, *operands: Any) -> list[int]:
        classes = self.batch(call, operands).class_dims()
        return [axis for axis in range(-operands[0].ndim, 0) if axis not in classes]

    def objections(self, call: Call, *operands: Any) -> list[tuple[Tensor, str]]:
        batch = self.batch(call, operands)
        if "target" in self.arguments:
            return []
        count = batch.rows().call.size(batch.logits)
        stray = batch.counts() & ((batch.target < 0) | (batch.target >= count))
        return [(stray, "target must be a class from 0 to C - 1, or ignore_index.")]

    def statistics(self, call: Call, *operands: Any) -> tuple[Tensor, ...]:
        batch = self.batch(call, operands)
        total, share = self.shares(batch)
        return total, share, *self.row_statistics(batch, batch.softmax(), share)

    def value(self, call: Call, *operands: Any) -> Tensor:
        batch, (_, share, *statistics) = self.batch(call, operands), operands[_OPERANDS:]

        def add_up(scale: float) -> Tensor:
            loss = self.row_loss(scale, batch, statistics)
            return call.sum(scaled_product(share, loss, scale, is_infinite(loss)))

        return divided_sum(add_up, None, like=batch.logits)

    def gradient(self, call: Call, wrt: int, grad: Tensor, *operands: Any) -> Tensor:
        batch, (_, share, *statistics) = self.batch(call, operands), operands[_OPERANDS:]
        grad = freeze(grad.expand_as(share), share == 0)
        return self.row_gradient(wrt, grad, batch, share, statistics)

    def flat(self, call: Call, wrt: int, *operands: Any) -> Tensor:
        _, share, *_ = operands[_OPERANDS:]
        return share == 0

    def outside(self, call: Call, *operands: Any) -> Tensor:
        total, *_ = operands[_OPERANDS:]
        return total == 0


def row_factor(grad: Tensor, factor: Tensor) -> Tensor:
    """`grad` times a wide `factor` in `grad`'s dtype, finite if `grad` is."""
    return cast(saturate(widen(grad) * factor, ~is_finite(grad), grad.dtype), grad.dtype)


def class_axis(function: str, input: Tensor) -> int:
    check.tensor(function, "input", input)
    if not input.ndim:
        raise ValueError(
            f"{function}: input must have shape (C,), (N, C) or (N, C, ...), got 0-d. "
            "Pass one logit for each class."
        )
    return min(1, input.ndim - 1)


def run_class_loss(
    op: ClassLoss,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    mask: Tensor | None,
    group: Any,
) -> Tensor:
    """Checks the arguments, lines them up with the logits, and runs the loss."""
    name = op.name
    axis = class_axis(name, input)
    group = check_reduction(name, reduction, group)
    rows = (*input.shape[:axis], *input.shape[axis + 1 :])
    per_class = [size if i == axis else 1 for i, size in enumerate(input.shape)]

    mask = check.mask(name, mask, rows, weights=True)
    if "target" not in op.arguments:
        target = _checked_indices(op, input, target, rows, mask).unsqueeze(axis)
    if weight is not None:
        weight = _checked_weight(name, weight, input.shape[axis]).reshape(per_class)
    return run(
        op,
        input,
        target,
        _class_numbers(input, axis).view(per_class),
        weight,
        mask.unsqueeze(axis) if mask is not None and mask.ndim else mask,
        dims=(axis - input.ndim,) if reduction == "none" else tuple(range(-input.ndim, 0)),
        group=group,
    )


def _class_numbers(input: Tensor, axis: int) -> Tensor:
    # Kernels compare 32-bit integers faster.
    if not compat.is_distributed(input):
        return torch.arange(input.shape[axis], dtype=torch.int32, device=input.device)
    return input.new_ones(input.shape[axis], dtype=torch.int32).cumsum(0, dtype=torch.int32) - 1


def _checked_indices(
    op: ClassLoss, input: Tensor, target: Tensor, rows: tuple[int, ...], mask: Tensor | None
) -> Tensor:
    name = op.name
    check.tensor(name, "target", target)
    if target.is_floating_point() or target.dtype is torch.bool:
        raise TypeError(
            f"{name}: target must hold class indices, got {target.dtype}. Pass target.long()."
        )
    if not rows and target.shape == (1,):
        target = target[0]
    if target.shape != rows:
        raise ValueError(
            f"{name}: class indices must have shape {rows} for an input of shape "
            f"{tuple(input.shape)}, got target {tuple(target.shape)}. {_index_fix(input, target)}"
        )
    target = target.long()
    if check.can_look_at(target) and (mask is None or check.can_look_at(mask)):
        count = input.shape[min(1, input.ndim - 1)]
        if _stray(target, count) is None:
            return target
        used = target != op.ignore_index
        if (bad := _stray(target[used if mask is None else used & kept(mask)], count)) is not None:
            raise ValueError(
                f"{name}: target must be a class from 0 to {count - 1} or ignore_index="
                f"{op.ignore_index}, got {bad}. Pass ignore_index={bad} if it marks padding."
            )
    return target


def _stray(indices: Tensor, count: int) -> float | None:
    """One of the indices that is no class, if there is any."""
    if not indices.numel():
        return None
    ends = indices.aminmax()
    low, high = ends.min.item(), ends.max.item()
    return low if low < 0 else high if high >= count else None


def _index_fix(input: Tensor, target: Tensor) -> str:
    if target.shape == input.shape[:-1]:
        return "The classes go on axis 1: pass input.movedim(-1, 1)."
    if target.ndim == input.ndim > 1 and target.shape[1] == 1:
        return "Pass target.squeeze(1)."
    if target.shape == input.shape:
        return "For one-hot rows, pass target.argmax(1)."
    return "Give each row of logits one index."


def _checked_weight(function: str, weight: Tensor, count: int) -> Tensor:
    check.tensor(function, "weight", weight)
    if weight.shape != (count,):
        raise ValueError(
            f"{function}: weight must have shape ({count},), got {tuple(weight.shape)}. "
            "Pass one weight for each class, and weights for rows as mask."
        )
    if weight.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{function}: weight gets no gradient, but it requires one. Pass weight.detach()."
        )
    return weight if weight.is_floating_point() else weight.float()
