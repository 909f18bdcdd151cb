"""Every entry of the advice is chosen for its example, names what exists, and mends the step."""

import functools
import inspect
import math
import re

import pytest
import torch

import safeops as so
from safeops._diagnose.advice import ADVICE, FOR_ANY_BRANCH
from safeops._diagnose.dry_run import dry_run
from safeops._diagnose.kinds import CAUSES
from safeops._diagnose.verify import verified_report

from .advice_examples import IN_WORDS, WITH_A_FIX

pytestmark = pytest.mark.filterwarnings("ignore:(var|std)")


def diagnose(step):
    diagnosis = dry_run(lambda: [step()], "the loss").diagnosis
    assert diagnosis, "the step doesn't fail"
    return diagnosis


def test_every_entry_has_one_example():
    assert sorted(entry.name for entry in ADVICE) == sorted([*WITH_A_FIX, *IN_WORDS])


@pytest.mark.parametrize("name", WITH_A_FIX)
def test_an_entrys_own_fix_gives_the_true_result(name):
    step = WITH_A_FIX[name]
    diagnosis = diagnose(step)
    assert diagnosis.advice[0].entry.name == name, diagnosis.report()
    report = verified_report(diagnosis, lambda: [step()], math.inf)
    assert report.verified, report
    assert report.suggestion == diagnosis.advice[0].text


@pytest.mark.parametrize("name", IN_WORDS)
def test_following_an_entrys_words_mends_the_step(name):
    failing, mended = IN_WORDS[name]
    diagnosis = diagnose(failing)
    assert diagnosis.advice[0].entry.name == name, diagnosis.report()
    assert (report := so.explain(mended)).ok, report


def test_every_name_that_is_recommended_exists():
    texts = [FOR_ANY_BRANCH]
    for entry in ADVICE:
        for op in entry.ops or [""]:
            op = {"max": "amax", "min": "amin"}.get(op, op)
            texts.append(f"{entry.text} {entry.fix}".replace("{op}", op))
    names = {name for text in texts for name in re.findall(r"\b(?:safeops|torch)(?:\.\w+)+", text)}
    assert {"safeops.safe_sqrt", "safeops.safe_log10", "torch.logsumexp"} < names
    for name in names:
        package, *attributes = name.split(".")
        functools.reduce(getattr, attributes, {"safeops": so, "torch": torch}[package])
    for name, arguments in re.findall(r"safeops\.(\w+)\(([^()]*)\)", " ".join(texts)):
        parameters = inspect.signature(getattr(so, name)).parameters
        assert set(re.findall(r"(\w+)=", arguments)) <= parameters.keys(), name


def test_every_kind_of_fault_has_advice_that_fits_any_operator():
    general = [e for e in ADVICE if not (e.formulas or e.ops or e.first or e.dtypes or e.inside)]
    assert {kind for entry in general for kind in entry.when} == CAUSES.keys()


def test_a_bug_further_up_gets_no_safe_operator():
    for entry in ADVICE:
        if any(CAUSES[kind] in ("domain", "divergence") for kind in entry.when):
            assert "safeops.safe_" not in f"{entry.text} {entry.fix}", entry.name
