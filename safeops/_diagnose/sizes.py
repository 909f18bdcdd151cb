"""Measure many tensors without waiting for the device."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .torch_internals import norms
from .values import float_parts, readable


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """A float32 number that is not finite if any element isn't, or if their norm overflows."""
    groups: defaultdict[Any, list[Tensor]] = defaultdict(list)
    for part in map(readable, float_parts(tensors)):
        groups[part.device, part.dtype].append(part)
    totals = [
        torch.stack(norms(group, 2, dtype=torch.promote_types(dtype, torch.float32))).norm().float()
        for (_, dtype), group in groups.items()
    ]
    if len(totals) == 1:
        return totals[0]
    return together(totals).norm()


def together(numbers: list[Tensor]) -> Tensor:
    """One vector, on an accelerator if any of these 0-d tensors is on one."""
    devices = [number.device for number in numbers if not number.is_cpu]
    device = devices[0] if devices else torch.device("cpu")
    if not numbers:
        return torch.zeros(0, dtype=torch.float32, device=device)
    return torch.stack([number.to(device, non_blocking=bool(devices)) for number in numbers])
