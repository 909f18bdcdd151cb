"""Follow one value back through the calls that made it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..rerun.replay import Replay, if_possible, output_number, rerun
from ..trace.lineage import Call, Ref
from ..values import magnitude, readable, signed_peak, unravel
from .kinds import Kind

REDUCTIONS = {"sum", "mean", "norm", "std", "var", "amax", "amin", "matmul", "cross_entropy"}
REDUCTIONS |= {"nll_loss", "bincount", "scatter_add", "index_add", "cdist", "cumsum"}
# Never 0 and never ±1, for a finite argument.
_VANISHING = {"exp", "exp2", "sigmoid", "softmax", "softplus", "erfc", "ndtr"}
_SATURATING = {"sigmoid", "tanh", "erf", "ndtr"}
# Where these give ±1 and float64 doesn't, the difference is real, not noise from their inputs.
_ABSORBING = {"exp", "cos", "cosh", "softmax", "clamp", "cast"}
_ZERO_FROM_ONE = {"sub", "add", "log", "acos"}
_MASK_SIZES = (-1e9, -1e10, -1e12, -1e20, -1e30)
_CALLS_FOLLOWED = 40
_TERMS_FOLLOWED = 3
_LINES_NAMED = 3


class Source(NamedTuple):
    """The call in which a 0 or a ±1 first appears."""

    call: Call
    value: float
    loss: Kind | None  # underflow or rounding, or None if the value is exact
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

    def _loss_in(self, source: Source, number: int, index: tuple[int, ...]) -> Kind | None:
        call, value, _, dtype = source
        tiny = torch.finfo(dtype).tiny
        if abs(value) < tiny and call.name in _VANISHING:
            argument = self._replay.value(call.inputs()[0])[index].item()
            is_masked = math.isinf(argument) or is_mask_value(argument, dtype)
            return None if is_masked else Kind.UNDERFLOW
        if abs(value) == 1 and call.name in _SATURATING:
            return Kind.ROUNDING
        exact = rerun(call, self._replay.value)[number][index].item()
        if abs(value) < tiny:
            return Kind.UNDERFLOW if 0 < abs(exact) < tiny and exact != value else None
        if abs(value) == 1 and call.name == "softmax" and exact == value:
            logits = self._replay.value(call.inputs()[0])
            return Kind.ROUNDING if logits.numel() > 1 and magnitude(logits) < 1e4 else None
        with_number = call.name in ("add", "sub") and len(call.inputs()) == 1
        is_absorbed = abs(value) == 1 and (call.name in _ABSORBING or with_number)
        return Kind.ROUNDING if is_absorbed and exact != value else None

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
            # One term of a sum may be masked out, and the next have underflowed.
            for _ in range(_TERMS_FOLLOWED if call.name in REDUCTIONS else 1):
                if (used := self._used(call, ref, candidates, number, index)) is None:
                    break
                found.append(earlier := self.find(ref, ref.place.position(used)))
                candidates[used] = False
                if earlier and earlier.loss:
                    break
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
    return one_for_each_line(ref.maker.ancestors() if ref and ref.maker else [])


def one_for_each_line(calls: Iterable[Call]) -> tuple[Call, ...]:
    by_line: dict[object, Call] = {}
    for call in calls:
        if call.site:
            by_line.setdefault(call.site.callsite[:2], call)
    return tuple(by_line.values())[:_LINES_NAMED]


def size_of_terms(ref: Ref, replay: Replay, depth: int = 3) -> float:
    """The largest of the numbers that were added up to give `ref`, whose rounding it inherits."""
    size = 0.0
    with if_possible():
        size = abs(signed_peak([replay.value(ref)]))
        if depth and ref.maker:
            is_sum = ref.maker.name in ("add", "sub", "sum", "mean", "addmm", "neg", "cast")
            terms = ref.maker.inputs() if is_sum else []
            size = max([size, *(size_of_terms(term, replay, depth - 1) for term in terms)])
    return size
