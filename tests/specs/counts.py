import math
from math import inf

import mpmath as mp
import numpy as np
import torch
import torch.nn.functional as F
from scipy import special, stats

import safeops as so

from ..floats import largest
from .elementwise_record import exact_exp
from .likelihood_record import LikelihoodSpec, mean_of
from .record import Edge, Wrong
from .sigmoids import exact_softplus


def exact_negative_binomial(log_mean, log_shape, count):
    """For a whole count, whose rising factorial is a product."""
    excess = exact_softplus(log_mean - log_shape)
    rising = mp.fsum(exact_softplus(mp.log(j) - log_shape) for j in range(1, int(count)))
    if log_mean < log_shape:
        ratio = exact_exp(log_mean - log_shape)
        rate = exact_exp(log_mean) * mp.log1p(ratio) / ratio
    else:
        rate = exact_exp(log_shape) * excess
    return mp.log(math.factorial(int(count))) - rising + count * (excess - log_mean) + rate


def shape_slope_magnitude(log_mean, log_shape, count):
    """The slope by the log-shape crosses 0. Its terms fall as 1 / shape."""
    mean, shape = exact_exp(log_mean), exact_exp(log_shape)
    written_out = min(count, 1 + shape * mp.log1p(count / shape)) + shape * mp.log1p(mean / shape)
    return min(written_out, ((count + mean) ** 2 + count) / (2 * shape))


def _gradient_magnitude(wrt, grad, x, s, count):
    by_mean = count / (1 + np.vectorize(exact_exp)(x - s))
    by_shape = np.vectorize(shape_slope_magnitude)(x, s, count)
    return abs(grad) * (by_shape if wrt else by_mean) / x.size


def _counts(shape, generator):
    """None is 0, which the generic tests would take for a mask."""
    return (torch.randint(1, 8, shape, generator=generator).double(),)


def _scipy_negative_binomial(log_mean, log_shape, count):
    chance = special.expit(log_shape - log_mean)
    return -stats.nbinom.logpmf(count, np.exp(log_shape), chance).mean()


def _naive_negative_binomial(log_mean, log_shape, count):
    mean, shape = log_mean.exp(), log_shape.exp()
    constant = shape.lgamma() + (count + 1).lgamma() - (count + shape).lgamma()
    total = (mean + shape).log()
    return (constant + count * (total - log_mean) + shape * (total - log_shape)).mean()


def _torch_negative_binomial(log_mean, log_shape, count):
    logits = log_mean - log_shape
    peer = torch.distributions.NegativeBinomial(log_shape.exp(), logits=logits, validate_args=False)
    return -peer.log_prob(count).mean()


def _far_off(dtype):
    return [-inf, -largest(dtype), -200, 200, largest(dtype), inf]


SPECS = [
    LikelihoodSpec(
        name="poisson_nll_loss",
        call=so.poisson_nll_loss,
        ranges=((-3, 3), (0.01, 12)),
        factors=((1, 1), (16, 1e3), (1e-3, 1e-2)),
        scipy=lambda x, y: (np.exp(x) - special.xlogy(y, np.exp(x))).mean(),
        exact=mean_of(lambda x, y: exact_exp(x) - x * y),
        magnitude=mean_of(lambda x, y: exact_exp(x) + abs(x * y)),
        gradient_magnitude=lambda wrt, grad, x, y: abs(grad) * y * (wrt == 0) / x.size,
        inside=lambda x, y: y >= 0,
        edges=lambda dtype: [
            Edge(([0, 0], [-1, 0]), 1, (0.5, 0)),
            Edge(([-inf, -inf], [0, -1]), 0, (0, [largest(dtype), 0])),
            Edge(([-inf, 0], [3, 1]), inf, ([-1.5, 0], [largest(dtype), 0])),
            Edge(([2e3, 0], [3, 1]), largest(dtype), ([largest(dtype), 0], [-1e3, 0])),
        ],
        wrong=lambda dtype: [Wrong((_far_off(dtype), [2] * 6), [-1, -1, -1, 1, 1, 1])],
        naive=lambda x, y: (x.exp() - y * x).mean(),
        idiom=lambda x, y: F.poisson_nll_loss(x.clamp(-80, 80), y),
    ),
    LikelihoodSpec(
        name="negative_binomial_nll_loss",
        call=lambda x, s, count: so.negative_binomial_nll_loss(x, count, log_shape=s),
        ranges=((-2, 3), (-2, 4)),
        extras=_counts,
        factors=((1, 1), (4, 8), (16, 2)),
        scipy=_scipy_negative_binomial,
        exact=mean_of(exact_negative_binomial),
        gradient_magnitude=_gradient_magnitude,
        edges=lambda dtype: [
            Edge(([-inf, 1], [0, -inf]), 0, (0, 0), ([0.0, -1.0],)),
            Edge(([0, 0], [inf, inf]), 1, ([0.5, 0], 0), ([0.0, 1.0],)),
            Edge(([-inf, -inf], [0, 0]), inf, ([-0.5, 0], 0), ([1.0, 0.0],)),
        ],
        wrong=lambda dtype: [
            Wrong((_far_off(dtype), [s] * 6), [-1, -1, -1, 1, 1, 1], ([2.0] * 6,))
            for s in (-4, 100, inf)
        ],
        naive=_naive_negative_binomial,
        idiom=_torch_negative_binomial,
    ),
]
