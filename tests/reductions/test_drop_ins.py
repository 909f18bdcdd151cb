"""On ordinary input a drop-in agrees with torch, in value and gradient, for every option."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from torch.testing import assert_close

import safeops as so
from safeops._engine.backends import shortcuts

from ..floats import assert_identical
from .support import evaluate, layouts

SHAPES = [(4,), (6, 4), (1, 4), (6, 1), (3, 4, 2), (2, 4, 3, 2)]
REDUCTIONS = ["mean", "sum", "none"]


@pytest.fixture(params=["shortcut", "definition"])
def formula(request, monkeypatch):
    if request.param == "definition":
        monkeypatch.setattr(shortcuts, "accepts", lambda *_: False)


def _batch(shape):
    """Logits, labels, probabilities, class weights and row weights."""
    generator = torch.Generator().manual_seed(0)
    axis = min(1, len(shape) - 1)
    rows = shape[:axis] + shape[axis + 1 :]
    x, target = torch.randn(2, *shape, generator=generator, dtype=torch.float64) * 2
    weight = torch.rand(shape[axis], generator=generator, dtype=torch.float64) + 0.5
    mask = torch.rand(rows, generator=generator, dtype=torch.float64) + 0.5
    labels = torch.randint(shape[axis], rows, generator=generator)
    return x, labels, target.softmax(axis), weight, mask


@pytest.mark.parametrize("name", ["mean", "var", "std", "logsumexp"])
@given(layouts())
def test_reductions(name, layout):
    x, _, dim = layout
    dim = tuple(range(x.ndim)) if dim is None else dim
    options = {"keepdim": True} | ({"correction": 0.5} if name in ("var", "std") else {})
    got = evaluate(lambda x: getattr(so, f"safe_{name}")(x, dim, **options), x)
    assert_close(got, evaluate(lambda x: getattr(torch, name)(x, dim, **options), x))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logcumsumexp"])
@pytest.mark.parametrize("dim", [0, -2, 2])
@pytest.mark.parametrize("precision", [torch.float32, torch.float64], ids=str)
def test_along_one_axis(name, dim, precision, formula):
    x = _batch((3, 21, 2))[0].to(precision)
    got = evaluate(lambda x: getattr(so, f"safe_{name}")(x, dim), x)
    expected = evaluate(lambda x: getattr(torch, name)(x, dim), x.double())
    assert_close(got, [v.to(precision) for v in expected])


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "mean"])
def test_dtype_casts_the_input_first(name):
    x = _batch((3, 4))[0].bfloat16()
    got = evaluate(lambda x: getattr(so, f"safe_{name}")(x, 1, dtype=torch.float32), x)
    assert_close(got, evaluate(lambda x: getattr(torch, name)(x, 1, dtype=torch.float32), x))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_cross_entropy(shape, reduction, formula):
    x, labels, probabilities, weights, _ = _batch(shape)
    for weight, smoothing in itertools.product([None, weights], [0.0, 0.1, 1.0]):
        options = {"weight": weight, "label_smoothing": smoothing, "reduction": reduction}

        def results(loss, *inputs, labels=(), options=options, **more):
            return evaluate(lambda *xs: loss(*xs, *labels, **options, **more), *inputs)

        assert_close(*(results(f, x, probabilities) for f in (so.cross_entropy, F.cross_entropy)))
        for ignored in (-100, 1, 255):
            some = labels.clone()
            some.view(-1)[1::3] = ignored
            if (some != ignored).any():
                got, expected = (
                    results(f, x, labels=[some], ignore_index=ignored)
                    for f in (so.cross_entropy, F.cross_entropy)
                )
                assert_close(got, expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_loss(shape, gamma, formula):
    x, labels, _, weight, _ = _batch(shape)

    def reference(x):
        surprise = F.cross_entropy(x, labels, reduction="none")
        focus = (-surprise).expm1().neg().clamp_min(1e-100) ** gamma
        return (weight[labels] * focus * surprise).sum() / weight[labels].sum()

    got = evaluate(lambda x: so.softmax_focal_loss(x, labels, weight=weight, gamma=gamma), x)
    assert_close(got, evaluate(reference, x))


def _masked_reference(x, target, weight, mask, reduction, **options):
    terms = F.cross_entropy(x, target, weight=weight, reduction="none", **options) * mask
    shares = mask.expand_as(terms) if target.is_floating_point() else mask * weight[target]
    return {"none": terms, "sum": terms.sum(), "mean": terms.sum() / shares.sum()}[reduction]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("kind", ["indices", "smoothed", "probabilities"])
def test_a_mask_multiplies_each_term_and_its_share(kind, reduction, formula):
    x, labels, probabilities, weight, weights = _batch((3, 4, 2))
    target = probabilities if kind == "probabilities" else labels
    options = {"reduction": reduction, "label_smoothing": 0.2 * (kind == "smoothed")}
    weights[1] = 0
    spoiled_x, spoiled_target = x.clone(), target.clone()
    spoiled_x[1], spoiled_target[1] = torch.nan, torch.nan if kind == "probabilities" else 99
    for mask in (weights, weights > 0, weights[:, :1].ceil().clamp_max(1).long()):

        def results(loss, x, target, mask=mask):
            return evaluate(lambda x: loss(x, target, weight=weight, mask=mask, **options), x)

        clean = results(so.cross_entropy, x, target)
        assert_close(clean, results(_masked_reference, x, target))
        assert_identical(results(so.cross_entropy, spoiled_x, spoiled_target), clean)


def test_a_kernel_finds_the_class_axis():
    x, labels, _, weight, mask = _batch((3, 4, 2))
    x, weight, mask = x.float(), weight.float(), mask.float()
    expected = evaluate(lambda x: _masked_reference(x, labels, weight, mask, "mean"), x)
    with so.set_fusion("on"):
        got = evaluate(lambda x: so.cross_entropy(x, labels, weight=weight, mask=mask), x)
    assert_close(got, expected)


def test_a_mean_over_classes_of_no_weight_is_0(formula):
    x, weight = torch.tensor([[-torch.inf, 1.0]]), torch.tensor([0.0, 1.0])
    got = evaluate(lambda x: so.cross_entropy(x, torch.tensor([0]), weight=weight), x)
    assert not any(v.any() for v in got)


def test_softmax_kl_with_a_broadcast_target(formula):
    x, target = _batch((5, 4))[0].float(), _batch((4,))[0].float()

    def reference(x, target):
        log_q = target.log_softmax(0).expand_as(x)
        return F.kl_div(x.log_softmax(1), log_q, log_target=True, reduction="none").sum(1)

    assert_close(evaluate(so.softmax_kl, x, target), evaluate(reference, x, target))
