"""The kinds of fault that advice tells apart, and the public cause of each."""

from typing import Any, NamedTuple

from .lineage import Call

_KINDS = {
    "edge": (
        "edge",  # the value is finite there, or has a limit
        "pole",  # it is infinite
        "absorbed pole",  # and a later operator makes it finite again
        "unused",  # in elements that are discarded
        "undefined",  # 0/0 with no limit
        "removable",  # 0/0 with a limit, and no slope to lose
        "sloped",  # 0/0 with a limit and a slope
        "axis",  # v / |v|, where |v| is an angle
        "masked",  # made out of the -inf of a mask
        "constant",  # that -inf itself
        "tie",  # equal eigenvalues or singular values
    ),
    "precision": (
        "underflow",
        "rounding",
        "cancellation",
        "overflow",
        "half overflow",
        "huge input",
        "near pole",
        "mask value",  # -1e9 or the like, which overflows
        "singular",
    ),
    "domain": ("outside", "cut off", "zero setting", "impossible target", "infinite argument"),
    "data": ("tensor", "parameter", "buffer", "gradient", "uninitialised", "written nan"),
    "update": ("clipping", "narrow optimizer", "zero epsilon", "update"),
    "divergence": ("divergence",),
}
CAUSES = {kind: cause for cause, kinds in _KINDS.items() for kind in kinds}


class Verdict(NamedTuple):
    """One true way to describe a fault."""

    kind: str
    reason: str
    earlier: tuple[Call, ...] = ()  # the calls that `reason` points to, the decisive one first
    facts: dict[str, Any] = {}  # noqa: RUF012  (never changed) for the advice's text

    @property
    def cause(self) -> str:
        return CAUSES[self.kind]
