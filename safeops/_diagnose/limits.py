"""Find what a quotient of 0 by 0 tends to."""

from typing import NamedTuple

import torch
from torch import Tensor

from .lineage import Call, Ref
from .replay import Replay, if_possible

_STEP = 1e-3  # large enough for float64 to resolve a third-order cancellation


class Limit(NamedTuple):
    value: float
    has_slope: bool


def limit_of_quotient(call: Call, index: tuple[int, ...], replay: Replay) -> Limit | None:
    """The limit at one element, if it is the same from the directions that are tried."""
    needs_slope = any(ref.requires_grad for ref in call.inputs())
    for moves_data in False, True:
        with if_possible():
            far, near, other = (
                _quotient_nearby(call, index, replay, size, seed, moves_data)
                for size, seed in ((_STEP, 0), (_STEP / 4, 0), (_STEP / 2, 1))
            )
            scale = max(abs(near), 1.0)
            if abs(far - near) < 1e-2 * scale and abs(other - near) < 1e-2 * scale:
                value = near + (near - far) / 3  # the straight line through both, at 0
                has_slope = needs_slope and abs(far - near) > 1e-2 * _STEP * scale
                return Limit(float(f"{round(value, 5):.4g}") + 0.0, has_slope)
    return None


def _quotient_nearby(
    call: Call, index: tuple[int, ...], replay: Replay, size: float, seed: int, moves_data: bool
) -> float:
    generator = torch.Generator().manual_seed(seed)
    directions: dict[object, Tensor] = {}

    def move(ref: Ref, value: Tensor) -> Tensor:
        if not (moves_data or ref.requires_grad):
            return value
        key = id(ref.storage), ref.place.offset, value.numel()
        if key not in directions:
            directions[key] = 0.2 + torch.rand(value.numel(), generator=generator, device="cpu")
        return value + size * directions[key].to(value).view(value.shape)

    return replay.exact(call.outputs[0], move)[index].item()
