"""Second derivatives, singular matrices and further options, against mpmath."""

import functools
from dataclasses import replace

import mpmath as mp
import numpy as np
import pytest
import torch
from torch.func import jacfwd, jacrev

import safeops as so

from ..specs import BY_ID
from . import hard_inputs, oracles
from .hard_inputs import TURN, Hard

wide_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
SECOND_BOUND = 64


def other(name, call, exact, hard=None):
    spec = BY_ID[name]
    return replace(spec, call=call, exact_item=exact, hard=hard or spec.hard)


def power(exponent):
    exact = oracles.spectral(lambda x: x**exponent)
    return other("safe_powm", lambda x: so.safe_powm(x, exponent), exact)


def of_gram(name, exact=None, **options):
    """Along `b @ b.mT` the rank stays, and with small integers the product is exact."""
    spec = BY_ID[name]
    call, exact = functools.partial(spec.call, **options), exact or spec.exact_item
    factors = {
        "rank 1": Hard((np.array([[1.0], [2], [-2]]),)),
        "rank 2": Hard((np.array([[1.0, 0], [1, 2], [-1, 1]]),), 2),
        "rank 2, repeated": Hard((np.array([[1.0, 2], [2, 1], [2, -2]]),)),
    }
    return other(name, lambda b: call(b @ b.mT), lambda b: exact(b @ b.T), lambda _: factors)


def _same_rotations(dtype):
    equal = {"equal": Hard((np.eye(3),) * 2), "equal and turned": Hard((TURN,) * 2)}
    return equal | hard_inputs.rotation_pairs(dtype)


def _projector(vectors):
    return vectors @ vectors.swapaxes(-1, -2)


def _tied_pair(dtype):
    return {"tie": Hard((np.eye(3) + 1,), 2), "rounded": Hard((TURN * [1, 1, 3] @ TURN.T,), 2)}


def _wide(dtype):
    return {
        name: Hard((h.inputs[0].T,), h.condition) for name, h in hard_inputs.tall(dtype).items()
    }


def _polar(svd):
    return lambda a: (lambda u, _, vh: u @ vh)(*svd(a))


_SQUARED = other(
    "rotation_angle",
    lambda a, b: so.rotation_angle(a, b, squared=True),
    lambda a, b: oracles.rotation_angle(a, b) ** 2,
    hard_inputs.rotation_pairs,
)
OTHERS = {
    "inverse": power(-1),
    "power of 2.3": power(2.3),
    "singular root": of_gram("safe_sqrtm"),
    "singular whitening": of_gram("safe_powm"),
    "singular logarithm": of_gram("safe_logm", oracles.spectral(mp.log, -3), fill=-3),
    "floor of 1.5": other(
        "clamp_eigenvalues",
        lambda x: so.clamp_eigenvalues(x, 1.5),
        oracles.at_least(1.5),
        _tied_pair,
    ),
    "upper factor": other(
        "safe_cholesky",
        lambda x: so.safe_cholesky(x, upper=True),
        lambda a: oracles.cholesky(a).T,
        hard_inputs.distinct,
    ),
    "orthogonal": other(
        "nearest_rotation",
        lambda x: so.nearest_rotation(x, proper=False),
        lambda a: oracles.nearest_rotation(a, proper=False),
        lambda dtype: {"a mirror": Hard((-TURN,))},
    ),
    "U @ Vh of a wide matrix": other("safe_svd", _polar(so.safe_svd), _polar(oracles.svd), _wide),
    "squared angle": _SQUARED,
}
AT_TIES = {
    "eigenspace": other(
        "safe_eigh",
        lambda x: _projector(so.safe_eigh(x).eigenvectors[..., :2]),
        lambda a: _projector(oracles.eigh(a)[1][:, :2]),
        _tied_pair,
    ),
    "singular space": other(
        "safe_svd",
        lambda x: _projector(so.safe_svd(x).Vh[..., 1:, :].mT),
        lambda a: _projector(oracles.svd(a)[2][1:].T),
        _tied_pair,
    ),
}


@wide_dtypes
@pytest.mark.parametrize("name", [*OTHERS, *AT_TIES])
def test_value_and_gradient(name, dtype):
    spec = (OTHERS | AT_TIES)[name]
    found = spec.misses(dtype, "cpu")
    # Around the operator these have plain torch, which overflows on a huge incoming gradient.
    is_composite = name.startswith(("singular", "U @ Vh", "eigenspace"))
    assert [
        x for x in found if not is_composite or x.what.startswith(("value", "gradient of 1e+00"))
    ] == []


def assert_second_derivatives(spec, dtype):
    # Second divided differences are taken in float64, where they keep two thirds of its digits.
    is_spectral = spec.name in ("safe_sqrtm", "safe_powm", "safe_logm")
    bound = 2.0**20 if is_spectral and dtype is torch.float64 else SECOND_BOUND
    assert [pair for pair in spec.second_errors(dtype) if pair[1] > bound] == []


@wide_dtypes
@pytest.mark.specs(where=lambda spec: spec.batched)
def test_second_derivatives(spec, dtype):
    assert_second_derivatives(spec, dtype)


@wide_dtypes
@pytest.mark.parametrize("name", OTHERS)
def test_other_second_derivatives(name, dtype):
    spec = replace(_SQUARED, hard=_same_rotations) if name == "squared angle" else OTHERS[name]
    assert_second_derivatives(spec, dtype)


@pytest.mark.parametrize("name", ["safe_sqrtm", "nearest_rotation"])
def test_a_third_derivative_raises(name):
    (x,), _ = BY_ID[name].ordinary(torch.float64, shape=(1,))

    def along(t):
        return BY_ID[name].call(x + t * x.cos())[0, 0, 1]

    t = torch.zeros((), dtype=x.dtype, requires_grad=True)
    result = along(t)
    for _ in range(2):
        (result,) = torch.autograd.grad(result, t, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"{name} has first and second derivatives"):
        torch.autograd.grad(result, t)
    for outer, inner in (jacfwd, jacfwd), (jacrev, jacfwd), (jacfwd, jacrev), (jacrev, jacrev):
        with pytest.raises(NotImplementedError, match="no third"):
            outer(inner(jacrev(along)))(t.detach())


def test_a_third_derivative_along_rotations_is_true():
    def round_trip(t):
        return so.matrix_to_rotvec(so.rotvec_to_matrix(t**3 * torch.tensor(TURN[0]) + t))

    for t in torch.tensor([0.0, 0.8], dtype=torch.float64):
        torch.testing.assert_close(jacrev(jacrev(jacrev(round_trip)))(t), 6 * torch.tensor(TURN[0]))
