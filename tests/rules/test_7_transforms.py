"""Rule 7: forward mode, `torch.func`, checkpointing and `torch.compile` keep the rules."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, vmap
from torch.utils.checkpoint import checkpoint

from .test_3_edges import assert_matches, with_edges


def _small(spec, device, seed=0):
    return spec.ordinary(torch.float64, device, (3,) if spec.elementwise else (2, 3), seed)


@pytest.mark.sampled
def test_second_derivatives_agree_in_every_nesting(spec, device):
    (x, *others), extras = _small(spec, device)

    def total(x):
        return spec.call(x, *others, *extras).square().sum()

    expected = torch.autograd.functional.hessian(total, x)
    for outer, inner in [(jacfwd, jacfwd), (jacfwd, jacrev), (jacrev, jacfwd), (jacrev, jacrev)]:
        torch.testing.assert_close(outer(inner(total))(x), expected)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode_raises_no_false_alarm(spec):
    edges = [spec.materialise(edge, torch.float32, "cpu") for edge in spec.edges(torch.float32)]
    for inputs, extras in [spec.ordinary(), *edges]:
        if not all((x.abs() < 1e4).all() for x in inputs):
            continue
        inputs = [x.requires_grad_() for x in inputs]
        with torch.autograd.detect_anomaly():
            value = spec.call(*inputs, *extras)
            grad = torch.ones_like(value, requires_grad=True)
            first = torch.autograd.grad(value, inputs, grad, create_graph=True)
            total = sum(g.sum() for g in first)
            second = torch.autograd.grad(total, [*inputs, grad], materialize_grads=True)
        assert all(g.isfinite().all() for g in second)


def test_vmap(spec, device):
    samples = [_small(spec, device, seed) for seed in range(3)]
    columns = zip(*((*inputs, *extras) for inputs, extras in samples), strict=True)
    stacked = [torch.stack(column, -1) for column in columns]
    expected = [spec.evaluate(*sample) for sample in samples]

    values = vmap(spec.call, -1)(*stacked)
    torch.testing.assert_close(values, torch.stack([value for value, _ in expected]))
    gradients = vmap(grad(lambda *xs: spec.call(*xs).sum()), -1)(*stacked)
    torch.testing.assert_close(gradients, torch.stack([g[0] for _, g in expected]))

    (_, *others), extras = samples[0]
    alone = vmap(lambda x: spec.call(x, *others, *extras), -1)(stacked[0])
    torch.testing.assert_close(alone[1], spec.call(samples[1][0][0], *others, *extras))


@with_edges
def test_forward_mode_on_edges(spec, device):
    for edge in spec.edges(torch.float32):
        (x, *others), extras = spec.materialise(edge, torch.float32, device)
        jacobian = jacfwd(spec.call)(x, *others, *extras).reshape(-1, *x.shape)
        expected = jacrev(spec.call)(x, *others, *extras).reshape(-1, *x.shape)
        assert expected.isfinite().all() or any(t.isnan().any() for t in (x, *others))
        torch.testing.assert_close(jacobian, expected, equal_nan=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(spec, reentrant, path, device):
    inputs, extras = spec.ordinary(device=device)
    expected = spec.evaluate(inputs, extras)[1]
    value = checkpoint(
        spec.bound(extras), *(x.requires_grad_() for x in inputs), use_reentrant=reentrant
    )
    value.backward(torch.ones_like(value))
    torch.testing.assert_close(tuple(x.grad for x in inputs), expected, rtol=0, atol=0)


def test_forward_mode_inside_a_checkpoint(spec, device):
    if torch.__version__ < "2.13":
        pytest.skip("this torch's checkpoint has no forward mode")
    (x, *others), extras = _small(spec, device)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        value = checkpoint(spec.call, dual, *others, *extras, use_reentrant=False)
        tangent = forward_ad.unpack_dual(value).tangent
    jacobian = jacrev(spec.call)(x, *others, *extras)
    torch.testing.assert_close(tangent, torch.tensordot(jacobian, x.cos(), x.ndim))


def _compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **options)


def _some_edges(spec, device):
    """An elementwise operator's edges have one shape, so they share a graph."""
    edges = spec.edges(torch.float32)
    for edge in edges if spec.elementwise else edges[:1]:
        yield edge, *spec.materialise(edge, torch.float32, device)


@pytest.mark.sampled
def test_compile(spec, device):
    traced = _compiled(spec.call, backend="aot_eager")
    inputs, extras = spec.ordinary(device=device)
    expected = spec.evaluate(inputs, extras)
    value = traced(*(x.requires_grad_() for x in inputs), *extras)
    torch.testing.assert_close((value, torch.autograd.grad(value.sum(), inputs)), expected)
    for edge, inputs, extras in _some_edges(spec, device):
        value = traced(*(x.requires_grad_() for x in inputs), *extras)
        results = (value.detach(), *torch.autograd.grad(value.sum(), inputs))
        for got, want in zip(results, (edge.value, *edge.gradients), strict=True):
            assert_matches(got, want, edge)


@pytest.mark.specs(where=lambda spec: spec.id in ("masked_softmax", "cross_entropy", "safe_pow"))
def test_a_compiled_graph_saves_no_bools_of_its_own(spec):
    """Inductor's CPU code would store and load them one at a time."""
    inputs, extras = spec.ordinary(shape=(40, 50))
    traced = _compiled(spec.call, backend="aot_eager_decomp_partition")
    inputs = [x.requires_grad_() for x in inputs]
    value = traced(*inputs, *extras)
    saved = value.grad_fn.saved_tensors
    bools = [x for x in saved if x.dtype is torch.bool and x.numel() == inputs[0].numel()]
    assert saved
    assert len(bools) <= sum(x.dtype is torch.bool for x in extras)


@pytest.mark.specs(where=lambda spec: spec.core)
def test_compile_around_torch_func(spec, device):
    traced = _compiled(grad(lambda *xs: spec.call(*xs).sum()), backend="aot_eager")
    for edge, inputs, extras in _some_edges(spec, device):
        assert_matches(traced(*inputs, *extras), edge.gradients[0], edge)


@pytest.mark.sampled("safe_sqrt", "stable_sigmoid", "masked_mean")
def test_inductor_keeps_the_bounds_with_the_users_options(spec, device, monkeypatch):
    monkeypatch.setattr(spec, "call", _compiled(spec.call, dynamic=True))
    assert spec.misses(torch.float32, device)[:3] == []
