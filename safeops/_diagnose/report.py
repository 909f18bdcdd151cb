"""What `explain`, `guard`, `detect` and `audit` hand back."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Report:
    """The cause of a NaN or inf. Print it for the whole story; if `ok`, the rest is None."""

    ok: bool
    phase: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    module: str | None = None
    step: int | None = None
    cause: str | None = None
    suggestion: str | None = None
    verified: bool | None = None
    _text: str

    def __repr__(self) -> str:
        return self._text


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Finding(Report):
    """A report with the edge case that led to it: `fn(*inputs)` reproduces it."""

    case: str
    inputs: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"With {self.case}: {self._text}"


@dataclass(frozen=True, repr=False, eq=False)
class AuditReport:
    """One finding for each cause that an audit met."""

    findings: list[Finding]
    refused: list[str] = field(default_factory=list, kw_only=True)
    _summary: str = field(kw_only=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"refused": [], **state})  # 0.1.0 had no such field

    @property
    def ok(self) -> bool:
        return not self.findings

    def __repr__(self) -> str:
        return "\n\n".join([self._summary, *map(repr, self.findings)])


class NonFiniteError(FloatingPointError):
    """Raised by `detect` and `guard` when a loss, a gradient or a parameter is not finite.

    Attributes:
        report: The cause, as `explain` reports it.
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
