"""Rule 7: a model keeps its values in every format, on edges and at other sizes."""

import mpmath as mp
import pytest
import torch

from safeops._engine import shortcuts

from ..rules.test_3_edges import assert_matches
from . import formats

SINGLE, DOUBLE, sampled = torch.float32, torch.float64, pytest.mark.sampled
FORMATS = [
    pytest.param(formats.fx, SINGLE, id="fx"),
    pytest.param(formats.trace, SINGLE, id="trace"),
    pytest.param(formats.trace, DOUBLE, id="trace-float64", marks=sampled),
    pytest.param(formats.export, SINGLE, id="export", marks=sampled),
    pytest.param(formats.onnx, SINGLE, id="onnx", marks=sampled),
    pytest.param(formats.onnx, DOUBLE, id="onnx-float64", marks=sampled),
    pytest.param(formats.onnx_by_tracing, SINGLE, id="onnx_by_tracing"),
]


@pytest.fixture(autouse=True)
def _by_the_definition(monkeypatch):
    """A shortcut rounds differently where terms cancel."""
    monkeypatch.setattr(shortcuts, "apply_to", lambda *_: False)


def _operands(spec, shape, dtype):
    inputs, extras = spec.ordinary(dtype, shape=shape)
    return (*inputs, *extras)


def _kinds(tensors):
    return [(x.ndim, x.dtype) for x in tensors]


@pytest.mark.parametrize(("ship", "dtype"), FORMATS)
def test_values(spec, ship, dtype):
    # A trace knows no sizes, so it must not mistake a batch of 1 for an axis that broadcasts.
    batch = 1 if ship in (formats.trace, formats.onnx_by_tracing) else 4
    examples = _operands(spec, (batch, 5), dtype)
    shipped, tolerance = ship(spec.call, examples), 64 * torch.finfo(dtype).eps

    def as_rows(inputs, extras):
        return (*(x.reshape(1, -1) if spec.elementwise else x for x in inputs), *extras)

    for inputs, extras in [spec.ordinary(dtype, shape=(7, 19)), *spec.extreme(dtype, "cpu")]:
        operands = as_rows(inputs, extras)
        got, want = shipped(*operands), spec.call(*operands)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        agree = torch.isclose(got, want, rtol=tolerance, atol=torch.finfo(dtype).tiny)
        if not agree.all():
            assert not spec.elementwise, [x[~agree] for x in (*operands, got, want)]
            # A runtime adds in an order of its own, so mpmath settles a dispute.
            with mp.workdps(700):
                assert spec.value_misses(got, inputs, extras) == []
    for edge in spec.edges(dtype):
        operands = as_rows(*spec.materialise(edge, dtype, "cpu"))
        if _kinds(operands) == _kinds(examples):
            assert_matches(shipped(*operands), edge.value, edge)


def test_a_trace_has_the_gradient_inside_the_domain(spec):
    inputs, extras = spec.ordinary(torch.float64)
    traced = formats.trace(spec.call, (*inputs, *extras))
    value = traced(*(x.requires_grad_() for x in inputs), *extras)
    grad = torch.rand_like(value)
    got = torch.autograd.grad(value, inputs, grad)
    torch.testing.assert_close(got, spec.evaluate(inputs, extras, grad)[1])
