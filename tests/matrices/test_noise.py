"""A value that rounding the input can't explain is kept, and one that it made counts as 0."""

from dataclasses import replace

import mpmath as mp
import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

import safeops as so

from ..floats import DTYPES, to_mp
from ..specs import BY_ID
from . import hard_inputs, oracles
from .inputs import covariance


def distance(got, want):
    want = np.asarray(want, float)
    return np.linalg.norm(got.detach().double().numpy() - want) / np.linalg.norm(want)


@st.composite
def features(draw, least=2, most=8):
    """The units of some features, in any order, and a dtype that holds their squares."""
    torch.default_generator.manual_seed(draw(st.integers(0, 999)))
    dtype, n = draw(st.sampled_from(DTYPES)), draw(st.integers(least, most))
    decades = draw(st.sampled_from([0, 1] if dtype is torch.float16 else [0, 1, 3]))
    return torch.logspace(-decades, decades, n)[torch.randperm(n)], dtype


def determined(a, left, values, right):
    """The values that are 8 times what rounding every element the worst way could make of 0."""
    reach = np.diag(abs(left.T) @ abs(to_mp(a)) @ abs(right)) * torch.finfo(a.dtype).eps
    return np.array(abs(values) > 8 * reach, bool)


def assert_kept(got, exact, is_determined):
    tolerance = max(2 * torch.finfo(got.dtype).eps, 1e-3)
    want = np.array(exact, float)[is_determined]
    np.testing.assert_allclose(got.double().numpy()[is_determined], want, rtol=tolerance)


@given(features(), st.sampled_from([1, 3, 50]), st.sampled_from([0, 30, 1000]))
def test_a_determined_eigenvalue_is_kept(drawn, samples, ridge):
    units, dtype = drawn
    a = covariance(samples, units, dtype)
    a = a + (a.diag() * min(ridge * torch.finfo(dtype).eps, 1)).diag()
    values, vectors = oracles.eigh(to_mp(a))
    is_determined = determined(a, vectors, values, vectors)
    # float64 has no wider type to be factorised in.
    is_determined &= np.array(abs(values) > max(values) * 1e-12, bool)
    got = so.safe_eigh(a).eigenvalues
    assert (got.diff() >= 0).all()
    for value in np.array(values, float)[is_determined]:
        assert (got.double() / value - 1).abs().min() <= max(torch.finfo(dtype).eps, 1e-3)
    if is_determined.all():
        logarithm = so.safe_logm(a).double().trace().item()
        tolerance = max(torch.finfo(dtype).eps, 1e-4) * float(sum(abs(mp.log(x)) for x in values))
        assert logarithm == pytest.approx(float(sum(map(mp.log, values))), abs=tolerance)


@given(features(), st.integers(2, 12), st.booleans())
def test_a_determined_singular_value_is_kept(drawn, rows, transposed):
    units, dtype = drawn
    a = (torch.randn(rows, len(units)) * units).to(dtype)
    a = a.T if transposed else a
    u, values, vh = oracles.svd(to_mp(a))
    assert_kept(so.safe_svd(a).S, values, determined(a, u, values, vh.T))


@given(features(least=3, most=48), st.floats(0, 0.6), st.sampled_from([0, 2]))
def test_rounding_adds_no_rank(drawn, share, mean):
    units, dtype = drawn
    rank = 1 + int(share * len(units))
    a = covariance(rank, units, dtype, mean)
    assert so.safe_eigh(a).eigenvalues.count_nonzero() <= rank
    product = torch.randn(20, rank).to(dtype) @ (torch.randn(rank, len(units)) * units).to(dtype)
    assert so.safe_svd(product).S.count_nonzero() <= rank


def test_underflow_in_float16_adds_no_rank():
    x = (torch.randn(200, 1, 2) * torch.tensor([1e-3, 1])).half()
    assert not so.safe_eigh(x.mT @ x).eigenvalues[:, 0].any()


@pytest.mark.parametrize("n", [3, 40])
def test_a_constant_feature_is_not_inverted(n, dtype):
    units = torch.ones(n).index_fill(0, torch.tensor(1), 0)
    a = covariance(10 * n, units, dtype)
    want = scipy.linalg.pinvh(a.double().numpy())
    assert distance(so.safe_powm(a, -1), want) <= 64 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["safe_sqrtm", "safe_powm", "safe_logm"])
def test_the_bounds_hold_whatever_the_condition(name, dtype):
    assert replace(BY_ID[name], hard=hard_inputs.ill_conditioned).misses(dtype, "cpu") == []


def test_whitening_features_in_mixed_units():
    a = covariance(5000, torch.tensor([15000.0, 10, 1])).requires_grad_()
    for whiten in (lambda a: so.safe_powm(a, -0.5), lambda a: so.matrix_function(a, torch.rsqrt)):
        white = whiten(a).double()
        torch.testing.assert_close(
            white @ a.double() @ white, torch.eye(3).double(), atol=1e-5, rtol=0
        )
    (gradient,) = torch.autograd.grad(so.safe_logm(a).trace(), a)
    np.testing.assert_allclose(gradient, scipy.linalg.inv(a.detach().double().numpy()), rtol=1e-4)


@pytest.mark.parametrize("ridge", [1e-4, 1e-5, 2e-6, 1e-6])
@pytest.mark.parametrize(("n", "samples"), [(8, 2), (64, 16)])
def test_the_callers_own_ridge_is_kept(n, samples, ridge):
    a = covariance(samples, torch.ones(n)) + ridge * torch.eye(n)
    want = np.log(scipy.linalg.eigvalsh(a.double().numpy())).sum()
    assert so.safe_logm(a).trace().item() == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_whitening_under_autocast(dtype):
    x = torch.randn(8, 32)
    with torch.autocast("cpu", dtype):
        white = so.safe_powm(x.T @ x / 8, -0.5)
    want = np.linalg.norm(scipy.linalg.pinv(x.double().numpy() / 8**0.5))
    assert white.double().norm().item() == pytest.approx(want, rel=0.02)


def test_a_small_true_value_keeps_its_place_beside_larger_noise():
    a = torch.block_diag(torch.tensor([[1, 1], [1, 1 + 2.0**-23]]), torch.tensor(1e-12))
    values, vectors = so.safe_eigh(a)
    torch.testing.assert_close(values, torch.tensor([0, 1e-12, 2]), rtol=1e-6, atol=0)
    assert vectors[2].abs().tolist() == [0, 1, 0]
    torch.testing.assert_close(so.safe_svd(a).S, values.flip(0), rtol=1e-6, atol=0)


def test_close_neighbours_are_not_chained_into_one_tie():
    x = torch.randn(1024, 256) + 3
    a, weights = x.T @ x / 1024, torch.randn(256, 256)
    exact, basis = scipy.linalg.eigh(a.double().numpy())
    slopes = 1 / np.add.outer(exact**0.5, exact**0.5)
    want = basis @ (slopes * (basis.T @ (weights + weights.T).numpy() @ basis)) @ basis.T / 2
    a.requires_grad_()
    (w, v), (u, s, vh) = so.safe_eigh(a), so.safe_svd(a)
    for root in v * w.sqrt() @ v.T, u * s.sqrt() @ vh:
        (gradient,) = torch.autograd.grad((root * weights).sum(), a)
        assert distance((gradient + gradient.T) / 2, want) < 1e-3


@given(features(least=3, most=3))
def test_the_nearest_rotation_turns_with_short_axes_too(drawn):
    units, dtype = drawn
    a = (torch.linalg.qr(torch.randn(3, 3))[0] * units).to(dtype).requires_grad_()
    weights, at = torch.randn(3, 3).to(dtype), to_mp(a.detach())
    rotation = so.nearest_rotation(a, proper=False)
    (gradient,) = torch.autograd.grad(rotation, a, weights)
    u, values, vh = oracles.svd(at)
    turned = u.T @ to_mp(weights) @ vh.T
    want = u @ ((turned - turned.T) / np.add.outer(values, values)) @ vh
    tolerance = max(64 * torch.finfo(dtype).eps, 1e-9)
    assert distance(rotation, u @ vh) <= tolerance
    assert distance(gradient, want) <= tolerance


def test_rounding_does_not_fix_the_turn_about_a_line(dtype):
    line, image = torch.randn(2, 3, 1, dtype=torch.float64)
    a = (image @ line.T).to(dtype).requires_grad_()
    (gradient,) = torch.autograd.grad(so.nearest_rotation(a), a, torch.randn(3, 3).sign().to(dtype))
    assert gradient.double().norm() < 6 / (line.norm() * image.norm())
