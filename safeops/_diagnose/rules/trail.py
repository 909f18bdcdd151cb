"""Follow the largest values back from a fault, to see where they became large."""

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..trace.lineage import Call, Lineage, Ref
from ..values import signed_peak

_PASSES_OF_A_LOOP = 4


class Trail(NamedTuple):
    calls: list[Call]  # in the order in which they ran, up to the one at fault
    root: Ref | None  # the input of the step that they start from
    root_peak: float

    def first_huge(self, size: float) -> Call | None:
        """The call from which on every result is at least this large."""
        first = None
        for call in reversed(self.calls[:-1]):
            if abs(call.peak) < size or not call.inputs():
                break
            first = call
        return first


class Loop(NamedTuple):
    calls: list[Call]  # one pass, from the last but one result of its line to the last
    first: float
    last: float
    passes: int
    accelerates: bool  # as a state that feeds its own growth does, unlike a linear iteration


def trail_to(call: Call | None, lineage: Lineage) -> Trail:
    calls: list[Call] = []
    root, peak = None, 0.0
    while call:
        calls.append(call)
        peaks = [(peak_of(ref, lineage), ref) for ref in call.inputs()]
        peak, root = max(peaks, key=lambda pair: abs(pair[0]), default=(0.0, None))
        call = root and root.maker
    return Trail(calls[::-1], root, peak)


def peak_of(ref: Ref, lineage: Lineage) -> float:
    if ref.maker:
        return ref.maker.peak
    values = lineage.stored(ref)
    return 0.0 if values is None else signed_peak([values])


def loop_of_values(trail: Trail, lineage: Lineage) -> Loop | None:
    """Along the trail or, since that ends at a gradient, among all calls of its lines."""
    lines = {call.line() for call in trail.calls}
    on_its_lines = [call for call in lineage.calls if call.line() in lines]
    peak = operator.attrgetter("peak")
    return _loop(trail.calls, peak) or _loop(on_its_lines, peak)


def loop_of_gradients(call: Call | None) -> Loop | None:
    """Along the calls whose gradients reach `call`."""
    calls = []
    while call:
        calls.append(call)
        call = max(call.readers, key=lambda reader: reader.gradient_peak, default=None)
    return _loop(calls[::-1], lambda call: call.gradient_peak)


def _loop(calls: list[Call], peak: Callable[[Call], float]) -> Loop | None:
    """The line that runs again and again, with ever larger results."""
    by_line: defaultdict[object, list[int]] = defaultdict(list)
    for position, call in enumerate(calls):
        if peak(call):
            by_line[call.line()].append(position)
    # The busiest line comes first, and on it an operator that is used only once in each pass.
    counts = Counter(call.site and call.site.callsite for call in calls)

    def order(positions: list[int]) -> tuple[int, int]:
        site = calls[positions[0]].site
        return -counts[site and site.callsite], len(positions)

    for positions in sorted(by_line.values(), key=order):
        peaks = [peak(calls[position]) for position in positions]
        end = max(range(len(peaks)), key=lambda i: abs(peaks[i]))
        if _grows(sizes := [abs(size) for size in peaks[: end + 1]]):
            one_pass = calls[positions[end - 1] + 1 : positions[end] + 1]
            *_, third, _, last = ratios(sizes)
            return Loop(one_pass, peaks[0], peaks[end], end + 1, last > max(third**3, 100))
    return None


def _grows(sizes: list[float]) -> bool:
    """Whether they multiply, unlike a running sum, and in more than one jump."""
    if len(sizes) < _PASSES_OF_A_LOOP or sizes[-1] < max(1e3, 100 * sizes[0]):
        return False
    jump = max(map(math.log, ratios(sizes)))
    is_gradual = jump < 0.8 * math.log(sizes[-1] / min(sizes))
    return is_gradual and sizes[-1] > 5 * sizes[(len(sizes) - 1) // 2]


def ratios(sizes: Iterable[float]) -> list[float]:
    return [after / before for before, after in itertools.pairwise(sizes)]
