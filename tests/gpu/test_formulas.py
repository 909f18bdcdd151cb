"""The formulas as a GPU kernel has them, without float64, and as a GPU runs them unfused."""

import pytest
import torch

import safeops as so
from safeops._engine import derivatives, rules
from safeops._numerics import wide_distances

from ..floats import random_floats
from ..rules import test_2_finite, test_3_edges
from ..specs import BY_ID
from ..vectors.support import assert_relative
from .disguise import as_gpu


@pytest.fixture
def narrow(monkeypatch):
    def narrowed(formula, position):
        def run(op, call, *arguments, **options):
            needed = rules.needs_float64(op, call, arguments[position])
            return formula(op, call._replace(allows_float64=needed), *arguments, **options)

        return run

    monkeypatch.setattr(rules, "value", narrowed(rules.value, 0))
    monkeypatch.setattr(derivatives, "gradients", narrowed(derivatives.gradients, 2))
    with as_gpu():
        yield


def assert_keeps_the_rules(spec):
    assert spec.misses(torch.float32, "cpu")[:3] == []
    test_2_finite.test_finite_in_finite_out(spec, torch.float32, "plain", "cpu")
    test_3_edges.test_value_and_gradient(spec, torch.float32, "plain", "cpu")


def test_the_rules_hold_without_float64(spec, narrow):
    assert_keeps_the_rules(spec)


def test_a_product_leaves_the_range_only_if_it_must(narrow):
    generator = torch.Generator().manual_seed(0)
    a, b, grad = (random_floats((20000,), torch.float32, generator) for _ in range(3))
    got = BY_ID["safe_div"].evaluate((a, b), grad=grad)[1][1]
    largest = torch.finfo(got.dtype).max
    exact = (-grad.double() * a / b / b).clamp(-largest, largest)
    torch.testing.assert_close(got.double(), exact, rtol=4 * 2.0**-23, atol=2.0**-148)


def test_a_policy_close_to_its_reference(narrow):
    reference = torch.randn(20, 300) * 6
    policy = reference + torch.randn(20, 300) * 1e-3 + 0.37
    log_p, log_q = (x.double().log_softmax(-1) for x in (policy, reference))
    exact = (log_q.exp() * (log_q - log_p)).sum(-1)
    torch.testing.assert_close(so.softmax_kl(policy, reference).double(), exact, rtol=2e-5, atol=0)


def test_small_angles_and_divergences_keep_their_digits(narrow):
    x = torch.rand(20, 50) + 0.5
    y = x + torch.randn(20, 50) * 1e-5
    u, v = (z.double() / z.double().norm(dim=-1, keepdim=True) for z in (x, y))
    assert_relative(so.angle_between(x, y), 2 * ((u - v).norm(dim=-1) / 2).asin())
    log_x = x.log()
    assert_relative(so.kl_div(log_x, y, reduction="none"), y * (y.double().log() - log_x))


@pytest.mark.specs(where=lambda spec: spec.name == "safe_cdist")
def test_unfused_cdist_keeps_the_rules(spec, monkeypatch):
    monkeypatch.setattr(wide_distances, "_CPU_BLOCK", 7)
    with as_gpu():
        assert_keeps_the_rules(spec)


@pytest.mark.parametrize("squared", [False, True])
def test_unfused_cdist_agrees_with_the_cpu_on_odd_points(squared):
    x, y = torch.randn(2, 6, 3), torch.randn(1, 7, 3)
    x[0, 0, 0], x[0, 1, 1], x[1, 2], y[0, 3, 2] = torch.nan, torch.inf, y[0, 0], 3e38
    grad = torch.rand(2, 6, 7)
    grad[0, 0] = 0

    def evaluate():
        inputs = [points.clone().requires_grad_() for points in (x, y)]
        value = so.safe_cdist(*inputs, squared=squared)
        return value, torch.autograd.grad(value, inputs, grad)

    expected = evaluate()
    with as_gpu():
        torch.testing.assert_close(evaluate(), expected, equal_nan=True)
