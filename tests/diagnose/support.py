"""Shared by the tests of diagnosis. The line that a report must name ends in `# cause`."""

import inspect
import math

import pytest
import torch

import safeops as so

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


def train_with(trained, loss, steps=5):
    """SGD on a model or some tensors, unless it is given an optimizer. `loss` takes the step."""
    if not isinstance(optimizer := trained, torch.optim.Optimizer):
        optimizer = torch.optim.SGD(trained if isinstance(trained, list) else trained.parameters())
    for step in range(steps):
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()


def report_of(loop, trace_from=None, **options):
    with pytest.raises(so.NonFiniteError) as caught, so.detect(trace_from, **options):
        loop()
    return caught.value.report


def report_text(explain):
    """The report on one line, also where it is a note on the step's own exception."""
    try:
        text = str(explain())
    except (ValueError, RuntimeError) as error:
        (text,) = error.__notes__
    return " ".join(text.split())
