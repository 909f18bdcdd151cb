"""Find what a result tends to, next to inputs at which it fails."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..trace.lineage import Call, Ref
from .replay import Replay, if_possible

# By backward pass and leaf number; a loss has a number below 0.
Values = dict[tuple[int, int], Tensor]


class Source(enum.Enum):
    """Where a truth comes from, and what it means for a fix to agree with it."""

    FLOAT64 = "with it, the loss and gradients match a float64 run"
    LIMIT = "with it, the loss and gradients are the step's limit, wherever it has one"
    LOSS_ALONE = "with it, the loss matches a float64 run, and the gradients are finite"
    NONE = (
        "with it, the step is finite. The original fails in float64 too, so no values were compared"
    )
    POLE = "the loss grows without bound towards these inputs, so no finite result is right"


class Truth(NamedTuple):
    """What a step should give. An element that is not known is NaN."""

    source: Source
    values: Values = {}  # noqa: RUF012  (never changed)
    slack: Values = {}  # noqa: RUF012  how far off a limit may be

    def of_loss_alone(self) -> "Truth":
        return Truth(Source.LOSS_ALONE, {key: x for key, x in self.values.items() if key[1] < 0})

    def knows_loss(self) -> bool:
        losses = self.of_loss_alone().values.values()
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


def limit(nudged: Callable[[float, int], Values | None], far: float, near: float) -> Truth | None:
    """What the values tend to; None if they fail next to these inputs too.

    `nudged(size, seed)` gives them in float64, for inputs moved in a random direction.
    """
    sign = next((sign for sign in (1, -1) if (outer := nudged(sign * far, 0))), 0)
    if not (outer and (inner := nudged(sign * near, 0))):
        return None
    # One side may lie outside the domain.
    others = [*filter(None, (nudged(sign * near, 1), nudged(-sign * near, 0)))]
    if not others or any(_shapes(run) != _shapes(inner) for run in (outer, *others)):
        return None
    values, slack = {}, {}
    for key, value in inner.items():
        change, scale = (outer[key] - value).abs(), value.abs() + (1 if key[1] < 0 else 0.05)
        settles = change <= 0.05 * scale
        if key[1] < 0 and not settles.all():
            # A bounded function may settle slowly, or never. Towards a pole it keeps growing.
            closest = nudged(sign * near * near / far, 0) or inner
            rises = value.abs() - outer[key].abs(), closest[key].abs() - value.abs()
            is_pole = ((rises[0] > 0) & (rises[1] >= 0.9 * rises[0])).any()
            return Truth(Source.POLE) if is_pole else None
        for other in others:
            settles &= (other[key] - value).abs() <= change + 10 * near * scale
        value = value + (value - outer[key]) * near / (far - near)  # their line, at 0
        values[key], slack[key] = value.where(settles, torch.nan), change
    return Truth(Source.LIMIT, values, slack)


def limit_of_element(
    call: Call, index: tuple[int, ...], replay: Replay
) -> tuple[float, bool] | None:
    """The limit of one element of a call's result, and whether it has a slope there."""
    # Large enough for float64 to resolve a cancellation of the third order.
    far, key = 1e-3, (0, -1)

    def nudged(size: float, seed: int) -> Values | None:
        generator = torch.Generator().manual_seed(seed)
        directions: dict[object, Tensor] = {}

        def move(ref: Ref, value: Tensor) -> Tensor:
            if not (moves_data or ref.requires_grad):
                return value
            identity = id(ref.storage), ref.place.offset, value.numel()
            if identity not in directions:
                directions[identity] = direction(value.numel(), generator)
            return value + size * directions[identity].to(value).view(value.shape)

        element = replay.exact(call.outputs[0], move)[index]
        return {key: element} if element.isfinite() else None

    for moves_data in False, True:  # noqa: B007  (`nudged` reads it)
        with if_possible():
            if (truth := limit(nudged, far, far / 4)) and truth.knows_loss():
                value, change = truth.values[key].item(), truth.slack[key].item()
                has_slope = change > 1e-2 * far * max(abs(value), 1)
                needs_slope = any(ref.requires_grad for ref in call.inputs())
                # The shortest number that the estimate can't be told from.
                rounded = (round(value, digits) + 0.0 for digits in range(7))
                shortest = next(x for x in rounded if abs(x - value) <= max(change, 1e-6))
                return shortest, has_slope and needs_slope
    return None


def direction(count: int, generator: torch.Generator) -> Tensor:
    """Positive throughout, so that an input on an edge moves well clear of it."""
    return 0.2 + torch.rand(count, generator=generator, device="cpu")


def _shapes(values: Values) -> dict[tuple[int, int], torch.Size]:
    return {key: value.shape for key, value in values.items()}
