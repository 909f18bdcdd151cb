from math import inf

import mpmath as mp
import numpy as np
import torch

import safeops as so

from .elementwise_record import ElementwiseSpec, guarded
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
        reference=lambda x: (root := x.sqrt(), 0.5 / root),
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
        reference=lambda x: (x.sqrt(), (0.5 / x.sqrt()).clamp_max(4)),
        switches=(1 / 64,),
        inside=lambda x: x > 0,
        edges=lambda dtype: [Edge((x,), 0, (4,)) for x in (0, -1, -inf)],
        counterpart=torch.sqrt,
    ),
    ElementwiseSpec(
        name="safe_rsqrt",
        call=so.safe_rsqrt,
        ranges=((0.1, 4),),
        scipy=lambda x: 1 / np.sqrt(x),
        exact=lambda x: 1 / mp.sqrt(x),
        slopes=lambda x: (-0.5 / x / mp.sqrt(x),),
        reference=lambda x: (value := x.rsqrt(), -0.5 * value / x),
        inside=lambda x: x > 0,
        edges=lambda dtype: [Edge((x,), 0, (0,)) for x in (0.0, -0.0, -1, -inf, inf)],
        naive=torch.rsqrt,
        idiom=guarded(torch.rsqrt, lambda x: x > 0, 1),
        epsilon=lambda x: (x + 1e-8).rsqrt(),
        counterpart=torch.rsqrt,
    ),
    ElementwiseSpec(
        name="sqrt1pm1",
        call=so.sqrt1pm1,
        ranges=((-0.9, 4),),
        scipy=lambda x: np.expm1(np.log1p(x) / 2),
        exact=lambda x: mp.expm1(mp.log1p(x) / 2),
        slopes=lambda x: (0.5 / mp.sqrt(1 + x),),
        reference=lambda x: ((x.log1p() / 2).expm1(), 0.5 * (1 + x).rsqrt()),
        switches=(-0.75, 0, 3),
        inside=lambda x: x > -1,
        edges=lambda dtype: [
            *(Edge((x,), -1, (0,)) for x in (-1, -2, -inf)),
            Edge((inf,), inf, (0,)),
        ],
        naive=lambda x: (1 + x).sqrt() - 1,
        idiom=guarded(lambda x: x / (1 + (1 + x).sqrt()), lambda x: x > -1, 0, -1),
        epsilon=lambda x: (1 + x + 1e-8).sqrt() - 1,
    ),
]
