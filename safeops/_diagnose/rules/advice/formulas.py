"""Advice that replaces a whole formula."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import safeops as so

from ...rerun.log_space import log_of
from ..kinds import EDGE, LOST_DIGITS, RANGE, TOO_LARGE, Kind
from .rule import REPLACE, Rule, formula

_ANY = EDGE | RANGE


def _even_quotient(function: Callable[[Tensor], Tensor]) -> Rule:
    """For an odd function with slope 1 at 0, over its argument."""
    return formula(
        f"{function.__name__} over its argument",
        EDGE | Kind.AXIS,
        lambda c, t: torch.where(t == 0, 1, function(c * t) * so.safe_reciprocal(c * t)) * c,
        f"{function.__name__}(c * t) / t",
    )


_LOGARITHMS = (
    formula("log1mexp", _ANY, lambda x: so.log1mexp(x), "log(1 - exp(x))"),
    formula("logdiffexp", RANGE, lambda a, b: so.logdiffexp(a, b), "log(exp(a) - exp(b))"),
    formula("log of exps", RANGE, lambda a, b: so.safe_logaddexp(a, b), "log(exp(a) + exp(b))"),
    formula(
        "log of a sum",
        RANGE,
        lambda x, dim, keepdim: so.safe_logsumexp(x, dim=dim, keepdim=keepdim),
        "log(sum(exp(x)))",
    ),
    formula(
        "log of a masked sum",
        RANGE,
        lambda x, mask, dim, keepdim: so.masked_logsumexp(x, mask != 0, dim=dim, keepdim=keepdim),
        "log(sum(exp(x) * mask))",
    ),
    formula("softplus", RANGE, lambda x: so.stable_softplus(x), "log(1 + exp(x))"),
    formula("inverse softplus", RANGE, lambda x: so.inverse_softplus(x), "log(exp(x) - 1)"),
    formula("log_softplus", RANGE, lambda x: so.log_softplus(x), "log(softplus(x))"),
    formula(
        "logsigmoid",
        RANGE,
        lambda x: so.stable_logsigmoid(x),
        "log(sigmoid(x))",
        "log(1 / (1 + exp(-x)))",
    ),
    formula("complement", RANGE, lambda x: so.stable_logsigmoid(-x), "log(1 - sigmoid(x))"),
    formula(
        "log of a softmax",
        RANGE,
        lambda x, dim: so.safe_log_softmax(x, dim=dim),
        "log(softmax(x))",
        "log(exp(x) / sum(exp(x)))",
    ),
    formula("tanh_log_det", RANGE, lambda x: so.tanh_log_det(x), "log(1 - tanh(x) ** 2)"),
    formula("logcosh", RANGE, lambda x: so.logcosh(x), "log(cosh(x))"),
    formula("log_i0", RANGE, lambda x: so.log_i0(x), "log(i0(x))"),
    formula("log of ndtr", RANGE, lambda x: so.stable_log_ndtr(x), "log(ndtr(x))"),
    formula(
        "log of erf", RANGE, lambda x: so.stable_log_ndtr(x * math.sqrt(2)), "log((1 + erf(x)) / 2)"
    ),
    formula(
        "normal interval", RANGE, lambda a, b: so.log_ndtr_diff(a, b), "log(ndtr(a) - ndtr(b))"
    ),
    formula(
        "log_beta", RANGE, lambda a, b: so.log_beta(a, b), "lgamma(a) + lgamma(b) - lgamma(a + b)"
    ),
    formula("log_ratio", RANGE, lambda a, b: so.log_ratio(a, b), "log(a / b)"),
    Rule(
        "ratio in decibels",
        _ANY,
        "in place of {formula}, write safeops.log_ratio({a}, {b}) / math.log(10), and mask out the "
        "pairs in which {a} is 0. A safe division would score a perfect estimate as the worst",
        formulas=("log10(a / b)",),
    ),
    Rule(
        "bernoulli",
        Kind.POLE | Kind.UNUSED | Kind.ON_EDGE,
        "for this loss, use safeops.binary_cross_entropy({p}, {y}), whose gradient leads back from "
        "0 and 1",
        formulas=("y * log(p) + (1 - y) * log(1 - p)",),
    ),
    formula("x log y", Kind.UNUSED, lambda x, y: so.safe_xlogy(x, y), "x * log(y)"),
    Rule(
        "padded tokens",
        Kind.ON_EDGE | Kind.MASKED,
        "use safeops.token_log_probs({logits}, tokens, mask={mask}), which ignores padding",
        formulas=("gather(log_softmax(logits)) * mask",),
    ),
)

_QUOTIENTS = (
    formula(
        "softmax of exps", RANGE, lambda x, dim: so.safe_softmax(x, dim=dim), "exp(x) / sum(exp(x))"
    ),
    formula(
        "softmax with a mask",
        _ANY,
        lambda x, mask, dim: so.masked_softmax(x, mask.expand_as(x) != 0, dim=dim),
        "exp(x) * mask / sum(exp(x) * mask)",
    ),
    formula(
        "tanh",
        RANGE,
        lambda x: so.stable_tanh(x),
        "(exp(x) - exp(-x)) / (exp(x) + exp(-x))",
        "sinh(x) / cosh(x)",
    ),
    formula("sigmoid", RANGE, lambda x: so.stable_sigmoid(x), "exp(x) / (1 + exp(x))"),
    formula("sigmoid of -x", RANGE, lambda x: so.stable_sigmoid(-x), "1 / (1 + exp(x))"),
    formula(
        "sinc", _ANY | Kind.AXIS, lambda c, t: c * so.stable_sinc(c * t / math.pi), "sin(c * t) / t"
    ),
    formula(
        "versine", _ANY, lambda t: so.stable_sinc(t / math.tau) ** 2 / 2, "(1 - cos(t)) / t ** 2"
    ),
    *map(
        _even_quotient, (torch.tanh, torch.atanh, torch.atan, torch.asin, torch.sinh, torch.asinh)
    ),
    formula("exprel", _ANY, lambda c, x: c * so.exprel(c * x), "(exp(c * x) - 1) / x"),
    formula("decay", _ANY, lambda c, x: -c * so.exprel(c * x), "(1 - exp(c * x)) / x"),
    formula("over exprel", EDGE, lambda c, x: 1 / c / so.exprel(c * x), "x / (exp(c * x) - 1)"),
    formula("over decay", EDGE, lambda c, x: -1 / c / so.exprel(c * x), "x / (1 - exp(c * x))"),
    formula("Box-Cox", _ANY, lambda a, x: so.exprel(a * x.log()) * x.log(), "(x ** a - 1) / a"),
    formula(
        "over expm1", TOO_LARGE, lambda x: torch.exp(-x) / -torch.expm1(-x), "1 / (exp(x) - 1)"
    ),
    Rule(
        "no label counts",
        Kind.UNDEFINED,
        "every label of this batch is ignored, as happens when truncation cuts off all of an "
        "answer: leave such samples out of the data, or skip the batch",
        formulas=("cross_entropy(_) / _", "nll_loss(_) / _"),
    ),
    formula(
        "weighted mean",
        EDGE,
        lambda x, mask, dim, keepdim: so.masked_mean(x, mask, dim=dim, keepdim=keepdim),
        "sum(x * mask) / sum(mask)",
    ),
    Rule(
        "gaussian",
        RANGE,
        "for a normal distribution's likelihood, use "
        "safeops.gaussian_nll_loss(mean, target, log_var={v}), which never forms the variance",
        formulas=("_ ** 2 / exp(v)", "_ ** 2 * exp(-v)"),
    ),
    Rule(
        "normal KL",
        RANGE,
        "for this KL term, use safeops.normal_kl({mean}, {v}). A log-variance that large is also "
        "worth bounding, with {v}.clamp(max=20)",
        formulas=("v - mean ** 2 - exp(v)", "mean ** 2 + exp(v) - v"),
    ),
)

_LENGTHS = (
    formula(
        "angle of vectors",
        _ANY,
        lambda a, b, dim: so.angle_between(a, b, dim=dim),
        "acos(cosine_similarity(a, b))",
        "acos(clamp(cosine_similarity(a, b), -1, 1))",
        "acos(sum(a * b) / (norm(a) * norm(b)))",
    ),
    formula(
        "cosine",
        _ANY,
        lambda a, b, dim: so.safe_cosine_similarity(a, b, dim=dim),
        "sum(a * b) / (norm(a) * norm(b))",
    ),
    formula(
        "unit vector",
        _ANY,
        lambda x, p, dim: so.safe_normalize(x, p=p, dim=dim),
        "x / norm(x)",
        "x / sqrt(sum(x ** 2))",
    ),
    Rule(
        "standardize",
        _ANY,
        f"{REPLACE}. If the values can be nearly equal, also pass min_std=",
        fix=lambda x, dim, correction: so.masked_standardize(
            x, mask=None, dim=dim, correction=correction
        ),
        formulas=("(x - mean(x)) / std(x)", "(x - mean(x)) / sqrt(var(x))"),
    ),
    formula(
        "deviation by moments",
        _ANY,
        lambda x, dim, keepdim: so.safe_std(x, dim=dim, correction=0, keepdim=keepdim),
        "sqrt(mean(x ** 2) - mean(x) ** 2)",
    ),
    Rule(
        "distances by products",
        Kind.ON_EDGE | Kind.CANCELLATION,
        "as a distance, |a|² + |b|² - 2 a·b loses every digit for close points: use "
        "safeops.safe_cdist(a, b)",
        formulas=tuple(
            f"sqrt({bounded.format(difference)})"
            for bounded in ("{}", "clamp({})", "relu({})")
            for difference in ("_ - c * (_ @ _)", "_ + _ - c * (_ @ _)")
        ),
    ),
    Rule(
        "length",
        Kind.ON_EDGE | RANGE,
        f"{REPLACE}. It does what safeops.safe_sqrt would, and the squares can't overflow",
        fix=lambda x, dim, keepdim: so.safe_norm(x, dim=dim, keepdim=keepdim),
        formulas=("sqrt(sum(x ** 2))",),
    ),
    formula(
        "rms",
        RANGE,
        lambda x, dim, keepdim: so.safe_rms(x, dim=dim, keepdim=keepdim),
        "sqrt(mean(x ** 2))",
    ),
    formula("two sides", _ANY, lambda a, b: so.safe_hypot(a, b), "sqrt(a ** 2 + b ** 2)"),
)

RULES = (
    *_LOGARITHMS,
    *_QUOTIENTS,
    *_LENGTHS,
    formula(
        "focal weight",
        LOST_DIGITS,
        lambda x, gamma: torch.exp(gamma * so.stable_logsigmoid(-x)),
        "(1 - sigmoid(x)) ** gamma",
    ),
    Rule(
        "log space",
        Kind.UNDERFLOW | Kind.OVERFLOW | Kind.HALF_OVERFLOW,
        "compute {formula} in log space: leave out exp, add where you multiply, and use "
        "torch.logsumexp for a sum{in_code}",
        fix=log_of,
        formulas=("log(x)",),
        when={
            "first": ("exp", "prod", "cumprod", "mul", "div", "pow", "softmax", "sigmoid", "sum")
        },
        reaches_back=True,
    ),
)
