"""What `safe_cholesky` adds to a diagonal, and what that does to its gradient."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from torch.profiler import profile

import safeops as so
from safeops._numerics import jitter as search

from ..floats import assert_identical
from .inputs import covariance, kernel, posterior

EPS = 2.0**-23


def need(a):
    return -scipy.linalg.eigvalsh(a.double().numpy())[0]


def correlations_with_missing_data():
    x = torch.randn(200, 5) @ torch.randn(5, 100) + 0.7 * torch.randn(200, 100)
    seen = (torch.rand(200, 100) > 0.2).float()
    x = (x - x.mean(0)) / x.std(0) * seen
    return x.T @ x / (seen.T @ seen)


INDEFINITE = {
    "missing data": correlations_with_missing_data,
    "posterior": lambda: posterior(last=12),
    "posterior that is all rounding": lambda: posterior(last=5, seen=14, noise=1e-6),
    "negative": lambda: -torch.eye(3),
    "no diagonal": lambda: torch.ones(4, 4) - torch.eye(4),
    "random": lambda: torch.randn(30, 30),
    "in small units": lambda: torch.block_diag(torch.ones(1) * 1e8, 2e-3 - 1e-3 * torch.eye(2)),
}


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("name", INDEFINITE)
def test_the_shift_is_near_what_the_matrix_needs(name, scale):
    a = INDEFINITE[name]().tril() * scale
    a = a + a.tril(-1).T
    factor, jitter = (x.double() for x in so.safe_cholesky(a, return_jitter=True))
    assert need(a) < jitter.min() == jitter.max() <= 3 * need(a) * (1 + EPS)
    shifted = a.double() + jitter.diag()
    assert (factor @ factor.T - shifted).abs().max() <= 2 * EPS * shifted.abs().max()


def test_a_singular_matrix_keeps_each_feature_in_its_units(dtype):
    units = torch.logspace(-1.5, 2, 12)
    a = covariance(samples=5, units=units, dtype=dtype)
    factor = so.safe_cholesky(a).double()
    sizes = a.diag().double().sqrt()
    error = (factor @ factor.T - a) / sizes / sizes[:, None]
    assert error.abs().max() <= 16 * torch.finfo(dtype).eps


def test_a_kernel_matrix_is_changed_little():
    a = kernel(torch.linspace(0, 1, 200))
    factor = so.safe_cholesky(a)
    assert (factor @ factor.mT - a).abs().max() <= 2**5 * EPS


@pytest.mark.parametrize("upper", [False, True])
def test_the_triangle_that_torch_reads(upper, device):
    a = (covariance(20, torch.ones(4)) + 0.1 * torch.randn(4, 4)).to(device).requires_grad_()
    got, want = so.safe_cholesky(a, upper=upper), torch.linalg.cholesky(a, upper=upper)
    assert_identical(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), a) for x in (got, want)))


def test_a_matrix_gets_the_same_shift_alone_in_a_batch_and_unread(monkeypatch):
    batch = torch.stack([torch.eye(3), torch.ones(3, 3), -torch.eye(3), torch.randn(3, 3)])
    together = so.safe_cholesky(batch, return_jitter=True)
    alone = zip(*(so.safe_cholesky(a, return_jitter=True) for a in batch), strict=True)
    assert_identical([*map(torch.stack, alone)], together)
    monkeypatch.setattr(search, "read_any", lambda _: None)
    assert_identical(so.safe_cholesky(batch, return_jitter=True), together)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="backward computes the factor again")
@pytest.mark.parametrize("function", [so.safe_cholesky, so.psd_logdet])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_healthy_matrix_is_factorised_once(function, compiled, device, monkeypatch):
    monkeypatch.setattr(so._engine.check, "can_read", lambda _: False)
    monkeypatch.setattr(so._engine.backends.shortcuts, "accepts", lambda *_: False)
    a = covariance(20, torch.ones(4)).to(device).requires_grad_()
    call = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    call(a)
    with profile() as run:
        call(a).sum().backward()
    assert sum(event.name == "aten::linalg_cholesky_ex" for event in run.events()) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("a", [kernel(torch.linspace(0, 5, 100).double()), posterior(12).double()])
@pytest.mark.parametrize("create_graph", [False, True])
def test_scaling_a_shifted_matrix(a, dtype, create_graph):
    """log det(c A) is n log c + log det A, and the factor of c A is sqrt(c) L."""
    a, log_scale = a.to(dtype), torch.zeros((), dtype=dtype, requires_grad=True)
    assert so.safe_cholesky(a, return_jitter=True)[1].all()
    rise = so.psd_logdet(4 * a) - so.psd_logdet(a)
    assert rise.item() == pytest.approx(len(a) * math.log(4), rel=1e-5)
    for function in so.psd_logdet, lambda a: 2 * so.safe_cholesky(a).diag().log().sum():
        value = function(a * log_scale.exp())
        (slope,) = torch.autograd.grad(value, log_scale, create_graph=create_graph)
        assert slope.item() == pytest.approx(len(a), rel=0.02)


@pytest.mark.parametrize(
    ("function", "a"),
    [
        (so.safe_cholesky, [[1, 3, 0], [3, 1.1, 0.2], [0, 0.2, -0.4]]),
        (so.safe_cholesky, [[1, 1.2], [1.2, 0.9]]),
        (so.psd_logdet, [[1, 1.0], [1.0, 0.9]]),
    ],
)
def test_the_derivatives_are_those_of_the_shifted_result(function, a):
    a = torch.tensor(np.array(a), requires_grad=True)
    assert torch.autograd.gradcheck(lambda a: function(a + a.T), a, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda a: function(a + a.T), a)
