"""Python numbers, broadcasting, options and their errors."""

import math
from dataclasses import replace

import mpmath as mp
import pytest
import torch

import safeops as so

from ..floats import assert_identical, smallest, special_values, ulp_error
from ..specs import BY_ID
from ..specs.sigmoids import exact_sigmoid, exact_softplus

sampled = pytest.mark.sampled
two_arguments = pytest.mark.specs(
    where=lambda spec: spec.elementwise and len(spec.ranges) == 2 and not spec.wrong
)
# name: (the arguments of a call on its pole, of one inside, and the value of that)
POLES = {
    "safe_reciprocal": ((0,), (4,), 0.25),
    "safe_rsqrt": ((-1,), (4,), 0.5),
    "safe_div": ((3, 0), (3, 4), 0.75),
    "safe_pow": ((0, -1), (4, -1), 0.25),
    "signed_pow": ((0, -1), (-4, -0.5), -0.5),
    "safe_log": ((0,), (1,), 0),
    "safe_log2": ((-1,), (8,), 3),
    "safe_log10": ((0,), (100,), 2),
    "safe_log1p": ((-1,), (0,), 0),
    "log1mexp": ((0,), (-math.inf,), 0),
    "logdiffexp": ((1, 1), (2, -math.inf), 2),
    "inverse_softplus": ((0,), (200,), 200),
}


@two_arguments
def test_a_number_stands_for_a_tensor_of_the_others_dtype(spec, dtype, device):
    inputs, _ = spec.ordinary(dtype, device)
    for position, x in enumerate(inputs):
        with_number, with_tensor = list(inputs), list(inputs)
        with_number[position], with_tensor[position] = x[0].item(), x[0].expand_as(x)
        torch.testing.assert_close(spec.call(*with_number), spec.call(*with_tensor))


def test_a_number_too_small_for_the_dtype_is_no_edge():
    x = torch.tensor([2.0], dtype=torch.float16)
    assert so.safe_xlogy(x, 1e-60).item() == pytest.approx(2 * math.log(1e-60), rel=1e-3)


@two_arguments
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("shapes", [((5, 1), (6,)), ((), (6,)), ((6,), ())], ids=str)
def test_broadcasting_with_edges(spec, dtype, shapes, device):
    values = torch.tensor([0, 1, -1, 2, -0.5, 3], dtype=dtype, device=device)
    inputs = [values[: math.prod(shape)].view(shape) for shape in shapes]
    value, gradients = spec.evaluate(inputs)
    dense_value, dense = spec.evaluate([x.contiguous() for x in torch.broadcast_tensors(*inputs)])
    summed = tuple(g.sum_to_size(x.shape) for g, x in zip(dense, inputs, strict=True))
    torch.testing.assert_close((value, gradients), (dense_value, summed))


@pytest.mark.parametrize("name", POLES)
@pytest.mark.parametrize("fill", [-7, 0, -math.inf, math.nan])
@pytest.mark.parametrize("shortcut", [True, False])
def test_fill(name, fill, shortcut, device, monkeypatch):
    if not shortcut:
        monkeypatch.setattr("safeops._engine.backends.shortcuts.accepts", lambda *_: False)
    on, inside, expected = POLES[name]
    columns = torch.tensor([on, inside], dtype=torch.float32, device=device).T
    inputs = [x.clone().requires_grad_() for x in columns]
    value = getattr(so, name)(*inputs, fill=fill)
    assert_identical(value.detach().cpu(), torch.tensor([fill, expected], dtype=torch.float32))
    assert all(g[0] == 0 for g in torch.autograd.grad(value, inputs, torch.ones_like(value)))


def test_fill_in_a_kernel():
    with so.set_fusion("on"):
        for fill in (-7, 0, -math.inf):
            assert so.safe_log(torch.tensor([0.0, 1.0]), fill=fill).tolist() == [fill, 0]


@pytest.mark.parametrize("name", POLES)
def test_watch_reports_the_pole_alone(name):
    inputs = torch.tensor(POLES[name][:2], dtype=torch.float32).T
    with so.watch() as log:
        getattr(so, name)(*inputs)
    assert [(event.op, event.count) for event in log.events] == [(name, 1)]


@pytest.mark.parametrize("name", POLES)
def test_fill_is_a_number_and_keyword_only(name):
    inputs = torch.tensor(POLES[name][:2], dtype=torch.float32).T
    for junk in (True, "0", torch.zeros(())):
        with pytest.raises(TypeError, match=rf"^{name}: fill must be a real number, got"):
            getattr(so, name)(*inputs, fill=junk)
    with pytest.raises(TypeError, match="positional"):
        getattr(so, name)(*inputs, 0.0)


def test_the_value_at_a_pole_follows_the_inputs_dtype_not_the_results():
    x, y = torch.ones(2), torch.zeros(2, dtype=torch.float16)
    assert so.safe_xlogy(x, y).tolist() == pytest.approx([math.log(smallest(torch.float16))] * 2)


def test_min_abs_of_a_reciprocal(path, device):
    x = torch.tensor([0.0, -0.0, 0.25, -0.25, 0.5, -2.0], device=device, requires_grad=True)
    value = so.safe_reciprocal(x, min_abs=0.5, fill=9)
    assert value.tolist() == [2, 2, 2, -2, 2, -0.5]
    assert torch.autograd.grad(value.sum(), x)[0].tolist() == [0, 0, 0, 0, -4, -0.25]
    with pytest.raises(ValueError, match=r"^safe_reciprocal: min_abs must be above 0"):
        so.safe_reciprocal(x, min_abs=0)


@pytest.mark.parametrize("beta", [0.3, 2, 10, -2.1, 1e-30, 1e30, 1e-50])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
def test_beta(beta, dtype, device):
    x = torch.linspace(-60, 60, 101, dtype=torch.float64) / beta
    x = torch.cat([x.to(dtype), special_values(dtype)])
    x = x[x.isfinite()].to(device).requires_grad_()
    value = so.stable_softplus(x, beta)
    (slope,) = torch.autograd.grad(value, x, torch.ones_like(value))
    for i, z in enumerate(mp.mpf(point) * beta for point in x.tolist()):
        assert ulp_error(value[i].item(), exact_softplus(z) / beta, dtype) <= 4, z
        assert ulp_error(slope[i].item(), exact_sigmoid(z), dtype) <= 8, z


@pytest.mark.parametrize("path", ["plain", pytest.param("fused", marks=sampled)], indirect=True)
@pytest.mark.parametrize(("beta", "threshold"), [(1, 0.25), (2, -1), (-0.3, 9.5), (1, 10)])
def test_a_threshold_below_10_changes_softplus(beta, threshold, path, device):
    x = torch.tensor([-40, -1, -0.5, 0, 0.25, 0.5, 11], dtype=torch.float64, device=device)
    value = so.stable_softplus(x.requires_grad_(), beta, threshold)
    (slope,) = torch.autograd.grad(value, x, torch.ones_like(value))
    for i, z in enumerate(mp.mpf(point) * beta for point in x.tolist()):
        exact = (z, 1) if z > threshold != 10 else (exact_softplus(z), exact_sigmoid(z))
        assert ulp_error(value[i].item(), exact[0] / beta, x.dtype) <= 4, z
        assert ulp_error(slope[i].item(), exact[1], x.dtype) <= 8, z


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16, torch.float32])
def test_the_sign_of_a_log_ratio_with_a_zero_of_a_narrower_dtype(narrow, device):
    zero = torch.zeros(1, dtype=narrow, device=device)
    small = zero.double() + smallest(narrow) / 64
    exact = mp.log(small.item()) - mp.log(smallest(torch.float64))
    assert ulp_error(so.log_ratio(small, zero).item(), exact, torch.float64) <= 4
    for other in (small, small[0], small.item()):
        assert so.log_ratio(other, zero) > 1
        assert so.log_ratio(zero, other) < -1


def test_a_beta_that_changes_under_compile():
    traced = torch.compile(so.stable_softplus, fullgraph=True, backend="aot_eager")
    x = torch.linspace(-3, 3, 7)
    for beta in (2.0, 0.3, 1.0, 5):
        torch.testing.assert_close(traced(x, beta), torch.nn.functional.softplus(x, beta))
    torch.testing.assert_close(traced(x, 2.0, 0.5), torch.nn.functional.softplus(x, 2.0, 0.5))


@pytest.mark.parametrize(
    ("beta", "error"),
    [(0, ValueError), (math.inf, ValueError), (math.nan, ValueError), (True, TypeError)],
)
def test_a_wrong_beta(beta, error):
    with pytest.raises(error, match=rf"^stable_softplus: beta must be .* got {beta}"):
        so.stable_softplus(torch.ones(2), beta)


@pytest.mark.parametrize("degree", [2, 3.0])
def test_a_square_or_cube_by_a_python_number(degree, dtype, device):
    """These have formulas of their own, which must agree with the general one on the edges."""
    general = BY_ID["safe_pow"]
    spec = replace(
        general,
        call=lambda x: so.safe_pow(x, degree),
        ranges=((-4, 4),),
        exact=lambda x: x**degree,
        slopes=lambda x: (degree * x ** (degree - 1),),
        inside=lambda x: x == x,
    )
    assert spec.misses(dtype, device) == []
    x = torch.tensor([0, math.inf, -math.inf, math.nan, -2], dtype=dtype, device=device)
    for grad in (1, 0, math.inf):
        value, gradients = general.evaluate([x, torch.full_like(x, degree)], grad=grad)
        torch.testing.assert_close(
            spec.evaluate([x], grad=grad), (value, gradients[:1]), equal_nan=True
        )
    assert torch.func.hessian(spec.call)(x[0]) == (2 if degree == 2 else 0)


def test_a_cube_in_a_kernel_and_under_compile():
    x = torch.tensor([-2.0, 0.0, 3.0], requires_grad=True)
    traced = torch.compile(so.safe_pow, fullgraph=True, backend="aot_eager")
    with so.set_fusion("on"):
        for value in (so.safe_pow(x, 3), traced(x, 3)):
            assert value.tolist() == [-8, 0, 27]
            assert torch.autograd.grad(value.sum(), x)[0].tolist() == [12, 0, 27]
