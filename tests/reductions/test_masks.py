"""A masked operator is the plain one on the kept elements, in any layout."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import safeops as so
from safeops._engine.backends import shortcuts

from ..floats import assert_identical
from .support import MASKED, call, evaluate, layouts, row_by_row

JUNK = st.sampled_from([torch.nan, torch.inf, -torch.inf, 1e30])


@pytest.mark.parametrize("name", MASKED)
@given(layouts())
def test_equals_the_plain_operator_on_the_kept_elements(name, layout):
    x, mask, dim = layout
    expected = evaluate(lambda x: row_by_row(name, x, mask, dim), x)
    assert_close(evaluate(lambda x: call(name, x, mask, dim), x), expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shortcuts, "accepts", lambda *_: False)
        assert_close(evaluate(lambda x: call(name, x, mask, dim), x), expected)


@pytest.mark.parametrize("name", MASKED)
@given(layouts(), JUNK, st.sampled_from([torch.bfloat16, torch.float32, torch.float64]))
def test_masked_out_elements_change_no_bit(name, layout, junk, precision):
    x, mask, dim = layout
    x = x.to(precision)
    # Two copies, so that both have the same strides and so the same order of summation.
    clean, spoiled = (
        evaluate(lambda x: call(name, x, mask, dim), y)
        for y in (x.clone(), x.clone().masked_fill_(~mask, junk))
    )
    assert_identical(spoiled, clean)
    assert not spoiled[1].masked_select(~mask).any()


@given(layouts(), JUNK)
def test_softmax_kl_drops_masked_classes(layout, junk):
    x, mask, dim = layout
    x, target = x.float(), x.cos().float()

    def divergence(x, target):
        return so.softmax_kl(x, target, dim=dim, mask=mask)

    def reference(x, target):
        log_p, log_q = (row_by_row("masked_log_softmax", v, mask, dim) for v in (x, target))
        return row_by_row("masked_sum", log_q.exp() * (log_q - log_p), mask, dim)

    clean = evaluate(divergence, x.clone(), target.clone())
    assert_close(clean, [v.float() for v in evaluate(reference, x.double(), target.double())])
    spoiled = [v.clone().masked_fill_(~mask, junk) for v in (x, target)]
    assert_identical(evaluate(divergence, *spoiled), clean)


@pytest.mark.parametrize("name", ["masked_softmax", "masked_log_softmax", "masked_standardize"])
def test_a_gradient_that_comes_in_at_a_masked_element_has_no_effect(name, path):
    x = torch.arange(8.0).reshape(2, 4).sin().requires_grad_()
    mask = torch.tensor([[True, False, True, True], [False, True, True, True]])
    grad = torch.arange(8.0).reshape(2, 4)
    clean, spoiled = (
        torch.autograd.grad(call(name, x, mask, -1), x, g)
        for g in (grad, grad.masked_fill(~mask, torch.nan))
    )
    assert_close(spoiled, clean)


@pytest.mark.parametrize("correction", [0, 1])
@given(seed=st.integers(0, 2**16), scale=st.sampled_from([1e-300, 1e-3, 1, 1e300]))
def test_float_masks_are_weights(correction, seed, scale):
    x, weights = np.random.default_rng(seed).uniform(0.1, 1, (2, 7))
    weights[2] = 0
    mean, variance = np.average(x, weights=weights), np.cov(x, aweights=weights, ddof=correction)
    scores = (x - mean) / np.sqrt(variance) * (weights > 0)
    total = (x * weights).sum() * scale
    x, weights = torch.tensor(x), torch.tensor(weights * scale, requires_grad=True)
    x[2] = torch.nan
    for got, want in [
        (so.masked_sum(x, weights), total),
        (so.masked_mean(x, weights), mean),
        (so.masked_var(x, weights, correction=correction), variance),
        (so.masked_std(x, weights, correction=correction), np.sqrt(variance)),
        (so.masked_standardize(x, weights, 0, correction=correction), scores),
    ]:
        assert not got.requires_grad
        np.testing.assert_allclose(got, want, rtol=1e-10)


@pytest.mark.parametrize("operator", [so.masked_std, so.masked_standardize])
def test_weighted_gradients(operator):
    x = torch.arange(8.0, dtype=torch.float64).reshape(2, 4).sin().requires_grad_()
    weights = torch.tensor([[0.5, 0, 2, 2], [1, 3, 0.25, 0.5]], dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x: operator(x, weights, 1, correction=1), x)
    assert torch.autograd.gradgradcheck(lambda x: operator(x, weights, 1, correction=1), x)


def test_one_weight_that_dwarfs_the_other(dtype):
    """Two points have the same corrected variance whatever their weights."""
    x = torch.tensor([1, 3], dtype=dtype)
    assert so.masked_var(x, torch.tensor([1, 1e-20])).item() == pytest.approx(2, rel=1e-14)


def test_a_kernel_takes_a_broadcast_mask_over_several_axes():
    x = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(12).reshape(3, 4, 1) % 5 > 0
    expected = evaluate(lambda x: row_by_row("masked_standardize", x, mask, (0, 1)), x)
    with so.set_fusion("on"):
        spoiled = x.masked_fill(~mask, torch.nan)
        assert_close(evaluate(lambda x: so.masked_standardize(x, mask, (0, 1)), spoiled), expected)
