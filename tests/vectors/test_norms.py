"""Norms, directions and angles, for every option, layout and scale."""

from functools import partial
from math import inf, pi, sqrt

import mpmath as mp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import safeops as so

from ..floats import assert_identical, to_mp
from ..specs import BY_ID
from .support import assert_agree, assert_relative, evaluate, randn

T = torch.tensor
ORDERS = [1, 1.5, 2, 3, inf]


@st.composite
def tensors_and_dims(draw):
    """A tensor with permuted, gapped or expanded axes, and some of its axes."""
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    rank = len(shape)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    x = torch.randn(*shape, 2, dtype=torch.float64, generator=generator)[..., 0]
    x = x.permute(draw(st.permutations(range(rank))))
    if draw(st.booleans()):
        x = x[:1].expand_as(x)
    dims = draw(st.lists(st.integers(0, rank - 1), min_size=1, unique=True))
    return x, tuple(dim - rank * draw(st.booleans()) for dim in dims)


@pytest.mark.parametrize("p", ORDERS)
@given(drawn=tensors_and_dims(), keepdim=st.booleans())
def test_norms_agree_with_torch(p, device, drawn, keepdim):
    x, dim = drawn[0].to(device), drawn[1]
    assert_agree(
        lambda x: so.safe_norm(x, p, dim, keepdim),
        lambda x: torch.linalg.vector_norm(x, p, dim, keepdim),
        x,
    )
    assert_agree(lambda x: so.safe_normalize(x, p, dim), lambda x: F.normalize(x, p, dim), x)


@given(drawn=tensors_and_dims(), keepdim=st.booleans())
def test_rms_agrees_with_torch(device, drawn, keepdim):
    x, dim = drawn[0].to(device), drawn[1]
    peer = lambda x: x.square().mean(dim, keepdim).sqrt()  # noqa: E731
    assert_agree(lambda x: so.safe_rms(x, dim, keepdim), peer, x)


SHAPES = [((3, 4), (3, 4)), ((3, 1, 4), (1, 2, 4)), ((4,), (3, 4)), ((3, 1), (3, 4))]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_pairs_broadcast_as_in_torch(shapes, device):
    x, y = (randn(*shape, device=device) for shape in shapes)
    cosine = partial(F.cosine_similarity, dim=-1)
    assert_agree(partial(so.safe_cosine_similarity, dim=-1), cosine, x, y)
    assert_agree(so.angle_between, lambda x, y: cosine(x, y).acos(), x, y)
    for p in ORDERS:
        assert_agree(
            lambda x, y, p=p: so.safe_pairwise_distance(x, y, p, keepdim=True),
            lambda x, y, p=p: F.pairwise_distance(x, y, p, eps=0, keepdim=True),
            x,
            y,
        )


def test_defaults_are_torchs(device):
    x, y = randn(2, 2, 3, 4, device=device)
    assert_agree(so.safe_norm, torch.norm, x)
    assert_agree(so.safe_normalize, F.normalize, x)
    assert_agree(so.safe_cosine_similarity, F.cosine_similarity, x, y)
    assert_agree(so.safe_pairwise_distance, partial(F.pairwise_distance, eps=0), x, y)


@pytest.mark.parametrize("p", ORDERS)
def test_second_derivatives_for_every_order(p, device):
    x, y = (v.requires_grad_() for v in randn(2, 2, 3, device=device))
    for function in (
        lambda x, y: so.safe_normalize(x * y, p),
        partial(so.safe_pairwise_distance, p=p),
    ):
        assert torch.autograd.gradcheck(function, (x, y), check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, (x, y))


@pytest.mark.parametrize("p", [*ORDERS, 40])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_the_data_drops_out(p, scale, device):
    x = (randn(3, 50, device=device) * scale).float()
    exact = x.double() / scale
    norm, slope = evaluate(lambda x: torch.linalg.vector_norm(x, p, -1, True), exact)
    value, gradient = evaluate(lambda x: so.safe_norm(x, p, -1, True), x)
    assert_relative(value, norm * scale)
    assert_relative(gradient, slope)
    assert_relative(so.safe_normalize(x, p), exact / norm)
    assert_relative(so.safe_pairwise_distance(x, -x, p, keepdim=True), 2 * scale * norm)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_ten_million_elements(dtype, device):
    x = torch.full((10**7,), 0.1, dtype=dtype, device=device)
    value, gradient = evaluate(so.safe_norm, x)
    assert_relative(value, x[0].item() * sqrt(1e7))
    assert_relative(gradient[-1], 1 / sqrt(1e7))
    assert_relative(so.safe_rms(x), x[0].item())
    assert so.safe_cosine_similarity(x, x, 0).item() == 1


def test_a_norm_whose_squares_overflow(path, device):
    value, gradient = evaluate(so.safe_norm, T([3e19, 4e19], device=device))
    assert_relative(value, 5e19)
    assert_relative(gradient, [0.6, 0.8])


def test_a_zero_vector_in_float16(path, device):
    zero = torch.zeros(2, dtype=torch.float16, device=device)
    assert_identical(evaluate(partial(so.safe_normalize, dim=0), zero), (zero, zero))


def test_the_angle_between_equal_vectors(path, device):
    ones = torch.ones(2, 7, device=device)
    assert not any(result.any() for result in evaluate(so.angle_between, ones, ones))


def test_parallel_vectors_are_exact(dtype, device):
    x = torch.randint(-40, 41, (200, 9)).to(device, dtype)
    assert not any(result.any() for result in evaluate(so.angle_between, x, 3 * x))
    value, *gradients = evaluate(so.angle_between, x, -5 * x)
    assert_relative(value, pi, ulp=1)
    assert not any(gradient.any() for gradient in gradients)
    assert (so.safe_cosine_similarity(x, x) == 1).all()
    assert (so.safe_cosine_similarity(x, -3 * x) >= -1).all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("nudge", [1e-2, 1e-4, 1e-6])
def test_angles_near_0_and_pi(sign, nudge, path, device):
    x = randn(3, 5)
    x, y = (v.float() for v in (x, sign * 1.7 * (x + nudge * randn(3, 5))))
    value, gradient, _ = evaluate(so.angle_between, x.to(device), y.to(device))
    at = to_mp(x), to_mp(y)
    angles = BY_ID["angle_between"].exact(*at)
    assert_relative(value, angles.astype(float), ulp=2)
    for u, v, angle, got in zip(*at, angles, gradient.cpu(), strict=True):
        square = u @ u
        exact = (u * (u @ v) / square - v) / (mp.sqrt(square * (v @ v)) * mp.sin(angle))
        error = abs(exact.astype(float) - got.numpy()).max()
        assert error <= 2.0**-22 * float(abs(exact).max())


@pytest.mark.parametrize(("dtype", "angle"), [(torch.float32, 1e-30), (torch.float64, 1e-300)])
def test_an_angle_whose_square_underflows(dtype, angle, device):
    x, y = T([[2, 0], [1, angle]], dtype=dtype, device=device)
    results = evaluate(so.angle_between, x, y)
    for got, want in zip(results, [angle, [0, -0.5], [-angle, 1]], strict=True):
        assert_relative(got.flatten()[-1], np.ravel(want)[-1])


def test_a_vector_of_one_element(dtype, device):
    x = T([[0.3], [-7.0]], dtype=dtype, device=device)
    assert_identical(evaluate(so.safe_normalize, x), (x.sign(), torch.zeros_like(x)))
    assert_identical(evaluate(so.safe_norm, x[1, 0]), (-x[1, 0], x[1, 0].sign()))
    assert so.safe_pairwise_distance(x[1, 0], -x[1, 0]).item() == 14


@pytest.mark.parametrize("p", ORDERS)
def test_a_vector_of_no_elements(p, dtype, device):
    x = torch.empty(2, 0, dtype=dtype, device=device)
    for function, want in [
        (lambda x: so.safe_norm(x, p, 1), 0),
        (lambda x: so.safe_rms(x, 1), 0),
        (lambda x: so.safe_normalize(x, p).sum(1), 0),
        (lambda x: so.safe_pairwise_distance(x, x, p), 0),
        (lambda x: so.safe_cosine_similarity(x, x), 0),
        (lambda x: so.angle_between(x, x), pi / 2),
    ]:
        value, gradient = evaluate(function, x)
        assert (value.shape, gradient.shape) == ((2,), x.shape)
        assert_relative(value, want)


@pytest.mark.parametrize("p", ORDERS)
def test_a_zero_vector_stops_any_gradient(p, device):
    x = torch.zeros(2, 3, device=device, requires_grad=True)
    for value in (so.safe_norm(x, p, 1), so.safe_normalize(x, p), so.angle_between(x, x + 1)):
        assert not torch.autograd.grad(value, x, torch.full_like(value, torch.nan))[0].any()


def test_a_row_does_not_depend_on_its_neighbours():
    easy = torch.randn(4, 33)
    hard = T([0, 1e-40, 1e30, torch.nan])[:, None].expand(4, 33)
    for name in ("safe_norm", "safe_normalize", "safe_cosine_similarity", "angle_between"):
        spec = BY_ID[name]
        results = []
        for neighbours in (easy, hard):
            x = torch.cat([easy, neighbours])
            results.append(
                [r[:4] for r in evaluate(spec.call, *[x, x.flip(1)][: len(spec.ranges)])]
            )
        assert_identical(*results)


def test_watch_reports_zero_vectors():
    x = T([[0.0, 0.0], [1.0, 2.0], [0.0, 0.0]])
    with so.watch() as log:
        so.safe_norm(x, dim=1)
        so.safe_normalize(x)
        so.safe_cosine_similarity(x, x)
    counts = [(event.op, event.count) for event in log.events]
    assert counts == [("safe_normalize", 4), ("safe_cosine_similarity", 2)]


def test_numpy_scalars():
    x = torch.randn(2, 3)
    assert_identical(
        so.safe_norm(x, np.float32(3), np.int64(-1), np.True_), so.safe_norm(x, 3, 1, True)
    )


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: so.safe_norm(X, 0.5), ValueError, r"^safe_norm: p must be at least 1.*got 0.5"),
        (lambda: so.safe_norm(X, -inf), ValueError, r"p must be at least 1"),
        (lambda: so.safe_norm(X, torch.nan), ValueError, r"p must be at least 1"),
        (lambda: so.safe_norm(X, "nuc"), TypeError, r"p must be a real number, got 'nuc'"),
        (lambda: so.safe_norm(X, 2, True), TypeError, r"dim must be an int, got True"),
        (lambda: so.safe_rms(X, 0, 1), TypeError, r"^safe_rms: keepdim must be True or False"),
        (lambda: so.safe_normalize(X[0]), IndexError, r"^safe_normalize: dim must be from -1 to 0"),
        (lambda: so.safe_normalize(X, 2, 1, 1e-12), TypeError, r"positional"),
        (lambda: so.safe_cosine_similarity(X, X.T), ValueError, r"x1 \(2, 3\) and x2 \(3, 2\)"),
        (lambda: so.angle_between(X, X, 2), IndexError, r"^angle_between: dim must be"),
        (lambda: so.safe_pairwise_distance(X, X, 2, 1e-6), TypeError, r"positional"),
        (lambda: so.safe_pairwise_distance(X, 1.0), TypeError, r"x2 must be a tensor"),
    ],
)
def test_a_wrong_call(call, error, message):
    with pytest.raises(error, match=message):
        call()
