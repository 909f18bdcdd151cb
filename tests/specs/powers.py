from math import inf

import mpmath as mp
import numpy as np
import torch

import safeops as so

from .elementwise_record import ElementwiseSpec
from .record import Edge


def exact_power(x, p):
    # Past this exponent every float type is out of range, and mpmath is slow.
    size = mp.exp(max(-5000, min(5000, p * mp.log(abs(x)))))
    return -size if x < 0 and p % 2 else size


SPECS = [
    ElementwiseSpec(
        name="safe_pow",
        core=True,
        call=so.safe_pow,
        ranges=((0.1, 4), (0.2, 2.5)),
        scipy=np.power,
        exact=exact_power,
        slopes=lambda x, p: (
            p * exact_power(x, p) / x,
            exact_power(x, p) * mp.log(x) if x > 0 else 0,
        ),
        inside=lambda x, p: (x > 0) | ((x < 0) & (p == np.floor(p))),
        edges=lambda dtype: [
            Edge((0, 0), 1, (0, 0)),
            Edge((0, 1), 0, (1, 0)),
            *(Edge((0, p), 0, (0, 0)) for p in (0.5, 2, 3, -1, -0.5, inf, -inf)),
            *(Edge((x, p), 0, (0, 0)) for x in (-2, -inf) for p in (0.5, 1.5, -0.5)),
            Edge((-2, 3), -8, (12, 0)),
            Edge((-2, -2), 0.25, (0.25, 0)),
            Edge((-2, 0), 1, (0, 0)),
            Edge((inf, -1), 0, (0, 0)),
            Edge((0.5, inf), 0, (0, 0)),
        ],
        naive=torch.pow,
        idiom=lambda x, p: torch.where(x > 0, torch.where(x > 0, x, 1) ** p, 0),
        epsilon=lambda x, p: (x + 1e-8) ** p,
        counterpart=torch.pow,
    ),
]
