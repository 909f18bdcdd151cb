"""Kernels made for a GPU: their buckets, long axes, gaps and groups."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import safeops as so
from safeops._engine.fusion import kernels, tiling

from ..paths import is_fused
from ..specs import BY_ID
from . import long_axes


@pytest.fixture(autouse=True)
def _no_fallback(gpu):
    with so.set_fusion("on"):
        yield


@pytest.fixture
def large(monkeypatch):
    """Every call gets the kernels of a large one."""
    monkeypatch.setattr(tiling, "LARGE", 0)


def evaluate(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    value = function(*inputs)
    grad = torch.rand(value.shape, generator=torch.Generator().manual_seed(0)).to(value)
    return value.detach(), torch.autograd.grad(value, inputs, grad)


def assert_right(function, *inputs):
    long_axes.assert_agrees_with_float64(partial(evaluate, function), inputs)
    assert any(kernel.is_trusted for kernel in kernels._kernels.values())


@pytest.mark.specs(where=lambda spec: not (spec.elementwise or spec.batched))
@pytest.mark.sampled(
    "masked_softmax", "cross_entropy", "masked_var", "sqrt_diff_loss", "segment_mean"
)
def test_long_rows(spec, device, large):
    long_axes.check_record(spec, device)


CALLS = {
    "a long column": (lambda x: so.safe_logsumexp(x, 1), [(2, 300, 5)]),
    "a broadcast input": (so.safe_div, [(200, 32), (32,)]),
    "a whole tensor": (so.safe_norm, [(100, 99)]),
    "many rows of three": (lambda x: so.masked_mean(x, x[:, :1] > 1), [(20000, 3)]),
    "all pairs": (so.safe_cdist, [(2, 130, 3), (1, 4, 3)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_other_sums(name, device):
    function, shapes = CALLS[name]
    assert_right(function, *(torch.rand(shape, device=device) + 0.5 for shape in shapes))


@pytest.mark.parametrize(("shape", "dim"), [((2, 8192), 1), ((2**20 + 1,), 0), ((2**14, 2), 0)])
def test_equal_terms_do_not_drift(shape, dim, device):
    x = torch.full(shape, 0.1, device=device)
    mean = so.safe_mean(x, dim)
    torch.testing.assert_close(mean, torch.full_like(mean, 0.1), rtol=16 * 2**-24, atol=0)


@pytest.mark.parametrize(("least_large", "count"), [(0, 4), (tiling.LARGE, 1)])
def test_lengths_share_a_bounded_number_of_kernels(least_large, count, device, monkeypatch):
    monkeypatch.setattr(tiling, "LARGE", least_large)
    for length in range(65, 257, 5):
        x = torch.rand(length % 7 + 2, length, device=device)
        torch.testing.assert_close(so.safe_logsumexp(x, -1, fill=length), x.logsumexp(-1))
    assert len(kernels._kernels) == count


def test_the_number_of_segments_is_not_compiled_in(device):
    spec = BY_ID["segment_mean"]
    for length in range(17, 32, 7):
        inputs, extras = spec.ordinary(device=device, shape=(3, length))
        assert_right(spec.bound(extras), *inputs)
    assert len(kernels._kernels) == 2


def test_deterministic_algorithms_are_respected(device):
    x, index = torch.rand(9, device=device, requires_grad=True), torch.arange(9, device=device) % 3
    assert is_fused(so.segment_mean(x, index, 3))
    torch.use_deterministic_algorithms(True)
    try:
        assert not is_fused(so.segment_mean(x, index, 3))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("classes", [32, 9001])
def test_shifted_logits(classes, device, large):
    labels = torch.randint(classes, (2, 5), device=device)
    logits = torch.randn(2, 5, classes, device=device)
    assert_right(lambda x: so.cross_entropy(x[:, :-1].mT, labels[:, 1:]), logits)


@settings(max_examples=300)
@given(st.lists(st.integers(1, 20).map(lambda n: int(2.3**n)), min_size=1, max_size=5), st.data())
def test_a_bucket_holds_its_size_and_its_hint(sizes, data):
    reduced = data.draw(st.sets(st.integers(-len(sizes), -1)))
    buckets = tiling.for_gpu(sizes, reduced, sizes[-1] % tiling.ALIGNMENT == 0)
    for size, bucket in zip(sizes, buckets, strict=True):
        assert bucket.least <= min(size, bucket.hint) <= max(size, bucket.hint) <= bucket.most
        assert not bucket.aligned or bucket.hint % tiling.ALIGNMENT == 0
    hints = [bucket.hint for bucket in buckets]
    assert len(set(hints)) == len(hints)


def test_the_stated_bound_on_kernels():
    def kinds(sizes, reduced):
        return {tiling.for_gpu(s, reduced, s[-1] % tiling.ALIGNMENT == 0) for s in sizes}

    lengths = range(2, 40000)
    assert len(kinds([(n,) for n in lengths], ())) == 1
    assert len(kinds([(n * 201,) for n in lengths], ())) == 2
    assert len(kinds([(n % 99 + 2, n) for n in lengths], (-1,))) == 2
    assert len(kinds([(2**21, n) for n in lengths], (-1,))) == 10
    assert len(kinds([(n, 50000) for n in lengths], (-2, -1))) == 4
