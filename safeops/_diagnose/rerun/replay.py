"""Read the tensors that led to a fault, or compute them again in float64."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..trace.lineage import Call, Lineage, Ref, map_refs
from ..values import tensors_in
from .widening import call_widely, widen

# Replays hold dozens of float64 tensors at once, next to a model that may fill the device.
_LARGEST_REPLAYED = 2**22


class Unavailable(Exception):
    """The values that an analysis needs are gone."""


@contextlib.contextmanager
def if_possible() -> Iterator[None]:
    """For a finding that a report can do without. A rerun on other values can raise anything."""
    with contextlib.suppress(Unavailable, RuntimeError, ValueError, TypeError, IndexError):
        yield


def rerun(call: Call, value_of: Callable[[Ref], Tensor]) -> list[Tensor]:
    """The results of `call` in float64, on copies of what `value_of` gives for its arguments."""
    if not call.can_rerun:
        raise Unavailable

    def copy(ref: Ref) -> Tensor:
        return widen(value_of(ref)).clone()

    args, kwargs = map_refs(copy, (call.args, call.kwargs))
    result = call_widely(call.func, args, kwargs, torch.float64)
    return tensors_in([args[0] if call.spelling == "__setitem__" else result])


def output_number(ref: Ref) -> int:
    """Which of its maker's results `ref` is a view of."""
    for number, output in enumerate(ref.maker.outputs if ref.maker else []):
        if output.storage is ref.storage and output.place.dtype == ref.place.dtype:
            return number
    raise Unavailable


def seen_through(ref: Ref, results: list[Tensor]) -> Tensor:
    """The view that `ref` is of its maker's result, taken of another result in its place."""
    number = output_number(ref)
    assert ref.maker
    made, wanted, result = ref.maker.outputs[number].place, ref.place, results[number]
    if made == wanted:
        return result
    size = made.shape.numel()
    last = tuple(length - 1 for length in wanted.shape)
    if made.offset or made.element_at(size - 1) is None or wanted.position(last) >= size:
        raise Unavailable  # the maker wrote only a part of the storage
    order = sorted(range(result.dim()), key=lambda axis: -made.stride[axis])
    flat = result.permute(order).flatten().clone()
    return flat.as_strided(wanted.shape, wanted.stride, wanted.offset)


class Replay:
    """Gives the values of the calls near `call`."""

    def __init__(self, lineage: Lineage, call: Call | None) -> None:
        self._lineage = lineage
        self._nearby = set(call.ancestors()) if call else set()
        self._recomputed: dict[Call, list[Tensor]] = {}

    def value(self, ref: Ref) -> Tensor:
        """What the tensor held when the call saw it."""
        if (stored := self._lineage.stored(ref)) is not None:
            return stored
        if ref.maker is None or not self._can_replay(ref.maker):
            raise Unavailable
        if ref.maker not in self._recomputed:
            self._recomputed[ref.maker] = rerun(ref.maker, self.value)
        return seen_through(ref, self._recomputed[ref.maker]).to(ref.place.dtype)

    def exact(self, ref: Ref, move: Callable[[Ref, Tensor], Tensor] | None = None) -> Tensor:
        """What it would hold had the nearby calls run in float64, on inputs moved by `move`."""
        results: dict[Call, list[Tensor]] = {}

        def value_of(ref: Ref) -> Tensor:
            maker = ref.maker
            if maker and self._can_replay(maker):
                with if_possible():
                    if maker not in results:
                        results[maker] = rerun(maker, value_of)
                    return seen_through(ref, results[maker])
            value = widen(self.value(ref))
            return move(ref, value) if move and value.is_floating_point() else value

        return value_of(ref)

    def _can_replay(self, call: Call) -> bool:
        refs = call.inputs()
        return (
            call in self._nearby
            and call.can_rerun
            and bool(refs)
            and all(ref.place.shape.numel() <= _LARGEST_REPLAYED for ref in refs + call.outputs)
        )
