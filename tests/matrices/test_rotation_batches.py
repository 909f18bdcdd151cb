"""`rotation_angle` on batches in which the CPU's shortcut leaves some pairs to the definition."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import safeops as so

from ..specs.row_record import BOUND

ANGLES = np.concatenate([np.geomspace(1e-4, 1, 1000), np.pi - np.geomspace(1e-4, 2, 1000)])


def _nearest(matrices):
    u, _, vh = np.linalg.svd(matrices.detach().double().numpy())
    return Rotation.from_matrix(u @ vh)


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("first", ["batch", "one"])
@pytest.mark.parametrize("noise", [0, 2e-7, 5e-7])
def test_value_and_gradients_are_those_of_the_nearest_rotations(noise, first, squared):
    generator = np.random.default_rng(0)
    start = Rotation.from_quat(generator.normal(size=(len(ANGLES) if first == "batch" else 1, 4)))
    axes = generator.normal(size=(len(ANGLES), 3))
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    pair = [r.as_matrix() for r in (start, Rotation.from_rotvec(axes * ANGLES[:, None]) * start)]
    pair = [x + noise * generator.uniform(-1, 1, x.shape) for x in pair]
    x1, x2 = (torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in pair)

    result = so.rotation_angle(x1, x2, squared=squared)
    result.sum().backward()

    turn = (_nearest(x2) * _nearest(x1).inv()).as_rotvec()
    angle = np.linalg.norm(turn, axis=1)
    limit = BOUND * torch.finfo(torch.float32).eps
    want = angle**2 if squared else angle
    assert np.all(abs(result.detach().numpy() - want) <= limit * np.maximum(want, 1))
    # Rounding the matrices by eps moves the axis of a small turn by eps over its angle.
    slope = 2 * angle if squared else np.ones_like(angle)
    limits = limit * (slope / np.minimum(angle, 1))[:, None, None]
    torque = turn * (slope / angle / 2)[:, None]
    for x, sign in (x1, -1), (x2, 1):
        want = sign * np.cross(torque[:, :, None], _nearest(x).as_matrix(), axis=1)
        if len(x) == 1:
            assert np.all(abs(x.grad.numpy() - want.sum(0)) <= limits.sum())
        else:
            assert np.all(abs(x.grad.numpy() - want) <= limits)
