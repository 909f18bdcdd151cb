"""Recognise missing data, and tell how the program uses it."""

from ..rerun.replay import Replay, if_possible
from ..trace.evidence import number
from ..trace.lineage import Call, Ref
from ..values import bad_elements, readable
from .domains import Reading
from .kinds import Kind, Verdict
from .sources import REDUCTIONS, lines_before

_LAYERS = ("linear", "conv", "matmul", "addmm", "einsum", "lstm", "gru", "rnn", "embedding")
_NORMALISATIONS = ("batch_norm", "layer_norm", "group_norm", "instance_norm")
_KEEP_ZEROS = {"sqrt", "pow", "abs", "cast", "clone", "mul", "div"}


def is_layer(call: Call) -> bool:
    return call.name.startswith(_LAYERS)


def use_of(call: Call | None) -> str:
    """ "feature" if what `call` gives goes into a layer as data, and else "target"."""
    later = call.descendants() if call else []
    for reader in later:
        if is_layer(reader) or reader.name in _NORMALISATIONS:
            data = [ref for ref in reader.inputs() if not ref.requires_grad]
            if reader is call or any(ref.maker in later for ref in data):
                return "feature"
    return "target" if call else "feature"


def judge_hole(call: Call, operand: Ref, reading: Reading, replay: Replay) -> list[Verdict]:
    """For data that has one and the same value wherever it leaves the domain."""
    if operand.requires_grad or operand.place.shape.numel() < 2 or _is_statistic(operand):
        return []
    with if_possible():
        values = readable(replay.value(operand))
        excess = reading.domain.excess(values)
        outside, good = values[excess > 0 if reading.excess else excess == 0], values[excess < 0]
        is_marker = len(outside) > 1 or reading.value == round(reading.value)
        if not (is_marker and len(good) and (outside == reading.value).all()):
            return []
        value, least = number(reading.value), good.abs().min().item()
        facts = {"use": use_of(call), "value": value, "least": f"{least:.1g}"}
        facts["inside"] = "1" if reading.domain.high > 1 else "0.5"
        are_whole = bool((good % 1 == 0).all()) and least == 1
        made = lines_before(operand)[:1]
        name = reading.name or "this data"
        reason = f"{len(outside)} of {values.numel()} elements of {name} are {value}"
        reason += "" if are_whole else ", as if they were missing"
        kind = Kind.PLACEHOLDER if reading.excess else Kind.HOLE
        known = {**facts, "are_whole": are_whole}
        return [Verdict(kind, reason + "; it is made at" * len(made), made, known, operand)]
    return []


def multiplication_by_zero(call: Call, later: list[Call], replay: Replay) -> Call | None:
    """The call among `later` that multiplies every bad element from `call` by 0."""
    for product in later:
        if product.name == "mul" and len(refs := product.inputs()) == 2:
            for bad, factor in refs, refs[::-1]:
                # sin(t) * (1 / t) is no masking; p * log(p) tends to 0 all the same.
                if factor.requires_grad and not call.name.startswith("log"):
                    continue
                with if_possible():
                    failed = bad_elements(replay.value(bad))
                    if failed.any() and not (failed & (replay.value(factor) != 0)).any():
                        return product
    return None


def _is_statistic(ref: Ref) -> bool:
    """Whether this is a count, a degree or a length, for which 0 is a true value."""
    maker = ref.maker
    if maker and maker.name in _KEEP_ZEROS and len(maker.inputs()) == 1:
        return _is_statistic(maker.inputs()[0])
    return maker is not None and maker.name in REDUCTIONS
