"""Rule 7: an exported or traced model, in which autograd differentiates the value's formula."""

import mpmath as mp
import numpy as np
import pytest
import torch

import safeops as so

from ..floats import largest, to_mp
from . import formats

sampled = pytest.mark.sampled


def warm_trace(function, examples):
    """From the third run on, TorchScript has derivatives of its own."""
    traced = formats.trace(function, examples)
    for _ in range(2):
        traced(*(x.clone().requires_grad_(x.is_floating_point()) for x in examples))
    return traced


def export_without_grad(function, examples):
    with torch.no_grad():
        return formats.export(function, examples)


every_format = pytest.mark.parametrize(
    "ship",
    [
        formats.trace,
        pytest.param(warm_trace, marks=sampled("safe_norm")),
        pytest.param(export_without_grad, marks=sampled("stable_sigmoid", "safe_cdist")),
    ],
)


def shipped_gradients(ship, spec):
    """A function of (inputs, extras, grad)."""
    inputs, extras = spec.ordinary()
    shipped = ship(spec.call, (*inputs, *extras))

    def gradients(inputs, extras, grad=1.0):
        inputs = [x.detach().clone().requires_grad_() for x in inputs]
        value = shipped(*inputs, *extras)
        grad = torch.as_tensor(grad, dtype=value.dtype).expand_as(value)
        return torch.autograd.grad(value, inputs, grad, materialize_grads=True)

    return gradients


@every_format
@pytest.mark.specs(where=lambda spec: spec.elementwise and spec.variant != "max_slope")
def test_elementwise_slopes(spec, ship):
    sizes = [0, 1e-3, 0.5, 1, 2, 100, 1e4]
    switches = [x for x in spec.switches if 1e-12 < abs(x) < 1e9]
    points = torch.tensor([*sizes, *(-x for x in sizes[1:]), *switches])
    inputs = [x.flatten() for x in torch.meshgrid(*[points] * len(spec.ranges), indexing="ij")]
    inputs = [x[spec.is_inside(inputs)] for x in inputs]
    gradients = shipped_gradients(ship, spec)(inputs, ())
    for point, got in zip(zip(*inputs, strict=True), zip(*gradients, strict=True), strict=True):
        value, *slopes = map(float, spec._exact_at(point, 1))
        if max(map(abs, (value, *slopes))) < largest(torch.float32) / 4:
            assert [x.item() for x in got] == pytest.approx(slopes, rel=1e-4, abs=1e-7), point


def _with_ties_and_zeros(inputs):
    generator = torch.Generator().manual_seed(0)
    yield inputs
    yield [inputs[0]] * len(inputs)
    for constant in (0, 0.5, 1):
        yield [torch.full_like(x, constant) for x in inputs]
    for values in map(torch.tensor, ([-1.0, 0, 1], [0, 0.5, 1], [1.0, 2, 3])):
        yield [values[torch.randint(3, x.shape, generator=generator)] for x in inputs]


def _slope_along(spec, inputs, extras, directions, grad):
    """mpmath's, or None on an edge or a kink."""
    rest = [to_mp(x) if x.is_floating_point() else x.numpy() for x in extras]

    def loss(step):
        moved = [to_mp(x) + to_mp(d) * step for x, d in zip(inputs, directions, strict=True)]
        return mp.fsum(np.ravel(spec.exact(*moved, *rest) * to_mp(grad)))

    with np.errstate(all="ignore"):
        if not np.all(
            spec.inside(*(x.double().numpy() for x in inputs), *(x.numpy() for x in extras))
        ):
            return None
    with mp.workdps(60):
        step = mp.mpf(10) ** -20
        try:
            below, centre, above = loss(-step), loss(0), loss(step)
        except ZeroDivisionError:
            return None
        is_smooth = abs(above - 2 * centre + below) < step * 1e-10 and abs(above - below) < 1e-10
        return float((above - below) / (2 * step)) if is_smooth else None


@every_format
@pytest.mark.specs(where=lambda spec: not (spec.elementwise or spec.batched))
def test_ties_zeros_and_equal_arguments(spec, ship):
    gradients, (ordinary, extras) = shipped_gradients(ship, spec), spec.ordinary()
    generator, compared = torch.Generator().manual_seed(0), 0
    grad = torch.rand(spec.call(*ordinary, *extras).shape, generator=generator)
    directions = [torch.randn(x.shape, generator=generator) for x in ordinary]
    for inputs in _with_ties_and_zeros(ordinary):
        got = gradients(inputs, extras, grad)
        assert all(x.isfinite().all() for x in got), inputs
        if (exact := _slope_along(spec, inputs, extras, directions, grad)) is not None:
            slope = sum((x * d).sum().item() for x, d in zip(got, directions, strict=True))
            assert slope == pytest.approx(exact, rel=1e-4, abs=1e-5), inputs
            compared += 1
    assert compared


def _has_its_own_derivative(spec):
    """The others have torch's, which is not finite at a tie or a singular matrix."""
    return spec.id not in (
        "safe_eigh-vectors",
        "safe_svd",
        "safe_svd-vectors",
        "safe_cholesky",
        "psd_logdet",
    )


@every_format
@pytest.mark.specs(where=lambda spec: spec.batched and _has_its_own_derivative(spec))
def test_matrices_at_the_identity_and_on_their_edges(spec, ship):
    gradients = shipped_gradients(ship, spec)
    for edge in spec.edges(torch.float32):
        inputs, extras = spec.materialise(edge, torch.float32, "cpu")
        if all(x.isfinite().all() for x in inputs):
            inputs = inputs if spec.fused else [x[None] for x in inputs]
            for got, exact in zip(gradients(inputs, extras), edge.gradients, strict=True):
                torch.testing.assert_close(got, torch.tensor(exact).to(got).expand_as(got))


@every_format
@pytest.mark.specs(where=lambda spec: spec.batched and not spec.fused)
def test_factorisations_of_ordinary_matrices(spec, ship):
    inputs, extras = spec.ordinary(seed=1)
    grad = torch.rand(spec.call(*inputs).shape)
    got = shipped_gradients(ship, spec)(inputs, extras, grad)
    torch.testing.assert_close(got, spec.evaluate(inputs, extras, grad)[1])


def test_a_float16_loss_that_saturates_keeps_its_gradient():
    x, y = torch.tensor([[300.0], [0.0]], dtype=torch.float16)
    loss = formats.trace(so.mse_loss, (x, y))(x.requires_grad_(), y)
    assert (loss, *torch.autograd.grad(loss, x)) == (65504, 600)
