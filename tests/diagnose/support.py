"""Shared by the tests of diagnosis. The line that a report must name ends in `# cause`."""

import inspect
import math

import torch

inf, nan = math.inf, math.nan


def leaf(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def marked_line(code):
    """The file and number of the one line in a function or class that is marked as the cause."""
    lines, first = inspect.getsourcelines(code)
    (line,) = (first + i for i, text in enumerate(lines) if text.rstrip().endswith("# cause"))
    return inspect.getsourcefile(code), line


def assert_blames(report, op, phase, code=None):
    """`report` names the marked line in `code`, by default the calling test."""
    assert not report.ok
    assert (report.op, report.phase) == (op, phase), report
    assert (report.file, report.line) == marked_line(code or inspect.currentframe().f_back.f_code)


def report_text(explain):
    """The report on one line, also where it is a note on the step's own exception."""
    try:
        text = str(explain())
    except (ValueError, RuntimeError) as error:
        (text,) = error.__notes__
    return " ".join(text.split())
