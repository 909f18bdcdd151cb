"""Decide why a NaN or inf was made."""

import math
from typing import Any

import torch

from ..rerun.limits import limit_of_element
from ..rerun.replay import Replay, if_possible
from ..torch_internals import leaves_memory_unfilled
from ..trace.evidence import dtype_name, number
from ..trace.ledger import Origin
from ..trace.lineage import Call, Lineage, Ref
from ..trace.spelling import as_written
from ..values import first_index, readable
from .domains import Reading
from .holes import is_layer, judge_hole, multiplication_by_zero, use_of
from .kinds import Kind, Verdict
from .matrices import FACTORISATIONS, judge_matrix
from .sources import REDUCTIONS, Source, SourceFinder, is_mask_value, lines_before, size_of_terms
from .trail import trail_to

_SELECTIONS = {"where", "masked_fill", "masked_select", "getitem", "setitem", "index_select"}
_SELECTIONS |= {"gather", "triu", "tril", "fill_diagonal"}
_REPAIRS = {"nan_to_num", "isnan"}
_SKIP_NAN = {"nan_to_num", "nanmean", "nansum", "nanmedian"}
_QUOTIENTS = {"div", "reciprocal", "rsqrt"}
_EXPONENTIALS = {"exp", "exp2", "expm1", "cosh", "sinh", "i0"}
_HOLDERS = {"parameter": Kind.PARAMETER, "buffer": Kind.BUFFER, "gradient": Kind.GRADIENT}
_NEXT_CALLS = 7  # how soon after a fault its result must be discarded to count as unused


def judge(origin: Origin, lineage: Lineage, loss_is_finite: bool) -> list[Verdict]:
    """What is true of a fault, the most telling first."""
    site = origin.site
    if any("clip_grad" in function for function in site.inside):
        return [Verdict(Kind.CLIPPING, "clipping spreads one bad gradient to all the others")]
    if origin.is_deliberate:
        return [Verdict(Kind.CONSTANT, "an infinite constant is left in the result")]
    if origin.is_unseen:
        return [
            Verdict(Kind.UNSEEN_KERNEL, "its inputs are finite, and torch can't see its kernel")
        ]
    if site.phase == "input" and math.isfinite(origin.value):
        return [Verdict(Kind.HUGE_INPUT, "the input is too large to square")]
    if site.phase == "input" and origin.holder in _HOLDERS:
        return [Verdict(_HOLDERS[origin.holder], "the value was there before this line")]
    is_written = (origin.is_written_nan or site.phase == "input") and _is_given_nan(site.call)
    if site.phase == "input" or (is_written and origin.first_use):
        if (verdict := _judge_data(origin, lineage, loss_is_finite)).kind is Kind.LATE_MASK:
            return [verdict]
        if site.phase == "input":
            return [verdict]
    if leaves_memory_unfilled(site.kernel):
        return [Verdict(Kind.UNINITIALISED, "this memory is read before it is written")]
    if is_written:
        return [Verdict(Kind.WRITTEN_NAN, "this line is given NaN as a Python number")]
    return _Examination(origin, lineage, loss_is_finite).verdicts()


def _is_given_nan(call: Call | None) -> bool:
    """Whether the user wrote the NaN, and not a function of torch's for a result that it lacks."""
    arguments = (*call.args, *call.kwargs.values()) if call else (math.nan,)
    return any(isinstance(value, float) and math.isnan(value) for value in arguments)


def _judge_data(origin: Origin, lineage: Lineage, loss_is_finite: bool) -> Verdict:
    call = origin.first_use and origin.first_use.call
    operand, mask = None, None
    if call:
        replay, later = Replay(lineage, call), call.descendants()[1:]
        for ref in call.inputs():
            with if_possible():
                operand = operand if readable(replay.value(ref)).isfinite().all() else ref
        selections = (other for other in later if other.name in _SELECTIONS | _SKIP_NAN)
        mask = multiplication_by_zero(call, [call, *later], replay)
        mask = next(selections, mask) if loss_is_finite else mask
    if mask:
        return Verdict(Kind.LATE_MASK, "it is masked only afterwards, at", (mask,), {}, operand)
    reason = "the value was there before this line"
    return Verdict(Kind.TENSOR, reason, (), {"use": use_of(call)}, operand)


def judge_operand(
    origin: Origin, lineage: Lineage, operand: Ref | None, reading: Reading
) -> list[Verdict]:
    """The same, for a finite value that torch refused."""
    examination = _Examination(origin, lineage, loss_is_finite=False)
    examination.replay = Replay(lineage, operand.maker if operand else None)
    return examination.at_edge(operand, reading)


class _Examination:
    def __init__(self, origin: Origin, lineage: Lineage, loss_is_finite: bool) -> None:
        self._origin, self._site, self._call = origin, origin.site, origin.site.call
        self._lineage, self._loss_is_finite = lineage, loss_is_finite
        self._following = self._call.descendants()[1:_NEXT_CALLS] if self._call else []
        self.replay = Replay(lineage, self._call)

    def verdicts(self) -> list[Verdict]:
        origin, site, call, reading = self._origin, self._site, self._call, self._origin.reading
        if site.op == "ctc_loss":
            return [Verdict(Kind.IMPOSSIBLE_TARGET, "a target has no alignment with its input")]
        if site.callsite.function and site.phase == "forward" and not math.isfinite(origin.value):
            return [Verdict(Kind.INFINITE_ARGUMENT, f"{site.op} was given an infinite value")]
        if call and site.op in FACTORISATIONS:
            return judge_matrix(call, site.phase, self.replay)
        if origin.meets_constant:
            if site.op in ("cross_entropy", "nll_loss") and math.isinf(origin.value):
                return [Verdict(Kind.IMPOSSIBLE_TARGET, "a class that is masked out has a target")]
            return [Verdict(Kind.MASKED, "a mask's infinite constant leaves no finite result")]
        if reading and reading.excess >= 0:
            return self.at_edge(self._operand(reading), reading)
        if math.isfinite(origin.value):  # but too large to square
            return self._overflow()
        if origin.is_overflow or site.callsite.function:
            return self._overflow() + self._if_unused()
        return [Verdict(Kind.ON_EDGE, f"{site.op} or its gradient is not defined for this input")]

    def at_edge(self, operand: Ref | None, reading: Reading) -> list[Verdict]:
        """For an operand on an edge of its domain, or past it."""
        facts = {"value": number(reading.value), "is_learned": operand and operand.requires_grad}
        return [
            verdict._replace(facts=facts | verdict.facts, operand=verdict.operand or operand)
            for verdict in self._at_edge(operand, reading)
        ]

    def _at_edge(self, operand: Ref | None, reading: Reading) -> list[Verdict]:
        domain, value, unused = reading.domain, number(reading.value), self._if_unused()
        if reading.is_number:
            return unused or [Verdict(Kind.ZERO_SETTING, f"it is given the Python number {value}")]
        source = self._source(operand, reading) if not reading.excess else None
        if source and source.loss:
            return [_lost(source), *unused]
        made = (source.call,) if source else lines_before(operand)
        where = "comes from" if source else "is made at"
        if not made:
            where = f"comes in with {reading.name or 'an input'}"
        if operand is None and not reading.name and self._site.op != self._site.kernel:
            where = f"arises inside {self._site.op}"
        call, exact, lost = self._call, self._exact_excess(operand, reading), []
        reads_data = self._site.phase != "update"
        hole = (
            judge_hole(call, operand, reading, self.replay)
            if call and operand and reads_data
            else []
        )
        if operand and exact is not None and exact < 0:
            reason = f"in float64 this {value} would lie inside the domain; it is rounded at"
            facts = {"dtype": dtype_name(operand.place.dtype)}
            lost = [Verdict(Kind.CANCELLATION, reason, made[:1], facts)]
        elif exact != 0 and reading.excess > self._rounding_margin(operand, reading):
            reason = f"{self._site.op} needs values {domain}, and got {value}, which {where}"
            return hole + unused or [Verdict(Kind.OUTSIDE, reason, made)]
        if not domain.has_poles:
            side = "just past" if reading.excess else "on"
            on_edge = Verdict(Kind.ON_EDGE, f"{value} is {side} the edge of the domain")
            return lost + (unused or [on_edge])
        if lost or unused:
            return (lost or hole) + unused
        pole = self._at_pole(operand, reading, where, made)
        return hole if hole and pole.kind in Kind.POLE | Kind.UNDEFINED else [pole]

    def _at_pole(
        self, operand: Ref | None, reading: Reading, where: str, made: tuple[Call, ...]
    ) -> Verdict:
        value = number(reading.domain.nearest(reading.value))
        is_divisor = reading.domain.excludes_zero and not math.isnan(self._origin.value)
        if operand and is_divisor and _is_setting(operand):
            return Verdict(Kind.ZERO_SETTING, f"the divisor is a constant 0, which {where}", made)
        if operand and (quotient := self._zero_over_zero(reading)):
            end, element = quotient
            angles = {"sin", "cos", "atan2", "acos"}
            if _is_angle(operand) and not _made_by(end.args[0], angles):
                return Verdict(Kind.AXIS, "a rotation by an angle of 0 has no axis")
            is_statistic = _made_by(operand, REDUCTIONS) and _made_by(end.args[0], REDUCTIONS, 2)
            replay = Replay(self._lineage, end)
            if is_statistic or not (limit := limit_of_element(end, element, replay)):
                reason = f"0/0 has no limit here; the divisor's 0 {where}"
                return Verdict(Kind.UNDEFINED, reason, made, formula_end=end)
            kind, reason = Kind.SLOPED if limit[1] else Kind.REMOVABLE, f"tends to {limit[0]:g}"
            return Verdict(kind, f"this 0/0 {reason}", (), {"limit": limit[0]}, formula_end=end)
        if made and _cuts_off_a_prediction(made[0]) and not self._loss_is_finite:
            reason = f"{self._site.op} has a pole at 0, where {made[0].name} cuts its input off, at"
            return Verdict(Kind.CUT_OFF, reason, made[:1])
        if self._loss_is_finite and self._site.phase != "update":
            return Verdict(
                Kind.ABSORBED_POLE, f"{self._site.op} is given {value}, which {where}", made
            )
        return Verdict(Kind.POLE, f"{self._site.op} has a pole at {value}, which {where}", made)

    def _zero_over_zero(self, reading: Reading) -> tuple[Call, tuple[int, ...]] | None:
        """The call and the element at which a 0 is divided by this 0, or meets its reciprocal."""
        call = self._call
        if call is None or call.name not in _QUOTIENTS | {"pow"} or self._site.phase == "backward":
            return None
        if math.isnan(self._origin.value):
            return (call, reading.element) if call.name == "div" else None
        for product in call.readers:
            with if_possible():
                undefined = Replay(self._lineage, product).value(product.outputs[0]).isnan()
                if product.name == "mul" and undefined.any():
                    return product, first_index(undefined)
        return None

    def _overflow(self) -> list[Verdict]:
        origin, call, reading = self._origin, self._call, self._origin.reading
        dtype, found = dtype_name(origin.dtype), []
        if reading and (source := self._source(self._operand(reading), reading)) and source.loss:
            found.append(_lost(source))
        if call and not self._site.callsite.function:
            with if_possible():
                for ref in call.inputs():
                    lowest = readable(self.replay.value(ref)).min().item()
                    if ref.place.dtype.is_floating_point and is_mask_value(lowest, ref.place.dtype):
                        reason = f"the {number(lowest)} of a mask leaves {dtype} no room"
                        return [Verdict(Kind.MASK_VALUE, reason, lines_before(ref)[:1])]
        huge = max(torch.finfo(origin.dtype).max ** 0.25, 200)
        earlier = tuple(filter(None, [trail_to(call, self._lineage).first_huge(huge)]))
        grown = earlier[0] if earlier else call
        reason = f"a finite number doesn't fit {dtype}"
        reason += "; the values become huge at" if earlier else ""
        first = (grown.site.op if grown and grown.site else self._site.op).removeprefix("safe_")
        facts: dict[str, Any] = {"first": first, "dtype": dtype}
        operand = grown.inputs()[0] if grown and grown.inputs() else None
        if grown:
            facts |= {
                "is_layer": is_layer(grown) or is_layer(call or grown),
                "use": _use_of_exponential(grown, operand),
            }
        if origin.dtype.itemsize == 1 or origin.dtype == torch.float16:
            kind = Kind.HALF_OVERFLOW
        elif first in _QUOTIENTS or (first.startswith("sqrt") and self._site.phase == "backward"):
            kind = Kind.NEAR_POLE
        elif origin.huge_input and self._site.op not in _EXPONENTIALS:
            kind = Kind.HUGE_INPUT
        else:
            kind = Kind.OVERFLOW
        return [*found, Verdict(kind, reason, earlier, facts, operand)]

    def _if_unused(self) -> list[Verdict]:
        if self._site.callsite.function or self._site.phase == "update" or self._call is None:
            return []
        names = {call.name for call in self._following}
        reading = self._origin.reading
        # An infinity can turn finite again, but a NaN that misses the loss was discarded.
        was_nan = reading is not None and reading.excess > 0
        is_discarded = self._loss_is_finite and (was_nan or names & _SELECTIONS)
        is_infinite = not reading or reading.domain.has_poles or was_nan
        if is_discarded and is_infinite and not names & _REPAIRS:
            pass
        elif not multiplication_by_zero(self._call, self._following, self.replay):
            return []
        return [Verdict(Kind.UNUSED, "these elements are discarded, but not their NaN or inf")]

    def _operand(self, reading: Reading) -> Ref | None:
        """The tensor that was read, unless it lay inside a composite function."""
        call, kernel = self._call, self._site.kernel.removeprefix("special_")
        if call is None:
            return None
        position = reading.domain.operand
        if (kernel, call.name) == ("reciprocal", "div"):
            position = 1
        elif call.name != kernel:
            return None
        operand = call.operands[position] if position < len(call.operands) else None
        return operand if isinstance(operand, Ref) else None

    def _source(self, operand: Ref | None, reading: Reading) -> Source | None:
        if operand is None or not operand.place.dtype.is_floating_point:
            return None
        size = abs(reading.value)
        if size == 1 or size < torch.finfo(operand.place.dtype).tiny:
            return SourceFinder(self.replay).find(operand, operand.place.position(reading.element))
        return None

    def _exact_excess(self, operand: Ref | None, reading: Reading) -> float | None:
        """How far outside the worst element lies in float64, with that dtype's noise as 0."""
        if operand and operand.maker and operand.place.dtype.is_floating_point:
            with if_possible():
                failed = reading.domain.excess(readable(self.replay.value(operand))) >= 0
                excess = reading.domain.excess(self.replay.exact(operand))[failed].max().item()
                noise = 1e-14 * size_of_terms(operand, self.replay)
                return 0.0 if abs(excess) <= noise else excess
        return None

    def _rounding_margin(self, operand: Ref | None, reading: Reading) -> float:
        """How far past an edge still counts as on it."""
        dtype = operand.place.dtype if operand else self._origin.dtype
        eps = torch.finfo(dtype if dtype.is_floating_point else torch.float32).eps
        size = size_of_terms(operand, self.replay) if operand and reading.domain.low == 0 else 0
        size = size if operand and operand.maker else 0
        margin = 4 * eps * max(size, abs(reading.domain.low), abs(reading.value))
        if reading.domain.has_poles:
            return margin
        # Without a pole, the value at the edge is close to those near it. Resampling and sensor
        # noise take data a little further below 0 than rounding does.
        is_data = operand and not operand.requires_grad and reading.domain.low == 0
        return max(margin, (0.05 if is_data else 1e-3) * min(reading.scale, 1), 1e-6)


def _lost(source: Source) -> Verdict:
    call, dtype = source.call, dtype_name(source.dtype)
    op = "a cast" if call.name == "cast" else as_written(call.spelling)
    does = "underflows" if source.loss is Kind.UNDERFLOW else "is rounded"
    reason = f"{op} {does} to {number(source.value)} in {dtype}, at"
    assert source.loss
    return Verdict(source.loss, reason, (call,), {"first": call.name, "dtype": dtype})


def _use_of_exponential(call: Call, exponent: Ref | None) -> str | None:
    """Whether it "cancels" in a quotient or a logarithm, or is a learned "scale" of a tensor."""
    if call.name != "exp":
        return None
    later = call.descendants()[:16]
    for reader in later:
        operands = [x for x in reader.operands if isinstance(x, Ref) and x.maker in later]
        is_ratio = reader.name == "div" and len(operands) == 2
        is_over_another = reader.name == "div" and all(
            _made_by(x, {"exp"}) for x in reader.operands
        )
        if reader.name in ("log", "log1p") or is_ratio or is_over_another:
            return "cancels"
    products = [reader for reader in call.readers if reader.name in ("mul", "div")]
    is_scale = any(len(reader.inputs()) == 2 for reader in products)
    return "scale" if is_scale and exponent and exponent.requires_grad else None


def _made_by(value: object, names: set[str], depth: int = 3) -> bool:
    if not (isinstance(value, Ref) and value.maker and depth):
        return False
    maker = value.maker
    return maker.name in names or any(_made_by(r, names, depth - 1) for r in maker.inputs())


def _cuts_off_a_prediction(call: Call) -> bool:
    return call.name in ("relu", "clamp") and call.needs_grad()


def _is_angle(ref: Ref) -> bool:
    """Whether this is a vector's length, whose sine is taken."""
    readers = ref.maker.descendants()[: 2 * _NEXT_CALLS] if ref.maker else []
    return _made_by(ref, {"norm", "sqrt"}) and any(call.name == "sin" for call in readers)


def _is_setting(ref: Ref) -> bool:
    """Whether this is one number that depends on no data, such as a temperature."""
    calls = ref.maker.ancestors() if ref.maker else []
    refs = [ref, *(earlier for call in calls for earlier in call.inputs())]
    return all(r.place.shape.numel() == 1 and not r.requires_grad for r in refs)
