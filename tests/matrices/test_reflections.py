"""A reflection is a wrong value where a rotation is expected."""

import math
import re

import pytest
import torch
from scipy.spatial.transform import Rotation

import safeops as so
from safeops._engine.compat import CAN_FUSE

from ..gpu.disguise import as_gpu, uncompiled

ROTATIONS = torch.tensor(Rotation.random(20, 0).as_matrix())
CALLS = {
    "matrix_to_rotvec: input": so.matrix_to_rotvec,
    "rotation_angle: x1": lambda x: so.rotation_angle(x, torch.eye(3).to(x)),
    "rotation_angle: x2": lambda x: so.rotation_angle(torch.eye(3).to(x), x, squared=True),
}
every_call = pytest.mark.parametrize("name", CALLS)


def with_reflection(index):
    matrices = ROTATIONS.clone()
    matrices[index, index % 3] *= -1
    return matrices


def refusal(error, name):
    return pytest.raises(error, match=rf"{name} must be a rotation.*so\.nearest_rotation")


@every_call
@pytest.mark.parametrize("mode", ["off", "on"])
def test_the_cpu_raises(name, mode, dtype):
    mirror = torch.tensor([1, 1, -1]).diag()
    for matrices in (mirror, -mirror.abs(), *map(with_reflection, range(len(ROTATIONS)))):
        with so.set_fusion(mode), refusal(ValueError, name):
            CALLS[name](matrices.to(dtype))


@every_call
def test_a_product_under_autocast_is_still_a_reflection(name):
    with torch.autocast("cpu", torch.bfloat16):
        for matrix in -ROTATIONS.float() @ ROTATIONS.float().flip(0) @ ROTATIONS.float():
            with refusal(ValueError, name):
                CALLS[name](matrix)


def _compiled(backend):
    return lambda function: torch.compile(function, backend=backend, fullgraph=True)


@every_call
@pytest.mark.parametrize(
    "unread",
    [
        torch.func.vmap,
        torch.func.jacrev,
        pytest.param(_compiled("aot_eager"), marks=pytest.mark.exhaustive),
        pytest.param(_compiled("inductor"), marks=pytest.mark.exhaustive),
    ],
)
def test_where_no_value_is_read_it_asserts(name, unread):
    call = unread(CALLS[name])
    assert call(ROTATIONS.float()).isfinite().all()
    with refusal(RuntimeError, re.sub("x[12]", "each argument", name)):
        call(with_reflection(7).float())


@pytest.mark.skipif(not CAN_FUSE, reason="this torch is too old to fuse")
def test_a_gpu_kernel_asserts(monkeypatch):
    monkeypatch.setattr("safeops._engine.check.can_read", lambda _: False)
    with as_gpu(), uncompiled(), so.set_fusion("on"):
        assert so.matrix_to_rotvec(ROTATIONS.float()).isfinite().all()
        with refusal(RuntimeError, "matrix_to_rotvec: input"):
            so.matrix_to_rotvec(with_reflection(7).float())


def test_any_other_matrix_gives_a_valid_result():
    matrices = torch.cat([torch.randn(1000, 3, 3), -0.9 * ROTATIONS.float(), torch.zeros(1, 3, 3)])
    assert (so.matrix_to_rotvec(matrices).norm(dim=-1) <= math.pi + 1e-6).all()
    assert so.rotation_angle(torch.tensor([1, torch.nan, -1]).diag(), torch.eye(3)).isnan()
