"""Axes too long for mpmath. The reference is the float64 call, which the oracles vouch for."""

import torch

import safeops as so
from safeops._engine.fusion.tiling import LONGEST_ROW

from ..specs.row_record import BOUND


def assert_agrees_with_float64(evaluate, inputs):
    """`evaluate(inputs)` gives a value and gradients. Each is held to the bound at its largest."""
    value, gradients = evaluate(inputs)
    with so.set_fusion("off"):
        exact_value, exact_gradients = evaluate([x.double() for x in inputs])
    for got, want in zip((value, *gradients), (exact_value, *exact_gradients), strict=True):
        # The default fill is the lowest number of each dtype.
        want = want.clamp_min(torch.finfo(got.dtype).min)
        size = want.abs().where(want.abs() < 1e30, 0).max().item()
        bound = max(BOUND * 2.0**-23, torch.finfo(got.dtype).eps)
        torch.testing.assert_close(got.double(), want, rtol=0, atol=bound * size)


def check_record(spec, device, dtype=torch.float32, length=LONGEST_ROW + 77):
    inputs, extras = spec.ordinary(dtype, device, (3, length))
    # With a mean of 0, a sum would be far smaller than the terms that its bound is about.
    inputs = [x.abs() for x in inputs]

    def evaluate(inputs):
        wide = [x.to(inputs[0].dtype) if x.is_floating_point() else x for x in extras]
        generator = torch.Generator().manual_seed(0)
        return spec.evaluate(
            inputs, wide, lambda shape: torch.rand(shape, generator=generator).to(dtype)
        )

    assert_agrees_with_float64(evaluate, inputs)
