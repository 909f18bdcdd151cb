"""Follow one value back through the calls that made it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .lineage import Call, Ref
from .replay import Replay, Unavailable, if_possible, output_number, rerun
from .values import magnitude, readable, unravel
from .widening import CASTS

# Never 0 and never ±1, for a finite argument.
_VANISHING = {"exp", "exp2", "sigmoid", "expit", "softmax", "softplus", "erfc", "ndtr"}
_SATURATING = {"sigmoid", "expit", "tanh", "erf", "ndtr"}
# Where these give ±1 and float64 doesn't, the difference is real, not noise from their inputs.
_ABSORBING = {"exp", "cos", "cosh", "softmax", "clamp", "clip", "clamp_min", "clamp_max", *CASTS}
_ZERO_FROM_ONE = {"sub", "rsub", "add", "log", "acos", "arccos"}
_MASK_SIZES = (-1e9, -1e10, -1e12, -1e20, -1e30)
_CALLS_FOLLOWED = 40
_LINES_NAMED = 3


class Source(NamedTuple):
    """The call in which a 0 or a ±1 first appears."""

    call: Call
    value: float
    loss: str | None  # "underflow" or "rounding", or None if the value is exact
    dtype: torch.dtype


def is_mask_value(value: float, dtype: torch.dtype) -> bool:
    """Whether this is one of the huge negative numbers that people write for -inf."""
    sizes = (*_MASK_SIZES, torch.finfo(dtype).min, torch.finfo(torch.float32).min)
    return any(math.isclose(value, size, rel_tol=1e-4) for size in sizes)


class SourceFinder:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._budget = _CALLS_FOLLOWED

    def find(self, ref: Ref, position: int) -> Source | None:
        """The source of the element at `position` in the storage; None for an input of the step."""
        call, dtype = ref.maker, ref.place.dtype
        self._budget -= 1
        if call is None or self._budget < 0:
            return None
        found = None
        with if_possible():
            number = output_number(ref)
            index = call.outputs[number].place.element_at(position)
            if index is None:  # the call wrote to other elements
                return self.find(call.args[0]._replace(place=ref.place), position)
            value = self._replay.value(call.outputs[number])[index].item()
            found = Source(call, value, None, dtype)
            if not dtype.is_floating_point:
                return found
            if loss := self._loss_in(found, number, index):
                return found._replace(loss=loss)
            earlier = self._earlier(found, number, index)
            lossy = [source for source in earlier if source and source.loss]
            # One factor that is truly 0 makes the product 0.
            if lossy and (call.name != "mul" or value != 0 or len(lossy) == len(earlier)):
                return lossy[0]
            zeros = (s for s in earlier if s and not s.loss and s.value == value == 0)
            return next(zeros, found)
        return found

    def _loss_in(self, source: Source, number: int, index: tuple[int, ...]) -> str | None:
        call, value, _, dtype = source
        tiny = torch.finfo(dtype).tiny
        if abs(value) < tiny and call.name in _VANISHING:
            argument = self._replay.value(call.inputs()[0])[index].item()
            is_masked = math.isinf(argument) or is_mask_value(argument, dtype)
            return None if is_masked else "underflow"
        if abs(value) == 1 and call.name in _SATURATING:
            return "rounding"
        exact = rerun(call, self._replay.value)[number][index].item()
        if abs(value) < tiny:
            return "underflow" if 0 < abs(exact) < tiny and exact != value else None
        if abs(value) == 1 and call.name == "softmax" and exact == value:
            logits = self._replay.value(call.inputs()[0])
            return "rounding" if logits.numel() > 1 and magnitude(logits) < 1e4 else None
        with_number = call.name in ("add", "sub") and len(call.inputs()) == 1
        is_absorbed = abs(value) == 1 and (call.name in _ABSORBING or with_number)
        return "rounding" if is_absorbed and exact != value else None

    def _earlier(self, source: Source, number: int, index: tuple[int, ...]) -> list[Source | None]:
        """For each argument, the source of a 0 or ±1 in it that the element was computed from."""
        call = source.call
        found: list[Source | None] = []
        follows_ones = abs(source.value) == 1 or call.name in _ZERO_FROM_ONE
        for ref in call.inputs():
            values = readable(self._replay.value(ref))
            if not values.is_floating_point():
                if call.name == "mul" and not values.expand(call.outputs[0].place.shape)[index]:
                    found.append(None)
                continue
            candidates = values.abs() < torch.finfo(ref.place.dtype).tiny
            if follows_ones:
                candidates |= values.abs() == 1
            if (used := self._used(call, ref, candidates, number, index)) is not None:
                found.append(self.find(ref, ref.place.position(used)))
        return found

    def _used(
        self, call: Call, ref: Ref, candidates: Tensor, number: int, index: tuple[int, ...]
    ) -> tuple[int, ...] | None:
        """One of the candidates that the element depends on: a NaN in its place would show."""

        def shows(indices: Tensor) -> bool:
            poisoned = self._replay.value(ref).double().flatten().index_fill(0, indices, math.nan)
            poisoned = poisoned.view(ref.place.shape)
            results = rerun(call, lambda r: poisoned if r is ref else self._replay.value(r))
            return bool(results[number][index].isnan())

        indices = candidates.flatten().nonzero().flatten()
        if not len(indices) or not shows(indices):
            return None
        while len(indices) > 1:
            first, second = indices.tensor_split(2)
            indices = first if shows(first) else second
        return unravel(int(indices), ref.place.shape)


def lines_before(ref: Ref | None) -> tuple[Call, ...]:
    """The call that made a tensor, then one for each of the nearest other lines that led to it."""
    by_line: dict[object, Call] = {}
    for call in ref.maker.ancestors() if ref and ref.maker else []:
        if call.site:
            by_line.setdefault(call.site.callsite[:2], call)
    return tuple(by_line.values())[:_LINES_NAMED]


def where_it_grew(call: Call, replay: Replay) -> Call:
    """The earliest nearby call whose result is huge, on the way to an overflow in `call`."""
    for _ in range(_CALLS_FOLLOWED):
        try:
            floats = [ref for ref in call.inputs() if _has_floats(ref)]
            size, ref = max(((_size(replay, r), r) for r in floats), key=lambda pair: pair[0])
        except (Unavailable, RuntimeError, ValueError):
            break
        if ref.maker is None or size < max(torch.finfo(ref.place.dtype).max ** 0.25, 200):
            break
        call = ref.maker
    return call


def size_of_terms(ref: Ref, replay: Replay, depth: int = 3) -> float:
    """The largest of the numbers that were added up to give `ref`, whose rounding it inherits."""
    size = 0.0
    with if_possible():
        size = _size(replay, ref)
        if depth and ref.maker:
            is_sum = ref.maker.name in ("add", "sub", "rsub", "sum", "mean", "addmm", "neg", *CASTS)
            terms = filter(_has_floats, ref.maker.inputs() if is_sum else [])
            size = max([size, *(size_of_terms(term, replay, depth - 1) for term in terms)])
    return size


def _has_floats(ref: Ref) -> bool:
    return ref.place.dtype.is_floating_point and ref.place.shape.numel() > 0


def _size(replay: Replay, ref: Ref) -> float:
    return magnitude(readable(replay.value(ref)).nan_to_num(0.0, 0.0, 0.0))
