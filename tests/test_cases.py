"""Faults that people met with the core operators' torch counterparts, and the right answers."""

from math import nan

import mpmath as mp
import pytest
import torch

import safeops as so

from .specs.sigmoids import exact_sigmoid

T = torch.tensor
CLOSE = mp.mpf(T(1000.001).item())

# name: (function, x, value, gradient of its sum)
CASES = {
    "division by 0": (lambda d: so.safe_div(2, d), [0, 4], [0, 0.5], [0, -0.125]),
    "unused quotient": (lambda w: so.safe_div(w, T([2.0, 0.0]))[0], [3, 3], 1.5, [0.5, 0]),
    "tiny over tiny": (lambda d: so.safe_div(1e-30, d), [1e-25], 1e-5, -1e20),
    "cube root of black": (
        lambda t: torch.where(t > 0.01, so.safe_pow(t, 1 / 3), 7 * t),
        [0, 0.125],
        [0, 0.5],
        [7, 4 / 3],
    ),
    "negative base": (lambda c: so.safe_pow(c, T([0.3, 0.7])).prod(), [-0.2, 0.9], 0, [0, 0]),
    "equal points": (lambda a: so.safe_sqrt((a - T([1, 2])).square().sum()), [1, 2], 0, [0, 0]),
    "lower tail": (so.stable_sigmoid, [-95], exact_sigmoid(-95), exact_sigmoid(-95)),
    "upper tail": (so.stable_sigmoid, [20], 1, exact_sigmoid(20) * exact_sigmoid(-20)),
    "bias added in place": (lambda x: so.stable_sigmoid(x).add_(1), [0], 1.5, 0.25),
    "empty mask": (lambda x: so.masked_mean(x, torch.zeros(2)), [0.3, 0.7], 0, [0, 0]),
    "NaN padding": (lambda x: so.masked_mean(x, T([1, 0, 1])), [1, nan, 2], 1.5, [0.5, 0, 0.5]),
    "huge values": (lambda x: so.masked_mean(x, None), [3e38, 3e38], 3e38, [0.5, 0.5]),
    "negative label": (lambda p: so.sqrt_diff_loss(p, T([-1e-4]), quartic=10), [0.25], 0.875, 6),
    "prediction of 0": (lambda p: so.sqrt_diff_loss(p, T([1.0]), quartic=10), [0], 11, -1),
    "close prediction": (
        lambda p: so.sqrt_diff_loss(p, T([1000.0])),
        [1000.001],
        (mp.sqrt(CLOSE) - mp.sqrt(1000)) ** 2,
        1 - mp.sqrt(1000 / CLOSE),
    ),
}


@pytest.mark.xdist_group("core cases")
@pytest.mark.parametrize("name", CASES)
def test_case(name, path):
    function, x, *expected = CASES[name]
    x = T(x, dtype=torch.float32, requires_grad=True)
    value = function(x)
    for got, want in zip((value, *torch.autograd.grad(value.sum(), x)), expected, strict=True):
        want = [float(w) for w in (want if isinstance(want, list) else [want])]
        assert got.flatten().tolist() == pytest.approx(want, rel=1e-6, abs=2e-45)


def test_hessian_where_the_incoming_gradient_is_0(path):
    hessian = torch.autograd.functional.hessian(lambda x: (so.safe_sqrt(x) - 1) ** 2, T(1.0))
    assert hessian == 0.5
