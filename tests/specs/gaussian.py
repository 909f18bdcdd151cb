from math import inf

import numpy as np
import torch.nn.functional as F
from scipy import stats

import safeops as so

from ..floats import largest
from .elementwise_record import exact_exp
from .likelihood_record import LikelihoodSpec, mean_of
from .record import Edge, Wrong


def exact_misfit(x, y, log_var):
    return (x - y) ** 2 * exact_exp(-log_var) / 2


def _scipy(x, y, log_var):
    return (-stats.norm.logpdf(y, x, np.exp(log_var / 2)) + stats.norm.logpdf(0)).mean()


def _edges(dtype):
    top = largest(dtype)
    return [
        Edge(([1, 1], [1, 1], [-200, -2e4]), -5050, (0, 0, 0.25)),
        Edge(([1, 0], [0, 0], [-2e4, 0]), top, ([top, 0], [-top, 0], [-top, 0.25])),
        Edge(([1, 1], [1, 1], [-inf, 0]), -inf, (0, 0, 0.25)),
        Edge(([1, 0], [0, 0], [-inf, 0]), inf, ([top, 0], [-top, 0], [-top, 0.25])),
        Edge(([1, 0], [0, 0], [inf, 0]), inf, (0, 0, 0.25)),
    ]


SPECS = [
    LikelihoodSpec(
        name="gaussian_nll_loss",
        call=lambda x, y, log_var: so.gaussian_nll_loss(x, y, log_var=log_var),
        ranges=((-2, 2), (-2, 2), (-3, 3)),
        factors=((1, 1, 1), (1e-3, 1e-3, 8), (1e3, 1, 16)),
        scipy=_scipy,
        exact=mean_of(lambda x, y, log_var: log_var / 2 + exact_misfit(x, y, log_var)),
        magnitude=mean_of(lambda x, y, log_var: abs(log_var) / 2 + exact_misfit(x, y, log_var)),
        gradient_magnitude=lambda wrt, grad, x, *_: abs(grad) * (wrt == 2) / 2 / x.size,
        edges=_edges,
        wrong=lambda dtype: [
            Wrong(([-largest(dtype), -inf, 1, inf], [0] * 4, [0, 0, -2e3, 3]), [-1, -1, 1, 1])
        ],
        naive=lambda x, y, log_var: 0.5 * (log_var + (x - y).square() / log_var.exp()).mean(),
        idiom=lambda x, y, log_var: F.gaussian_nll_loss(x, y, log_var.exp()),
    )
]
