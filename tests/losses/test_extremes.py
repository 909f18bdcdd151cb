"""Single terms in the tails, at infinity and at the ends of the dtype's range."""

import itertools
from functools import partial
from math import inf, log, nan

import mpmath as mp
import pytest
import torch

import safeops as so
from safeops._engine.backends import shortcuts

from ..floats import largest
from ..specs.binary import exact_entropy, exact_focal
from ..vectors.support import assert_relative, evaluate
from .support import both_paths

T = torch.tensor
WIDE = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@pytest.fixture(params=["shortcut", "definition"])
def method(request, monkeypatch):
    if request.param == "definition":
        monkeypatch.setattr(shortcuts, "accepts", lambda *_: False)


def assert_terms_are_exact(loss, exact, x, y):
    value, gradient, _ = evaluate(partial(loss, reduction="none"), x, y)
    with mp.workdps(120):
        points = [(mp.mpf(a), mp.mpf(b)) for a, b in zip(x.tolist(), y.tolist(), strict=True)]
        slopes = [mp.diff(exact, point, (1, 0), h=mp.mpf(10) ** -50) for point in points]
        assert_relative(value, [float(exact(*point)) for point in points])
        assert_relative(gradient, [float(slope) for slope in slopes])


def confident(dtype, device):
    sizes = [1e-6, 0.3, 2, 7, 20, 40, 80, 95, 300]
    pairs = list(itertools.product([sign * x for x in sizes for sign in (1, -1)], [0, 1]))
    return T(pairs, dtype=dtype, device=device).T


def test_binary_cross_entropy_in_the_tails(dtype, method, device):
    x, y = confident(dtype, device)
    assert_terms_are_exact(so.binary_cross_entropy_with_logits, exact_entropy, x, y)
    weighted = partial(so.binary_cross_entropy_with_logits, pos_weight=T(128))
    assert_terms_are_exact(weighted, lambda x, y: exact_entropy(x, y, 128), x, y)


@pytest.mark.parametrize("gamma", [0, 0.25, 1, 2, 3, 8])
def test_focal_loss_in_the_tails(gamma, dtype, method, device):
    loss = partial(so.sigmoid_focal_loss, gamma=gamma)
    assert_terms_are_exact(loss, lambda x, y: exact_focal(x, y, gamma), *confident(dtype, device))


def test_logcosh_from_tiny_to_huge(dtype, method, device):
    x = T([1e-15, -1e-7, 1e-3, 0.5, -1.3, 4, 19, -21, 100, 6e4], dtype=dtype, device=device)
    exact = lambda x, y: mp.log(mp.cosh(x - y))  # noqa: E731
    assert_terms_are_exact(so.logcosh_loss, exact, x, torch.zeros_like(x))


def test_kl_div_next_to_the_optimum(method, device):
    y = torch.rand(20, device=device)
    assert_terms_are_exact(so.kl_div, lambda x, y: y * (mp.log(y) - x), y.log() + 1e-6, y)


def test_a_missing_target(path, device):
    y, mask = T([1.5, nan], device=device), T([True, False], device=device)
    value, gradient = evaluate(lambda x: so.mse_loss(x, y, mask=mask), T([0.5, 2], device=device))
    assert (value.item(), gradient.tolist()) == (1, [-2, 0])


def test_the_rmse_of_a_perfect_fit(path, device):
    y = T([1.0, 2.0], device=device)
    assert not any(result.any() for result in evaluate(lambda x: so.rmse_loss(x, y), y))


def test_a_focal_power_below_1(path, device):
    x, y = T([20.0, -20.0], device=device), T([1.0, 0.0], device=device)
    value, gradient, _ = evaluate(partial(so.sigmoid_focal_loss, gamma=0.5), x, y)
    assert_relative(value, float(exact_focal(20, 1, 0.5)))
    slope = float(mp.diff(lambda x: exact_focal(x, 1, 0.5), 20)) / 2
    assert_relative(gradient, [slope, -slope])


@pytest.mark.parametrize(
    "loss",
    [
        so.binary_cross_entropy_with_logits,
        partial(so.binary_cross_entropy_with_logits, weight=T(0.5), pos_weight=T(1)),
        so.sigmoid_focal_loss,
        partial(so.sigmoid_focal_loss, gamma=0),
    ],
)
def test_infinite_logits(loss, dtype, method, device):
    x, y = T([[inf, -inf, -inf, inf], [1, 0, 1, 0]], dtype=dtype, device=device)
    value, gradient, _ = evaluate(partial(loss, reduction="none"), x, y)
    slope = float(getattr(loss, "keywords", {}).get("weight", 1))
    assert (value.tolist(), gradient.tolist()) == ([0, 0, inf, inf], [0, 0, -slope, slope])


def test_a_weight_of_0_silences_an_infinite_logit(dtype, method, device):
    x, y = T([[-inf], [1]], dtype=dtype, device=device)
    for loss in (
        partial(so.binary_cross_entropy_with_logits, weight=T(0)),
        partial(so.binary_cross_entropy_with_logits, pos_weight=T(0)),
        partial(so.sigmoid_focal_loss, alpha=0),
    ):
        assert [result.item() for result in evaluate(loss, x, y)[:2]] == [0, 0]


@pytest.mark.parametrize("log_target", [False, True])
def test_kl_div_on_classes_that_are_ruled_out(log_target, dtype, method, device):
    x, y = T([[-inf, -inf, -3, nan], [0, 1, 0, 0]], dtype=dtype, device=device)
    loss = partial(so.kl_div, reduction="none", log_target=log_target)
    value, gradient, _ = evaluate(loss, x, y.log() if log_target else y)
    assert (value[:3].tolist(), gradient[:3].tolist()) == ([0, inf, 0], [0, -1, 0])
    assert value[3].isnan()


@WIDE
def test_a_difference_that_overflows_in_a_mean_that_fits(dtype, method, device):
    top = largest(dtype)
    x = T([top, *[0] * 15], dtype=dtype, device=device)
    for loss, value, slope in [
        (so.l1_loss, top / 8, 1 / 16),
        (so.huber_loss, top / 8, 1 / 16),
        (so.logcosh_loss, top / 8, 1 / 16),
        (so.rmse_loss, top / 2, 1 / 4),
        (so.mse_loss, top, top / 4),
    ]:
        got, gradient, _ = evaluate(loss, x, -x)
        assert_relative(got, value)
        assert_relative(gradient, [slope, *[0] * 15])


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_the_data_drops_out(scale, method, device):
    x, y = torch.randn(2, 100, device=device) * scale
    gap = x.double() - y.double()
    assert_relative(so.l1_loss(x, y), gap.abs().mean())
    assert_relative(so.rmse_loss(x, y), gap.square().mean().sqrt())
    assert_relative(
        so.rmse_loss(x, y, mask=x.abs()),
        (gap.square() @ x.abs().double() / x.abs().double().sum()).sqrt(),
    )


def test_a_large_offset_with_a_small_spread(method, device):
    x, y = torch.randn(2, 100, device=device) + 1e6
    assert_relative(so.mse_loss(x, y), (x.double() - y.double()).square().mean())


def test_the_dice_loss_of_a_good_prediction(method, device):
    y = (torch.arange(1000, device=device) % 2).float()
    x = y.clone()
    x[0] = 2.0**-20
    assert_relative(so.dice_loss(x, y), 2.0**-20 / (1001 + 2.0**-20))


def test_watch_reports_what_lies_outside():
    x, y = T([0.5, -1.0, 0.5]), T([0.5, 0.5, -log(2)])
    with so.watch() as found:
        so.binary_cross_entropy_with_logits(x, x.abs())
        so.sigmoid_focal_loss(x, y)
        so.kl_div(x, y)
        so.dice_loss(x, y)
        so.rmse_loss(x, y, mask=x > 1)
    counts = {event.op: event.count for event in found.events}
    assert counts == {"sigmoid_focal_loss": 1, "kl_div": 1, "dice_loss": 2, "rmse_loss": 1}


def _bce(x, y, **options):
    return so.binary_cross_entropy_with_logits(x[:, 0], y[:, 0], reduction="sum", **options)


def _classes(loss, x, y, **options):
    return loss(x, y.argmax(1), reduction="sum", **options)


_hard, _soft = partial(_classes, so.cross_entropy), partial(so.cross_entropy, reduction="sum")
# Of the logits (-40, 0) and the target (0, 1), each with its slope by the first logit over that
# logit's probability, p.
WEIGHTED = {
    "binary weight": (lambda x, y, w: _bce(x, y, weight=w), lambda p: 1),
    "binary pos_weight": (lambda x, y, w: _bce(-x, 1 - y, pos_weight=w), lambda p: 1),
    "binary mask": (lambda x, y, w: _bce(x, y, mask=w), lambda p: 1),
    "class weight": (lambda x, y, w: _hard(x, y, weight=w.expand(2)), lambda p: 1),
    "class mask": (lambda x, y, w: _hard(x, y, mask=w), lambda p: 1),
    "soft weight": (lambda x, y, w: _soft(x, y, weight=w.expand(2)), lambda p: 1),
    "soft mask": (lambda x, y, w: _soft(x, y, mask=w), lambda p: 1),
    "tokens": (lambda x, y, w: so.token_log_probs(x, y.argmax(1), mask=w)[0], lambda p: -1),
    "focal": (
        lambda x, y, w: _classes(so.softmax_focal_loss, x, y, gamma=0.25, mask=w),
        lambda p: p**0.25 * (1 - 0.25 * (1 - p) * mp.log1p(-p) / p),
    ),
}


@WIDE
@both_paths
@pytest.mark.parametrize("name", WEIGHTED)
def test_a_weight_times_the_incoming_gradient_may_overflow(name, dtype, method, path, device):
    (loss, slope), size = WEIGHTED[name], largest(dtype) ** 0.5 * 2**20
    x, y = T([[[-40, 0]], [[0, 1]]], dtype=dtype, device=device)
    weight = x.new_full((1,), size)
    (got,) = torch.autograd.grad(loss(x.requires_grad_(), y, weight), x, weight[0])
    p = 1 / (1 + mp.exp(40))
    assert_relative(got[0, 0], float(mp.mpf(weight.item()) ** 2 * p * slope(p)))


@WIDE
@pytest.mark.parametrize("heavy", [True, False])
def test_a_target_gradient_between_a_weight_and_a_large_logit(heavy, dtype, method, device):
    """A heavy weight overflows with the logit, and a light one underflows with the gradient."""
    large = 2.0 ** (100 if dtype is torch.float32 else 900)
    x, y = T([[[-large, 0]], [[0.5, 0.5]]], dtype=dtype, device=device)
    weight = x.new_full((1,), large if heavy else 1 / large)
    losses = [_bce(x, y.requires_grad_(), weight=weight), _soft(x, y, weight=weight.expand(2))]
    losses += [_bce(x, y, pos_weight=weight), _soft(x, y, mask=weight)] if heavy else []
    for loss in losses:
        (got,) = torch.autograd.grad(loss, y, x.new_full((), 1 / large))
        assert_relative(got[0, 0], weight.item())


@WIDE
@pytest.mark.parametrize("power", [0.6, -0.6])
def test_the_scale_of_class_weights_drops_out_of_a_smoothed_mean(power, dtype, method, device):
    x, size = torch.zeros(1, 2, dtype=dtype, device=device), largest(dtype) ** power
    options = {"weight": x.new_full((2,), size), "label_smoothing": 0.5}
    loss = so.cross_entropy(x.requires_grad_(), T([0], device=device), **options)
    (got,) = torch.autograd.grad(loss, x, x.new_full((), 1 / size))
    assert_relative(got, [[-0.25 / size, 0.25 / size]])
