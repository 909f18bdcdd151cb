"""The kinds of fault that advice tells apart, and the public cause of each."""

import enum
from typing import Any, NamedTuple

from ..trace.lineage import Call, Ref


class Kind(enum.Flag):
    ON_EDGE = enum.auto()  # the value is finite there, or has a limit
    POLE = enum.auto()  # it is infinite
    ABSORBED_POLE = enum.auto()  # and a later operator makes it finite again
    UNUSED = enum.auto()  # in elements that are discarded
    UNDEFINED = enum.auto()  # 0/0 with no limit
    REMOVABLE = enum.auto()  # 0/0 with a limit, and no slope to lose
    SLOPED = enum.auto()  # 0/0 with a limit and a slope
    AXIS = enum.auto()  # v / |v|, where |v| is an angle
    HOLE = enum.auto()  # data that is 0 in places
    MASKED = enum.auto()  # made out of the -inf of a mask
    CONSTANT = enum.auto()  # that -inf itself
    TIE = enum.auto()  # equal eigenvalues or singular values
    UNSEEN_KERNEL = enum.auto()

    UNDERFLOW = enum.auto()
    ROUNDING = enum.auto()
    CANCELLATION = enum.auto()
    OVERFLOW = enum.auto()
    HALF_OVERFLOW = enum.auto()
    HUGE_INPUT = enum.auto()
    NEAR_POLE = enum.auto()
    MASK_VALUE = enum.auto()  # -1e9 or the like, which overflows
    SINGULAR = enum.auto()

    OUTSIDE = enum.auto()
    PLACEHOLDER = enum.auto()  # data with a number such as -999 in places
    CUT_OFF = enum.auto()
    ZERO_SETTING = enum.auto()
    IMPOSSIBLE_TARGET = enum.auto()
    INFINITE_ARGUMENT = enum.auto()

    TENSOR = enum.auto()
    LATE_MASK = enum.auto()
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    GRADIENT = enum.auto()
    UNINITIALISED = enum.auto()
    WRITTEN_NAN = enum.auto()

    CLIPPING = enum.auto()
    NARROW_OPTIMIZER = enum.auto()
    ZERO_EPSILON = enum.auto()
    BAD_UPDATE = enum.auto()

    LEARNING_RATE = enum.auto()
    GRADIENT_SPIKE = enum.auto()
    UNBOUNDED_LOSS = enum.auto()
    SELF_FEEDING = enum.auto()  # the weights grow, though no update overshoots
    UNBOUNDED_PARAMETER = enum.auto()
    GROWING_INPUT = enum.auto()
    GROWING_LOOP = enum.auto()


def _between(first: Kind, last: Kind) -> Kind:
    return Kind(2 * last.value - first.value)


CAUSES = {
    "edge": _between(Kind.ON_EDGE, Kind.UNSEEN_KERNEL),
    "precision": _between(Kind.UNDERFLOW, Kind.SINGULAR),
    "domain": _between(Kind.OUTSIDE, Kind.INFINITE_ARGUMENT),
    "data": _between(Kind.TENSOR, Kind.WRITTEN_NAN),
    "update": _between(Kind.CLIPPING, Kind.BAD_UPDATE),
    "divergence": _between(Kind.LEARNING_RATE, Kind.GROWING_LOOP),
}
EDGE = _between(Kind.ON_EDGE, Kind.SLOPED)
LOST_DIGITS = _between(Kind.UNDERFLOW, Kind.CANCELLATION)
TOO_LARGE = _between(Kind.OVERFLOW, Kind.NEAR_POLE)
RANGE = LOST_DIGITS | TOO_LARGE


class Verdict(NamedTuple):
    """One true way to describe a fault."""

    kind: Kind
    reason: str
    earlier: tuple[Call, ...] = ()  # the calls that `reason` points to, the decisive one first
    facts: dict[str, Any] = {}  # noqa: RUF012  (never changed) for rules' conditions and texts
    operand: Ref | None = None  # the one at fault
    formula_end: Call | None = None  # the call whose result the facts are about, if a later one

    @property
    def cause(self) -> str:
        return next(cause for cause, kinds in CAUSES.items() if self.kind in kinds)
