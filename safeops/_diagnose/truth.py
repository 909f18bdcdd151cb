"""Find the true loss and gradients of a step that fails, or their limit."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .trials import Nudge, Trial, Widened

# By backward pass and leaf number; a loss has a number below 0.
Values = dict[tuple[int, int], Tensor]

_FAR, _NEAR = 1e-4, 1e-6


class Run(NamedTuple):
    is_finite: bool
    values: Values


class Truth(NamedTuple):
    """What the step should give. An element that is not known is NaN."""

    source: str  # "float64", "limit", "partial" (the loss alone), "none", or "pole"
    values: Values = {}  # noqa: RUF012  (never changed)
    slack: Values = {}  # noqa: RUF012  how far off a limit may be

    def knows_loss(self) -> bool:
        losses = [value for key, value in self.values.items() if key[1] < 0]
        return bool(losses) and all(loss.isfinite().all() for loss in losses)

    def agrees_with(self, values: Values, eps: float) -> bool:
        """Whether these are the true values, up to the rounding of a dtype with this `eps`."""
        tolerance = max(1e-2, 8 * eps)
        gradients = [value for key, value in self.values.items() if key[1] >= 0]
        largest = max((float(g.nan_to_num(0.0, 0.0, 0.0).norm()) for g in gradients), default=0.0)
        for key, true in self.values.items():
            known, got = true.isfinite(), values.get(key, torch.zeros_like(true))
            if got.shape != true.shape:
                return False
            error = ((got - true).abs() - self.slack.get(key, 0)).clamp(min=0)[known].norm()
            # A gradient that cancels to 0 keeps the rounding errors of the larger ones.
            floor = max(1e-5, eps) if key[1] < 0 else 1e-2 * tolerance * largest + 1e-6
            if not error <= tolerance * true[known].norm() + floor:
                return False
        return True


def in_float64(run: Callable[[Trial], Run]) -> Truth:
    """The step's result in float64, if that is finite for a better reason than luck."""
    wide = run(Widened(torch.float64))
    if wide.is_finite:
        truth = Truth("float64", wide.values)
        moved = run(Widened(torch.float64, Nudge(1e-13, moves_data=False, is_relative=True)))
        if moved.is_finite and truth.agrees_with(moved.values, 0.0):
            return truth
    losses = {key: value for key, value in wide.values.items() if key[1] < 0}
    partial = Truth("partial", losses if wide.is_finite else wide.values)
    return partial if partial.knows_loss() else Truth("none")


def limit(run: Callable[[Trial], Run], moves_data: bool) -> Truth | None:
    """What the step's result tends to; None if it fails next to these inputs too."""

    def nudged(size: float, seed: int) -> Run:
        return run(Widened(torch.float64, Nudge(size, seed, moves_data)))

    for sign in 1, -1:
        if (far := nudged(sign * _FAR, 0)).is_finite:
            break
    else:
        return None
    if not (near := nudged(sign * _NEAR, 0)).is_finite:
        return None
    others = [nudged(sign * _NEAR, 1), nudged(-sign * _NEAR, 0)]
    others = [other for other in others if other.is_finite]  # one side may lie outside the domain
    if not others or any(_shapes(run) != _shapes(near) for run in (far, *others)):
        return None
    values, slack = {}, {}
    for key, value in near.values.items():
        change = (far.values[key] - value).abs()
        settles = change <= 0.05 * (value.abs() + (1 if key[1] < 0 else 0.05))
        if key[1] < 0 and not settles.all():
            return Truth("pole")
        for other in others:
            settles &= (other.values[key] - value).abs() <= change + 1e-9
        values[key], slack[key] = value.where(settles, torch.nan), change
    return Truth("limit", values, slack)


def _shapes(run: Run) -> dict[tuple[int, int], torch.Size]:
    return {key: value.shape for key, value in run.values.items()}
