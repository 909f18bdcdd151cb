"""`safe_abs` and `safe_angle` of complex numbers."""

import mpmath as mp
import pytest
import torch

import safeops as so

from ..floats import largest, smallest, ulp_error
from ..specs import SPECS

both = pytest.mark.parametrize(
    ("ours", "theirs"), [(so.safe_abs, torch.abs), (so.safe_angle, torch.angle)]
)
dtypes = pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])


def evaluate(function, z):
    z = z.detach().requires_grad_()
    value = function(z)
    return value.detach(), torch.autograd.grad(value, z, torch.ones_like(value))[0]


@both
@dtypes
def test_ordinary_numbers_are_as_in_torch(ours, theirs, dtype, device):
    z = torch.randn(4, 5, dtype=dtype, device=device)
    for view in (z, z.conj(), z.T, z[0, 0], z[:0]):
        torch.testing.assert_close(evaluate(ours, view), evaluate(theirs, view))


@dtypes
def test_every_size_against_mpmath(dtype, device):
    real = dtype.to_real()
    sizes = [smallest(real), largest(real) ** -0.75, 1, largest(real) ** 0.75, largest(real) / 4]
    z = torch.tensor([complex(-3 * size, 4 * size) for size in sizes], dtype=dtype, device=device)
    (length, outward), (angle, around) = evaluate(so.safe_abs, z), evaluate(so.safe_angle, z)
    for i, exact in enumerate(map(mp.mpc, z.tolist())):
        assert ulp_error(length[i].item(), abs(exact), real) <= 4
        assert ulp_error(angle[i].item(), mp.arg(exact), real) <= 4
        for got, want in ((outward[i], exact / abs(exact)), (around[i], 1j / exact.conjugate())):
            assert ulp_error(got.real.item(), want.real, real) <= 8
            assert ulp_error(got.imag.item(), want.imag, real) <= 8


@both
def test_0_has_value_and_gradient_0(ours, theirs, device):
    zeros = torch.tensor([0j, complex(-0.0, 0.0), complex(-0.0, -0.0)], device=device)
    assert not any(result.any() for result in evaluate(ours, zeros))


def test_a_magnitude_that_does_not_fit_saturates():
    value, gradient = evaluate(so.safe_abs, torch.tensor(complex(3e38, 3e38)))
    assert value == largest(torch.float32)
    assert gradient.item() == pytest.approx((1 + 1j) / 2**0.5)


@both
def test_second_derivatives_and_forward_mode(ours, theirs):
    z = torch.randn(3, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(ours, z, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(ours, z, check_fwd_over_rev=True)


@both
def test_fused_and_compiled(ours, theirs):
    z = torch.randn(9, dtype=torch.complex64)
    with so.set_fusion("on"):
        torch.testing.assert_close(evaluate(ours, z), evaluate(theirs, z))
    traced = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(evaluate(traced, z), evaluate(theirs, z))


def test_no_other_operator_takes_them():
    for spec in SPECS:
        if spec.elementwise and spec.name not in ("safe_abs", "safe_angle"):
            with pytest.raises(TypeError, match=rf"^{spec.name}: .* got torch.complex64"):
                spec.call(*[torch.ones(2) * 1j] * len(spec.ranges))
