"""Every CPU shortcut is held to its definition."""

import pytest
import torch

import safeops as so
from safeops._cpu import tools
from safeops._engine.backends import shortcuts

from .floats import assert_identical


def test_the_definition_keeps_the_bounds_alone(spec, dtype, monkeypatch):
    """This is what the plain path runs on an accelerator."""
    monkeypatch.setattr(shortcuts, "accepts", lambda *_: False)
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
        values[torch.randint(len(values), x.shape)].where(torch.rand(x.shape) < 0.7, x)
        for x in inputs
    ]
    inputs = [*map(spec.admitted, inputs)]
    return inputs, extras, torch.randint(-1, 2, spec.call(*inputs, *extras).shape)


def test_both_formulas_agree_on_what_is_nan_infinite_or_zero(spec, monkeypatch):
    call = _with_special_values(spec)
    shortcut = spec.evaluate(*call)
    monkeypatch.setattr(shortcuts, "accepts", lambda *_: False)
    torch.testing.assert_close(shortcut, spec.evaluate(*call), equal_nan=True)


def test_the_ways_of_small_and_large_calls_give_the_same_bits(spec, monkeypatch):
    calls = [_with_special_values(spec), spec.ordinary()]
    small = [spec.evaluate(*call) for call in calls]
    monkeypatch.setattr(tools, "_FEW", 0)
    monkeypatch.setattr(tools, "_WORTH_KEEPING", 0)
    assert_identical([spec.evaluate(*call) for call in calls], small)


@pytest.mark.parametrize("odd", [1e30, 1e-30, 0, -torch.inf, torch.nan])
def test_recomputing_one_odd_row_of_a_large_call(spec, odd, monkeypatch):
    inputs, extras = spec.ordinary(shape=(70, 64))
    inputs[0][5] = odd
    grad = torch.randn_like(spec.call(*inputs, *extras))
    _assert_agrees_with_the_definition(lambda: spec.evaluate(inputs, extras, grad), monkeypatch)


def _smoothed(x, y):
    labels = y.argmax(1).where(y[:, 0] > -1, -100)
    return so.cross_entropy(x, labels, label_smoothing=0.1) + 0 * y.sum()


CONVERGED = {
    "nearly parallel": lambda x, y: so.angle_between(x, x.detach() + 1e-3 * y),
    "nearly opposite": lambda x, y: so.angle_between(x, 1e-3 * y - x.detach()),
    "collapsed": lambda x, y: so.safe_cdist(x[:7].repeat(10, 1), torch.cat([x[:7], y])),
    "smoothed": _smoothed,
    "one huge element": lambda x, y: so.safe_norm(x.where(y < y.max(), 1e30) + 0 * y),
    "half": lambda x, y: so.softmax_kl(x.bfloat16(), y.bfloat16()),
}


@pytest.mark.parametrize("name", CONVERGED)
def test_inputs_that_have_a_shortcut_of_their_own(name, monkeypatch):
    inputs = [torch.randn(70, 64, requires_grad=True) for _ in range(2)]

    def evaluate():
        value = CONVERGED[name](*inputs)
        return value, torch.autograd.grad(value.sum(), inputs)

    _assert_agrees_with_the_definition(evaluate, monkeypatch)


def _assert_agrees_with_the_definition(evaluate, monkeypatch):
    value, gradients = evaluate()
    monkeypatch.setattr(shortcuts, "accepts", lambda *_: False)
    exact_value, exact_gradients = evaluate()
    tolerance = max(32 * torch.finfo(torch.float32).eps, torch.finfo(value.dtype).eps)
    for got, want in zip((value, *gradients), (exact_value, *exact_gradients), strict=True):
        # Terms cancel, so a row is as accurate as its largest element or an ordinary one.
        sizes = torch.atleast_1d(want).nan_to_num(0, 0, 0).abs()
        scale = sizes.amax(-1, keepdim=True).clamp_min(sizes.median()) if want.ndim else sizes
        same = (got == want) | (got.isnan() & want.isnan())
        assert (same | ((got - want).abs() <= tolerance * scale)).all()
