"""Faults that people met with torch's elementwise functions, and the right answers."""

from math import inf

import mpmath as mp
import pytest
import torch

import safeops as so

T = torch.tensor


def _twice_added(x):
    return so.safe_logaddexp(so.safe_logaddexp(x[0], x[1]), x[2])


# name: (function, x, value, gradient of its sum)
CASES = {
    "unused exp overflows": (
        lambda x: torch.where(x > 0, x + 1, so.safe_exp(x)),
        [-1, 120],
        [1 / mp.e, 121],
        [1 / mp.e, 1],
    ),
    "unused log of 0": (
        lambda x: so.piecewise(x > 0, torch.log, torch.neg, x),
        [0, 2],
        [0, mp.ln2],
        [-1, 0.5],
    ),
    "parallel vectors": (so.safe_acos, [1, -1, 1.0000001], [0, mp.pi, 0], [0, 0, 0]),
    "origin": (lambda v: so.safe_hypot(*v), [0, 0], [0], [0, 0]),
    "near the origin": (lambda v: so.safe_atan2(*v), [1e-20, 1e-20], [mp.pi / 4], [5e19, -5e19]),
    "faint bin": (
        lambda v: so.safe_abs(torch.view_as_complex(v)),
        [3e-24, 4e-24],
        [5e-24],
        [0.6, 0.8],
    ),
    "impossible paths": (_twice_added, [-inf, -inf, 0.5], [0.5], [0, 0, 1]),
    "0 log 0": (lambda q: so.safe_xlogy(0.0, q), [0], [0], [0]),
    "saturated tanh": (so.tanh_log_det, [10], [-2 * mp.log(mp.cosh(10))], [-2 * mp.tanh(10)]),
    "large scale": (so.inverse_softplus, [95], [mp.log(mp.expm1(95))], [1]),
    "far tail": (
        so.stable_log_ndtr,
        [-1e5],
        [mp.log(mp.ncdf(-1e5))],
        [mp.npdf(-1e5) / mp.ncdf(-1e5)],
    ),
}


def assert_case(function, x, value, gradient, rel):
    got = function(x.requires_grad_())
    results = (got, *torch.autograd.grad(got.sum(), x))
    for result, want in zip(results, (value, gradient), strict=True):
        assert result.flatten().tolist() == pytest.approx(list(map(float, want)), rel=rel, abs=0)


@pytest.mark.xdist_group("elementwise cases")
@pytest.mark.parametrize("name", CASES)
def test_case(name, path):
    function, x, *expected = CASES[name]
    assert_case(function, T(x, dtype=torch.float32), *expected, rel=1e-6)


def test_a_probability_next_to_1_in_bfloat16(path):
    x = T([-(2.0**-10)], dtype=torch.bfloat16)
    value, slope = mp.log(-mp.expm1(x.item())), -1 / mp.expm1(-x.item())
    assert_case(so.log1mexp, x, [value], [slope], rel=2.0**-7)


def test_the_curvature_of_sinc_at_0(path):
    hessian = torch.autograd.functional.hessian(so.stable_sinc, T(0.0))
    assert hessian.item() == pytest.approx(float(-(mp.pi**2) / 3), rel=1e-6)
