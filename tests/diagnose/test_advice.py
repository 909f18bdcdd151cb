"""Every rule of the advice is chosen for its example, names what exists, and mends the step."""

import functools
import inspect
import math
import re

import pytest
import torch

import safeops as so
from safeops._diagnose.rerun.dry_run import dry_run
from safeops._diagnose.rerun.verify import verified_report
from safeops._diagnose.rules.advice import RULES
from safeops._diagnose.rules.kinds import CAUSES, Kind

from .advice_examples import IN_WORDS, WITH_A_FIX
from .runs import RUNS

pytestmark = pytest.mark.filterwarnings("ignore:(var|std)")


def diagnose(step):
    diagnosis = dry_run(lambda: [step()], "the loss").diagnosis
    assert diagnosis, "the step doesn't fail"
    return diagnosis


def test_every_rule_has_one_example():
    in_runs = [rule for *_, rule in RUNS.values() if rule]
    assert sorted(rule.name for rule in RULES) == sorted([*WITH_A_FIX, *IN_WORDS, *in_runs])


@pytest.mark.parametrize("name", WITH_A_FIX)
def test_a_rules_own_fix_gives_the_true_result(name):
    step = WITH_A_FIX[name]
    diagnosis = diagnose(step)
    assert diagnosis.advice[0].rule.name == name, diagnosis.report()
    report = verified_report(diagnosis, lambda: [step()], math.inf)
    assert report.verified, report
    assert report.suggestion == diagnosis.advice[0].text


@pytest.mark.parametrize("name", IN_WORDS)
def test_following_a_rules_words_mends_the_step(name):
    failing, mended = IN_WORDS[name]
    diagnosis = diagnose(failing)
    assert diagnosis.advice[0].rule.name == name, diagnosis.report()
    assert (report := so.explain(mended)).ok, report


def test_every_name_that_is_recommended_exists():
    texts = [
        rule.text.replace("{op}", op).replace("{first}", first)
        for rule in RULES
        for op in rule.when.get("op", [""])
        for first in rule.when.get("first", [""])
    ]
    names = {name for text in texts for name in re.findall(r"\b(?:safeops|torch)(?:\.\w+)+", text)}
    assert {"safeops.safe_expm1", "safeops.safe_log10", "torch.logsumexp"} < names
    for name in names:
        package, *attributes = name.split(".")
        functools.reduce(getattr, attributes, {"safeops": so, "torch": torch}[package])
    for name, arguments in re.findall(r"safeops\.(\w+)\(([^()]*)\)", " ".join(texts)):
        parameters = inspect.signature(getattr(so, name)).parameters
        assert set(re.findall(r"(\w+)=", arguments)) <= parameters.keys(), name


def test_every_kind_of_fault_has_advice_that_fits_any_operator():
    general = [rule for rule in RULES if not (rule.formulas or rule.when or rule.inside)]
    for kind in Kind:
        assert any(kind in rule.kinds for rule in general), kind


def test_a_bug_further_up_gets_no_safe_operator_and_growth_no_wider_dtype():
    for rule in RULES:
        if rule.kinds & (CAUSES["domain"] | CAUSES["divergence"]):
            assert rule.fix is None and not re.search(r"safeops\.safe_|float\d", rule.text), rule
