from math import inf, nan

import numpy as np
import torch

import safeops as so

from ..floats import largest
from .elementwise_record import ElementwiseSpec, guarded
from .record import Edge


def _at_least_half(b):
    return b if abs(b) >= 0.5 else -0.5 if b < 0 else 0.5


SPECS = [
    ElementwiseSpec(
        name="safe_div",
        core=True,
        call=so.safe_div,
        ranges=((-4, 4), (0.1, 4)),
        scipy=np.divide,
        exact=lambda a, b: a / b,
        slopes=lambda a, b: (1 / b, -a / b**2),
        reference=lambda a, b: (a / b, 1 / b, -a / b**2),
        inside=lambda a, b: b != 0,
        edges=lambda dtype: [
            *(Edge((a, b), 0, (0, 0)) for a in (0, 1, -inf, nan) for b in (0.0, -0.0)),
            Edge((1, inf), 0, (0, 0)),
            Edge((inf, 2), inf, (0.5, -largest(dtype))),
            Edge((largest(dtype), -0.5), -largest(dtype), (-2, -largest(dtype))),
        ],
        naive=torch.div,
        idiom=lambda a, b: torch.where(b != 0, a / torch.where(b != 0, b, 1), 0),
        epsilon=lambda a, b: a / (b + 1e-8),
        counterpart=torch.div,
    ),
    ElementwiseSpec(
        name="safe_div",
        variant="min_abs",
        call=lambda a, b: so.safe_div(a, b, min_abs=0.5),
        ranges=((-4, 4), (0.6, 4)),
        scipy=lambda a, b: a / np.vectorize(_at_least_half)(b),
        exact=lambda a, b: a / _at_least_half(b),
        slopes=lambda a, b: (1 / _at_least_half(b), -a / b**2 if abs(b) >= 0.5 else 0),
        reference=lambda a, b: (a / b, 1 / b, -a / b**2),
        inside=lambda a, b: abs(b) >= 0.5,
        edges=lambda dtype: [
            *(Edge((3, b), 6, (2, 0)) for b in (0.0, -0.0, 0.25)),
            Edge((3, -0.25), -6, (-2, 0)),
        ],
        counterpart=torch.div,
    ),
    ElementwiseSpec(
        name="safe_reciprocal",
        call=so.safe_reciprocal,
        ranges=((0.1, 4),),
        scipy=np.reciprocal,
        exact=lambda x: 1 / x,
        slopes=lambda x: (-1 / x**2,),
        reference=lambda x: (1 / x, -1 / x**2),
        inside=lambda x: x != 0,
        edges=lambda dtype: [Edge((x,), 0, (0,)) for x in (0.0, -0.0, inf, -inf)],
        naive=torch.reciprocal,
        idiom=guarded(torch.reciprocal, lambda x: x != 0, 1),
        epsilon=lambda x: 1 / (x + 1e-8),
        counterpart=torch.reciprocal,
    ),
]
