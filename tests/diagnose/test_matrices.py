"""`explain` names the operator for the whole formula, however that is spelled."""

import pytest
import torch
from torch.linalg import eigh, svd

import safeops as so

from .matrix_examples import IDENTITY, SINGULAR, at, kabsch_by_a_flip, normal, recomposed, skew


def by_einsum(m):
    w, v = eigh(m)
    return torch.einsum("ik,k,jk->ij", v, w.exp(), v)


def by_svd(m):
    u, s, vh = svd(m)
    return u @ s.sqrt().diag() @ vh


def whitened(m):
    w, v = eigh(m)
    return torch.ones(2, 2) @ v / (w + 1e-5).sqrt()


def by_rank(m):
    w, v = eigh(m)
    order = w.argsort(descending=True)
    return v[:, order] * w[order].sqrt() @ v[:, order].T


def transposed(m):
    u, _, vh = svd(m @ torch.tensor([[0.0, -1], [1, 0]]))
    return vh.mT @ u.mT


def with_an_axis():
    v = torch.zeros(3, requires_grad=True)
    t = v.norm()
    k = skew(v / t)
    return (torch.eye(3) + t.sin() * k + (1 - t.cos()) * k @ k).sum()


def few_samples(function):
    samples = torch.randn(3, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    return lambda: recomposed(function)(samples.T @ samples).sum()


def noiseless_process():
    x = torch.tensor([0.0, 1e-4, 1.0]) / torch.ones(1, requires_grad=True)
    return torch.linalg.cholesky((-0.5 * (x[:, None] - x).square()).exp()).sum()


def gram_determinant():
    m = torch.tensor([[1.0, 0.4], [1.0001, 0.4001]], requires_grad=True)
    return torch.logdet(m @ m.T)


def advice(step):
    try:
        return so.explain(step).suggestion
    except (torch.linalg.LinAlgError, ValueError) as error:
        return "".join(error.__notes__)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        *((at(IDENTITY, f), "safe_sqrtm") for f in (by_svd, by_rank)),
        (at(IDENTITY, whitened), "safe_powm(m, -0.5)"),
        (at(IDENTITY, by_einsum), "matrix_function"),
        (at(IDENTITY, recomposed(torch.relu)), "matrix_function"),
        (few_samples(torch.sqrt), "safe_sqrtm(m)"),
        (at(IDENTITY * 0, recomposed(lambda w: w.clamp(min=0).sqrt())), "safe_sqrtm(m)"),
        (few_samples(torch.rsqrt), "safe_powm(m, -0.5)"),
        (few_samples(torch.log), "safe_logm(m)"),
        (at(IDENTITY, kabsch_by_a_flip), "nearest_rotation(m)"),
        (at(IDENTITY, transposed), "nearest_rotation(m @ "),
        (with_an_axis, "rotvec_to_matrix"),
        (noiseless_process, "safe_cholesky"),
        (gram_determinant, "psd_logdet"),
    ],
)
def test_the_whole_formula_is_named_and_no_decomposition(step, name):
    text = advice(step)
    assert f"safeops.{name}" in text
    assert "safe_eigh" not in text
    assert "safe_svd" not in text


def test_a_subspace_gets_the_decomposition():
    assert "safeops.safe_svd" in advice(at(IDENTITY, lambda m: (u := svd(m).U) @ u.mT))


@pytest.mark.parametrize(
    "step",
    [
        at(SINGULAR - IDENTITY, torch.linalg.cholesky),
        at(SINGULAR - IDENTITY, lambda m: normal(covariance_matrix=m)),
        at(SINGULAR, lambda m: torch.logdet(m * torch.tensor([1.0, 2.0]))),
        at(SINGULAR - IDENTITY, recomposed(torch.log)),
    ],
)
def test_a_matrix_that_is_plainly_wrong_gets_no_operator(step):
    assert "safeops." not in advice(step)
