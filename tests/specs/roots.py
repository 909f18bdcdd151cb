from math import inf

import mpmath as mp
import numpy as np
import torch

import safeops as so

from .elementwise_record import ElementwiseSpec
from .record import Edge

SPECS = [
    ElementwiseSpec(
        name="safe_sqrt",
        core=True,
        call=so.safe_sqrt,
        ranges=((0.1, 4),),
        scipy=np.sqrt,
        exact=mp.sqrt,
        slopes=lambda x: (0.5 / mp.sqrt(x),),
        inside=lambda x: x > 0,
        edges=lambda dtype: [
            *(Edge((x,), 0, (0,)) for x in (0.0, -0.0, -1e-3, -inf)),
            Edge((inf,), inf, (0,)),
        ],
        naive=torch.sqrt,
        idiom=lambda x: torch.where(x > 0, torch.where(x > 0, x, 1).sqrt(), 0),
        epsilon=lambda x: (x + 1e-8).sqrt(),
        counterpart=torch.sqrt,
    ),
    ElementwiseSpec(
        name="safe_sqrt",
        variant="max_slope",
        call=lambda x: so.safe_sqrt(x, max_slope=4),
        ranges=((0.1, 4),),
        scipy=np.sqrt,
        exact=mp.sqrt,
        slopes=lambda x: (min(4, 0.5 / mp.sqrt(x)),),
        inside=lambda x: x > 0,
        edges=lambda dtype: [Edge((x,), 0, (4,)) for x in (0, -1, -inf)],
        counterpart=torch.sqrt,
    ),
]
