"""Rule 7: a model keeps its values in every format, on edges and at other sizes."""

import math

import mpmath as mp
import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import safeops as so
from safeops._engine.backends import shortcuts

from ..floats import ulp_error
from ..rules.test_3_edges import assert_matches
from . import formats

SINGLE, DOUBLE, sampled = torch.float32, torch.float64, pytest.mark.sampled
FORMATS = [
    pytest.param(formats.fx, SINGLE, id="fx"),
    pytest.param(formats.trace, SINGLE, id="trace"),
    pytest.param(formats.trace, DOUBLE, id="trace-float64", marks=sampled),
    pytest.param(formats.export, SINGLE, id="export", marks=sampled),
    pytest.param(formats.onnx, SINGLE, id="onnx", marks=sampled),
    pytest.param(formats.onnx, DOUBLE, id="onnx-float64", marks=pytest.mark.exhaustive),
    pytest.param(formats.onnx_by_tracing, SINGLE, id="onnx_by_tracing", marks=sampled),
]


@pytest.fixture(autouse=True)
def _by_the_definition(monkeypatch):
    """A shortcut rounds differently where terms cancel."""
    monkeypatch.setattr(shortcuts, "accepts", lambda *_: False)


def _operands(spec, shape, dtype):
    inputs, extras = spec.ordinary(dtype, shape=shape)
    return (*inputs, *extras)


def _kinds(tensors):
    return [(x.ndim, x.dtype) for x in tensors]


@pytest.mark.parametrize(("ship", "dtype"), FORMATS)
def test_values(spec, ship, dtype):
    if spec.batched and not spec.fused and ship in (formats.onnx, formats.onnx_by_tracing):
        pytest.skip("ONNX has no factorisations")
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
        if spec.elementwise:
            # Next to a zero of the function, only the change that 1 ULP of input causes is a bound.
            for *point, value in zip(*(x[~agree] for x in (*operands, got)), strict=True):
                error = ulp_error(value.item(), spec._exact_at(point, 1)[0], dtype)
                assert error <= spec._play(point, 1, 0), (point, value)
        elif not agree.all():
            # A runtime adds in an order of its own, so mpmath settles a dispute.
            with mp.workdps(700):
                assert spec.value_misses(got, inputs, extras) == []
    for edge in spec.edges(dtype):
        operands = as_rows(*spec.materialise(edge, dtype, "cpu"))
        if _kinds(operands) == _kinds(examples):
            assert_matches(shipped(*operands), edge.value, edge)


@sampled("segment_amax")
@pytest.mark.specs(where=lambda spec: spec.fused or not spec.batched)
def test_the_older_onnx_exporter_with_fixed_sizes(spec):
    inputs, extras = spec.ordinary()
    shipped = formats.onnx_by_tracing(spec.call, (*inputs, *extras), any_size=False)
    exact = spec.scipy(*(x.numpy() for x in (*inputs, *extras)))
    assert shipped(*inputs, *extras).numpy() == pytest.approx(exact, rel=1e-4, abs=1e-5)


def test_the_older_onnx_exporter_where_axes_are_moved():
    def model(x, tokens):
        return so.token_log_probs(x, tokens), so.safe_logcumsumexp(x, 0)

    x, tokens = torch.randn(2, 5, 7), torch.randint(7, (2, 5))
    picked = np.take_along_axis(log_softmax(x.numpy(), -1), tokens.numpy()[..., None], -1)[..., 0]
    exact = torch.tensor(picked), torch.tensor(np.logaddexp.accumulate(x.numpy()))
    shipped = formats.onnx_by_tracing(model, (x, tokens), any_size=False)
    torch.testing.assert_close(shipped(x, tokens), exact)


@sampled("matrix_to_rotvec")
def test_a_trace_passes_torchs_own_check(spec):
    """That traces the model again without grad mode, and compares the graphs."""
    inputs, extras = spec.ordinary()
    operands = *(x.requires_grad_() for x in inputs), *extras
    formats.need_torchscript()
    traced = torch.jit.trace(formats.Model(spec.call), operands)
    torch.testing.assert_close(traced(*operands), spec.call(*operands))


SHIPS = [formats.fx, formats.trace, formats.export, formats.onnx, formats.onnx_by_tracing]


@pytest.mark.parametrize("ship", SHIPS)
def test_a_model_with_constants_numbers_and_branches(ship):
    weight = torch.tensor([1.0, 2.0, 0.0])

    def model(x, mask):
        x = so.piecewise(x > 0, torch.log, torch.neg, so.safe_div(x * 2, 2))
        return so.safe_normalize(so.masked_sum(x, mask, 1)).mul(weight)

    shipped = ship(model, (torch.ones(2, 4, 3), torch.ones(2, 4, 1) > 0))
    x = torch.tensor([[[-3.0, -4, 1], [torch.nan] * 3]]).repeat(3, 1, 1)
    mask = torch.tensor([[True, False], [False, False], [True, False]])[..., None]
    expected = torch.tensor([[0.6, 1.6, 0], [0, 0, 0], [0.6, 1.6, 0]])
    torch.testing.assert_close(shipped(x, mask), expected)


def test_a_strict_export_keeps_the_check_of_values():
    model, logits = formats.Model(so.cross_entropy), torch.zeros(2, 3)
    exported = torch.export.export(model, (logits, torch.tensor([0, 1])), strict=True).module()
    assert exported(logits, torch.tensor([2, -100])).item() == pytest.approx(math.log(3))
    with pytest.raises(RuntimeError, match="cross_entropy"):
        exported(logits, torch.tensor([3, 0]))


@pytest.mark.parametrize(
    "ship",
    [
        formats.trace,
        formats.onnx_by_tracing,
        pytest.param(formats.onnx, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize(
    ("function", "right", "wrong"),
    [
        (lambda w: so.masked_mean(torch.ones(2), w), [0.0, 1.0], [0.0, -1e9]),
        (
            lambda y: so.cross_entropy(torch.zeros(2, 3), y, label_smoothing=0.1),
            [2, -100],
            [2, -1],
        ),
        (lambda d: so.matrix_to_rotvec(d * torch.eye(3)), [1.0, 1, 1], [1.0, 1, -1]),
    ],
    ids=["additive mask", "class out of range", "reflection"],
)
def test_a_wrong_value_gives_nan_where_nothing_can_assert(function, right, wrong, ship):
    shipped = ship(function, (torch.tensor(right),))
    assert shipped(torch.tensor(right)).isfinite().all()
    assert shipped(torch.tensor(wrong)).isnan().all()
