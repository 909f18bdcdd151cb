"""Rule 1: inside the domain, value and gradient are the true ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st


def test_within_the_bounds_of_mpmath(spec, dtype, path, device):
    assert spec.misses(dtype, device)[:3] == []


@pytest.mark.parametrize("dtype", [torch.float64], ids=["float64"])
@given(data=st.data())
def test_agrees_with_scipy(spec, dtype, path, device, data):
    spec.check_against_scipy(data, device)


def test_gradcheck(spec, device, request):
    inputs, extras = spec.ordinary(torch.float64, device, (4,) if spec.elementwise else (2, 4))
    inputs = [x.requires_grad_() for x in inputs]
    # The fast mode compares along a random direction, and not entry by entry.
    how = {"check_batched_grad": True, "fast_mode": not request.config.getoption("--exhaustive")}
    call = (lambda a: spec.call((a + a.mT) / 2)) if spec.reads_one_triangle else spec.bound(extras)
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, **how)
    assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True, **how)
