"""Checks of the arguments that only losses take. `check` in the engine has the others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine import check, compat
from .._numerics.rows import kept


def check_reduction(
    name: str, reduction: str, group: Any, means: tuple[str, ...] = ("mean",)
) -> str | None:
    """Checks both arguments, and gives what `check.group` does."""
    check.choice(name, "reduction", reduction, (*means, "sum", "none"))
    if group is not None and reduction not in means:
        raise ValueError(f"{name}: group needs reduction='mean', got {reduction!r}. Drop group.")
    return check.group(name, group)


def class_axis(function: str, input: Tensor) -> int:
    check.tensor(function, "input", input)
    if not input.ndim:
        raise ValueError(
            f"{function}: input must have shape (C,), (N, C) or (N, C, ...), got 0-d. "
            "Pass one logit for each class."
        )
    return min(1, input.ndim - 1)


def class_numbers(input: Tensor, axis: int) -> Tensor:
    """0, 1, ... along the class axis. Kernels compare 32-bit integers faster."""
    count = input.shape[axis]
    if not compat.is_distributed(input):
        numbers = torch.arange(count, dtype=torch.int32, device=input.device)
    else:
        numbers = input.new_ones(count, dtype=torch.int32).cumsum(0, dtype=torch.int32) - 1
    return numbers.view([size if i == axis else 1 for i, size in enumerate(input.shape)])


def indices(
    name: str, input: Tensor, target: Tensor, rows: Sequence[int], mask: Any, ignore_index: int
) -> Tensor:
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
    if check.can_read(target) and (mask is None or check.can_read(mask)):
        count = input.shape[min(1, input.ndim - 1)]
        if _out_of_range(target, count) is None:
            return target
        used = target != ignore_index
        if (
            bad := _out_of_range(target[used if mask is None else used & kept(mask)], count)
        ) is not None:
            raise ValueError(
                f"{name}: target must be a class from 0 to {count - 1} or ignore_index="
                f"{ignore_index}, got {bad}. Pass ignore_index={bad} if it marks padding."
            )
    return target


def _out_of_range(indices: Tensor, count: int) -> float | None:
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


def class_weights(function: str, weight: Tensor, count: int) -> Tensor:
    check.tensor(function, "weight", weight)
    if weight.shape != (count,):
        raise ValueError(
            f"{function}: weight must have shape ({count},), got {tuple(weight.shape)}. "
            "Pass one weight for each class, and weights for rows as mask."
        )
    return constant(function, "weight", weight)


def probabilities(input: Tensor, target: Tensor, ignore_index: int) -> None:
    if target.shape != input.shape:
        raise ValueError(
            f"cross_entropy: a float target holds probabilities and must have the input's shape "
            f"{tuple(input.shape)}, got {tuple(target.shape)}. "
            "For class indices, pass target.long()."
        )
    if ignore_index >= 0:
        raise ValueError(
            f"cross_entropy: ignore_index needs class indices, got {ignore_index} with a target "
            "of probabilities. Drop the rows with mask= instead."
        )


def fitting(function: str, name: str, value: Any, input: Tensor) -> Tensor:
    """A tensor that broadcasts to the input's shape and no further."""
    check.tensor(function, "input", input)
    check.tensor(function, name, value)
    if not check.broadcasts_to(value.shape, input.shape):
        raise ValueError(
            f"{function}: {name} must broadcast to the input's shape {tuple(input.shape)}, got "
            f"{tuple(value.shape)}. Axes line up from the end: for one value per row, pass "
            f"{name}.unsqueeze(-1), and for the channels of an (N, C, H, W) input, "
            f"{name}.view(-1, 1, 1)."
        )
    return value


def parameter(function: str, name: str, value: Any, input: Tensor) -> Tensor:
    """A distribution's second parameter, which may be a Python number."""
    if isinstance(value, Tensor):
        return fitting(function, name, value, input)
    check.tensor(function, "input", input)
    dtype = torch.promote_types(input.dtype, torch.float32)
    return input.new_full((), check.operand(function, name, value), dtype=dtype)


def constant(function: str, name: str, value: Tensor) -> Tensor:
    """A weight, as floats. One that is being learned would silently miss this loss's gradient."""
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{function}: {name} gets no gradient, but it requires one. Pass {name}.detach(), or "
            "multiply by it yourself, with reduction='none'."
        )
    return value.detach() if value.is_floating_point() else value.float()


def optional_weight(function: str, name: str, value: Any, input: Tensor) -> Tensor | None:
    """A weight for each term, or None."""
    if value is None:
        return None
    return constant(function, name, fitting(function, name, value, input))
