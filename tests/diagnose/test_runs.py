"""What `detect` says of whole runs, half of which fail by building up."""

import re

import pytest

import safeops as so

from .runs import RUNS
from .support import report_of


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gets_its_cause_and_cure(name):
    run, cause, says, _ = RUNS[name]
    report = report_of(run)
    assert report.cause == cause and report.verified is not False, report
    assert re.search(says, " ".join(str(report).split())), report


@pytest.mark.parametrize("name", RUNS)
def test_the_cure_mends_the_run(name):
    with so.detect() as seen:
        RUNS[name][0](mended=True)
    assert seen.updates and not seen.reports
