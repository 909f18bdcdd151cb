"""`safe_cdist` at sizes that take its matrix product and its loop over blocks."""

from functools import partial
from math import inf, nan

import numpy as np
import pytest
import torch
from scipy.spatial import distance

import safeops as so
from safeops._cpu import distances, gram
from safeops._engine import pairs
from safeops._engine.backends import shortcuts

from ..floats import assert_identical, largest
from .allocations import allocated
from .support import assert_agree, assert_relative, evaluate, randn


@pytest.fixture(params=["shortcuts", "definition"])
def method(request, monkeypatch):
    """Small blocks, so that there are many. The definition is what an accelerator runs."""
    for module, name in [(gram, "_BLOCK"), (gram, "_GATHERED"), (pairs, "_CPU_BLOCK")]:
        monkeypatch.setattr(module, name, 2**12 if module is pairs else 2**8)
    monkeypatch.setattr(distances, "_FEW", 0)
    if request.param == "definition":
        monkeypatch.setattr(shortcuts, "accepts", lambda *_: False)


def direct(x, y, p=2, squared=False):
    gaps = x.unsqueeze(-2) - y.unsqueeze(-3)
    return torch.linalg.vector_norm(gaps, p, -1) ** (1 + squared)


@pytest.mark.parametrize("p", [1, 1.5, 2, 3, inf])
@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("batches", [((), ()), ((2,), (2,)), ((2, 1), (3,)), ((), (2,))], ids=str)
def test_agrees_with_torch(p, squared, batches, method, device):
    x = randn(*batches[0], 6, 23, device=device).mT
    y = randn(*batches[1], 31, 6, device=device)
    peer = lambda x, y: torch.cdist(x, y, p) ** (1 + squared)  # noqa: E731
    assert_agree(lambda x, y: so.safe_cdist(x, y, p, squared=squared), peer, x, y)


def clouds(dtype):
    """Points whose squares or products are of no use, by name."""
    info = torch.finfo(dtype)
    x, y = randn(30, 8), randn(40, 8)
    centres = 1e4 * randn(3, 8)
    spread = 1e5 * info.eps
    return {
        "offset": (x + 0.01 / info.eps, y + 0.01 / info.eps),
        "clusters": (centres.repeat(10, 1) + spread * x, centres.repeat(14, 1)[:40] + spread * y),
        "duplicates": (x, torch.cat([x, x[:10] * (1 + 2 * info.eps)])),
        "outlier": (x, torch.cat([y[1:], y[:1] * info.max**0.75])),
        "tiny": (x * info.tiny**0.75, y * info.tiny**0.75),
        "huge": (x * info.max**0.75, y * info.max**0.75),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", list(clouds(torch.float32)))
def test_hard_clouds(name, dtype, method, device):
    x, y = (points.to(dtype) for points in clouds(dtype)[name])
    value, *gradients = evaluate(so.safe_cdist, x.to(device), y.to(device))
    gaps = (x.double()[:, None] - y.double()).numpy()
    lengths = np.hypot.reduce(gaps, -1)
    assert_relative(value, lengths)
    units = gaps / np.where(lengths == 0, 1, lengths)[..., None]
    for got, sign, axis in zip(gradients, (1, -1), (1, 0), strict=True):
        bound = 16 * torch.finfo(dtype).eps * abs(units).sum(axis).max(-1, keepdims=True)
        assert (abs(got.cpu().numpy() - sign * units.sum(axis)) <= bound).all()


def test_close_points_far_out(path, device):
    x, y = torch.tensor([[40000.0]], device=device), torch.full((26, 1), 40003.0, device=device)
    value, gradient = evaluate(lambda x: so.safe_cdist(x, y)[0, 0], x)
    assert (value.item(), gradient.item()) == (3, -1)


def test_a_set_against_itself(dtype, method, device):
    x = (randn(40, 16, device=device) + 20).to(dtype)
    value, gradient = evaluate(lambda x: so.safe_cdist(x, x), x)
    assert not value.diagonal().any()
    assert gradient.isfinite().all()
    assert_relative(value, distance.squareform(distance.pdist(x.double().cpu())))


@pytest.mark.parametrize("junk", [nan, inf])
def test_an_unused_point_has_no_effect(junk, method, device):
    x, y = randn(20, 5, device=device).float(), randn(30, 5, device=device).float()
    clean = evaluate(lambda x, y: so.safe_cdist(x, y)[1:, 1:], x, y, seed=0)
    x[0], y[0, 2] = junk, junk
    assert_identical(evaluate(lambda x, y: so.safe_cdist(x, y)[1:, 1:], x, y, seed=0), clean)
    used = so.safe_cdist(x, y)
    assert_identical(torch.cat([used[0, 1:], used[1:, 0]]), x.new_full((48,), junk))


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("p", [1, 2, 3, inf])
def test_saturation(p, squared, dtype, method, device):
    x = torch.tensor([[1, 0], [-1, 0]] * 4, dtype=dtype, device=device) * largest(dtype)
    value, *gradients = evaluate(lambda x, y: so.safe_cdist(x, y, p, squared=squared), x, x)
    assert value[0, :2].tolist() == [0, largest(dtype)]
    slope = largest(dtype) if squared else 4
    assert [g[0].tolist() for g in gradients] == [[slope, 0]] * 2


@pytest.mark.parametrize("size", [1e-300, 1e300])
def test_an_incoming_gradient_of_any_size(size, method):
    x, y = (randn(20, 5) * 1e40 * size**0.1).requires_grad_(), randn(30, 5)
    got, want = (f(x, y) for f in (so.safe_cdist, direct))
    (gradient,) = torch.autograd.grad(got, x, torch.full_like(got, size))
    torch.testing.assert_close(gradient / size, torch.autograd.grad(want.sum(), x)[0])


@pytest.mark.parametrize(
    "shapes", [((0, 3), (2, 3)), ((2, 3), (0, 3)), ((2, 0), (3, 0)), ((0, 2, 3), (4, 3))]
)
def test_sizes_of_0(shapes, device):
    x, y = (randn(*shape, device=device) for shape in shapes)
    assert_identical(evaluate(so.safe_cdist, x, y), evaluate(direct, x, y))


@pytest.mark.parametrize(("p", "squared"), [(2, False), (2, True), (3, True), (inf, False)])
def test_higher_derivatives_across_blocks(p, squared, monkeypatch, device):
    monkeypatch.setattr(pairs, "_CPU_BLOCK", 1)
    x, y = (
        randn(2, 2, 2, device=device).requires_grad_(),
        randn(3, 2, device=device).requires_grad_(),
    )
    function = partial(so.safe_cdist, p=p, squared=squared)
    assert torch.autograd.gradcheck(function, (x, y), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (x, y))


def test_the_squared_distance_is_curved_where_points_meet(device):
    x = torch.ones(1, 2, device=device)
    hessian = torch.func.hessian(lambda a: so.safe_cdist(a, x, squared=True).sum())(x)
    assert hessian.view(2, 2).tolist() == [[2, 0], [0, 2]]


def _eagerly(x, y):
    return evaluate(so.safe_cdist, x, y)


def _compiled(x, y):
    return evaluate(torch.compile(so.safe_cdist, backend="aot_eager", fullgraph=True), x, y)


def _functional(x, y):
    return torch.func.grad(lambda x, y: so.safe_cdist(x, y).sum(), (0, 1))(x, y)


@pytest.mark.parametrize("run", [_eagerly, _compiled, _functional])
def test_no_tensor_of_all_differences_is_held(run):
    x, y = torch.randn(2, 256, 256)
    run(x, y)
    assert allocated(lambda: run(x, y))[1] < len(x) * y.nbytes / 4


def test_compiles_once_for_any_number_of_points():
    torch.compiler.reset()
    traced = torch.compile(so.safe_cdist, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_agree(traced, direct, randn(5, 3), randn(7, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_agree(traced, direct, randn(200, 4), randn(90, 4))


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: so.safe_cdist(X[0], X), ValueError, r"x1 must have shape .* got \(3,\).*reshape"),
        (
            lambda: so.safe_cdist(X, X[:, :1]),
            ValueError,
            r"same last size, got \(2, 3\) and \(2, 1",
        ),
        (lambda: so.safe_cdist(X.repeat(2, 1, 1), X.repeat(3, 1, 1)), ValueError, r"broadcast"),
        (lambda: so.safe_cdist(X, X, 0), ValueError, r"^safe_cdist: p must be at least 1"),
        (lambda: so.safe_cdist(X, X, squared=1), TypeError, r"squared must be True or False"),
        (lambda: so.safe_cdist(X, X.to("meta")), ValueError, r"one device"),
    ],
)
def test_a_wrong_call(call, error, message):
    with pytest.raises(error, match=message):
        call()
