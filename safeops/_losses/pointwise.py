"""What the losses with one term per element share."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import is_finite
from .._engine.dtypes import LARGEST, has_headroom
from .._engine.entry import run
from .._numerics.aggregate import Aggregate

Reduction = Literal["mean", "sum", "none"]


class PointwiseLoss(Aggregate):
    arguments = ("input", "target")
    is_loss = True


def floored(term: Tensor, weight: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A weighted term that doesn't overflow downwards, where it could meet another's +inf."""
    if has_headroom(x):
        return term
    floor = weight * -LARGEST[term.dtype]
    return torch.where((term < floor) & is_finite(x) & is_finite(y), floor, term)


def check_reduction(
    name: str, reduction: str, group: Any, means: tuple[str, ...] = ("mean",)
) -> str | None:
    """Checks both arguments, and gives what `check.group` does."""
    check.choice(name, "reduction", reduction, (*means, "sum", "none"))
    if group is not None and reduction not in means:
        raise ValueError(f"{name}: group needs reduction='mean', got {reduction!r}. Drop group.")
    return check.group(name, group)


def run_loss(
    definition: type[PointwiseLoss],
    options: tuple[Any, ...],
    input: Tensor,
    target: Tensor,
    reduction: str,
    mask: Tensor | None,
    group: Any,
    *factors: Tensor | None,
) -> Tensor:
    """Checks the arguments that every pointwise loss takes, and runs one.

    `factors` are further inputs of its terms, which get no gradient.
    """
    name = definition.name
    check.target(name, input, target)
    group = check_reduction(name, reduction, group)
    return run(
        definition(reduction == "mean", *options),
        input,
        target,
        *factors,
        check.mask(name, mask, input.shape, weights=True),
        dims=() if reduction == "none" else tuple(range(-input.ndim, 0)),
        group=group,
    )
