"""Decide why a NaN or inf was made."""

import math

import torch

from .domains import Reading
from .evidence import dtype_name, number
from .formulas import name_of
from .kinds import Verdict
from .ledger import Origin
from .limits import limit_of_quotient
from .lineage import Call, Lineage, Ref
from .matrices import FACTORISATIONS, judge_matrix
from .replay import Replay, if_possible
from .sources import Source, SourceFinder, is_mask_value, lines_before, size_of_terms, where_it_grew
from .values import bad_elements, readable

_SELECTIONS = {"where", "masked_fill", "masked_select", "getitem", "setitem", "index_select"}
_SELECTIONS |= {"gather", "triu", "tril", "fill_diagonal"}
_REPAIRS = {"nan_to_num", "isnan", "isinf", "isfinite"}
_REDUCTIONS = {"sum", "mean", "norm", "std", "var", "amax", "amin", "max", "min", "matmul"}
_REDUCTIONS |= {"cross_entropy", "nll_loss"}
_QUOTIENTS = {"div", "reciprocal", "rsqrt"}
_EXPONENTIALS = {"exp", "exp2", "expm1", "cosh", "sinh", "i0"}
_NEXT_CALLS = 7  # how soon after a fault its result must be discarded to count as unused


def judge(origin: Origin, lineage: Lineage, loss_is_finite: bool) -> list[Verdict]:
    """What is true of a fault, the most telling first."""
    site = origin.site
    if any("clip_grad" in function for function in site.inside):
        return [Verdict("clipping", "clipping spreads one bad gradient to all the others")]
    if origin.is_deliberate:
        return [Verdict("constant", "an infinite constant is left in the result")]
    if site.phase == "input":
        if math.isfinite(origin.value):
            return [Verdict("huge input", "the input is too large to square")]
        return [Verdict(origin.holder, "the value was there before this line")]
    if "empty" in site.kernel:
        return [Verdict("uninitialised", "this memory is read before it is written")]
    if origin.is_written_nan and _is_given_nan(site.call):
        return [Verdict("written nan", "this line is given NaN as a Python number")]
    return _Examination(origin, lineage, loss_is_finite).verdicts()


def _is_given_nan(call: Call | None) -> bool:
    """Whether the user wrote the NaN, and not a function of torch's for a result that it lacks."""
    arguments = (*call.args, *call.kwargs.values()) if call else (math.nan,)
    return any(isinstance(value, float) and math.isnan(value) for value in arguments)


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
        self._loss_is_finite = loss_is_finite
        self._following = self._call.descendants()[1:_NEXT_CALLS] if self._call else []
        self.replay = Replay(lineage, self._call)

    def verdicts(self) -> list[Verdict]:
        origin, site, call, reading = self._origin, self._site, self._call, self._origin.reading
        if site.op == "ctc_loss":
            return [Verdict("impossible target", "a target has no alignment with its input")]
        if site.callsite.function and site.phase == "forward" and not math.isfinite(origin.value):
            return [Verdict("infinite argument", f"{site.op} was given an infinite value")]
        if call and site.op in FACTORISATIONS:
            return judge_matrix(call, site.phase, self.replay)
        if origin.meets_constant:
            if site.op in ("cross_entropy", "nll_loss") and math.isinf(origin.value):
                return [Verdict("impossible target", "a class that is masked out has a target")]
            return [Verdict("masked", "a mask's infinite constant leaves no finite result")]
        if reading and reading.excess >= 0:
            return self.at_edge(self._operand(reading), reading)
        if origin.is_overflow or math.isfinite(origin.value) or site.callsite.function:
            return self._overflow() + self._if_unused()
        return [Verdict("edge", f"{site.op} or its gradient is not defined for this input")]

    def at_edge(self, operand: Ref | None, reading: Reading) -> list[Verdict]:
        """For an operand on an edge of its domain, or past it."""
        domain, value, unused = reading.domain, number(reading.value), self._if_unused()
        if reading.is_number:
            return unused or [Verdict("zero setting", f"it is given the Python number {value}")]
        source = self._source(operand, reading) if not reading.excess else None
        if source and source.loss:
            return [_lost(source), *unused]
        made = (source.call,) if source else lines_before(operand)
        where = "comes from" if source else "is made at"
        if not made:
            where = f"comes in with {reading.name or 'an input'}"
        if operand is None and not reading.name and self._site.op != self._site.kernel:
            where = f"arises inside {self._site.op}"
        exact = self._exact_excess(operand, reading)
        lost = []
        if operand and exact is not None and exact < 0:
            reason = f"in float64 this {value} would lie inside the domain; it is rounded at"
            lost = [
                Verdict(
                    "cancellation", reason, made[:1], {"dtype": dtype_name(operand.place.dtype)}
                )
            ]
        elif exact != 0 and reading.excess > self._rounding_margin(operand, reading):
            reason = f"{self._site.op} needs values {domain}, and got {value}, which {where}"
            return unused or [Verdict("outside", reason, made)]
        if unused or (lost and domain.has_poles):
            return lost + unused
        if not domain.has_poles:
            side = "just past" if reading.excess else "on"
            return [*lost, Verdict("edge", f"{value} is {side} the edge of the domain")]
        return [self._at_pole(operand, reading, where, made)]

    def _at_pole(
        self, operand: Ref | None, reading: Reading, where: str, made: tuple[Call, ...]
    ) -> Verdict:
        call, value = self._call, number(reading.value)
        if call and operand and call.name == "div" and math.isnan(self._origin.value):
            if _is_angle(operand) and not _made_by(call.args[0], {"sin", "cos", "atan2", "acos"}):
                return Verdict("axis", "a rotation by an angle of 0 has no axis")
            is_statistic = _made_by(operand, _REDUCTIONS) and _made_by(call.args[0], _REDUCTIONS)
            limit = None if is_statistic else limit_of_quotient(call, reading.element, self.replay)
            if limit is None:
                return Verdict("undefined", f"0/0 has no limit here; the divisor's 0 {where}", made)
            kind, tends_to = "sloped" if limit.has_slope else "removable", f"{limit.value:g}"
            return Verdict(kind, f"this 0/0 tends to {tends_to}", facts={"limit": tends_to})
        if operand and reading.domain.excludes_zero and _is_setting(operand):
            return Verdict("zero setting", f"the divisor is a constant 0, which {where}", made)
        if made and _cuts_off_a_prediction(made[0]) and not self._loss_is_finite:
            reason = f"{self._site.op} has a pole at 0, where {made[0].name} cuts its input off, at"
            return Verdict("cut off", reason, made[:1])
        kind = "absorbed pole" if self._loss_is_finite else "pole"
        return Verdict(kind, f"{self._site.op} has a pole at {value}, which {where}", made)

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
                        return [Verdict("mask value", reason, lines_before(ref)[:1])]
        grown = where_it_grew(call, self.replay) if call else None
        earlier = (grown,) if grown and grown is not call else ()
        reason = f"a finite number doesn't fit {dtype}"
        reason += "; the values become huge at" if earlier else ""
        first = (grown.site.op if grown and grown.site else self._site.op).removeprefix("safe_")
        if origin.dtype.itemsize == 1 or origin.dtype == torch.float16:
            kind = "half overflow"
        elif first in _QUOTIENTS or (first.startswith("sqrt") and self._site.phase == "backward"):
            kind = "near pole"
        elif origin.huge_input and self._site.op not in _EXPONENTIALS:
            kind = "huge input"
        else:
            kind = "overflow"
        return [*found, Verdict(kind, reason, earlier, {"first": first, "dtype": dtype})]

    def _if_unused(self) -> list[Verdict]:
        if self._site.callsite.function:
            return []
        names = {call.name for call in self._following}
        reading = self._origin.reading
        # An infinity can turn finite again, but a NaN that misses the loss was discarded.
        was_nan = reading is not None and reading.excess > 0
        is_discarded = self._loss_is_finite and (was_nan or names & _SELECTIONS)
        is_infinite = not reading or reading.domain.has_poles or was_nan
        if (is_discarded and is_infinite and not names & _REPAIRS) or self._is_multiplied_by_zero():
            return [Verdict("unused", "these elements are discarded, but not their NaN or inf")]
        return []

    def _is_multiplied_by_zero(self) -> bool:
        for call in self._following:
            if name_of(call) == "mul" and len(refs := call.inputs()) == 2:
                for bad, factor in refs, refs[::-1]:
                    # sin(t) * (1 / t) is no masking; p * log(p) tends to 0 all the same.
                    if factor.requires_grad and not self._site.op.startswith("log"):
                        continue
                    with if_possible():
                        failed = bad_elements(self.replay.value(bad))
                        if failed.any() and not (failed & (self.replay.value(factor) != 0)).any():
                            return True
        return False

    def _operand(self, reading: Reading) -> Ref | None:
        """The tensor that was read, unless it lay inside a composite function."""
        call, kernel = self._call, self._site.kernel.removeprefix("special_")
        if call is None:
            return None
        position = reading.domain.operand
        if (kernel, name_of(call)) == ("reciprocal", "div"):
            position = 1
        elif name_of(call) != kernel:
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
        # Without a pole, the value at the edge is close to the values near it.
        return (
            margin if reading.domain.has_poles else max(margin, 1e-3 * min(reading.scale, 1), 1e-6)
        )


def _lost(source: Source) -> Verdict:
    call, dtype = source.call, dtype_name(source.dtype)
    op = call.site.op if call.site else call.name
    does = "underflows" if source.loss == "underflow" else "is rounded"
    reason = f"{op} {does} to {number(source.value)} in {dtype}, at"
    return Verdict(str(source.loss), reason, (call,), {"first": name_of(call), "dtype": dtype})


def _made_by(value: object, names: set[str], depth: int = 3) -> bool:
    if not (isinstance(value, Ref) and value.maker and depth):
        return False
    maker = value.maker
    return name_of(maker) in names or any(_made_by(r, names, depth - 1) for r in maker.inputs())


def _cuts_off_a_prediction(call: Call) -> bool:
    return name_of(call) in ("relu", "clamp") and any(ref.requires_grad for ref in call.inputs())


def _is_angle(ref: Ref) -> bool:
    """Whether this is a vector's length, whose sine is taken."""
    readers = ref.maker.descendants()[: 2 * _NEXT_CALLS] if ref.maker else []
    return _made_by(ref, {"norm", "sqrt"}) and any(call.name == "sin" for call in readers)


def _is_setting(ref: Ref) -> bool:
    """Whether this is one number that depends on no data, such as a temperature."""
    calls = ref.maker.ancestors() if ref.maker else []
    refs = [ref, *(earlier for call in calls for earlier in call.inputs())]
    return all(r.place.shape.numel() == 1 and not r.requires_grad for r in refs)
