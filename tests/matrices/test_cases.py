"""Faults that people met with matrices and rotations in torch, and the right answers."""

from math import nan, pi

import mpmath as mp
import numpy as np
import pytest
import torch

import safeops as so

from ..floats import to_mp
from . import oracles

T = torch.tensor
IDENTITY = torch.eye(3)


def symmetric(x):
    """[[a, b], [b, c]] from (b, a, c)."""
    return x[np.array([[1, 0], [0, 2]])]


def gram(x):
    return x[:, None] * x


def skew(v):
    return torch.linalg.cross(IDENTITY, v.expand(3, 3))


def about_z(t):
    return torch.linalg.matrix_exp(skew(t * IDENTITY[2]))


def top_vector_product(x):
    top = so.safe_eigh(IDENTITY + gram(x)).eigenvectors[:, 2]
    return top[0] * top[1]


def refactored(x):
    factor = so.safe_cholesky(gram(x))
    return factor @ factor.mT


def twice(x):
    """A batch, as the kernels of the other tests take it."""
    return torch.stack([x, x])


_whiten = oracles.spectral(lambda x: 1 / mp.sqrt(x))

# name: (function, x, the function in mpmath)
BY_ORACLE = {
    "whitening, nearly repeated": (
        lambda x: so.safe_powm(symmetric(x), -0.5),
        [1e-6, 1, 1.000001],
        lambda x: _whiten(symmetric(x)),
    ),
    "whitening one sample": (
        lambda x: so.safe_powm(gram(x), -0.5)[0],
        [0.1, 0.7, 0.3],
        lambda x: x * x[0] / oracles.length(x) ** 3,
    ),
    "top eigenvector": (top_vector_product, [2, 1, 0], lambda x: x[0] * x[1] / (x @ x)),
    "large singular factor": (refactored, [1e3, 2e3, 3e3], gram),
    "log-determinant": (
        lambda x: so.psd_logdet(symmetric(x)),
        [1, 2, 3],
        lambda x: mp.log(x[1] * x[2] - x[0] ** 2),
    ),
}
# name: (function, x, value, gradient of its sum)
BY_HAND = {
    "root of the identity": (
        lambda x: so.safe_sqrtm(symmetric(x)),
        [0, 1, 1],
        np.eye(2),
        [1, 0.5, 0.5],
    ),
    "root of zero": (lambda x: so.safe_sqrtm(symmetric(x)), [0, 0, 0], 0, 0),
    "unused NaN matrix": (
        lambda x: so.safe_sqrtm(x.view(2, 1, 1) * IDENTITY)[0].trace(),
        [4, nan],
        6,
        [0.75, 0],
    ),
    "nearest to zero": (lambda x: so.nearest_rotation(x.view(2, 2)), [0] * 4, np.eye(2), 0),
    "zero vector": (lambda v: so.rotvec_to_matrix(twice(v))[0, 2, 1], [0, 0, 0], 0, [1, 0, 0]),
    "half turn": (
        lambda v: so.matrix_to_rotvec(twice(T([1.0, -1, -1]).diag() @ (IDENTITY + skew(v))))[0],
        [0, 0, 0],
        [pi, 0, 0],
        [1, pi / 2, -pi / 2],
    ),
    "equal rotations": (lambda t: so.rotation_angle(*twice(twice(about_z(t))))[0], [0.7], 0, 0),
    "small angle": (
        lambda t: so.rotation_angle(*torch.stack([twice(about_z(t)), twice(IDENTITY)]))[0],
        [1e-6],
        1e-6,
        1,
    ),
}
# name: (function, x, the first row of its sum's Hessian)
HESSIANS = {
    "logarithm": (lambda x: so.safe_logm(symmetric(x)), [0, 1, 1], [-2, -1, -1]),
    "Kabsch": (
        lambda x: so.nearest_rotation(x.view(2, 2))[:, 0],
        [1, 0, 0, 1],
        [0, 0.25, -0.25, 0],
    ),
    "Rodrigues": (so.rotvec_to_matrix, [0, 0, 0], [-2, 1, 1]),
}


def assert_near(got, want):
    want = np.broadcast_to(np.asarray(want, float), got.shape)
    assert abs(got.detach().numpy() - want).max() <= 4e-6 * abs(want).max(), got


def assert_right(function, x, value, gradient):
    x = T(x, dtype=torch.float32, requires_grad=True)
    assert_near(got := function(x), value)
    assert_near(torch.autograd.grad(got.sum(), x)[0], gradient)


@pytest.mark.parametrize("name", BY_ORACLE)
def test_against_an_oracle(name):
    function, x, exact = BY_ORACLE[name]
    at = to_mp(T(x, dtype=torch.float32))
    slopes = [np.sum(exact(at + step) - exact(at)) * 1e20 for step in np.eye(len(x)) * 1e-20]
    assert_right(function, x, exact(at), slopes)


@pytest.mark.parametrize("name", BY_HAND)
def test_against_a_known_answer(name, path):
    assert_right(*BY_HAND[name])


@pytest.mark.parametrize("name", HESSIANS)
def test_a_hessian_at_the_identity(name):
    function, x, row = HESSIANS[name]
    hessian = torch.autograd.functional.hessian(lambda x: function(x).sum(), T(x).float())
    assert_near(hessian[0], row)
