"""The likelihoods beside SciPy and torch, on hard inputs, and called wrongly."""

import math
from functools import partial
from math import inf, log

import mpmath as mp
import numpy as np
import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import safeops as so

from ..floats import largest
from ..specs.counts import exact_negative_binomial
from ..vectors.support import assert_agree, assert_relative, evaluate, rand, randn

T = partial(torch.tensor, dtype=torch.float32)
TOP, SMALL = largest(torch.float32), mp.mpf(T(1e-5).item())
MASS = mp.ncdf(-40) - mp.ncdf(-41)


def _slopes(function, *point):
    return [mp.diff(function, point, order) for order in ((1, 0), (0, 1))]


def _nearly_poisson(x, s):
    return exact_negative_binomial(x, s, 7)


def _log_beta(a, b):
    return mp.log(mp.beta(a, b))


# name: (function, inputs, value, gradients). Each input is given twice, so that a case runs in the
# kernel of its operator's record, and a mean halves its gradients.
CASES = {
    "perfect fit, collapsed variance": (
        lambda x, y, v: 2 * so.gaussian_nll_loss(x, y, log_var=v),
        (1, 1, -200),
        -200,
        (0, 0, 0.5),
    ),
    "a saturated loss keeps its gradient": (
        lambda x, y, v: so.gaussian_nll_loss(x, y, log_var=v),
        (1, 0, -100),
        TOP,
        (TOP, -TOP, -TOP),
    ),
    "KL next to the prior": (
        so.normal_kl,
        (0, 1e-5),
        (mp.expm1(SMALL) - SMALL) / 2,
        (0, mp.expm1(SMALL) / 2),
    ),
    "rate 0 and count 0": (so.poisson_nll_loss, (-inf, 0), 0, (0, TOP)),
    "nearly Poisson": (
        lambda x, s: 2 * so.negative_binomial_nll_loss(x, T([7, 7]).to(x), log_shape=s),
        (1, 20),
        2 * _nearly_poisson(mp.mpf(1), mp.mpf(20)),
        _slopes(_nearly_poisson, 1, 20),
    ),
    "one large argument": (
        so.log_beta,
        (1e8, 0.5),
        _log_beta(10**8, 0.5),
        _slopes(_log_beta, 10**8, 0.5),
    ),
    "a bin in the far tail": (
        so.log_ndtr_diff,
        (41, 40),
        mp.log(MASS),
        (mp.npdf(41) / MASS, -mp.npdf(40) / MASS),
    ),
    "rounded past 1, wrong label": (
        lambda p, y: 2 * so.binary_cross_entropy(p, y),
        (1 + 2**-23, 0),
        48 * log(2) + 2**-22,
        (1, -24 * log(2)),
    ),
    "a ratio to no error": (so.log_ratio, (2, 0), 150 * log(2), (0.5, 0)),
}


@pytest.mark.parametrize("name", CASES)
def test_hard_input(name, path, device):
    function, inputs, value, gradients = CASES[name]
    results = evaluate(function, *(T([x, x], device=device) for x in inputs))
    for got, want in zip(results, (value, *gradients), strict=True):
        assert_relative(got, float(want))


def _close(got, want, size):
    assert abs(got.item() - want) <= 1e-13 * (1 + size + abs(want))


@given(x=st.floats(-9, 9), s=st.floats(-9, 9), k=st.integers(0, 300))
def test_with_their_constants_they_are_scipys_densities(x, s, k):
    log_mean, second, count = torch.tensor([x, s, k], dtype=torch.float64)
    normal = stats.norm.logpdf(k, x, np.exp(s / 2))
    _close(so.gaussian_nll_loss(log_mean, count, log_var=second, full=True), -normal, 10)
    poisson = stats.poisson.logpmf(k, np.exp(x))
    _close(so.poisson_nll_loss(log_mean, count, full=True), -poisson, 10 * k)
    _close(so.negative_binomial_nll_loss(log_mean, count, log_shape=1e3), -poisson, 10 * k)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_they_agree_with_torch(reduction, device):
    x, y, spread = randn(3, 4, 5, device=device)
    options = {"reduction": reduction}
    for full in (False, True):
        assert_agree(
            lambda x, y, v, full=full: so.gaussian_nll_loss(x, y, log_var=v, full=full, **options),
            lambda x, y, v, full=full: F.gaussian_nll_loss(x, y, v.exp(), full=full, **options),
            *(x, y, spread[:, :1]),
        )
    assert_agree(*(partial(m.poisson_nll_loss, **options) for m in (so, F)), x, y.abs())
    for weight in (None, rand(5, device=device), rand(4, 1, device=device)):
        both = (partial(m.binary_cross_entropy, weight=weight, **options) for m in (so, F))
        assert_agree(*both, x.sigmoid(), y.sigmoid())


def test_the_kl_is_torchs(device):
    def theirs(mean, log_var, prior_mean, prior_log_var):
        prior = D.Normal(prior_mean, (prior_log_var / 2).exp())
        return D.kl_divergence(D.Normal(mean, (log_var / 2).exp()), prior)

    assert_agree(so.normal_kl, theirs, *randn(2, 4, 5, device=device), *randn(2, 5, device=device))
    x, v = randn(2, 5, device=device)
    assert_relative(so.normal_kl(x, v, 0, 0), so.normal_kl(x, v))
    assert_relative(so.normal_kl(x, v, 1.5, -1.0), theirs(x, v, *x.new_tensor([1.5, -1])), 64)


def test_a_shared_shape_gets_the_sum_of_its_gradients(device):
    x, s, k = randn(6, 3, device=device), randn(3, device=device), torch.arange(18).view(6, 3) % 5
    assert_agree(
        lambda x, s: so.negative_binomial_nll_loss(x, k.to(device), log_shape=s),
        lambda x, s: -D.NegativeBinomial(s.exp(), logits=x - s).log_prob(k.to(x)).mean(),
        *(x, s),
    )


def test_an_empty_interval_takes_the_fill():
    upper, lower = T([1, 1, 0]), T([-inf, 1, 3])
    value, *gradients = evaluate(partial(so.log_ndtr_diff, fill=-7), upper, lower)
    assert_relative(value, [float(mp.log(mp.ncdf(1))), -7, -7])
    assert not any(g[1:].any() for g in gradients)


def test_watch_reports_what_lies_outside():
    x = T([0.5, -1, 0])
    with so.watch() as found:
        so.binary_cross_entropy(x, T([1, 0, 0]))
        so.poisson_nll_loss(x, x)
        so.negative_binomial_nll_loss(x, x, log_shape=0.0)
        so.log_beta(x, 1)
        so.log_ratio(1, x)
        so.log_ndtr_diff(x, 0)
    assert [event.count for event in found.events] == [1, 1, 1, 2, 2, 2]


X = torch.rand(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: so.gaussian_nll_loss(X, X, X), TypeError, r"log_var=var\.log\(\)"),
        (lambda: so.gaussian_nll_loss(X, X, var=X), TypeError, r"log_var=var\.log\(\)"),
        (lambda: so.nn.GaussianNLLLoss()(X, X, X), TypeError, r"log_var=var\.log\(\)"),
        (lambda: so.gaussian_nll_loss(X, X, log_var=X, eps=1), TypeError, r"there is no eps"),
        (lambda: so.gaussian_nll_loss(X, X, log_var=X[:, 0]), ValueError, r"log_var\.unsqueeze"),
        (lambda: so.poisson_nll_loss(X, X, full=1), TypeError, r"full must be True or False"),
        (lambda: so.poisson_nll_loss(X, X, False), TypeError, r"positional"),
        (lambda: so.negative_binomial_nll_loss(X, X, log_shape=True), TypeError, r"log_shape must"),
        (
            lambda: so.binary_cross_entropy(X, X, max_slope=0),
            ValueError,
            r"max_slope must be",
        ),
        (lambda: so.binary_cross_entropy(X, X, weight=X[None]), ValueError, r"weight must broad"),
        (lambda: so.normal_kl(X, X, False), TypeError, r"prior_mean must be a tensor or a real"),
    ],
)
def test_a_wrong_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("loss", [so.gaussian_nll_loss, so.nn.GaussianNLLLoss()])
@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 4), None])
def test_the_advice_for_var_gives_the_loss_that_torch_does(loss, shape):
    x, y = torch.randn(2, 4, 4)
    var = 0.5 if shape is None else torch.rand(shape) + 0.1
    expected = torch.nn.functional.gaussian_nll_loss(x, y, var)
    for call in (lambda: loss(x, y, var), lambda: loss(input=x, target=y, var=var)):
        with pytest.raises(TypeError) as caught:
            call()
        advice = str(caught.value).rpartition("log_var=")[2].removesuffix(".")
        log_var = eval(advice, {"math": math, "var": var})
        torch.testing.assert_close(loss(x, y, log_var=log_var), expected)


@pytest.mark.parametrize(
    ("loss", "name"),
    [
        (so.binary_cross_entropy, "weight"),
        (so.binary_cross_entropy_with_logits, "weight"),
        (so.binary_cross_entropy_with_logits, "pos_weight"),
    ],
)
def test_a_weight_that_requires_a_gradient_is_refused(loss, name):
    x, options = torch.full((2,), 0.5), {name: torch.ones(2, requires_grad=True)}
    with pytest.raises(ValueError, match=rf"^{loss.__name__}: {name} gets no gradient"):
        loss(x, x, **options)
    with torch.no_grad():
        assert loss(x, x, **options) == loss(x, x)
