"""Empty rows, single elements, constant data, infinities and far tails."""

from math import inf, log, nan

import mpmath as mp
import pytest
import torch

import safeops as so

from ..floats import assert_identical
from .support import MAPS, MASKED, call, evaluate

FILLED = ["masked_mean", "masked_amax", "masked_amin", "masked_var", "masked_std"]


@pytest.mark.parametrize("name", [*FILLED, "masked_logsumexp"])
@pytest.mark.parametrize("size", [0, 3])
@pytest.mark.parametrize("fill", [-2.5, -inf, nan])
def test_an_empty_row_is_filled_and_stops_any_gradient(name, size, fill):
    x = torch.ones(2, size, requires_grad=True)
    value = getattr(so, name)(x, torch.tensor(False), 1, keepdim=True, fill=fill)
    assert_identical(value.detach(), torch.full((2, 1), fill))
    assert not torch.autograd.grad(value, x, torch.full_like(value, nan))[0].any()


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0), (0, 0), ()])
@pytest.mark.parametrize("dim", [None, -1])
def test_sizes_of_0(name, shape, dim):
    x = torch.ones(shape)
    value, gradient = evaluate(lambda x: call(name, x, x > 0, dim), x)
    assert value.shape == (x.shape if name in MAPS else x.sum(dim).shape)
    assert value.isfinite().all() and gradient.shape == shape


@pytest.mark.parametrize("shape", [(0,), (2, 0), ()])
def test_the_running_logsumexp_of_nothing_or_one(shape):
    x = torch.full(shape, 3.0)
    assert_identical(evaluate(lambda x: so.safe_logcumsumexp(x, -1), x), (x, torch.ones_like(x)))


def test_the_default_fill_in_log_space_is_the_lowest_float(dtype):
    x, mask = torch.zeros(2, dtype=dtype), torch.tensor([True, False])
    assert so.masked_log_softmax(x, mask).tolist() == [0, torch.finfo(dtype).min]
    assert so.safe_logsumexp(x[:0]).item() == torch.finfo(dtype).min


@pytest.mark.parametrize(
    ("name", "value", "slope"),
    [
        *((name, 1.5, 1) for name in ("masked_sum", *FILLED[:3], "masked_logsumexp")),
        *((name, 0, 0) for name in (*FILLED[3:], "masked_standardize", "masked_log_softmax")),
        ("softmax_entropy", 0, 0),
        ("masked_softmax", 1, 0),
    ],
)
def test_one_element(name, value, slope, dtype):
    got = evaluate(lambda x: call(name, x, None, 0), torch.tensor([1.5], dtype=dtype))
    assert [v.item() for v in got] == [value, slope]


@pytest.mark.parametrize("name", ["masked_var", "masked_std", "masked_standardize"])
@pytest.mark.parametrize("weighted", [False, True])
def test_constant_data_gives_exactly_0(name, weighted, dtype):
    levels = torch.tensor([0.1, -1 / 3, 6e4, 1e-7, torch.finfo(dtype).max], dtype=dtype)
    for size in (3, 7, 1001):
        weights = torch.arange(size).sin().abs().add(0.1)[None] if weighted else None
        x = levels[:, None].repeat(1, size)
        assert not any(v.any() for v in evaluate(lambda x, w=weights: call(name, x, w, 1), x))


def test_the_variance_of_constant_data_keeps_its_curvature():
    hessian = torch.func.hessian(so.safe_var)(torch.ones(2))
    assert hessian.tolist() == [[1, -1], [-1, 1]]


def test_an_infinite_element_gives_the_limit(dtype):
    x = torch.tensor([inf, 1, 2, 3, 4], dtype=dtype)
    assert so.safe_var(x).item() == so.safe_std(-x).item() == inf
    assert so.masked_standardize(x, None, 0).tolist() == pytest.approx([2, -0.5, -0.5, -0.5, -0.5])


def test_the_running_logsumexp_keeps_a_nan_from_earlier_elements():
    x = torch.tensor([0, 0, nan, 1], requires_grad=True)
    value = so.safe_logcumsumexp(x, 0)
    assert value.isnan().tolist() == [False, False, True, True]
    assert torch.autograd.grad(value[1], x)[0].tolist() == [0.5, 0.5, 0, 0]


@pytest.mark.parametrize("precision", [torch.float32, torch.float64])
def test_the_running_logsumexp_of_large_equal_logits(precision):
    x = torch.full((4,), 1e20, dtype=precision, requires_grad=True)
    assert torch.autograd.grad(so.safe_logcumsumexp(x, 0)[-1], x)[0].tolist() == [0.25] * 4


def _miss(a, b):
    return 1 / (1 + mp.exp(a - b))


def _surprise(a, b):
    return mp.log1p(mp.exp(b - a))


def _entropy(a, b):
    return (1 - _miss(a, b)) * _surprise(a, b) + _miss(a, b) * _surprise(b, a)


def _kl(a, b):
    """From the logits (a, b) to (70, 0)."""
    q = _miss(70, 0)
    return (1 - q) * _surprise(a, b) + q * _surprise(b, a) - _entropy(70, 0)


_FIRST = torch.zeros(2, dtype=torch.int64)
#: Each is called on two equal rows.
TAILS = {
    "softmax": (lambda x: so.safe_softmax(x)[0, 0], lambda a, b: 1 - _miss(a, b)),
    "log_softmax": (lambda x: -so.safe_log_softmax(x)[0, 0], _surprise),
    "cross_entropy": (lambda x: so.cross_entropy(x, _FIRST), _surprise),
    "probabilities": (lambda x: so.cross_entropy(x, torch.tensor([[1.0, 0]] * 2)), _surprise),
    "focal": (
        lambda x: so.softmax_focal_loss(x, _FIRST, gamma=0.25),
        lambda a, b: _miss(a, b) ** 0.25 * _surprise(a, b),
    ),
    "entropy": (lambda x: so.softmax_entropy(x)[0], _entropy),
    "kl": (lambda x: so.softmax_kl(x, torch.tensor([[70.0, 0]] * 2))[0], _kl),
}


@pytest.mark.parametrize("name", TAILS)
@pytest.mark.parametrize("logits", [(20, 0), (12.3, -5.1), (1000.1, 951.7), (-0.123, -60.7)])
def test_a_confident_row_keeps_its_relative_accuracy(name, logits, path):
    function, exact = TAILS[name]
    x = torch.tensor([logits] * 2, dtype=torch.float32)
    value, gradient = evaluate(function, x)
    at = [mp.mpf(v) for v in x[0].tolist()]
    expected = [exact(*at), mp.diff(exact, at, (1, 0)), mp.diff(exact, at, (0, 1))]
    got = [value.item(), *gradient.sum(0).tolist()]
    assert got == pytest.approx([float(v) for v in expected], rel=2e-6, abs=0)


@pytest.mark.parametrize("size", [1e-2, 1e-4])
def test_the_divergence_of_close_distributions_is_accurate(size, path):
    reference = torch.arange(2000.0).reshape(2, 1000).sin() * 5
    policy = reference + size * torch.arange(1000.0).cos()
    log_p, log_q = policy.double().log_softmax(1), reference.double().log_softmax(1)
    expected = (log_q.exp() * (log_q - log_p)).sum(1)
    assert so.softmax_kl(policy, reference).tolist() == pytest.approx(expected, rel=1e-4, abs=0)
    assert so.softmax_kl(policy, policy).tolist() == [0, 0]


def test_a_zero_target_on_an_impossible_class_adds_nothing(path):
    x, target = torch.tensor([[0, -inf, 0], [inf, 0, -inf]]), torch.tensor([[1.0, 0, 0]] * 2)
    value, gradient, target_gradient = evaluate(so.cross_entropy, x, target)
    assert value.item() == pytest.approx(log(2) / 2)
    assert gradient.tolist() == [[-0.25, 0, 0.25], [0, 0, 0]]
    assert target_gradient.isfinite().all()


def _rows(*row):
    return torch.tensor([row] * 2, dtype=torch.float32)


#: Faults that people have reported: the call, a row, and its value and gradient.
REPORTED = {
    "all -inf row": (lambda x: so.safe_logsumexp(x, -1), (-inf, -inf), -inf, 0),
    "large equal logits": (lambda x: so.safe_logsumexp(x, -1), (1e8, 1e8), 1e8, 0.5),
    "fully masked attention row": (
        lambda x: so.masked_softmax(x, torch.zeros(2, 2, dtype=torch.bool)) * _rows(1, 2),
        (0.3, 0.7),
        0,
        0,
    ),
    "std of seven times 0.1": (lambda x: so.safe_std(x, -1), (0.1,) * 7, 0, 0),
    "std of one sample": (lambda x: so.safe_std(x, -1), (1.5,), 0, 0),
    "group with no members": (
        lambda x: so.segment_mean(x, torch.tensor([0, 0, -1]), 2, dim=1),
        (1, 3, nan),
        [2, 0],
        [0.5, 0.5, 0],
    ),
    "every label ignored": (lambda x: so.cross_entropy(x, _FIRST - 100), (0.3, 0.7), 0, 0),
    "entropy with a banned action": (so.softmax_entropy, (0, 0, -inf), log(2), 0),
}


@pytest.mark.parametrize("name", REPORTED)
def test_reported_faults(name, path):
    function, row, *expected = REPORTED[name]
    x = _rows(*row).requires_grad_()
    value = function(x)
    results = value.detach(), *torch.autograd.grad(value, x, torch.ones_like(value))
    for got, want in zip(results, expected, strict=True):
        want = torch.tensor(want, dtype=got.dtype).expand_as(got)
        torch.testing.assert_close(got, want, rtol=1e-6, atol=0)
