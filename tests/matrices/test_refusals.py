"""Wrong matrices and undetermined gradients are refused, and healthy uses are not."""

import functools

import numpy as np
import pytest
import scipy.linalg
import torch
from torch.func import grad, vmap

import safeops as so

from ..floats import assert_identical
from .hard_inputs import TURN
from .inputs import covariance, posterior

T = torch.tensor
SYMMETRIC = {
    "safe_sqrtm": so.safe_sqrtm,
    "safe_powm": lambda a: so.safe_powm(a, 0.5),
    "safe_logm": so.safe_logm,
    "matrix_function": lambda a: so.matrix_function(a, torch.exp),
    "safe_eigh": lambda a: so.safe_eigh(a).eigenvalues,
    "psd_logdet": so.psd_logdet,
}
symmetric = pytest.mark.parametrize("name", SYMMETRIC)
A, SKEW = T([[4.0, 1], [1, 3]]), T([[0.0, 1], [-1, 0]])


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@symmetric
@pytest.mark.parametrize("scale", [2.0**-70, 1, 2.0**70])
def test_a_matrix_that_is_not_symmetric(name, scale):
    batch = torch.stack([A, A + SKEW / 16]) * scale
    for call in SYMMETRIC[name], vmap(SYMMETRIC[name]):
        with pytest.raises(ValueError, match=rf"^{name}: input must be symmetric.*A.mT\) / 2"):
            call(batch)


@pytest.mark.parametrize("name", ["safe_sqrtm", "psd_logdet"])
def test_in_a_graph_that_is_an_assertion(name):
    call = compiled(SYMMETRIC[name])
    torch.testing.assert_close(call(A), SYMMETRIC[name](A))
    with pytest.raises(RuntimeError, match="input must be symmetric"):
        call(A + SKEW)


@symmetric
def test_within_the_limit_the_symmetric_part_is_read(name):
    a = (A + SKEW / 32).requires_grad_()
    value = SYMMETRIC[name](a)
    (gradient,) = torch.autograd.grad(value, a, torch.rand_like(value))
    assert_identical(value, SYMMETRIC[name](A))
    assert_identical(gradient, gradient.mT)


def test_the_limit_in_float64_leaves_room_for_gradcheck():
    with pytest.raises(ValueError, match=r"above 0\.01%"):
        so.safe_sqrtm((A + SKEW / 1024).double())
    small = (A.double() / 1000).requires_grad_()
    for fast_mode in False, True:
        assert torch.autograd.gradcheck(so.safe_sqrtm, small, fast_mode=fast_mode)


def test_the_deliberate_repair_takes_any_matrix():
    assert_identical(so.clamp_eigenvalues(A + SKEW), A)


@pytest.mark.parametrize("unit", [1, 0.03])
def test_the_error_shows_how_to_write_fid(unit):
    a, b = (covariance(100, torch.full((64,), unit), torch.float64) for _ in range(2))
    with pytest.raises(ValueError, match=r"safe_sqrtm\(root @ b @ root\).trace\(\)"):
        so.safe_sqrtm(a @ b)
    root, want = so.safe_sqrtm(a), np.trace(scipy.linalg.sqrtm((a @ b).numpy())).real
    assert so.safe_sqrtm(root @ b @ root).trace().item() == pytest.approx(want, rel=1e-9)


def test_logdet_refuses_a_matrix_that_is_plainly_indefinite():
    for a in -torch.eye(3), T([1, -0.13]).diag(), T([[0.0, 1], [1, 0]]), T([[1, 1.13], [1.13, 1]]):
        with pytest.raises(ValueError, match=r"^psd_logdet: input must be positive semidefinite"):
            so.psd_logdet(a)
    assert so.psd_logdet(T([1, -0.12]).diag()).isfinite()
    with pytest.raises(RuntimeError, match="must be positive semidefinite"):
        compiled(so.psd_logdet)(-torch.eye(3))


def kalman_covariances():
    step, observe = torch.eye(6) + 0.1 * torch.ones(3).diag(3), torch.randn(3, 6)
    p = torch.eye(6) * 100
    for _ in range(100):
        p = step @ p @ step.T + 1e-3 * torch.eye(6)
        gain = p @ observe.T @ (observe @ p @ observe.T + 0.01 * torch.eye(3)).inverse()
        yield (p := (torch.eye(6) - gain @ observe) @ p)


def weighted_covariance_under_autocast():
    x = torch.randn(16, 64) + 1
    with torch.autocast("cpu", torch.bfloat16):
        return x.T * torch.rand(16) @ x / 16


@pytest.mark.parametrize(
    "healthy",
    [
        lambda: posterior(last=12),
        lambda: posterior(last=5, seen=50, noise=1e-3),
        lambda: torch.stack([*kalman_covariances()]),
        weighted_covariance_under_autocast,
    ],
)
def test_healthy_covariances_are_not_refused(healthy):
    a = healthy()
    assert all(SYMMETRIC[name](a).isfinite().all() for name in ("safe_sqrtm", "psd_logdet"))


# Gradients at a tie


def on_eigh(a, f):
    w, v = so.safe_eigh(a)
    return v * f(w).unsqueeze(-2) @ v.mT


def on_svd(a, f):
    u, s, vh = so.safe_svd(a)
    return u * f(s).unsqueeze(-2) @ vh


def turned(*values):
    return T(TURN * values @ TURN.T).float()


def gradient_of(loss, a, create_graph=False):
    a = a.clone().requires_grad_()
    return torch.autograd.grad(loss(a), a, create_graph=create_graph)[0]


WEIGHTS = T([[0.3, 1, -0.5], [0.8, -0.7, 0.2], [0.1, 0.6, 0.9]])
UNDETERMINED = {
    "root of the identity": (torch.eye(3), torch.sqrt, WEIGHTS),
    "one element of it": (torch.eye(2), torch.sqrt, T([[0.0, 1], [0, 0]])),
    "its sum": (torch.eye(3), torch.sqrt, torch.ones(3, 3)),
    "logarithm, which is 0 there": (torch.eye(3), torch.log, WEIGHTS),
    "a tie but for rounding": (turned(1, 1, 2), torch.exp, WEIGHTS),
    "a null space": (turned(0, 0, 2), lambda w: (w + 0.1).rsqrt(), WEIGHTS),
    "the zero matrix": (torch.zeros(3, 3), torch.clone, WEIGHTS),
    "in small units": (turned(1, 1, 2) * 1e-20, torch.sqrt, WEIGHTS * 1e-10),
    "in bfloat16": (torch.eye(3).bfloat16(), torch.sqrt, WEIGHTS),
}


@pytest.mark.parametrize("route", [on_eigh, on_svd])
@pytest.mark.parametrize("name", UNDETERMINED)
def test_an_undetermined_gradient_is_refused(name, route):
    a, f, weights = UNDETERMINED[name]
    advice = "matrix_function" if route is on_eigh else "nearest_rotation.*matrix_function"
    with pytest.raises(RuntimeError, match=advice):
        gradient_of(lambda a: (route(a, f) * weights).sum(), a)


def test_it_is_refused_under_every_transform():
    def loss(a):
        return on_eigh(a, torch.sqrt)[0, 1]

    for refused in (
        functools.partial(gradient_of, loss, create_graph=True),
        functools.partial(gradient_of, compiled(loss)),
        lambda a: vmap(grad(loss))(torch.stack([A, a])),
        torch.func.jacrev(lambda a: on_eigh(a, torch.sqrt)),
    ):
        assert refused(A).isfinite().all()
        with pytest.raises(RuntimeError, match="matrix_function"):
            refused(torch.eye(2))
    batched = torch.autograd.functional.jacobian(loss, torch.eye(2), vectorize=True)
    assert batched.isnan().all()


def subspace(v):
    return (v[:, :2] @ v[:, :2].T * WEIGHTS.to(v)).sum()


HEALTHY = {
    "top eigenvector": lambda w, v: v[0, 2] * v[1, 2],
    "top pair and a sum": lambda w, v: v[0, 2] * v[1, 2] * w[2] / w.sum(),
    "subspace": lambda w, v: subspace(v),
    "subspace and the other value": lambda w, v: subspace(v) * w[2],
    "subspace and a sum": lambda w, v: subspace(v) + w.square().sum(),
    "sum over the values": lambda w, v: w.exp().sum(),
    "a floor above the tie": lambda w, v: (v * w.clamp_min(1.5).rsqrt() @ v.T * WEIGHTS).sum(),
    "a cut-off above the tie": lambda w, v: (v * (w - 1.5).relu() @ v.T * WEIGHTS).sum(),
}


@pytest.mark.parametrize("tie", [0, 1])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_determined_gradient_is_right(name, tie):
    loss = HEALTHY[name]
    for a in turned(tie, tie, 3), T([tie, tie, 3.0]).diag():
        want = np.zeros((3, 3))
        for index in np.ndindex(3, 3):
            step = np.zeros((3, 3))
            step[index] = 1e-6
            ends = (scipy.linalg.eigh(a.numpy() + sign * (step + step.T) / 2) for sign in (1, -1))
            up, down = (loss(*map(T, factors)).item() for factors in ends)
            want[index] = (up - down) / 2e-6
        got = gradient_of(lambda a: loss(*so.safe_eigh(a)), a)
        np.testing.assert_allclose(got, want, atol=1e-5 * abs(want).max())


def test_the_svd_of_a_rotation_has_a_polar_factor_and_a_nuclear_norm():
    def loss(a):
        u, s, vh = so.safe_svd(a)
        return (u @ vh * WEIGHTS).sum() + s.sum()

    rotation = T(TURN).float()
    want = (WEIGHTS - rotation @ WEIGHTS.T @ rotation) / 2 + rotation
    torch.testing.assert_close(gradient_of(loss, rotation), want)


@pytest.mark.parametrize("route", [on_eigh, on_svd])
def test_a_chance_tie_in_a_large_matrix_is_not_refused(route, dtype):
    values, basis = torch.linspace(1, 3, 96).double(), torch.linalg.qr(torch.randn(96, 96))[0]
    values[40] = values[41]
    basis = torch.linalg.qr(basis.double())[0]
    a, weights = (basis * values @ basis.T).to(dtype), torch.randn(96, 96).to(dtype)
    got = gradient_of(lambda a: (route(a, torch.clone) * weights).sum(), a).double()
    want = weights.double() if route is on_svd else (weights + weights.T).double() / 2
    assert (got - want).norm() <= max(0.05, 3 * torch.finfo(dtype).eps ** 0.5) * want.norm()
