"""Single terms of the likelihoods over each dtype's whole range, with the options of each."""

import math
from dataclasses import dataclass, field

import mpmath as mp
import pytest
import torch

import safeops as so
from safeops._engine.backends import shortcuts

from ..floats import is_half, random_floats, special_values, ulp_error
from ..gpu.test_formulas import narrow  # noqa: F401
from ..specs.bernoulli import exact_bernoulli
from ..specs.counts import shape_slope_magnitude
from ..specs.elementwise_record import exact_exp
from ..specs.exponentials import exact_expm1
from ..specs.gaussian import exact_misfit
from ..specs.log_beta import exact_digamma_rise, exact_lgamma_rise
from ..specs.normal import exact_kl
from ..specs.row_record import BOUND
from ..specs.sigmoids import exact_sigmoid, exact_softplus

COUNT = 60


def anything(dtype, generator):
    """Special values, random bit patterns and moderate sizes, in any order."""
    special = special_values(dtype)
    size = torch.empty(COUNT).uniform_(-7, 6, generator=generator).exp()
    moderate = (size * torch.randn(COUNT, generator=generator).sign()).to(dtype)
    pool = torch.cat([special, random_floats((COUNT // 3,), dtype, generator), moderate])
    return pool[torch.randperm(len(pool), generator=generator)[:COUNT]]


def positive(dtype, generator):
    return anything(dtype, generator).abs()


def probability(dtype, generator):
    x = positive(dtype, generator)
    x = torch.where(x < 1, x, 1 - 1 / (1 + x))
    return torch.where((x > 0) & (x < 1), x, 0.25)


def count(dtype, generator):
    """Half of them are whole."""
    x = positive(dtype, generator).clamp_max(1e4)
    return torch.where(torch.arange(COUNT) % 2 == 0, x, (4 * x.clamp_max(50)).round())


def exponent(dtype, generator):
    return anything(dtype, generator).clamp(-1000, 1000)


def _gaussian(x, y, log_var):
    misfit, slope = exact_misfit(x, y, log_var), (x - y) * exact_exp(-log_var)
    return [log_var / 2, mp.log(2 * mp.pi) / 2, misfit], [slope], [-slope], [0.5, -misfit]


def _poisson(x, y):
    return [exact_exp(x), -x * y], [exact_exp(x), -y], [-x]


def _full_poisson(x, y):
    value, by_rate, _ = _poisson(x, y)
    # lgamma(y + 1) crosses 0 at 1, and its slope at 0.46.
    return [*value, exact_lgamma_rise(mp.mpf(1), y), y, -y], by_rate, [-x, mp.digamma(y + 1), 1, -1]


def _negative_binomial(x, s, k):
    shape, share = mp.exp(s), exact_sigmoid(x - s)
    rate = shape * exact_softplus(x - s)
    # Where the shape is huge, the first two hold the digits of Poisson's loss far down.
    with mp.workdps(60 + int(max(s, 0))):
        rising = exact_lgamma_rise(shape, k) - k * s
        by_shape = rate + (k + shape) * -share + k - shape * exact_digamma_rise(shape, k)
    size = max(0, shape_slope_magnitude(x, s, k) - abs(by_shape)) / 2
    value = [exact_lgamma_rise(mp.mpf(1), k), -rising, k * (exact_softplus(x - s) - x), rate, k, -k]
    return value, [shape * share, -k * exact_sigmoid(s - x)], [by_shape, size, -size]


def _bernoulli(p, y, cap=math.inf, weight=1):
    slope = max(-cap, min(cap, (p - y) / (p * (1 - p))))
    logarithms = [mp.log1p(-p), -mp.log(p)]
    logarithms = logarithms if abs(sum(logarithms)) < cap else [mp.sign(sum(logarithms)) * cap]
    return [weight * exact_bernoulli(p, y)], [weight * slope], [weight * x for x in logarithms]


def _kl(mean, log_var, prior_mean, prior_log_var):
    r, slope = log_var - prior_log_var, (mean - prior_mean) * exact_exp(-prior_log_var)
    by_prior = [-exact_expm1(r) / 2, -exact_misfit(mean, prior_mean, prior_log_var)]
    value = exact_kl(mean, log_var, prior_mean, prior_log_var)
    return [value], [slope], [exact_expm1(r) / 2], [-slope], by_prior


@dataclass
class Term:
    call: object
    draws: tuple
    #: The terms of the value, and then those of each gradient. The bound is on their magnitudes.
    exact: object
    options: dict = field(default_factory=lambda: {"reduction": "none"})


def _nb(x, s, k, **options):
    return so.negative_binomial_nll_loss(x, k, log_shape=s, **options)


TERMS = {
    "gaussian": Term(
        lambda x, y, v, **options: so.gaussian_nll_loss(x, y, log_var=v, full=True, **options),
        (anything, anything, anything),
        _gaussian,
    ),
    "poisson": Term(so.poisson_nll_loss, (anything, positive), _poisson),
    "poisson-full": Term(
        so.poisson_nll_loss,
        (anything, positive),
        _full_poisson,
        {"full": True, "reduction": "none"},
    ),
    "negative_binomial": Term(
        _nb,
        (exponent, lambda *given: exponent(*given).clamp_max(120), count),
        _negative_binomial,
    ),
    "bernoulli": Term(so.binary_cross_entropy, (probability, probability), _bernoulli),
    "bernoulli-max_slope": Term(
        so.binary_cross_entropy,
        (probability, probability),
        lambda p, y: _bernoulli(p, y, 8, 0.25),
        {"max_slope": 8, "weight": torch.tensor(0.25), "reduction": "none"},
    ),
    "kl-prior": Term(so.normal_kl, (anything,) * 4, _kl, {}),
}
every_term = pytest.mark.parametrize("name", TERMS)


def misses(name, dtype, device="cpu"):
    term, generator = TERMS[name], torch.Generator().manual_seed(0)
    inputs = [draw(dtype, generator).to(device).requires_grad_() for draw in term.draws]
    grad = random_floats((COUNT,), dtype, generator)
    grad = grad.clamp(-1, 1) if dtype == torch.float16 else grad
    grad[(grad.abs() < torch.finfo(dtype).tiny) | (torch.arange(COUNT) % 3 > 0)] = 1
    value = term.call(*inputs, **term.options)
    results = [value, *torch.autograd.grad(value, inputs, grad.to(device), allow_unused=True)]
    found = []
    for i, point in enumerate(zip(*(x.tolist() for x in inputs), strict=True)):
        with mp.workdps(200):
            exact = term.exact(*map(mp.mpf, point))
        for k, (got, parts) in enumerate(zip(results, exact, strict=False)):
            parts = [part * (grad[i].item() if k else 1) for part in parts]
            size = mp.fsum(parts, absolute=True)
            error = ulp_error(got[i].item(), mp.fsum(parts), dtype, size)
            if error > (1 if is_half(dtype) else BOUND):
                found.append((k, point, grad[i].item(), got[i].item(), float(sum(parts)), error))
    return found[:3]


@every_term
@pytest.mark.parametrize("method", ["shortcut", "definition"])
def test_within_the_bounds_of_mpmath(name, method, dtype, device, monkeypatch):
    if method == "definition":
        monkeypatch.setattr(shortcuts, "accepts", lambda *_: False)
    assert misses(name, dtype, device) == []


@every_term
@pytest.mark.usefixtures("narrow")
def test_also_without_float64(name):
    assert misses(name, torch.float32) == []


@every_term
@pytest.mark.sampled
@pytest.mark.parametrize("path", ["fused"], indirect=True)
def test_also_fused(name, path, device):
    assert misses(name, torch.float32, device) == []


@pytest.mark.parametrize("name", ["poisson-full", "bernoulli-max_slope", "kl-prior"])
def test_second_derivatives(name):
    term = TERMS[name]
    inputs = [torch.rand(3, dtype=torch.float64).mul(0.6).add(0.2) for _ in term.draws]
    inputs = [x.requires_grad_() for x in inputs]
    assert torch.autograd.gradgradcheck(lambda *xs: term.call(*xs, **term.options), inputs)
