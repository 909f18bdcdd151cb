"""Rule 3: one convention on and past the edges."""

import numpy as np
import pytest
import torch

from ..floats import is_half, smallest

with_edges = pytest.mark.specs(where=lambda spec: spec.edges(torch.float32))


def assert_matches(got, want, edge):
    """A 0 or an infinity must be exact."""
    want = torch.tensor(np.asarray(want, float)).expand(got.shape)
    rtol = torch.finfo(got.dtype).eps * (1 if is_half(got.dtype) else 8)
    got, step = got.cpu(), smallest(got.dtype)
    message = f"{edge}: got {got}"
    assert (got[want == 0] == 0).all(), message
    assert torch.allclose(got.double(), want, rtol=rtol, atol=step, equal_nan=True), message


@with_edges
def test_value_and_gradient(spec, dtype, path, device):
    for edge in spec.edges(dtype):
        value, gradients = spec.evaluate(*spec.materialise(edge, dtype, device))
        for got, want in zip((value, *gradients), (edge.value, *edge.gradients), strict=True):
            assert_matches(got, want, edge)


@with_edges
def test_second_derivatives_are_finite(spec, dtype, device):
    for edge in spec.edges(dtype):
        inputs, extras = spec.materialise(edge, dtype, device)
        if not all((x.abs() < 1e4).all() for x in inputs):
            continue
        inputs = [x.requires_grad_() for x in inputs]
        value = spec.call(*inputs, *extras)
        grad = torch.ones_like(value, requires_grad=True)
        first = torch.autograd.grad(value, inputs, grad, create_graph=True)
        for got, want in zip(first, edge.gradients, strict=True):
            assert_matches(got.detach(), want, edge)
        total = sum(g.sum() for g in first)
        second = torch.autograd.grad(total, [*inputs, grad], materialize_grads=True)
        assert all(g.isfinite().all() for g in second), (edge, second)


@pytest.mark.specs(where=lambda spec: spec.elementwise)
def test_a_flat_edge_stops_any_gradient(spec, dtype, path, device):
    for edge in spec.edges(dtype):
        inputs, extras = spec.materialise(edge, dtype, device)
        if not all(x.isfinite().all() for x in inputs) or spec.is_inside(inputs).any():
            continue
        for grad in (torch.inf, torch.nan):
            gradients = spec.evaluate(inputs, extras, grad)[1]
            for got, want in zip(gradients, edge.gradients, strict=True):
                assert want != 0 or not got.any(), (edge, grad, got)
