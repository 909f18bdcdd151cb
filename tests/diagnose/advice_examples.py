"""A failing step for every rule of the advice.

A rule that has a fix of its own is tried with that. For the others, a second step follows the
rule's words.
"""

import math
from functools import partial

import numpy as np
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import Tensor, nn, tensor

import safeops as so

from . import matrix_examples
from .support import inf, leaf, nan

KEEP = tensor([[True, False], [False, False]])
BAN = tensor([-inf, 0.0])
HALF = torch.float16
LOGITS, TOKENS = ([1.0, 2.0], [3.0, 4.0]), tensor([1, 0])


def on(formula, *values, dtype=torch.float32):
    return lambda: formula(leaf(*values, dtype=dtype)).sum()


def unused(function, bad):
    return on(lambda x: torch.where(tensor([True, False]), function(x), x), 0.5, bad)


def masked(function):
    return on(lambda x: function(x.masked_fill(~KEEP, -inf)), [1.0, 2.0], [3.0, 4.0])


def banned(function):
    return on(lambda x: function(x.masked_fill(~KEEP[0], -inf)), 1.0, 2.0)


def projection(m):
    u, _, vh = torch.linalg.svd(m)
    return u @ vh * tensor([[1.0, 2.0], [-1.0, 0.5]])


def softmax_with_a_mask(x):
    terms = x.exp() * KEEP.float()
    return terms / terms.sum(1, keepdim=True)


def apart(x):
    return x[:1].clone(), x[1:].clone()


WITH_A_FIX = {
    **matrix_examples.WITH_A_FIX,
    "log1mexp": on(lambda x: (1 - x.exp()).log(), -1e-9, -1.0),
    "logdiffexp": on(lambda x: (x.exp() - (x - 1).exp()).log(), 100.0),
    "log of exps": on(lambda x: (x.exp() + (2 * x).exp()).log(), -120.0),
    "log of a sum": on(lambda x: x.exp().sum(1).log(), [100.0, 99.0], [0.0, 1.0]),
    "log of a masked sum": on(lambda x: (x.exp() * KEEP[0]).sum().log(), -200.0, 0.0),
    "softplus": on(lambda x: x.exp().log1p(), 100.0),
    "inverse softplus": on(lambda x: (x.exp() - 1).log(), 100.0),
    "log_softplus": on(lambda x: F.softplus(x).log(), -200.0),
    "logsigmoid": on(lambda x: x.sigmoid().log(), -200.0),
    "complement": on(lambda x: (1 - x.sigmoid()).log(), 20.0),
    "log of a softmax": on(lambda x: F.softmax(x, dim=-1).log(), 200.0, 0.0),
    "tanh_log_det": on(lambda x: (1 - x.tanh().pow(2)).log(), 10.0),
    "logcosh": on(lambda x: x.cosh().log(), 100.0),
    "log_i0": on(lambda x: x.i0().log(), 100.0),
    "log of ndtr": on(lambda x: torch.special.ndtr(x).log(), -6.0),
    "log of erf": on(lambda x: (0.5 * (1 + x.erf())).log(), -4.2),
    "normal interval": on(lambda x: (torch.special.ndtr(x + 1) - torch.special.ndtr(x)).log(), 5.8),
    "log_beta": on(
        lambda a: a.lgamma() + (b := a / 8).lgamma() - (a + b).lgamma(), 1e4, dtype=HALF
    ),
    "log_ratio": on(lambda x: (x / tensor([1e-30])).log(), 1e20),
    "softmax of exps": on(lambda x: (x.exp() / x.exp().sum())[0], 100.0, 99.0),
    "softmax with a mask": on(softmax_with_a_mask, [1.0, 2.0], [3.0, 4.0]),
    "sigmoid of -x": on(lambda x: 1 / (1 + x.exp()), 100.0, 0.0),
    "sigmoid": on(lambda x: x.exp() / (1 + x.exp()), 100.0, 0.0),
    "tanh": on(lambda x: x.sinh() / x.cosh(), 100.0, 1.0),
    "sinc": on(lambda t: t.sin() / t * (t + 2), 0.0, 1.0),
    **{
        f"{f.__name__} over its argument": on(lambda t, f=f: f(t / 2) / t, 0.0, 1.0)
        for f in (torch.tanh, torch.atanh, torch.atan, torch.asin, torch.sinh, torch.asinh)
    },
    "versine": on(lambda t: (1 - t.cos()) / (t * t), 0.0, 1.0),
    "exprel": on(lambda x: x.expm1() / x, 0.0, 1.0),
    "decay": on(lambda x: (1 - (-x).exp()) / x, 0.0, 1.0),
    "over exprel": on(lambda x: x / (x * 0.1).expm1(), 0.0, 1.0),
    "over decay": on(lambda x: 0.1 * x / (1 - (-x / 10).exp()), 0.0, 1.0),
    "Box-Cox": on(lambda a: (tensor([2.0, 3.0]) ** a - 1) / a, 0.0, 0.5),
    "angle of vectors": on(
        lambda a: F.cosine_similarity(a, tensor([[1.0, 0.0]])).acos(), [1.0, 1e-4]
    ),
    "cosine": on(lambda a: (a * (b := a + 1)).sum() / (a.norm() * b.norm()), 0.0, 0.0),
    "unit vector": on(lambda x: x / x.norm(dim=1)[:, None], [0.0, 0.0], [3.0, 4.0]),
    "standardize": on(lambda x: ((x - x.mean()) / x.std())[0], 2.0, 2.0),
    "weighted mean": on(lambda x: (x * KEEP).sum(1) / KEEP.sum(1), [1.0, 2.0], [3.0, 4.0]),
    "deviation by moments": on(
        lambda x: ((x**2).mean() - x.mean() ** 2).sqrt(), 10000.1, 10000.2, 10000.4
    ),
    "length": on(lambda x: x.square().sum(1).sqrt(), [0.0, 0.0], [3.0, 4.0]),
    "rms": on(lambda x: x.square().mean().sqrt(), 300.0, 400.0, dtype=HALF),
    "two sides": on(lambda x: (x**2 + (2 * x) ** 2).sqrt(), 0.0, 1.0),
    "focal weight": on(lambda x: (1 - x.sigmoid()) ** 0.5, 30.0, 0.0),
    "normalize": on(F.normalize, [0.0, 0.0], dtype=HALF),
    "x log y": on(lambda p: p * p.log(), 0.0, 0.5),
    "SVD projection": on(projection, [1.0, 0.0], [0.0, 1.0]),
    "over expm1": on(lambda x: 2 / x.expm1(), 100.0, 1.0),
    "log space": on(lambda x: (0.5 * x.exp().prod(1)).mean().log(), [-60.0, -70.0], [-65.0, -66.0]),
    "sqrt": on(torch.sqrt, 0.0, 4.0),
    "asin": on(torch.asin, 1.0, 0.5),
    "acosh": on(torch.acosh, 1.0, 2.0),
    "acos": on(torch.acos, 1.0000001, 0.5),
    "hypot": on(lambda x: torch.hypot(x, x), 0.0, 1.0),
    "pow": on(lambda x: x**0.3, 0.0, 1.0),
    **{op: unused(getattr(torch, op), 0.0) for op in ("log", "log2", "log10", "rsqrt")},
    "log1p": unused(torch.log1p, -1.0),
    "atan2": on(lambda x: torch.atan2(x, tensor(2e-20)), 1e-20),
    "angle": on(lambda x: torch.complex(x, tensor([2e-20])).angle(), 1e-20),
    **{op: unused(getattr(torch, op), 1.0) for op in ("logit", "atanh")},
    **{op: unused(getattr(torch, op), 100.0) for op in ("exp", "expm1")},
    "reciprocal": unused(torch.reciprocal, 0.0),
    "div": unused(lambda x: (x + 1) / x, 0.0),
    "xlogy": on(lambda p: torch.xlogy(tensor([0.0, 1.0]), p), 0.0, 0.5),
    "logaddexp": on(lambda x: torch.logaddexp(x + BAN, BAN).exp(), 1.0, 2.0),
    "logcumsumexp": on(lambda x: (x + BAN).logcumsumexp(0).exp(), 1.0, 2.0),
    "norm": on(lambda x: x.norm(), 3e20, 4e20),
    "cdist": on(lambda x: torch.cdist(x, -x), [3e20, 4e20]),
    "cross_entropy": on(lambda x: F.cross_entropy(x, tensor([-100])), [1.0, 2.0]),
    "mse_loss": on(lambda x: F.mse_loss(x[x > 5], x[x > 5]), 1.0),
    "l1_loss": on(lambda x: F.l1_loss(x[x > 5], x[x > 5]), 1.0),
    "kl_div": banned(lambda x: F.kl_div(x.log_softmax(0), tensor([1.0, 0.0]), reduction="sum")),
    "mul": banned(lambda x: x.softmax(0) * x.log_softmax(0)),
    "softmax": masked(lambda x: x.softmax(1).square()),
    "mean": on(lambda x: x[x > 5].mean(), 1.0),
    "var": on(torch.var, 1.0),
    "std": on(torch.std, 1.0),
    "limit": on(lambda x: x * (snr := tensor([9.0, 0.0])).clamp(max=5).div(snr), 1.0, 2.0),
    "float32": on(lambda x: (x * x * 1e-3).float(), 300.0, dtype=HALF),
    "float32 throughout": on(lambda x: F.linear(x, x[None]).float() * 1e-3, 300.0, dtype=HALF),
    "pairwise_distance": on(lambda x: F.pairwise_distance(x, -x), [3e20, 4e20]),
    "cosine_similarity": on(lambda x: F.cosine_similarity(x, x + 1), [0.0, 0.0], dtype=HALF),
}


def squashed(action):
    return on(
        lambda mean: D.TransformedDistribution(D.Normal(mean, 1.0), D.TanhTransform()).log_prob(
            action
        ),
        0.1,
    )


def rotated(v):
    angle = v.norm()
    return torch.linalg.cross(v / angle, torch.ones(3)) * angle.sin()


def attention(**options):
    layer, x = nn.MultiheadAttention(2, 1, batch_first=True), torch.ones(2, 2, 2)
    return lambda: layer(x, x, x, key_padding_mask=~KEEP, **options)[0].sum()


def ctc(**options):
    targets, frames = tensor([[1, 1]]), tensor([2])
    return on(
        lambda x: F.ctc_loss(x.log_softmax(2), targets, frames, frames, **options),
        [[0.1, 0.2]],
        [[0.3, 0.1]],
    )


def mean_over(labels):
    return on(
        lambda x: F.cross_entropy(x, labels, reduction="sum") / (labels >= 0).sum(), [1.0, 2.0]
    )


def update(make_optimizer, dtype=torch.float32, slope=1.0, steps=1, prepare=lambda x: True):
    def step():
        x = leaf(1.0, 1.0, dtype=dtype)
        optimizer = make_optimizer([x])
        for _ in range(steps):
            optimizer.zero_grad()
            (x[0].square() * slope).backward()
            if prepare(x):
                optimizer.step()
        return x.sum()

    return step


def clip(x, library=nn.utils):
    x.grad = tensor([inf, 1.0])
    return library.clip_grad_norm_(x, 1.0).isfinite()


def spoil_gradient(x):
    x.grad = tensor([nan, 1.0])
    return True


def holding(kind, value):
    layer = nn.BatchNorm1d(1).eval()
    getattr(layer, kind).data.fill_(value)
    return lambda: layer(torch.ones(2, 1)).sum()


def from_memory(fill):
    def step():
        torch.use_deterministic_algorithms(True)  # fills new memory with NaN
        try:
            return (fill(2) * leaf(1.0)).sum()
        finally:
            torch.use_deterministic_algorithms(False)

    return step


def sgd(lr):
    return lambda parameters: torch.optim.SGD(parameters, lr)


def by_hand(subtract):
    class Normalised(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                subtract(p, p.grad, p.grad.abs(), value=-0.1)

    return lambda parameters: Normalised(parameters, {})


def safe_addcdiv_(p, numerator, divisor, value):
    p.add_(so.safe_div(numerator, divisor), alpha=value)


def looped(function):
    def run(w):
        h = w
        for _ in range(150):
            h = function(h, w)
        return h

    return on(run, 1.1)


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with np.errstate(invalid="ignore"):
            return torch.from_numpy(np.sqrt(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return grad  # only its forward pass is of interest


COUNTS, DEPTHS, RAIN = tensor([[0.0, 1, 7], [0, 0.5, 2.5], [-999, 1.5, 2.5]]).unbind()
HOLED, HUGE = tensor([1.0, nan]), tensor([[1e16], [3e16]])
LOWEST = torch.finfo(torch.float32).min
IN_WORDS = {
    **matrix_examples.IN_WORDS,
    "squashed distribution": (squashed(tensor([1.0])), squashed(tensor([1 - 1e-6]))),
    "no class left": (
        masked(lambda x: D.Categorical(logits=x, validate_args=True).probs),
        masked(lambda x: D.Categorical(logits=x[:1], validate_args=True).probs),
    ),
    "probabilities underflow": (
        on(lambda x: D.Categorical(x.exp(), validate_args=True).entropy(), -200.0, -201.0),
        on(lambda x: D.Categorical(logits=x, validate_args=True).entropy(), -200.0, -201.0),
    ),
    "parameter underflows": (
        on(lambda x: D.Normal(0, x.exp(), validate_args=True).entropy(), -200.0),
        on(lambda x: D.Normal(0, x.clamp(min=-20).exp(), validate_args=True).entropy(), -200.0),
    ),
    "edge of a distribution": (
        on(lambda a: D.Beta(a, 3.0).log_prob(tensor(1.0)), 2.0),
        on(lambda a: D.Beta(a, 3.0).log_prob(tensor(1.0).clamp(max=0.999)), 2.0),
    ),
    "rotation vector": (
        on(rotated, 0.0, 0.0, 0.0),
        on(
            lambda v: (
                torch.linalg.cross(v, torch.ones(3)) * so.stable_sinc(so.safe_norm(v) / math.pi)
            ),
            0.0,
            0.0,
            0.0,
        ),
    ),
    "normal tail": (
        on(lambda mean: D.Normal(mean, 1.0).cdf(tensor(0.0)).log(), 8.0),
        on(lambda mean: so.stable_log_ndtr(-mean), 8.0),
    ),
    "reduction of a mask": (
        masked(lambda x: x.amax(1)),
        masked(lambda x: so.masked_amax(x, KEEP, 1)),
    ),
    "nothing to attend to": (attention(), attention(need_weights=False)),
    "every label ignored": (
        on(lambda x: F.nll_loss(x.log_softmax(1), tensor([-100])), [1.0, 2.0]),
        on(lambda x: so.cross_entropy(x, tensor([-100])), [1.0, 2.0]),
    ),
    "no label counts": (mean_over(tensor([-100])), mean_over(tensor([1]))),
    "ctc": (ctc(), ctc(zero_infinity=True)),
    "not a probability": (
        on(lambda x: F.binary_cross_entropy(x, torch.ones(1)), 3.0),
        on(lambda x: F.binary_cross_entropy_with_logits(x, torch.ones(1)), 3.0),
    ),
    "negative base": (
        on(lambda x: x ** (1 / 3), -8.0),
        on(lambda x: x.sign() * x.abs() ** (1 / 3), -8.0),
    ),
    "series": (
        on(lambda x: x.log1p() / x, 0.0, 1.0),
        on(
            lambda x: so.piecewise(x.abs() < 1e-3, lambda x: 1 - x / 2, lambda x: x.log1p() / x, x),
            0.0,
            1.0,
        ),
    ),
    "no limit": (
        on(lambda x: torch.div(*apart(x)), 0.0, 0.0),
        on(lambda x: so.safe_div(*apart(x), fill=1.0), 0.0, 0.0),
    ),
    **{
        f"pole of {op}": (on(failing, edge), on(mended, edge))
        for op, edge, failing, mended in [
            ("div", 0.0, lambda x: (x + 1) / x, lambda x: so.safe_div(x + 1, x)),
            ("pow", 0.0, lambda x: x**-2, lambda x: so.safe_pow(x, -2)),
            ("log1p", -1.0, torch.log1p, partial(so.safe_log1p, fill=-20.0)),
            *(
                (op, 0.0, getattr(torch, op), partial(getattr(so, f"safe_{op}"), fill=-20.0))
                for op in ("reciprocal", "rsqrt", "log", "log2", "log10")
            ),
        ]
    },
    "counts": (on(lambda w: w - COUNTS.log(), 1.0), on(lambda w: w - COUNTS.log1p(), 1.0)),
    "floor of a feature": (
        on(lambda w: F.linear(DEPTHS.log(), w), [1.0, 1.0, 1.0]),
        on(lambda w: F.linear(DEPTHS.clamp(min=0.5).log(), w), [1.0, 1.0, 1.0]),
    ),
    "hole": (
        on(lambda w: w - 10 / DEPTHS, 1.0),
        on(lambda w: so.masked_mean(w - 10 / DEPTHS.where(DEPTHS != 0, 1), DEPTHS != 0), 1.0),
    ),
    "placeholder in a feature": (
        on(lambda w: F.linear(RAIN.sqrt(), w), [1.0, 1.0, 1.0]),
        on(lambda w: F.linear(RAIN.where(RAIN != -999, 2).sqrt(), w), [1.0, 1.0, 1.0]),
    ),
    "wrong data": (
        on(lambda w: w - (DEPTHS - 0.7).log(), 1.0),
        on(lambda w: w - (DEPTHS + 0.7).log(), 1.0),
    ),
    "divisor of an update": (update(by_hand(Tensor.addcdiv_)), update(by_hand(safe_addcdiv_))),
    "unseen kernel": (on(Root.apply, -1.0), on(so.safe_sqrt, -1.0)),
    "learned scale": (
        on(lambda s: DEPTHS * s.exp(), 100.0),
        on(lambda s: DEPTHS * (5 * torch.tanh(s / 5)).exp(), 100.0),
    ),
    "float64": (
        on(lambda x: 1 / ((x + 1e-3) - x), 1e5),
        on(lambda x: 1 / ((x.double() + 1e-3) - x), 1e5),
    ),
    "overflow": (on(lambda x: x**20 / 1e30, 100.0), on(lambda x: (x / 10**1.5) ** 20, 100.0)),
    "late mask": (
        on(lambda w: (HOLED - w).square().where(HOLED.isfinite(), 0), 1.0),
        on(lambda w: (HOLED.nan_to_num() - w).square().where(HOLED.isfinite(), 0), 1.0),
    ),
    "missing target": (
        on(lambda w: HOLED - w, 1.0),
        on(lambda w: so.masked_mean(HOLED.nan_to_num(0, 0, 0) - w, HOLED.isfinite()), 1.0),
    ),
    "growing factor": (looped(lambda h, w: h * (2 * w)), looped(lambda h, w: h * w.sigmoid())),
    "unstable steps": (
        looped(lambda h, w: h - 0.5 * F.linear(h, 9 * w[None])),
        looped(lambda h, w: h - 0.05 * F.linear(h, 9 * w[None])),
    ),
    "growing state": (
        looped(lambda h, w: h + F.linear(h, w[None])),
        looped(lambda h, w: h + F.linear(h, w[None]).tanh()),
    ),
    "unstable iteration": (
        looped(lambda h, w: F.linear(h, 2 * torch.eye(1))),
        looped(lambda h, w: F.linear(h, torch.eye(1))),
    ),
    "gradient through a loop": (
        looped(lambda h, w: (50 * h + w).sin()),
        looped(lambda h, w: (50 * h.detach() + w).sin()),
    ),
    "absorbed pole": (
        on(lambda x: x.log().clamp(min=-100), 0.0),
        on(lambda x: x.clamp(min=1e-30).log(), 0.0),
    ),
    "other edge": (on(torch.erfinv, 1.0), on(lambda x: x.clamp(max=0.999).erfinv(), 1.0)),
    "mask left in": (masked(lambda x: x), masked(lambda x: so.masked_sum(x, KEEP))),
    "tie": (
        on(lambda m: torch.linalg.eig(m)[1][0].abs(), [1.0, 0.0], [0.0, 1.0]),
        on(
            lambda m: torch.linalg.eig(m + 1e-3 * torch.rand(2).diag())[1][0].abs(),
            [1.0, 0.0],
            [0.0, 1.0],
        ),
    ),
    "mask value": (
        on(lambda x: (x + (m := ~KEEP * LOWEST) + m).softmax(1), [1.0, 2.0], [3.0, 4.0]),
        on(lambda x: so.masked_softmax(x, KEEP & KEEP), [1.0, 2.0], [3.0, 4.0]),
    ),
    "product underflows": (
        on(lambda x: x.exp() / (2 * x + 200).exp(), -200.0),
        on(lambda x: (x - (2 * x + 200)).exp(), -200.0),
    ),
    "steep exponential": (
        on(lambda x: (x.exp() - x - 1).sum() / KEEP.sum(), 100.0, 94.0),
        on(lambda x: so.masked_mean(so.safe_exp(x, max_slope=10) - x - 1, None), 100.0, 94.0),
    ),
    "exponential": (
        on(torch.cosh, 100.0),
        on(lambda x: (x + (x.clamp(max=20) - x).detach()).cosh(), 100.0),
    ),
    "negative binomial": (
        on(lambda x: D.NegativeBinomial(x.exp(), logits=1 - x).log_prob(tensor(7.0)), 87.0),
        on(lambda x: so.negative_binomial_nll_loss(x * 0 + 1, tensor(7.0), log_shape=x), 87.0),
    ),
    "ratio in decibels": (
        on(lambda x: (2 / (x * x)).log10(), 0.0),
        on(lambda x: so.log_ratio(2, x * x) / math.log(10), 0.0),
    ),
    "gaussian": (
        on(lambda v: v + (torch.ones(1) - 1).square() / v.exp(), -200.0),
        on(lambda v: so.gaussian_nll_loss(torch.ones(1), torch.ones(1), log_var=v), -200.0),
    ),
    "normal KL": (
        on(lambda v: -0.5 * (1 + v - (v / 9).pow(2) - v.exp()), 89.0),
        on(lambda v: so.normal_kl(v / 9, v), 89.0),
    ),
    "poisson": (
        banned(lambda x: F.poisson_nll_loss(x, tensor([2.0, 0.0]))),
        banned(lambda x: so.poisson_nll_loss(x, tensor([2.0, 0.0]))),
    ),
    "bernoulli": (
        on(lambda p: (y := torch.ones(1)) * p.log() + (1 - y) * (1 - p).log(), 1.0),
        on(lambda p: so.binary_cross_entropy(p, torch.ones(1)), 1.0),
    ),
    "rounded probability": (
        on(lambda p: F.binary_cross_entropy(p, torch.zeros(1)), 1 + 2**-23),
        on(lambda p: so.binary_cross_entropy(p, torch.zeros(1)), 1 + 2**-23),
    ),
    "padded tokens": (
        on(lambda x: (x + BAN).log_softmax(1).gather(1, TOKENS[:, None])[:, 0] * KEEP[0], *LOGITS),
        on(lambda x: so.token_log_probs(x + BAN, TOKENS, mask=KEEP[0]), *LOGITS),
    ),
    "distances by products": (
        on(
            lambda x: ((n := (x * x).sum(1))[:, None] + n - 2 * x @ x.T).sqrt(),
            [3.0, 4.0],
            [3.0, 5.0],
        ),
        on(lambda x: so.safe_cdist(x, x), [3.0, 4.0], [3.0, 5.0]),
    ),
    "exponentials that cancel": (
        on(lambda x: x.exp() / (x + 1).exp(), 100.0),
        on(lambda x: (x - (x + 1)).exp(), 100.0),
    ),
    "saturated": (
        on(lambda x: 1 / (1 - x.sigmoid()), 20.0),
        on(lambda x: 1 / (-x).sigmoid(), 20.0),
    ),
    "long product": (
        on(lambda x: (x * x * x).neg().abs().log(), 1e-20),
        on(lambda x: 3 * x.log(), 1e-20),
    ),
    "float8": (
        on(lambda x: x.to(torch.float8_e5m2).float(), 1e6),
        on(lambda x: (x / 100).to(torch.float8_e5m2).float() * 100, 1e6),
    ),
    "steep root": (
        on(lambda x: x.sqrt() * 1e30, 1e-30),
        on(lambda x: so.safe_sqrt(x, max_slope=10) * 1e30, 1e-30),
    ),
    "near a pole": (
        on(lambda x: (1 / x).square(), 1e-20),
        on(lambda x: so.safe_div(1, x, min_abs=0.1).square(), 1e-20),
    ),
    "huge input": (
        on(lambda w: (HUGE * w) ** 4, 1.0),
        on(lambda w: (so.masked_standardize(HUGE, None, dim=0) * w) ** 4, 1.0),
    ),
    "singular": (
        on(torch.linalg.inv, [1.0, 1.0], [1.0, 1.0]),
        on(lambda m: torch.linalg.inv(m + 1e-3 * torch.eye(2)), [1.0, 1.0], [1.0, 1.0]),
    ),
    "outside": (on(torch.log, -2.0), on(lambda x: x.exp().log(), -2.0)),
    "cut off": (on(lambda x: x.relu().log(), -2.0), on(lambda x: F.softplus(x).log(), -2.0)),
    "zero setting": (on(lambda x: x / (4 // 8), 1.0), on(lambda x: x / max(4 // 8, 1), 1.0)),
    "masked target": (
        banned(lambda x: F.cross_entropy(x, tensor(1))),
        banned(lambda x: F.cross_entropy(x, tensor(0))),
    ),
    "infinite argument": (
        banned(lambda x: so.cross_entropy(x, tensor(1))),
        banned(lambda x: so.cross_entropy(x, tensor(1), mask=tensor(False))),
    ),
    "missing feature": (
        on(lambda w: F.linear(HOLED, w), [1.0, 1.0]),
        on(lambda w: F.linear(HOLED.nan_to_num(), w), [1.0, 1.0]),
    ),
    "parameter": (holding("weight", nan), holding("weight", 1.0)),
    "buffer": (holding("running_var", nan), holding("running_var", 1.0)),
    "old gradient": (update(sgd(0.1), prepare=spoil_gradient), update(sgd(0.1))),
    "uninitialised": (from_memory(torch.empty), from_memory(torch.zeros)),
    "written nan": (on(lambda x: x * nan, 1.0), on(lambda x: x * 1.0, 1.0)),
    "clipping": (
        update(sgd(0.1), prepare=lambda x: (clip(x), True)),
        update(sgd(0.1), prepare=lambda x: clip(x, so)),
    ),
    "narrow optimizer": (update(torch.optim.Adam, HALF), update(torch.optim.Adam)),
    "zero epsilon": (update(lambda x: torch.optim.Adam(x, eps=0.0)), update(torch.optim.Adam)),
    "update": (update(sgd(1e30), slope=1e10), update(sgd(1e-11), slope=1e10)),
    "learning rate": (update(sgd(1e3), steps=10), update(sgd(0.1), steps=10)),
}
