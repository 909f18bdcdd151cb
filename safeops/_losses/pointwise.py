"""What the losses with one term per element share."""

from __future__ import annotations

from typing import Any, Literal

from torch import Tensor

from .._engine import check
from .._engine.aggregate import Aggregate
from .._engine.call import run

Reduction = Literal["mean", "sum", "none"]
REDUCTIONS = ("mean", "sum", "none")


class PointwiseLoss(Aggregate):
    arguments = ("input", "target")
    is_loss = True


def run_loss(
    definition: type[PointwiseLoss],
    options: tuple[Any, ...],
    input: Tensor,
    target: Tensor,
    reduction: str,
    mask: Tensor | None,
    group: Any,
) -> Tensor:
    """Checks the arguments that every pointwise loss takes, and runs one."""
    name = definition.name
    check.target(name, input, target)
    check.choice(name, "reduction", reduction, REDUCTIONS)
    if group is not None and reduction != "mean":
        raise ValueError(f"{name}: group needs reduction='mean', got {reduction!r}. Drop group.")
    return run(
        definition(reduction == "mean", *options),
        input,
        target,
        check.mask(name, mask, input.shape, weights=True),
        dims=() if reduction == "none" else tuple(range(-input.ndim, 0)),
        group=check.group(name, group),
    )
