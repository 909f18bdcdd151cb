from dataclasses import dataclass
from math import inf, log

import mpmath as mp
import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit, log_expit

import safeops as so

from ..floats import largest
from .record import Edge, Wrong
from .row_record import RowSpec


@dataclass(kw_only=True, eq=False)
class LogitSpec(RowSpec):
    """Only the logits are scaled; the targets stay probabilities."""

    def scales(self, dtype):
        return (1,)

    def misses(self, dtype, device):
        found = super().misses(dtype, device)
        for seed, scale in enumerate([16, torch.finfo(dtype).tiny ** 0.75, 1000]):
            (x, y), extras = self.ordinary(dtype, device, seed=seed)
            with mp.workdps(120 + int(2 * abs(mp.log10(scale)))):
                found += self.value_misses(self.call(x * scale, y, *extras), [x * scale, y], extras)
                found += self._gradient_misses([x * scale, y], extras)
        return found


def _softplus(x):
    return max(x, 0) + mp.log1p(mp.exp(-abs(x)))


def _sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def exact_entropy(x, y, pos_weight=1):
    return pos_weight * y * _softplus(-x) + (1 - y) * _softplus(x)


def exact_focal(x, y, gamma):
    return exact_entropy(x, y) * (y * _sigmoid(-x) + (1 - y) * _sigmoid(x)) ** gamma


def _scipy_entropy(x, y, pos_weight=1):
    return -pos_weight * y * log_expit(x) - (1 - y) * log_expit(-x)


def _is_probability(x, y):
    return (y >= 0) & (y <= 1)


def _far_off(dtype):
    top = largest(dtype)
    return [Wrong(([-inf, -top, -200, 200, top, inf], [1, 1, 1, 0, 0, 0]), [-1, -1, -1, 1, 1, 1])]


def _torch_focal(x, y, entropy):
    p = x.sigmoid()
    return ((0.25 * y + 0.75 * (1 - y)) * entropy * (1 - (p * y + (1 - p) * (1 - y))) ** 2).mean()


def _naive_entropy(x, y):
    p = x.sigmoid()
    return -y * p.log() - (1 - y) * (1 - p).log()


def _focal(gamma, **fields):
    def exact(x, y):
        return (y / 4 + (1 - y) * 3 / 4) * exact_focal(x, y, gamma)

    def scipy(x, y):
        error = y * expit(-x) + (1 - y) * expit(x)
        return ((y / 4 + (1 - y) * 3 / 4) * _scipy_entropy(x, y) * error**gamma).mean()

    return LogitSpec(
        name="sigmoid_focal_loss",
        call=lambda x, y: so.sigmoid_focal_loss(x, y, alpha=0.25, gamma=gamma),
        ranges=((-4, 4), (0.01, 0.99)),
        scipy=scipy,
        exact=lambda x, y: np.vectorize(exact, [object])(x, y).mean(),
        inside=_is_probability,
        cancels=True,
        edges=lambda dtype: [
            Edge(([inf, -inf], [2, -1]), 0, (0, 0)),
            Edge(([-inf, inf], [2, -1]), inf, ([-0.125, 0.375], 0)),
            Edge(([2000, -2000], [2, -1]), 0, (0, 0)),
        ],
        wrong=_far_off,
        **fields,
    )


SPECS = [
    LogitSpec(
        name="binary_cross_entropy_with_logits",
        call=lambda x, y: so.binary_cross_entropy_with_logits(x, y),
        ranges=((-4, 4), (0, 1)),
        scipy=lambda x, y: _scipy_entropy(x, y).mean(),
        exact=lambda x, y: np.vectorize(exact_entropy, [object])(x, y).mean(),
        inside=_is_probability,
        cancels=True,
        edges=lambda dtype: [Edge(([0, 0], [1, 0]), log(2), ([-0.25, 0.25], 0))],
        wrong=_far_off,
        naive=lambda x, y: _naive_entropy(x, y).mean(),
        idiom=F.binary_cross_entropy_with_logits,
    ),
    LogitSpec(
        name="binary_cross_entropy_with_logits",
        variant="weights",
        call=lambda x, y, weight, pos_weight: so.binary_cross_entropy_with_logits(
            x, y, weight=weight, pos_weight=pos_weight
        ),
        ranges=((-4, 4), (0, 1)),
        extras=lambda shape, generator: tuple(
            0.25 + 4 * torch.rand(2, *shape[-1:], generator=generator, dtype=torch.float64)
        ),
        scipy=lambda x, y, w, pos_weight: (w * _scipy_entropy(x, y, pos_weight)).mean(),
        exact=lambda x, y, w, pos_weight: (
            w * np.vectorize(exact_entropy, [object])(x, y, pos_weight)
        ).mean(),
        inside=lambda x, y, *_: _is_probability(x, y),
        cancels=True,
        wrong=_far_off,
    ),
    _focal(
        2,
        naive=lambda x, y: _torch_focal(x, y, _naive_entropy(x, y)),
        idiom=lambda x, y: _torch_focal(
            x, y, F.binary_cross_entropy_with_logits(x, y, reduction="none")
        ),
    ),
    _focal(0.5, variant="power"),
]
