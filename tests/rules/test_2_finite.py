"""Rule 2: finite inputs give finite values and gradients."""

import pytest
import torch

import safeops as so

from ..floats import largest, smallest


def test_finite_in_finite_out(spec, dtype, path, device):
    huge = 1 if dtype == torch.float16 else largest(dtype)
    for inputs, extras in spec.extreme(dtype, device):
        for grad in (1, -huge, smallest(dtype)):
            value, gradients = spec.evaluate(inputs, extras, grad)
            for result in (value, *gradients):
                bad = ~result.isfinite()
                assert not bad.any(), (grad, [x[bad][:3] for x in inputs if x.shape == bad.shape])


def test_a_saturated_value_keeps_its_gradient(dtype, path, device):
    a = torch.full((2,), largest(dtype), dtype=dtype, device=device, requires_grad=True)
    value = so.safe_div(a, 0.5)
    assert value.tolist() == [largest(dtype)] * 2
    assert torch.autograd.grad(value.sum(), a)[0].tolist() == [2, 2]


def test_only_the_product_with_the_incoming_gradient_saturates(path, device):
    x = torch.full((2,), 1e-20, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(so.safe_div(1, x), x, torch.full_like(x, 1e-10))
    assert gradient.tolist() == pytest.approx([-1e30] * 2, rel=1e-6)


def test_the_gradient_of_a_broadcast_input_saturates_as_a_whole(dtype, path, device):
    a = torch.full((6,), largest(dtype), dtype=dtype, device=device)
    b = torch.full((1,), 0.5, dtype=dtype, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(so.safe_div(a, b), b, torch.ones_like(a))
    assert gradient.item() == -largest(dtype)


@pytest.mark.parametrize(
    ("grad", "autocast", "expected"),
    [(1, False, -65504), (2, False, -torch.inf), (1, True, -torch.inf)],
)
def test_a_float16_gradient_overflows_for_grad_scaler(grad, autocast, expected, path, device):
    x = torch.full((2,), 1e-3, dtype=torch.float16, device=device, requires_grad=True)
    with torch.autocast(device, torch.float16, enabled=autocast):
        value = so.safe_div(1, x)
    assert torch.autograd.grad(value, x, torch.full_like(value, grad))[0].tolist() == [expected] * 2


def test_numbers_beyond_float32_are_exact(path, device):
    x = torch.tensor([1e-30, 1.0], device=device)
    assert so.safe_div(x, 1e-50).tolist() == pytest.approx([1e20, largest(x.dtype)], rel=1e-6)
    assert so.safe_div(x, 0, fill=1e50).tolist() == [largest(x.dtype)] * 2
    assert so.safe_div(x, 0, fill=-torch.inf).tolist() == [-torch.inf] * 2
