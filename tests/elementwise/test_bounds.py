"""The quick parts of the accuracy benchmark, held to the bounds."""

import pytest
import torch

from safeops._numerics import elementary

from ..accuracy import elementwise, points
from ..specs import BY_ID

one_argument = pytest.mark.specs(where=lambda spec: spec.elementwise and len(spec.ranges) == 1)


def assert_within_bounds(spec, dtype, name, batches):
    runs = {name: elementwise.implementations(spec, dtype)[name]}
    tallies = elementwise.measure(spec, dtype, runs, batches)
    assert len(tallies) == 1 + len(spec.ranges)
    for tally in tallies.values():
        assert tally.is_met(), tally
    return tallies[name, 0].finite_inputs


@one_argument
@pytest.mark.parametrize(
    ("dtype", "finite"),
    [(torch.float16, 2**16 - 2**11), (torch.bfloat16, 2**16 - 2**8)],
    ids=["float16", "bfloat16"],
)
def test_every_half_bit_pattern(spec, dtype, finite, path):
    assert assert_within_bounds(spec, dtype, path, [points.every_half(dtype)]) == finite


@one_argument
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
def test_around_edges_and_switch_points(spec, dtype, path):
    assert_within_bounds(spec, dtype, path, [(points.around_marks(spec, dtype),)])


@pytest.mark.specs(where=lambda spec: spec.elementwise and len(spec.ranges) == 2)
def test_special_and_nearly_equal_and_cancelling_pairs(spec, path):
    assert_within_bounds(spec, torch.float32, path, points.pairs(spec, torch.float32, 1500))


@pytest.mark.specs(where=lambda spec: spec.elementwise and spec.reference)
def test_the_float64_reference_agrees_with_mpmath(spec):
    for tally in elementwise.measure_reference(spec, 40).values():
        assert tally.is_met(), tally


@pytest.mark.parametrize("name", ["safe_log1p", "safe_asin", "safe_atan2"])
def test_the_formulas_for_triton_keep_the_bounds(name, monkeypatch):
    monkeypatch.setattr(elementary, "_may_flush_subnormals", lambda x: True)
    monkeypatch.setattr("safeops._engine.backends.shortcuts.accepts", lambda *_: False)
    assert BY_ID[name].misses(torch.float32, "cpu") == []


@pytest.mark.specs(where=lambda spec: spec.elementwise and spec.reference)
def test_the_series_of_the_kernels_have_enough_terms_for_float64(spec, monkeypatch):
    """Run op by op, so that no kernel is compiled."""
    monkeypatch.setattr(elementary, "is_recording_graph", lambda: True)
    monkeypatch.setattr("safeops._engine.backends.shortcuts.accepts", lambda *_: False)
    assert spec.misses(torch.float64, "cpu")[:3] == []
