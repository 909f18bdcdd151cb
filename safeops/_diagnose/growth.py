"""Notice that a run diverges, in constant memory."""

import math

from .kinds import Verdict

# Up to this many times its first size, or 1, a series counts as calm.
_CALM = 10
_DIVERGED = 1e3
# Growth this slow is the cause of an overflow, but not of a fault on an edge.
_SLOW = 1.2


class _Series:
    def __init__(self, step: int, size: float) -> None:
        self._calm_up_to = _CALM * max(size, 1.0)
        self.calm = self.latest = step, size
        self._rises = 0

    def add(self, step: int, size: float) -> None:
        if size <= self._calm_up_to:
            self.calm, self._rises = (step, size), 0
        elif size > self.latest[1]:
            self._rises += 1
        self.latest = step, size

    def factor_per_step(self) -> float | None:
        """How fast it has grown, if it has diverged. One jump is a spike, not growth."""
        (start, low), (end, high) = self.calm, self.latest
        if self._rises < 2 or high < _DIVERGED * self._calm_up_to / _CALM or end == start:
            return None
        return (high / max(low, 1e-12)) ** (1 / (end - start))


class Growth:
    def __init__(self) -> None:
        self._series: dict[str, _Series] = {}

    def add(self, name: str, step: int, value: float) -> None:
        if not math.isfinite(value):
            return
        if name in self._series:
            self._series[name].add(step, abs(value))
        else:
            self._series[name] = _Series(step, abs(value))

    def verdict(self, is_overflow: bool) -> Verdict | None:
        for name, series in self._series.items():
            factor = series.factor_per_step()
            if factor and (is_overflow or factor > _SLOW):
                (start, low), (end, high) = series.calm, series.latest
                return Verdict(
                    "divergence",
                    f"{name} grew from {low:.3g} in step {start} to {high:.3g} in step {end}, "
                    f"about {factor:.3g} times a step",
                )
        return None
