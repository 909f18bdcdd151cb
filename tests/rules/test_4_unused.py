"""Rule 4: what is unused has no effect."""

import pytest
import torch

import safeops as so

from ..floats import assert_identical


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf])
def test_no_gradient_in_gives_none_out(spec, junk, dtype, path, device):
    inputs, extras = spec.ordinary(dtype, device)
    for spoiled in inputs:
        spoiled[..., 0] = junk
        assert not any(g.any() for g in spec.evaluate(inputs, extras, grad=0)[1])


def test_also_when_the_gradient_is_differentiable(spec, device):
    inputs, extras = spec.ordinary(device=device)
    inputs = [torch.full_like(x, torch.nan).requires_grad_() for x in inputs]
    value = spec.call(*inputs, *extras)
    gradients = torch.autograd.grad(value, inputs, torch.zeros_like(value), create_graph=True)
    assert not any(g.any() for g in gradients)


def _masks_its_inputs(spec):
    extras = spec.ordinary()[1]
    return extras and extras[0].shape == spec.shape and not extras[0].all()


@pytest.mark.specs(where=_masks_its_inputs)
@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf])
def test_masked_out_elements_change_no_bit(spec, junk, dtype, path, device):
    inputs, extras = spec.ordinary(dtype, device)
    dropped = extras[0] == 0
    grad = torch.rand(spec.call(*inputs, *extras).shape)
    clean = spec.evaluate(inputs, extras, grad)
    assert_identical(
        spec.evaluate([x.masked_fill(dropped, junk) for x in inputs], extras, grad), clean
    )
    for gradients in (clean[1], spec.evaluate(inputs, extras, junk)[1]):
        assert not any(g[dropped].any() for g in gradients)


def test_where_over_a_safe_branch(dtype, path, device):
    x = torch.tensor([torch.nan, 4], dtype=dtype, device=device, requires_grad=True)
    total = torch.where(x > 0, so.safe_sqrt(x), 0).sum()
    assert torch.autograd.grad(total, x)[0].tolist() == [0, 0.25]
