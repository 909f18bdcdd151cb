"""Tell whether something grew without bound, and what drove it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import SGD, Optimizer

from ..loop.history import History, Step
from ..trace.evidence import number
from ..trace.lineage import Call, Lineage, Ref
from ..trace.sites import Site
from .kinds import Kind, Verdict
from .source_code import operand_name
from .sources import lines_before, one_for_each_line
from .trail import Loop, loop_of_gradients, loop_of_values, peak_of, ratios, trail_to

# Growth by this factor a step can cause any fault. Slower growth only leaves a dtype's range.
_FAST = 1.2
_RECURRENT = ("rnn_relu", "rnn_tanh", "lstm", "gru")


class Rise(NamedTuple):
    """Of one size, from the last step in which it was near its first value."""

    start: int
    low: float
    end: int
    high: float
    factor: float  # over its first value, or 1 if that is more
    is_gradual: bool

    def is_fast(self) -> bool:
        return abs(self.high) > max(abs(self.low), 1) * _FAST ** min(self.end - self.start, 999)

    def __str__(self) -> str:
        text = f"from {self.low:.3g} in step {self.start} to {self.high:.3g} in step {self.end}"
        if self.end - self.start < 3 or not self.low:
            return text
        factor = abs(self.high / self.low) ** (1 / (self.end - self.start))
        return f"{text}, about {factor:.3g} times a step"


def _rise(points: list[tuple[int, float]], calm_factor: float = 10) -> Rise:
    points = [point for point in points if math.isfinite(point[1])] or [(0, 0.0)]
    first = max(abs(points[0][1]), 1)
    calm = max(i for i, (_, size) in enumerate(points) if abs(size) <= calm_factor * first)
    sizes = [max(abs(size), first) for _, size in points[calm:]]
    is_gradual = sum(ratio > 1 for ratio in ratios(sizes)) >= 2
    return Rise(*points[calm], *points[-1], abs(points[-1][1]) / first, is_gradual)


class Growth:
    """Weighs the history of a run and, if the step that failed was traced, its largest values.

    Args:
        is_out_of_range: Whether the fault is an overflow or an underflow, and not on an edge.
        call: The last one on the way to the fault.
    """

    def __init__(
        self,
        history: History,
        is_out_of_range: bool,
        lineage: Lineage | None = None,
        call: Call | None = None,
        name_of: Callable[[Tensor], str | None] = lambda _: None,
    ) -> None:
        self._history, self._is_out_of_range = history, is_out_of_range
        self._lineage = lineage or Lineage()
        self._trail = trail_to(call, self._lineage)
        calls, ref = self._trail.calls, self._trail.root
        self._root = ref and self._lineage.stored(ref)
        self._name = ""
        if ref and self._root is not None:
            self._name = name_of(self._root) or operand_name(ref, calls[:1]) or "an input"
        storage = self._trail.root and self._trail.root.storage()
        self._first_peak = None if storage is None else history.first_peak(storage)

    def over_steps(self) -> Verdict | None:
        for index, steps in self._history.steps.items():
            if verdict := self._of_optimizer(steps, self._history.optimizers.get(index)):
                return verdict
        return None

    def _of_optimizer(self, steps: list[Step], optimizer: Optimizer | None) -> Verdict | None:
        now = steps[-1].number + 1, self._history.weights_of(optimizer)
        norms = [*((step.number, step.weights) for step in steps), now]
        weights = _rise(norms, calm_factor=2)
        loss, gradients, inputs = (
            _rise([(step.number, getattr(step, name)) for step in steps])
            for name in ("loss", "gradients", "inputs")
        )
        grown = [
            f"{name} grew {rise}"
            for name, rise in (("the loss", loss), ("the gradients' norm", gradients))
            if self._has_diverged(rise, 1e3)
        ][:1]
        if self._is_out_of_range and (fall := _fall_of_the_loss(steps)):
            return _unbounded_loss(fall, self._lineage)
        inputs_lead = inputs.start <= weights.start or weights.factor < 10
        if self._has_diverged(inputs, 100) and inputs_lead:
            return self._growing_input(f"the norm of the model's input grew {inputs}", grown)
        is_carried = self._name and self._first_peak is None and abs(self._trail.root_peak) >= 1e3
        if grown and is_carried and weights.factor < 10 and optimizer:
            reached = f"{self._name} has reached {number(self._trail.root_peak)}"
            return self._growing_input(reached, grown)
        if self._is_one_exponent(now[1]) and len(steps) >= 8 and (lone := self.of_a_parameter()):
            return lone
        moved = [f"the weights' norm grew {weights}"] if weights.factor >= 3 else []
        if (weights.factor >= 8 and weights.is_fast()) or (grown and (moved or not optimizer)):
            reason = ", and ".join(moved + grown)
            if (
                isinstance(optimizer, SGD)
                and weights.factor > 100
                and _takes_short_steps(optimizer, steps)
            ):
                return Verdict(Kind.SELF_FEEDING, f"{reason}, though no update overshoots")
            first_move = norms[1][1] / max(norms[0][1], 1)
            return _spike(steps, weights, reason) or _learning_rate(optimizer, first_move, reason)
        return None

    def _has_diverged(self, rise: Rise, factor: float) -> bool:
        is_fast_enough = self._is_out_of_range or rise.is_fast()
        return rise.factor >= factor and rise.is_gradual and is_fast_enough

    def _growing_input(self, reason: str, grown: list[str]) -> Verdict:
        name = self._name if self._first_peak is None and self._name else "that input"
        storage, peak = self._trail.root and self._trail.root.storage(), abs(self._trail.root_peak)
        made = one_for_each_line(
            call
            for call in self._lineage.calls
            if abs(call.peak) > peak and any(ref.storage() is storage for ref in call.inputs())
        )[:1]
        reason = ", and ".join([reason, *grown]) + "; this step makes it larger at" * len(made)
        return Verdict(Kind.GROWING_INPUT, reason, made, {"name": name})

    def _is_one_exponent(self, weights: float = 0.0) -> bool:
        """Whether the trail starts with `exp` of a tensor that makes up most of `weights`."""
        is_exponent = any(call.name == "exp" for call in self._trail.calls[:1])
        return is_exponent and self._root is not None and self._root.norm().item() >= 0.9 * weights

    def of_a_parameter(self) -> Verdict | None:
        """For a learned scale or the like, which adds too little to the weights' norm to show."""
        root, peak, first = self._root, self._trail.root_peak, self._first_peak
        if root is None or first is None or not self._is_out_of_range:
            return None
        if abs(peak) < 4 * max(abs(first), 1) or (root.dim() > 1 and not self._is_one_exponent()):
            return None
        reason = f"{self._name} grew from {number(first)} to {number(peak)}; it is used at"
        facts = {"name": self._name}
        return Verdict(Kind.UNBOUNDED_PARAMETER, reason, tuple(self._trail.calls[:1]), facts)

    def in_a_loop(self, site: Site) -> Verdict | None:
        what, loop = "a state", loop_of_values(self._trail, self._lineage)
        if not loop and site.phase == "backward" and self._is_out_of_range:
            what, loop = "the gradient", loop_of_gradients(site.call)
        facts: dict[str, Any] = {"is_gradient": what == "the gradient"}
        if not loop:
            if site.op in _RECURRENT and self._is_out_of_range and abs(self._trail.root_peak) < 1e3:
                facts = {"is_gradient": site.phase == "backward"}
                return Verdict(
                    Kind.GROWING_LOOP, f"it grew along the steps of {site.op}", (), facts
                )
            return None
        reason = (
            f"{what} grew from {number(loop.first)} to {number(loop.last)} in {loop.passes} passes "
            "through a loop within this step, at"
        )
        update, factor = ({}, None) if facts["is_gradient"] else _update_in(loop, self._lineage)
        lines = one_for_each_line([*loop.calls[::-1], *lines_before(factor)])
        return Verdict(Kind.GROWING_LOOP, reason, lines, facts | update)


def _update_in(loop: Loop, lineage: Lineage) -> tuple[dict[str, str], Ref | None]:
    """Whether a pass multiplies the state by a tensor, or adds a multiple of its derivative."""
    calls = [] if loop.accelerates else loop.calls
    for call in calls:
        for factor in call.inputs()[-2:] if call.name in ("mul", "addcmul") else []:
            if 1 < abs(size := peak_of(factor, lineage)) < 100:
                name = operand_name(factor, [call]) or "a factor"
                return {"update": "product", "factor": name, "size": number(size)}, factor
    for call in calls:
        makers = [ref.maker for ref in call.inputs() if ref.maker and call.name in ("add", "sub")]
        if any(maker.line() == call.line() for maker in makers):
            for size in (x for maker in makers if maker.name == "mul" for x in maker.operands):
                if isinstance(size, float) and 0 < abs(size) <= 1:
                    return {"update": "step", "factor": f"the step size of {size:g}"}, None
    operands = (ref for call in loop.calls for ref in call.inputs())
    return {"update": "learned" if any(map(_is_weight, operands)) else ""}, None


def _is_weight(ref: Ref) -> bool:
    inputs = ref.maker.inputs() if ref.maker else []
    return ref.requires_grad and not any(earlier.requires_grad for earlier in inputs)


def _fall_of_the_loss(steps: list[Step]) -> str | None:
    """If the loss has kept falling far below 0, as one that converges doesn't."""
    points = [(step.number, step.loss) for step in steps if math.isfinite(step.loss)]
    if not points:
        return None
    (start, first), (end, lowest) = points[0], min(points, key=lambda point: point[1])
    halfway = min(loss for step, loss in points if step <= (start + end) / 2)
    far_below = [loss for step, loss in points if step <= end and loss < min(first, 0) - 1]
    is_recent = end - start >= (points[-1][0] - start) / 2
    depth = -lowest / max(abs(first), 1)
    is_no_accident = len(far_below) >= 4 or depth > 100
    keeps_falling = is_no_accident and halfway - lowest >= 0.25 * (first - lowest)
    if depth > 8 and keeps_falling and is_recent:
        return f"the loss fell from {first:.3g} in step {start} to {lowest:.3g} in step {end}"
    return None


def _unbounded_loss(fall: str, lineage: Lineage) -> Verdict:
    terms = [call for call in lineage.calls if call.needs_grad()]
    terms = [call for call in terms if call.peak < 0 and call.outputs[0].place.shape.numel() == 1]
    lowest = tuple(sorted(terms, key=lambda call: call.peak)[:1])
    return Verdict(Kind.UNBOUNDED_LOSS, fall + "; its lowest term is at" * len(lowest), lowest)


def _spike(steps: list[Step], weights: Rise, reason: str) -> Verdict | None:
    """If one gradient after many calm ones set the weights off."""
    before = [step for step in steps if step.number <= weights.start and step.gradients >= 0]
    for position in range(max(len(before) - 3, 4), len(before)):
        calm, step = sorted(step.gradients for step in before[:position]), before[position]
        if step.gradients >= 50 * calm[-1] > 0:
            usual = calm[len(calm) // 2]
            jump = f"the gradients' norm jumped from {usual:.3g} to {step.gradients:.3g}"
            if step.inputs >= 10 * before[position - 1].inputs:
                jump += (
                    f", on an input {step.inputs / before[position - 1].inputs:.3g} times as large,"
                )
            reason = f"{jump} in step {step.number}. Then {reason}"
            return Verdict(Kind.GRADIENT_SPIKE, reason, facts={"usual": usual})
    return None


def _takes_short_steps(optimizer: SGD, steps: list[Step]) -> bool:
    """Whether the last ones were shorter than the weights, which rules out swinging past 0."""
    rate = max(float(group["lr"]) for group in optimizer.param_groups)
    last = steps[-8:]
    is_steady = len(last) == 8 and all(ratio > 1 for ratio in ratios(s.weights or 1 for s in last))
    return is_steady and all(rate * step.gradients < step.weights for step in last)


def _learning_rate(optimizer: Optimizer | None, first_move: float, reason: str) -> Verdict:
    rates = [float(group.get("lr", 0)) for group in optimizer.param_groups] if optimizer else []
    rate = ""
    if max(rates, default=0) > 0:
        # A first update should move the weights by about 1%.
        lower = max(rates) / (100 * first_move if 2 < first_move < 1e6 else 10)
        rate = f" of {type(optimizer).__name__} from {max(rates):g}; try {float(f'{lower:.0e}'):g}"
    return Verdict(Kind.LEARNING_RATE, reason, facts={"rate": rate})
