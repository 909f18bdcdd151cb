"""A segment operator is the masked one, group by group."""

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import safeops as so

from ..floats import assert_identical
from .support import evaluate, layouts

KINDS = ["mean", "amax", "std", "logsumexp", "softmax"]
GROUPS = 3


def _grouping(layout, data):
    x = layout.x.to(data.draw(st.sampled_from([torch.float32, torch.float64])))
    dim = data.draw(st.integers(-x.ndim, x.ndim - 1))
    size = x.shape[dim]
    index = torch.tensor(data.draw(st.lists(st.integers(-2, 2), min_size=size, max_size=size)))
    shape = [1] * x.ndim
    shape[dim] = size
    return x, dim, index, index.reshape(shape)


@pytest.mark.parametrize("kind", KINDS)
@given(layouts(), st.data())
def test_equals_the_masked_operator_per_group(kind, layout, data):
    x, dim, index, lined_up = _grouping(layout, data)

    def per_group(x):
        parts = [getattr(so, f"masked_{kind}")(x, lined_up == k, dim) for k in range(GROUPS)]
        return sum(parts) if kind == "softmax" else torch.stack(parts, dim % x.ndim)

    got = evaluate(lambda x: getattr(so, f"segment_{kind}")(x, index, GROUPS, dim=dim), x)
    assert_close(got, evaluate(per_group, x))


@pytest.mark.parametrize("kind", KINDS)
@given(layouts(), st.data(), st.sampled_from([torch.nan, torch.inf, -torch.inf]))
def test_padding_changes_no_bit(kind, layout, data, junk):
    x, dim, index, lined_up = _grouping(layout, data)
    clean, spoiled = (
        evaluate(lambda x: getattr(so, f"segment_{kind}")(x, index, GROUPS, dim=dim), y)
        for y in (x.clone(), x.clone().masked_fill_(lined_up < 0, junk))
    )
    assert_identical(spoiled, clean)
    assert not spoiled[1].masked_select(lined_up < 0).any()


@pytest.mark.parametrize("kind", KINDS[:-1])
@pytest.mark.parametrize("index", [[], [-1, -1]])
def test_nothing_to_group(kind, index):
    operator, index = getattr(so, f"segment_{kind}"), torch.tensor(index, dtype=torch.int32)
    x = torch.ones(len(index), 2)
    value, gradient = evaluate(lambda x: operator(x, index, 3, fill=7), x)
    assert_identical((value, gradient), (torch.full((3, 2), 7.0), torch.zeros_like(x)))
    assert operator(x, index, 0).shape == (0, 2)


def test_each_group_has_its_own_scale():
    x, index = torch.tensor([1e4, -1e4, 1e4, -1e4, 0, -40]), torch.tensor([0, 1, 0, 1, 2, 2])
    assert so.segment_softmax(x, index, 3).tolist() == pytest.approx(
        [0.5, 0.5, 0.5, 0.5, 1, 4.248354e-18], rel=1e-6, abs=0
    )
    assert so.segment_logsumexp(x, index, 3).tolist() == pytest.approx(
        [10000.693, -9999.307, 4.248354e-18], rel=1e-6, abs=0
    )


def test_a_nan_stays_in_its_group():
    x, index = torch.tensor([1, torch.nan, 2, 4]), torch.tensor([0, 0, 1, 1])
    for kind in KINDS:
        value, gradient = evaluate(lambda x, k=kind: getattr(so, f"segment_{k}")(x, index, 2), x)
        assert value[0].isnan() and value[-1].isfinite() and gradient[2:].isfinite().all()


def test_a_compiled_call_still_refuses_too_large_an_index():
    traced = torch.compile(so.segment_mean, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="out of bounds"):
        traced(torch.ones(2), torch.tensor([0, 2]), 2)


@pytest.mark.parametrize("kind", ["mean", "std", "logsumexp", "softmax"])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("lowest", [-1, 0])
@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (-80, 4), (-500, 1), (1e4, 0.01)])
def test_a_tensor_that_is_summed_in_parts(kind, dim, lowest, centre, spread):
    """Beside torch's own function in float64."""
    x = torch.randn(300, 300) * spread + centre
    index = torch.arange(300) % (GROUPS - lowest) + lowest

    def per_group(x):
        members = [(index == k).nonzero()[:, 0] for k in range(GROUPS)]
        parts = [getattr(x.index_select(dim, group), kind)(dim) for group in members]
        if kind != "softmax":
            return torch.stack(parts, dim)
        return torch.zeros_like(x).index_add(dim, torch.cat(members), torch.cat(parts, dim))

    got = evaluate(lambda x: getattr(so, f"segment_{kind}")(x, index, GROUPS, dim=dim), x)
    for ours, exact in zip(got, evaluate(per_group, x.double()), strict=True):
        floor = 1e-6 * exact.abs().max().item()
        assert_close(ours.double(), exact, rtol=2e-6, atol=floor)


@pytest.mark.parametrize("kind", ["logsumexp", "softmax"])
def test_a_light_group_keeps_the_digits_of_a_faint_member(kind):
    x = torch.tensor([-30.0, -100.0, 0.0], requires_grad=True)
    value = getattr(so, f"segment_{kind}")(x, torch.tensor([0, 0, 1]), 2)
    share = value if kind == "softmax" else torch.autograd.grad(value.sum(), x)[0]
    assert share[1].item() == pytest.approx(float(mpmath.exp(-70)), rel=1e-6, abs=0)
