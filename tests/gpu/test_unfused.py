"""What an accelerator runs without a kernel, and what it does without assertions."""

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

import safeops as so
from safeops._accelerator import cross_entropy
from safeops._engine import compat

from ..rules import test_1_exact, test_2_finite, test_3_edges, test_4_unused, test_5_nan
from .disguise import as_gpu

CLASS_LOSSES = ("cross_entropy", "softmax_focal_loss", "token_log_probs")


@pytest.fixture
def large(monkeypatch, device):
    monkeypatch.setattr(cross_entropy, "LEAST_ELEMENTS", 1)
    with as_gpu(device):
        yield


@pytest.mark.specs(where=lambda spec: spec.name in CLASS_LOSSES)
def test_a_large_class_loss_keeps_the_rules(spec, dtype, device, large):
    test_1_exact.test_within_the_bounds_of_mpmath(spec, dtype, "plain", device)
    test_2_finite.test_finite_in_finite_out(spec, dtype, "plain", device)
    test_3_edges.test_value_and_gradient(spec, dtype, "plain", device)
    test_4_unused.test_no_gradient_in_gives_none_out(spec, torch.nan, dtype, "plain", device)
    test_5_nan.test_a_used_nan_gives_nan(spec, dtype, "plain", device)
    test_5_nan.test_an_infinite_input_has_a_finite_gradient(spec, dtype, "plain", device)


@pytest.mark.parametrize("shape", [(7,), (40, 7), (2, 7, 19), (1, 7)])
@pytest.mark.parametrize("ignored", [0, -100])
def test_it_agrees_with_torch_in_float64(shape, ignored, device, large):
    x = torch.randn(shape, device=device, requires_grad=True)
    target = torch.randint(7, x.sum(min(1, x.ndim - 1)).shape, device=device)
    loss = so.cross_entropy(x, target, ignore_index=ignored, reduction="sum")
    exact = F.cross_entropy(x.double(), target, ignore_index=ignored, reduction="sum").float()
    assert loss.grad_fn.backend is cross_entropy
    for _ in range(2):  # the second pass finds nothing saved
        found = [(y, torch.autograd.grad(y, x, retain_graph=True)) for y in (loss, exact)]
        torch.testing.assert_close(*found)


def test_a_scaled_float16_gradient_overflows(device, large):
    x = torch.zeros(1, 3, dtype=torch.float16, device=device, requires_grad=True)
    (so.token_log_probs(x, tensor([0], device=device)) * 1.5e5).sum().backward()
    assert x.grad.tolist() == [[torch.inf, -49984, -49984]]


WRONG = {
    "a class too high": lambda x, i: so.cross_entropy(x, i + 2),
    "a negative class": lambda x, i: so.token_log_probs(x, i - 1),
    "a segment too high": lambda x, i: so.segment_mean(x, i + 2, 3),
    "a softmax's segment": lambda x, i: so.segment_softmax(x, i + 2, 3),
    "an additive mask": lambda x, i: so.masked_mean(x, -1e9 * i[:, None]),
    "a reflection": lambda x, i: so.matrix_to_rotvec(-torch.eye(3, device=x.device)),
}


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.parametrize("mode", ["off", "on"])
def test_a_wrong_value_is_nan_where_nothing_asserts(name, mode, gpu, monkeypatch):
    monkeypatch.setattr(compat, "has_assertions", lambda _: False)
    with so.set_fusion(mode):
        assert WRONG[name](torch.ones(2, 3, device=gpu), tensor([0, 1], device=gpu)).isnan().all()
