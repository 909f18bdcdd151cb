"""Rule 5: NaN is not hidden."""

import itertools

import pytest
import torch


def test_a_used_nan_gives_nan(spec, dtype, path, device):
    for position in range(len(spec.ranges)):
        inputs, extras = spec.ordinary(dtype, device)
        inputs[position][..., 0] = torch.nan
        value, _ = spec.evaluate(inputs, extras)
        if spec.elementwise:
            assert value.isnan().tolist() == inputs[position].isnan().tolist()
        else:
            assert value.isnan().any()


@pytest.mark.parametrize("grad", [torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_goes_out_so(spec, grad, dtype, path, device):
    inputs, extras = spec.ordinary(dtype, device)
    ordinary = spec.evaluate(inputs, extras, torch.rand)[1]
    for got, slope in zip(spec.evaluate(inputs, extras, grad)[1], ordinary, strict=True):
        assert not got[slope != 0].isfinite().any()


def test_an_infinite_input_has_a_finite_gradient(spec, dtype, path, device):
    for first in itertools.product([torch.inf, -torch.inf, None], repeat=len(spec.ranges)):
        inputs, extras = spec.ordinary(dtype, device)
        for x, infinity in zip(inputs, first, strict=True):
            if infinity:
                x[..., 0] = infinity
        value, gradients = spec.evaluate(inputs, extras)
        # Where there is no limit the value is NaN, and the gradient may be.
        assert value.isnan().any() or all(g.isfinite().all() for g in gradients), first
