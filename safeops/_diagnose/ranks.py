"""Let all ranks stop at the same update, with the same report."""

import time
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .torch_internals import collective_device, default_store

T = TypeVar("T")

_ROLL_CALL_SECONDS = 20


class Ranks:
    """The processes that train together, if all of them are under `detect`."""

    def __init__(self) -> None:
        self._group: object = None
        self._are_all_here = False

    @staticmethod
    def exist() -> bool:
        return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    def are_together(self) -> bool:
        """Whether collectives are safe. A launcher may start the other ranks without `detect`."""
        if not self.exist():
            return False
        if self._group is not dist.group.WORLD:
            self._group, self._are_all_here = dist.group.WORLD, _roll_call()
        return self._are_all_here

    def read(self, numbers: Tensor, is_alarmed: bool) -> tuple[list[float], bool]:
        """This rank's numbers, and whether any rank has a bad one or is alarmed, in one wait."""
        numbers = numbers.to(collective_device())
        alarm = (numbers.isfinite().all().logical_not() | is_alarmed).to(numbers.dtype).reshape(1)
        dist.all_reduce(alarm)  # a sum, since NCCL's maximum drops NaN
        *values, alarms = torch.cat([numbers, alarm]).tolist()
        return values, alarms > 0

    def gather(self, value: T) -> list[T]:
        values: list = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values


def _roll_call() -> bool:
    store = default_store()
    key = f"safeops/{store.add(f'safeops/blocks of {dist.get_rank()}', 1)}"
    store.add(f"{key}/present", 1)
    deadline = time.monotonic() + _ROLL_CALL_SECONDS
    while not (all_here := store.add(f"{key}/present", 0) == dist.get_world_size()):
        if time.monotonic() > deadline:
            break
        time.sleep(0.01)
    # The first answer is everyone's, so a rank that comes late doesn't wait for the others alone.
    return store.compare_set(f"{key}/answer", "", str(all_here)) == b"True"
