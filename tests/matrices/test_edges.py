"""The conventions at singular, tied and degenerate inputs, and what `watch` says of them."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.spatial.transform import Rotation

import safeops as so

from ..floats import assert_identical
from ..specs import BY_ID
from .hard_inputs import TURN

T = torch.tensor
EPS = 2.0**-23


def diagonal(*values):
    return T(values, dtype=torch.float32).diag()


def test_rtol_decides_what_counts_as_0():
    a = diagonal(1, 1e-7)
    assert so.safe_logm(a, rtol=1e-6, fill=-1)[1, 1] == -1
    assert so.safe_powm(diagonal(1, 0.01), -1, rtol=0.1, fill=7).tolist() == [[1, 0], [0, 7]]
    nearly_singular = T([[1, 1], [1, 1 + EPS]])
    assert so.safe_eigh(nearly_singular).eigenvalues[0] == 0
    assert so.safe_eigh(nearly_singular, rtol=0).eigenvalues[0] == pytest.approx(EPS / 2)


@pytest.mark.parametrize("scale", [1e-40, 1, 1e36])
def test_a_power_of_minus_1_is_the_pseudo_inverse(scale):
    samples = torch.randn(40, 5, dtype=torch.float64)
    a = (samples @ samples.mT).float() * scale
    # Subnormal elements have few digits left.
    got = so.safe_powm(a, -1, rtol=1e-3 if scale < 1 else None).double()
    want = T(scipy.linalg.pinvh(a.double().numpy(), rtol=1e-3))
    largest = torch.finfo(a.dtype).max
    tolerance = 1e-5 * want.abs().max().item()
    torch.testing.assert_close(got, want.clamp(-largest, largest), rtol=0, atol=tolerance)


def test_a_matrix_above_the_floor_keeps_its_bits():
    (a,), _ = BY_ID["safe_sqrtm"].ordinary()
    a = (a + a.mT) / 2
    assert_identical(so.clamp_eigenvalues(a, 0.5), a)


def test_the_results_are_torchs_named_tuples():
    a = torch.randn(2, 3, 5)
    assert type(so.safe_svd(a)) is type(torch.linalg.svd(a))
    assert type(so.safe_eigh(a @ a.mT)) is type(torch.linalg.eigh(a @ a.mT))
    u, s, vh = so.safe_svd(a)
    torch.testing.assert_close(u * s.unsqueeze(-2) @ vh, a)


@pytest.mark.parametrize("decompose", [so.safe_eigh, so.safe_svd])
@pytest.mark.parametrize("part", [0, 1])
def test_second_derivatives_at_a_tie_are_finite(decompose, part):
    hessian = torch.func.hessian(lambda a: decompose(a)[part].sin().sum())
    assert all(hessian(a).isfinite().all() for a in (diagonal(1, 1, 2), diagonal(0, 0, 2)))


# All but the first need a shift.
LADDER = torch.stack([T([[1, 1], [1, 1 - excess]]) for excess in (-1, 0, 1e-5, 1e-3, 1e-1)])


def assert_rotations(r):
    tolerance = {"rtol": 0, "atol": 16 * torch.finfo(r.dtype).eps}
    r = r.double()
    torch.testing.assert_close(r @ r.mT, torch.eye(3).to(r).expand_as(r), **tolerance)
    assert (r.det() > 0).all()


@pytest.mark.parametrize("name", ["nearest_rotation", "rotvec_to_matrix", "rotation_from_vectors"])
def test_the_result_is_always_a_rotation(name, dtype):
    for inputs, _ in BY_ID[name].extreme(dtype, "cpu"):
        assert_rotations(BY_ID[name].call(*inputs))


def test_any_matrix_has_an_angle_of_at_most_pi():
    for (a, b), _ in BY_ID["rotation_angle"].extreme(torch.float32, "cpu"):
        assert (so.matrix_to_rotvec(a).norm(dim=-1) <= math.pi * (1 + 4 * EPS)).all()
        assert ((angle := so.rotation_angle(a, b)) == angle.clamp(0, math.pi)).all()
        assert not so.rotation_angle(a, a).any()


def test_turning_between_nearest_rotations_adds_nothing():
    """Points on a line leave the turn about it free, and fix where the line goes."""
    a = diagonal(2, 0, 0).requires_grad_()
    rotation = so.nearest_rotation(a)
    (gradient,) = torch.autograd.grad(rotation[1, 0] + rotation[2, 1], a)
    assert gradient.tolist() == [[0, -0.5, 0], [0.5, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("axis", [(1, -2, 2), (0, 3, -4), (0, 0, 1), (2, -6, -3), (1, -1, 0)])
def test_a_half_turn_has_a_positive_first_component(axis):
    axis = np.divide(axis, np.linalg.norm(axis))
    half_turn = T(2 * np.outer(axis, axis) - np.eye(3))
    torch.testing.assert_close(so.matrix_to_rotvec(half_turn), T(axis * math.pi))
    nearly = T(Rotation.from_rotvec(axis * (math.pi - 1e-9)).as_matrix())
    torch.testing.assert_close(*map(torch.func.jacrev(so.matrix_to_rotvec), (half_turn, nearly)))


def test_exactly_parallel_vectors_are_told_from_their_neighbours():
    for dtype in (torch.float32, torch.float64):
        x1 = T([0.7, 0.3, 0.0], dtype=dtype)
        x2 = torch.stack([x1 * 4, x1.nextafter(T([1, 0.3, 0], dtype=dtype))])
        assert so.rotation_from_vectors(x1, x2)[:, 2, 2].tolist() == [1, -1]


@pytest.mark.parametrize(
    ("function", "inputs", "count"),
    [
        (so.safe_sqrtm, [diagonal(-1, 0, 1)], 1),
        (so.safe_logm, [diagonal(-1, 0, 1)], 2),
        (lambda a: so.safe_powm(a, -1), [diagonal(0, 1, 1)], 1),
        (so.safe_eigh, [diagonal(1, 1, 2)], 2),
        (so.safe_svd, [T(TURN)], 3),
        (so.safe_cholesky, [LADDER], 8),
        (lambda a: so.safe_cholesky(a, return_jitter=True), [LADDER], 8),
        (so.psd_logdet, [LADDER], 4),
        (so.nearest_rotation, [torch.stack([diagonal(1, 1, -1), diagonal(1, 1, 0)])], 1),
        (so.rotation_from_vectors, [torch.eye(3), torch.eye(3)[0]], 1),
    ],
)
def test_watch_reports_it(function, inputs, count):
    with so.watch() as log:
        function(*inputs)
    assert [event.count for event in log.events] == [count]
