"""Data that is tiny, huge, far from 0, or more than a half type can count."""

import math

import pytest
import torch
from torch.testing import assert_close

import safeops as so

from .support import call, evaluate, row_by_row

SPREADS = ["masked_var", "masked_std", "masked_standardize"]
_X = torch.randn(3, 200, generator=torch.Generator().manual_seed(0))
_MASK = torch.arange(600).reshape(3, 200) % 7 > 0


def _assert_agrees_with_float64(name, x):
    got = evaluate(lambda x: call(name, x, _MASK, 1), x)
    expected = evaluate(lambda x: row_by_row(name, x, _MASK, 1), x.double())
    for result, want in zip(got, expected, strict=True):
        want = want.clamp(-torch.finfo(x.dtype).max, torch.finfo(x.dtype).max).float()
        assert_close(result, want, rtol=0, atol=1e-6 * want.abs().max().item())


@pytest.mark.parametrize("name", ["masked_sum", "masked_mean", "masked_amax", *SPREADS])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_tiny_and_huge_data(name, scale, path):
    _assert_agrees_with_float64(name, (_X + 1) * scale)


@pytest.mark.parametrize("name", [*SPREADS, "masked_softmax", "softmax_entropy"])
@pytest.mark.parametrize("offset", [-1e4, 90, 1e7])
def test_a_large_offset_with_a_small_spread(name, offset, path):
    _assert_agrees_with_float64(name, _X + offset)


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_float64_one_step_apart(scale):
    x = torch.tensor([scale, math.nextafter(scale, math.inf)] * 3, dtype=torch.float64)
    assert so.masked_standardize(x, None, 0).tolist() == pytest.approx([-1, 1] * 3, rel=1e-14)
    assert so.safe_std(x, correction=0).item() == pytest.approx(math.ulp(scale) / 2, rel=1e-7)


def test_a_mean_loss_fits_though_one_row_does_not(dtype):
    far = torch.finfo(dtype).max
    x = torch.tensor([[-far, far], [0, -far], [0, -far], [0, -far]], dtype=dtype)
    assert so.cross_entropy(x, torch.zeros(4, dtype=torch.int64)).item() == far / 2


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16], ids=str)
def test_ten_million_elements_in_a_half_type(precision):
    count = 10**7
    x = torch.tensor([100, 102], dtype=precision).repeat(count // 2)
    mask, index = torch.ones(count, dtype=torch.bool), torch.zeros(count, dtype=torch.int64)
    log_sum = 102 + math.log(count / 2 * (1 + math.exp(-2)))
    for got, want in [
        (so.masked_sum(x, mask), min(101 * count, torch.finfo(precision).max)),
        (so.masked_mean(x, mask), 101),
        (so.masked_var(x, mask), 1),
        (so.safe_std(x), 1),
        (so.masked_standardize(x, mask, 0)[-1], 1),
        (so.masked_logsumexp(x, mask), log_sum),
        (so.safe_log_softmax(x)[-1], 102 - log_sum),
        (so.segment_mean(x, index, 1)[0], 101),
        (so.cross_entropy(x.view(-1, 2), index[: count // 2]), 2 + math.log1p(math.exp(-2))),
    ]:
        assert_close(got, torch.tensor(want, dtype=precision), rtol=0, atol=0)


def test_a_kernel_adds_up_long_rows_accurately():
    x = torch.tensor([100.1, 102.3]).repeat(2, 10**6)
    with so.set_fusion("on"):
        got = so.safe_std(x, -1), so.safe_logsumexp(x, -1)
    expected = x.double().std(-1).float(), x.double().logsumexp(-1).float()
    assert_close(got, expected, rtol=3e-7, atol=0)
