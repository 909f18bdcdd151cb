from math import inf, nan

import numpy as np
import torch

import safeops as so

from ..floats import largest
from .elementwise_record import ElementwiseSpec
from .record import Edge

SPECS = [
    ElementwiseSpec(
        name="safe_mul",
        call=so.safe_mul,
        ranges=((-4, 4), (-4, 4)),
        scipy=np.multiply,
        exact=lambda a, b: a * b,
        slopes=lambda a, b: (b, a),
        reference=lambda a, b: (a * b, b, a),
        edges=lambda dtype: [
            *(Edge(pair, 0, (0, 0)) for pair in ((0, inf), (-inf, 0), (-0.0, -inf))),
            Edge((0, nan), nan, (nan, 0)),
            Edge((-2, inf), -inf, (largest(dtype), -2)),
            Edge((largest(dtype), 2), largest(dtype), (2, largest(dtype))),
        ],
        naive=torch.mul,
        idiom=lambda a, b: torch.where(b == 0, 0, a) * torch.where(a == 0, 0, b),
        counterpart=torch.mul,
    ),
]
