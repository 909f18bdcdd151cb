"""Every CPU shortcut is held to its definition."""

import pytest
import torch

from safeops._cpu import tools
from safeops._engine import shortcuts

from .floats import assert_identical


def test_the_definition_keeps_the_bounds_alone(spec, dtype, monkeypatch):
    """This is what the plain path runs on an accelerator."""
    monkeypatch.setattr(shortcuts, "apply_to", lambda *_: False)
    assert spec.misses(dtype, "cpu")[:3] == []


@pytest.mark.specs(where=lambda spec: spec.elementwise)
def test_a_result_does_not_depend_on_its_neighbours(spec, dtype):
    ((hard, _),) = spec.extreme(dtype, "cpu")
    easy, _ = spec.ordinary(dtype, shape=(128,))

    def first_results(neighbours):
        inputs = [torch.cat(pair) for pair in zip(easy, neighbours, strict=True)]
        value, gradients = spec.evaluate(inputs)
        return [x[:128] for x in (value, *gradients)]

    alone = first_results(easy)
    assert_identical(first_results(hard), alone)
    assert_identical(first_results([torch.full_like(x, torch.nan) for x in easy]), alone)


def _with_special_values(spec):
    values = torch.tensor([0, 0, 1, -1, 0.5, 2, -3, torch.inf, -torch.inf, torch.nan])
    shape = (400,) if spec.elementwise else (200, 3)
    inputs, extras = spec.ordinary(shape=shape)
    inputs = [
        values[torch.randint(len(values), shape)].where(torch.rand(shape) < 0.7, x) for x in inputs
    ]
    return inputs, extras, torch.randint(-1, 2, spec.call(*inputs, *extras).shape)


def test_both_formulas_agree_on_what_is_nan_infinite_or_zero(spec, monkeypatch):
    call = _with_special_values(spec)
    shortcut = spec.evaluate(*call)
    monkeypatch.setattr(shortcuts, "apply_to", lambda *_: False)
    torch.testing.assert_close(shortcut, spec.evaluate(*call), equal_nan=True)


def test_the_ways_of_small_and_large_calls_give_the_same_bits(spec, monkeypatch):
    calls = [_with_special_values(spec), spec.ordinary()]
    small = [spec.evaluate(*call) for call in calls]
    monkeypatch.setattr(tools, "_FEW", 0)
    monkeypatch.setattr(tools, "_WORTH_KEEPING", 0)
    assert_identical([spec.evaluate(*call) for call in calls], small)
