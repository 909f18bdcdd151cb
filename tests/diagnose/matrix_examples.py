"""A failing step for every entry of the advice for matrices, as in `advice_examples`."""

import torch
import torch.distributions as D
from torch.linalg import eigh, svd

import safeops as so

WEIGHTS = torch.tensor([[1.0, 2.0], [-1.0, 0.5]])
IDENTITY, SINGULAR = torch.eye(2), torch.ones(2, 2)


def at(matrix, function):
    """The matrix is made symmetric, so that its gradient is."""

    def step():
        leaf = matrix.clone().requires_grad_()
        return (function((leaf + leaf.mT) / 2) * WEIGHTS).sum()

    return step


def recomposed(function):
    def compute(m):
        w, v = eigh(m)
        return v * function(w) @ v.mT

    return compute


def with_a_diagonal(m):
    w, v = eigh(m)
    return v @ torch.diag(w.log()) @ v.T


def kabsch(m):
    u, _, vh = svd(m)
    return u @ torch.stack([torch.tensor(1.0), torch.det(u @ vh).detach()]).diag() @ vh


def kabsch_by_a_flip(m):
    u, _, vh = svd(m)
    return torch.cat([u[:, :1], u[:, 1:] * (u.det() * vh.det()).sign()], 1) @ vh


def skew(v):
    return torch.linalg.cross(torch.eye(3), v.expand(3, 3))


def rodrigues():
    v = torch.zeros(3, requires_grad=True)
    t, k = v.norm(), skew(v)
    r = torch.eye(3) + t.sin() / t * k + (1 - t.cos()) / t**2 * (k @ k)
    return r[2, 1] + r[0, 0]


def angle(function):
    return lambda: function(torch.linalg.matrix_exp(skew(torch.zeros(3, requires_grad=True))))


def normal(**parameters):
    return D.MultivariateNormal(torch.zeros(2), **parameters).log_prob(torch.ones(2))


WITH_A_FIX = {
    "square root": at(IDENTITY, recomposed(torch.sqrt)),
    "inverse root": at(IDENTITY, recomposed(lambda w: w**-0.5)),
    "inverse": at(IDENTITY, recomposed(torch.reciprocal)),
    "power": at(IDENTITY, recomposed(lambda w: w**1.5)),
    "logarithm": at(IDENTITY * 2, with_a_diagonal),
    "floor": at(IDENTITY, recomposed(lambda w: w.clamp(0.1))),
    "Rodrigues": rodrigues,
    "angle of rotations": angle(lambda r: (((r.T @ torch.eye(3)).trace() - 1) / 2).acos()),
}
IN_WORDS = {
    "matrix function": (
        at(IDENTITY, recomposed(lambda w: (w + 1e-6).sqrt())),
        at(IDENTITY, lambda m: so.matrix_function(m, lambda w: (w + 1e-6).sqrt())),
    ),
    "function of eigenvalues": (
        at(torch.diag(torch.tensor([0.0, 1])), recomposed(lambda w: (2 * w).sqrt())),
        at(torch.diag(torch.tensor([0.0, 1])), lambda m: so.safe_sqrtm(2 * m)),
    ),
    "Kabsch": (at(IDENTITY, kabsch), at(IDENTITY, so.nearest_rotation)),
    "vectors alone": (
        at(IDENTITY, lambda m: eigh(m)[1]),
        at(IDENTITY, lambda m: so.safe_eigh(m)[1]),
    ),
    "refused covariance": (
        at(SINGULAR, lambda m: normal(covariance_matrix=m)),
        at(SINGULAR, lambda m: normal(scale_tril=so.safe_cholesky(m))),
    ),
    "Cholesky": (at(SINGULAR, torch.linalg.cholesky), at(SINGULAR, so.safe_cholesky)),
    "log-determinant": (at(SINGULAR, torch.logdet), at(SINGULAR, so.psd_logdet)),
    "angle by a trace": (
        # From torch 2.14 on, a clamp at 1 would stop the gradient.
        angle(lambda r: (0.5 * (r.diagonal().sum() - 1)).clamp(min=-1).acos()),
        angle(lambda r: so.rotation_angle(r, torch.eye(3))),
    ),
}
