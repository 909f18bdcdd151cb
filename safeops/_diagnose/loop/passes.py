"""The backward passes that lead up to one update."""

from collections import deque

from torch import Tensor

from ..values import float_parts
from .record import Entry
from .scaling import are_scaled
from .sizes import ORDINARY, together

_ENTRIES_KEPT = 4096


class Passes:
    def __init__(self) -> None:
        self.count = 0
        self.entries: deque[Entry] = deque(maxlen=_ENTRIES_KEPT)
        self.total_loss: Tensor | None = None
        self.are_scaled = False
        self.are_cleaned = False  # an update by hand has left out their bad gradients

    def add(self, entry: Entry | None, roots: list[Tensor], losses: list[Tensor]) -> None:
        self.count += 1
        self.are_scaled |= are_scaled(roots, losses)
        if entry and not (self.entries and self.entries[-1] is entry):
            self.entries.append(entry)
        for part in float_parts(losses):
            loss = part.sum(dtype=ORDINARY.get(part.dtype))  # a copy, with no dimension
            total = self.total_loss
            self.total_loss = loss if total is None else together([total, loss]).sum()
