"""The sizes of a run's steps, in constant memory."""

import math
from collections import defaultdict
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from ..values import float_parts, readable, signed_peak
from .sizes import total_norm

_STEPS_KEPT = 1024
_OPTIMIZERS_KEPT = 8


class Step(NamedTuple):
    """One update, as measured just before it. What is not known is NaN."""

    number: int
    loss: float  # with its sign; the mean, if there were several backward passes
    gradients: float = math.nan  # this and the following are 2-norms
    inputs: float = math.nan  # of the first floating-point data that the model was given
    weights: float = math.nan


class History:
    """Each optimizer's steps: the first, the last 512, and ever fewer of those in between."""

    def __init__(self) -> None:
        self.steps: defaultdict[int, list[Step]] = defaultdict(list)  # by optimizer, from 0
        self.optimizers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        self._first_ends: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()

    def begin(self, optimizer: Optimizer, number: int) -> None:
        """Note where each of the optimizer's parameters starts, without waiting for the device."""
        self.optimizers[number] = optimizer
        for part in float_parts(_parameters_of(optimizer)):
            self._first_ends[part.untyped_storage()] = torch.stack(readable(part).aminmax())

    def first_peak(self, storage: UntypedStorage) -> float | None:
        """None if this is no optimizer's parameter."""
        ends = self._first_ends.get(storage)
        return None if ends is None else signed_peak([ends])

    def weights_of(self, optimizer: Optimizer | None) -> float:
        """Their norm now."""
        parts = float_parts(_parameters_of(optimizer)) if optimizer else None
        return total_norm(parts).item() if parts else math.nan

    def add(self, step: Step, optimizer: int = 0) -> None:
        if optimizer < _OPTIMIZERS_KEPT:
            steps = self.steps[optimizer]
            steps.append(step)
            if len(steps) > _STEPS_KEPT:
                del steps[1 : _STEPS_KEPT // 2 : 2]


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
