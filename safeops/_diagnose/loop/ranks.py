"""Let all ranks stop or skip at the same update, and replay it without a hang."""

import contextlib
import time
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..rerun.replay import Unavailable
from ..torch_internals import DispatchMode, collective_device, default_store, schema_of, unobserved
from .sizes import SUSPECT, read, together

T = TypeVar("T")

_ROLL_CALL_SECONDS = 20


class Ranks:
    """The processes that train together, if all of them are under `detect`."""

    def __init__(self) -> None:
        self._group: object = None
        self._are_all_here = False
        self._device = torch.device("cpu")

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

    def read(self, numbers: list[Tensor], checked: int) -> tuple[list[float], bool]:
        """These numbers, and whether any rank has a suspect one among its first `checked`."""
        if not self.are_together():
            values = read(numbers)
            return values, not all(abs(value) < SUSPECT for value in values[:checked])
        vector = together(numbers)
        self._device = collective_device(vector.device)
        vector = vector.to(self._device)
        alarm = (vector[:checked].abs() < SUSPECT).all().logical_not().float().reshape(1)
        dist.all_reduce(alarm)  # a sum, since NCCL's maximum drops NaN
        *values, alarms = torch.cat([vector, alarm]).tolist()
        return values, alarms > 0

    def gather(self, value: T) -> list[T]:
        """Each rank's value; only this one's if they are not together."""
        if not self.are_together():
            return [value]
        values: list = [None] * dist.get_world_size()
        # Objects travel through the current device, which the program may never have set.
        is_cpu = self._device.type == "cpu"
        backend = torch.get_device_module(self._device)
        with contextlib.nullcontext() if is_cpu else backend.device(self._device), unobserved():
            dist.all_gather_object(values, value)
        return values


class Lockstep(DispatchMode):
    """Lets a replay start a collective only when every rank has come to the same one.

    Without `ranks` this rank replays alone, and may start none.
    """

    def __init__(self, ranks: Ranks | None) -> None:
        super().__init__()
        self.has_communicated = False
        self._ranks = ranks

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a DTensor's collectives come back here
        if (schema := schema_of(func)).is_collective:
            self.has_communicated = True
            if not self._agree_on(schema.name):
                raise Unavailable("it needs other ranks, which can't replay it too")
        return func(*args, **(kwargs or {}))

    def leave(self) -> None:
        """Tell the ranks that are waiting at a collective that this one won't come."""
        self._agree_on("the end")
        self._ranks = None

    def _agree_on(self, collective: str) -> bool:
        if self._ranks and len(set(self._ranks.gather(collective))) > 1:
            self._ranks = None  # as on all the others, so that none asks again
        return self._ranks is not None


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
