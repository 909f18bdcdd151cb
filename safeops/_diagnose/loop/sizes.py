"""Measure many tensors without waiting for the device, and find the bad ones afterwards."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from ..torch_internals import joined, norms
from ..values import bad_elements, float_parts, has_bad_elements, readable, summed

# Each with the dtype that its squares are summed in.
ORDINARY = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float32)
ORDINARY[torch.float64] = torch.float64
SUSPECT = 1e19  # a size above this has a square that float32 may not hold
_LARGEST_JOINED = 2**16  # up to here, one copy is faster than a norm for each tensor


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """A number that is not finite if any element isn't, or if their norm overflows."""
    groups: defaultdict[Any, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        is_dense = type(tensor) in (Tensor, Parameter) and tensor.layout is torch.strided
        if is_dense and (dtype := tensor.dtype) in ORDINARY and tensor.data_ptr():
            groups[tensor.device, dtype].append(tensor)  # most are, and this is three times as fast
        else:
            for part in map(readable, float_parts([tensor])):
                groups[part.device, part.dtype].append(part)
    totals = [_norm_of(group) for group in groups.values()]
    return totals[0] if len(totals) == 1 else torch.linalg.vector_norm(together(totals))


def _norm_of(group: list[Tensor]) -> Tensor:
    dtype = ORDINARY[group[0].dtype]
    if sum(map(Tensor.numel, group)) <= _LARGEST_JOINED:
        return torch.linalg.vector_norm(joined(group), dtype=dtype)
    return torch.linalg.vector_norm(torch.stack(norms(group, 2, dtype=dtype)))


def together(numbers: list[Tensor]) -> Tensor:
    """One vector, on an accelerator if any of these 0-d tensors is on one."""
    devices = [number.device for number in numbers if not number.is_cpu]
    if devices:
        numbers = [number.to(devices[0], non_blocking=True) for number in numbers]
    return torch.stack(numbers) if numbers else torch.zeros(0, dtype=torch.float32, device="cpu")


def read(numbers: list[Tensor]) -> list[float]:
    """In one wait for the device."""
    return [numbers[0].item()] if len(numbers) == 1 else together(numbers).tolist()


class Excused:
    """The elements that are no fault though they aren't finite, such as a CRF's -inf."""

    def __init__(self) -> None:
        self._masks: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def norm(self, tensors: list[Tensor]) -> Tensor:
        """`total_norm` of the other elements."""
        if self._masks:
            tensors = [part for tensor in tensors for part in self._rest(tensor)]
        return total_norm(tensors)

    def spoiled(self, tensors: list[Tensor]) -> list[Tensor]:
        return [t for t in tensors if any(map(has_bad_elements, self._rest(t)))]

    def excuse(self, tensors: list[Tensor]) -> None:
        """Excuse what is not finite in these now, and nothing else."""
        bad = [t for t in tensors if any(map(has_bad_elements, float_parts([t])))]
        self._masks = {id(t): (t, [bad_elements(part) for part in float_parts([t])]) for t in bad}

    def _rest(self, tensor: Tensor) -> list[Tensor]:
        parts, (_, masks) = float_parts([tensor]), self._masks.get(id(tensor), (None, []))
        if [(p.shape, p.device) for p in parts] != [(m.shape, m.device) for m in masks]:
            return parts
        # An element that has become finite, as an observer's bound does, loses its excuse.
        pairs = zip(parts, masks, strict=True)
        return [readable(p).masked_fill(mask.logical_and_(bad_elements(p)), 0) for p, mask in pairs]


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [summed(gradient) for p in parameters if (gradient := p.grad) is not None]


def state_of(optimizer: Optimizer) -> list[Tensor]:
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    return [v for s in states for name, v in s.items() if isinstance(v, Tensor) and name != "step"]


def square_limit(gradients: list[Tensor]) -> float | None:
    """The size from which a square overflows, if one of these gradients is that large."""
    limits = ((math.sqrt(torch.finfo(g.dtype).max), g) for g in float_parts(gradients))
    return min((limit for limit, g in limits if has_bad_elements(g, limit)), default=None)
