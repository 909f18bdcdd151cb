"""The generic tests go red when an operator is broken on purpose."""

import pytest
import torch

from safeops._engine.backends import shortcuts
from safeops._ops.roots import SafeSqrt
from safeops._ops.sigmoids import StableSigmoid

from .rules import test_1_exact, test_2_finite, test_3_edges
from .specs import BY_ID


@pytest.fixture(autouse=True)
def _without_shortcuts(monkeypatch):
    monkeypatch.setattr(shortcuts, "accepts", lambda *_: False)


def assert_turns_red(test, name, monkeypatch, *damage):
    arguments = BY_ID[name], torch.float32, "plain", "cpu"
    test(*arguments)
    monkeypatch.setattr(*damage)
    with pytest.raises(AssertionError):
        test(*arguments)


def test_a_broken_edge(monkeypatch):
    damage = SafeSqrt, "zero_gradient_where", lambda self, call, wrt, x: x < 0
    assert_turns_red(test_3_edges.test_value_and_gradient, "safe_sqrt", monkeypatch, *damage)


def test_a_missing_domain_check(monkeypatch):
    damage = SafeSqrt, "value", lambda self, call, x: x.sqrt()
    assert_turns_red(test_2_finite.test_finite_in_finite_out, "safe_sqrt", monkeypatch, *damage)


@pytest.mark.parametrize(
    "gradient",
    [
        lambda self, call, wrt, grad, x: grad * x.sigmoid() * (1 - x.sigmoid()),
        lambda self, call, wrt, grad, x, right=StableSigmoid.gradient: (
            right(self, call, wrt, grad, x) * 1.000002
        ),
    ],
    ids=["loses the tail", "off by 20 ULP"],
)
def test_a_broken_gradient(gradient, monkeypatch):
    test = test_1_exact.test_within_the_bounds_of_mpmath
    assert_turns_red(test, "stable_sigmoid", monkeypatch, StableSigmoid, "gradient", gradient)
