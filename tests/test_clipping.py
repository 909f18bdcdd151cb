"""`clip_grad_norm_` is torch's, but for overflow, its epsilon and gradients that aren't finite."""

import math
from math import inf, nan

import pytest
import torch

import safeops as so
from safeops._engine import check

from .floats import assert_identical, largest, smallest
from .vectors.support import assert_relative

T = torch.tensor


@pytest.fixture(autouse=True, params=["reading values", "as on an accelerator"])
def manner(request, monkeypatch):
    if request.param == "as on an accelerator":
        monkeypatch.setattr(check, "can_read", lambda _: False)
    return request.param


def holding(*gradients):
    parameters = [torch.zeros(g.shape, dtype=g.dtype, device=g.device) for g in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    return parameters


@pytest.mark.parametrize("norm_type", [2, 1, 0.5, 3.5, 9, inf, "inf"])
@pytest.mark.parametrize("max_norm", [0.0, 0.5, 1e4, inf])
def test_it_agrees_with_torch(norm_type, max_norm, device):
    gradients = [torch.randn(shape, device=device) for shape in [(3, 4), (), (5,)]]
    gradients += [torch.randn(2, dtype=torch.complex64, device=device)]
    ours, theirs = holding(*gradients), holding(*gradients)
    unused = torch.zeros(2, requires_grad=True)
    norm = so.clip_grad_norm_((p for p in [unused, *ours]), max_norm, norm_type)
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, max_norm, norm_type))
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])
    assert unused.grad is None


@pytest.mark.parametrize("norm_type", [2, 8, inf])
def test_no_power_overflows_or_underflows(norm_type, dtype, device, manner):
    info, length = torch.finfo(dtype), torch.linalg.vector_norm(T([3.0, 4]).double(), norm_type)
    huge = 2.0 ** (math.frexp(info.max)[1] - 3)
    for scale, max_norm in [(huge, 1.0), (huge, 2.0**-10), (info.tiny * 64, info.tiny * 16)]:
        parameters = holding(*(T([x * scale], dtype=dtype, device=device) for x in (3, 4)))
        norm = so.clip_grad_norm_(parameters, max_norm, norm_type)
        assert norm.dtype == torch.promote_types(dtype, torch.float32)
        assert_relative(norm, length * scale)
        clipped = torch.cat([p.grad for p in parameters])
        # An accelerator can't tell that the factor is subnormal, and rounds it.
        is_rounded = manner != "reading values" or device != "cpu"
        steps = is_rounded * torch.finfo(norm.dtype).tiny * length.item() * scale / max_norm
        assert_relative(clipped, T([3.0, 4]).double() / length * max_norm, 16 + steps)


@pytest.mark.parametrize("norm_type", [1, 2, 3])
def test_a_long_sum_keeps_its_digits(norm_type, dtype, device):
    """Equal terms are the worst case, since each sum in turn is rounded the same way."""
    large = torch.full((3, 7, 101, 499), 0.3, dtype=dtype, device=device)
    gradients = large.to(memory_format=torch.channels_last), large[0, 0, :16]
    count = sum(x.numel() for x in gradients)
    norm = so.clip_grad_norm_(holding(*gradients), inf, norm_type)
    exact = large.max().item() * count ** (1 / norm_type)
    assert norm.item() == pytest.approx(exact, rel=1e-10 if dtype is torch.float64 else 2e-6)


def test_a_norm_that_does_not_fit_still_clips(dtype, device):
    (weight,) = holding(torch.full((4,), largest(dtype), dtype=dtype, device=device))
    norm = so.clip_grad_norm_(weight, 1.0)
    assert norm == min(2 * largest(dtype), largest(norm.dtype))
    assert_relative(weight.grad, 0.5)


def test_a_small_gradient_keeps_its_bits(dtype, device):
    gradient = T([0.5, smallest(dtype), 0], dtype=dtype, device=device)
    (weight,) = holding(gradient)
    assert so.clip_grad_norm_(weight, 0.5) == 0.5
    assert_identical(weight.grad, gradient)
    assert so.clip_grad_norm_(holding(gradient * 0), 0) == 0


def test_mixed_dtypes_and_sparse_and_empty_gradients(device):
    sparse = torch.sparse_coo_tensor([[1, 1]], [6.0, 6.0], (3,), check_invariants=True)
    gradients = T([3.0]).half(), T([4.0]).double(), sparse, torch.zeros(0)
    parameters = holding(*(g.to(device) for g in gradients))
    assert_identical(so.clip_grad_norm_(parameters, 6.5).cpu(), T(13.0).double())
    assert [p.grad.to_dense().tolist() for p in parameters] == [[1.5], [2], [0, 6, 0], []]


@pytest.mark.parametrize("bad", [inf, -inf, nan])
@pytest.mark.parametrize("norm_type", [2, inf])
def test_a_gradient_that_is_not_finite_changes_nothing(bad, norm_type, dtype, device):
    gradients = [T([bad, 2], dtype=dtype, device=device), T([30.0], device=device)]
    parameters = holding(*gradients)
    norm = so.clip_grad_norm_(parameters, 1.0, norm_type)
    assert norm.isnan() if math.isnan(bad) else norm == inf
    with pytest.raises(RuntimeError, match="a gradient is not finite"):
        so.clip_grad_norm_(parameters, 1.0, norm_type, True)
    assert_identical([p.grad for p in parameters], gradients)


def test_it_never_waits_for_an_accelerator(dtype):
    """Meta tensors have no values, so reading one raises."""
    parameters = holding(*(torch.empty(3, dtype=d, device="meta") for d in (dtype, torch.float32)))
    assert so.clip_grad_norm_(parameters, 1.0).is_meta


def test_nothing_to_clip():
    assert so.clip_grad_norm_([torch.ones(2)], 1.0) == 0
    with pytest.warns(UserWarning, match="used-up generator") as caught:
        so.clip_grad_norm_((p for p in []), 1.0)
    assert caught[0].filename == __file__


def test_detect_finds_no_fault_in_an_overflow_that_it_gets_around():
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 1.0)
    with so.detect():
        (weight * T([3e19, 4e19])).sum().backward()
        so.clip_grad_norm_(weight, 1.0)
        optimizer.step()
    assert_relative(weight.detach(), [0.4, 0.2])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.nn.Linear(1, 1), 1.0), TypeError, r"parameters must .*model\.parameters\(\)"),
        (([{"params": []}], 1.0), TypeError, r"parameters must hold tensors, got a dict"),
        (([], -1.0), ValueError, r"max_norm must be at least 0"),
        (([], nan), ValueError, r"max_norm must be at least 0"),
        (([], 1.0, True), TypeError, r"norm_type must be a real number"),
        (([], 1.0, 0), ValueError, r"norm_type must be above 0"),
    ],
)
def test_a_wrong_call(arguments, error, message):
    with pytest.raises(error, match=f"^clip_grad_norm_: {message}"):
        so.clip_grad_norm_(*arguments)
