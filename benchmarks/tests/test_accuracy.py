"""The accuracy benchmark finds what is wrong, and the docs show what it found."""

import math
from dataclasses import replace

import pytest
import torch

from benchmarks import harness
from benchmarks.accuracy import reductions, tables
from tests.accuracy import elementwise, points
from tests.specs import BY_ID, SPECS


def tally(name, call, inputs, k=0):
    spec = replace(BY_ID[name], call=call)
    runs = {"plain": elementwise.implementations(spec, inputs.dtype)["plain"]}
    return elementwise.measure(spec, inputs.dtype, runs, [(inputs,)])["plain", k]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_measures_a_known_error(dtype):
    off = 1 + 6 * torch.finfo(dtype).eps
    x = torch.tensor([9.0, 4.0, 25.0], dtype=dtype)
    found = tally("safe_sqrt", lambda x: torch.where(x == 4, x.sqrt() * off, x.sqrt()), x)
    assert (found.ulp, found.at, found.is_met()) == (6, [4], False)


def test_it_allows_what_one_ulp_of_the_input_causes_and_no_more():
    x = torch.tensor([64.0])
    step = x.nextafter(x + 1) - x
    assert tally("safe_exp", lambda x: (x + step).exp(), x).ulp == pytest.approx(4, rel=0.02)
    assert tally("safe_exp", lambda x: (x + 2 * step).exp(), x).ulp == pytest.approx(8, rel=0.02)


def test_it_counts_results_that_are_not_finite_and_hidden_nans():
    x = torch.tensor([1, 0, -1, math.nan])
    assert [tally("safe_sqrt", torch.sqrt, x, k).not_finite for k in (0, 1)] == [1, 2]
    assert tally("safe_sqrt", lambda x: x.nan_to_num().abs().sqrt(), x).broken_rules == 1


def test_it_sees_a_naive_norm_overflow():
    found = reductions.measure(replace(BY_ID["safe_norm"], fused=False), torch.float32)
    assert found["plain", 0].is_met()
    assert found["torch", 0].not_finite


def test_the_full_sweep_starts_at_the_first_pattern_and_leaves_none_out():
    sweep = points.sweep()
    patterns = torch.cat([next(sweep)[0], next(sweep)[0]]).view(torch.int32)
    assert patterns.tolist() == list(range(-(2**31), -(2**31) + 2 * points.CHUNK))


@pytest.mark.parametrize("name", [tables.ELEMENTWISE, tables.ALL_FLOAT32, tables.REDUCTIONS])
def test_the_docs_show_the_stored_rows(name):
    assert (harness.TABLES / f"{name}.md").read_text() == tables.page(name)


def test_the_stored_rows_cover_every_operator():
    rows = harness.read_rows(tables.ELEMENTWISE) + harness.read_rows(tables.REDUCTIONS)
    rows += harness.read_rows("matrices-accuracy")
    missing = {spec.name for spec in SPECS} - {row["operator"] for row in rows}
    assert not missing, f"run python -m benchmarks.accuracy --save {' '.join(missing)}"
