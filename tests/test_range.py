"""Results that fit, though an intermediate of the obvious formula would not."""

import mpmath as mp
import pytest
import torch

import safeops as so

T = torch.tensor


def _by_backward(function, x):
    return torch.autograd.grad(function(x.requires_grad_()), x)[0]


@pytest.mark.parametrize("gradient", [_by_backward, lambda f, x: torch.func.grad(f)(x)])
def test_the_gradient_of_a_softmax_in_its_tail(gradient, path):
    def exact(logit):
        p = 1 / (1 + mp.exp(-logit))
        return p * mp.log(2 * p) + (1 - p) * mp.log(2 * (1 - p))

    got = gradient(lambda target: so.softmax_kl(torch.zeros(2), target), T([20.0, 0.0]))
    assert got[0].item() == pytest.approx(float(mp.diff(exact, 20)), rel=1e-6, abs=0)


def test_a_tiny_weight_times_a_tiny_incoming_gradient(path):
    x = T([1e20], requires_grad=True)
    so.mse_loss(x, T([0.0]), mask=T([1e-20]), reduction="sum").backward(T(1e-30))
    assert x.grad.item() == pytest.approx(2e-30, rel=1e-6, abs=0)


def test_weighted_terms_that_overflow_both_ways(path):
    x, weights = T([[1e300, -2e300], [1e30, 1e30]], dtype=torch.float64)
    assert so.masked_sum(x, weights) == torch.finfo(torch.float64).min


def test_terms_of_a_broadcast_gradient_that_overflow_both_ways():
    scale = T(1.0, requires_grad=True)
    so.safe_mul(T([2.0**100, -(2.0**100), 3]), scale).backward(T([2.0**100, 2.0**100, 0]))
    assert scale.grad == 0
    scale.grad = None
    so.safe_mul(T([2.0**100, -(2.0**101)]), scale).backward(T([2.0**100, 2.0**100]))
    assert scale.grad == torch.finfo(torch.float32).min
