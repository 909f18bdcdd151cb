"""The rotations' kernels on other layouts and for a GPU."""

import pytest
import torch

import safeops as so

from ..gpu.conftest import gpu  # noqa: F401 (a fixture)
from ..paths import is_fused
from ..specs import BY_ID


def poses(r):
    return torch.nn.functional.pad(r, (0, 1, 0, 1))[..., :3, :3]


LAYOUTS = {
    "one vector": ("rotvec_to_matrix", lambda v: [v[0]]),
    "corners of poses": ("matrix_to_rotvec", lambda r: [poses(r)]),
    "one target, transposed": ("rotation_angle", lambda a, b: [a.mT, b[0]]),
    "halves of a head": ("rotation_from_vectors", lambda *pair: torch.cat(pair, -1).chunk(2, -1)),
}


@pytest.mark.parametrize(
    "layout",
    [pytest.param(x, marks=() if "target" in x else pytest.mark.sampled) for x in LAYOUTS],
)
def test_a_gpu_kernel_agrees_with_the_plain_path(layout, gpu):  # noqa: F811
    name, arranged = LAYOUTS[layout]
    spec = BY_ID[name]
    inputs = [x.detach().requires_grad_() for x in arranged(*spec.ordinary(device=gpu)[0])]
    expected = spec.evaluate(inputs, grad=0.5)
    with so.set_fusion("on"):
        assert is_fused(spec.call(*inputs))
        torch.testing.assert_close(spec.evaluate(inputs, grad=0.5), expected)


def test_a_compiled_kernel_serves_every_batch_size():
    spec = BY_ID["rotvec_to_matrix"]
    for count in (2, 3, 37):
        (v,), _ = spec.ordinary(shape=(count,))
        with so.set_fusion("on"):
            value = spec.call(v.requires_grad_())
        assert is_fused(value)
        torch.testing.assert_close(value, spec.call(v))
