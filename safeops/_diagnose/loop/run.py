"""What a `detect` block has counted and reported."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..report import Report


class Run:
    """What `detect` has seen so far.

    Attributes:
        reports: One for each line at fault.
        updates: How many optimizer steps have been checked, those that were skipped among them.
        skipped: How many of them `on_fault="skip"` has dropped.
    """

    def __init__(self) -> None:
        self.reports: list[Report] = []
        self.updates = self.skipped = 0

    def __repr__(self) -> str:
        return f"Run(updates={self.updates}, skipped={self.skipped}, reports={len(self.reports)})"


def file_to_write(argument: str, name: str | os.PathLike[str]) -> Path:
    """Checked now and not hours later, and absolute, since the program may change its folder."""
    path = Path(name).expanduser().absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(
            f"{argument} must name a file in a folder that exists, got {os.fspath(name)!r}."
        )
    return path


class Settings(NamedTuple):
    trace_from: int | None
    skips: bool
    verify: bool
    save: Path | None


class Log:
    """Fills a `Run`, and tells of each line at fault once."""

    def __init__(self, say: Callable[[str], object] | None = None) -> None:
        self.run = Run()
        self.say = say or logging.getLogger("safeops").warning
        self.stopped_by: Report | None = None  # the last fault that was raised
        self.backward_passes = self.captured_updates = 0
        self.has_saved = self.is_unavailable = False
        self._faults: set[object] = set()
        self._asides: dict[object, Report] = {}

    def knows(self, file: str, line: int) -> bool:
        return (file, line) in self._faults

    def add(self, report: Report, is_aside: bool = False, is_quiet: bool = False) -> bool:
        """Whether it is new. A fault takes the place of an aside, which stopped nothing."""
        line = (report.file, report.line) if report.file else report.phase
        if line in self._faults or (is_aside and line in self._asides):
            return False
        if is_aside:
            self._asides[line] = report
        else:
            self._faults.add(line)
            self.run.reports[:] = [r for r in self.run.reports if r is not self._asides.get(line)]
        self.run.reports.append(report)
        if not is_quiet:
            self.say(f"safeops: {report}")
        return True

    def stop(self, report: Report, not_skipped: str | None) -> None:
        self.stopped_by = report
        if not self.add(report) and not_skipped:
            self.say(f"safeops: step {report.step} is not skipped: {not_skipped}")
