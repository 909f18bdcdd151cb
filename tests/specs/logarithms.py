import math
from math import inf, nan

import mpmath as mp
import numpy as np
import torch
from scipy import special

import safeops as so

from ..floats import largest, smallest
from .elementwise_record import ElementwiseSpec, guarded
from .record import Edge


def _log_record(name, base, log, scipy):
    return ElementwiseSpec(
        name=name,
        call=getattr(so, name),
        ranges=((0.1, 4),),
        scipy=scipy,
        exact=lambda x: mp.log(x, base),
        slopes=lambda x: (1 / (x * mp.log(base)),),
        reference=lambda x: (log(x), 1 / math.log(base) / x),
        switches=(1,),
        inside=lambda x: x > 0,
        edges=lambda dtype: [
            *(Edge((x,), math.log(smallest(dtype), base), (0,)) for x in (0.0, -0.0, -1, -inf)),
            Edge((inf,), inf, (0,)),
        ],
        naive=log,
        idiom=guarded(log, lambda x: x > 0, 1),
        epsilon=lambda x: log(x + 1e-8),
        counterpart=log,
    )


def _lowest_log1p(dtype):
    return math.log(torch.finfo(dtype).eps / 2)


def _weighted_edges(pole, lowest):
    return lambda dtype: [
        *(
            Edge((x, y), x * lowest(dtype), (lowest(dtype), 0))
            for x in (0, 2)
            for y in (pole, pole - 1, -inf)
        ),
        Edge((0, inf), 0, (largest(dtype), 0)),
        Edge((2, inf), inf, (largest(dtype), 0)),
        Edge((0, nan), nan, (nan, nan)),
    ]


SPECS = [
    _log_record("safe_log", mp.e, torch.log, np.log),
    _log_record("safe_log2", 2, torch.log2, np.log2),
    _log_record("safe_log10", 10, torch.log10, np.log10),
    ElementwiseSpec(
        name="safe_log1p",
        call=so.safe_log1p,
        ranges=((-0.9, 4),),
        scipy=special.log1p,
        exact=mp.log1p,
        slopes=lambda x: (1 / (1 + x),),
        reference=lambda x: (x.log1p(), 1 / (1 + x)),
        switches=(0,),
        inside=lambda x: x > -1,
        edges=lambda dtype: [
            *(Edge((x,), _lowest_log1p(dtype), (0,)) for x in (-1, -2, -inf)),
            Edge((inf,), inf, (0,)),
        ],
        naive=torch.log1p,
        idiom=guarded(torch.log1p, lambda x: x > -1, 0),
        epsilon=lambda x: (x + 1e-8).log1p(),
        counterpart=torch.log1p,
    ),
    ElementwiseSpec(
        name="safe_xlogy",
        call=so.safe_xlogy,
        ranges=((-4, 4), (0.1, 4)),
        scipy=special.xlogy,
        exact=lambda x, y: x * mp.log(y),
        slopes=lambda x, y: (mp.log(y), x / y),
        reference=lambda x, y: (x * y.log(), y.log(), x / y),
        switches=(0,),
        inside=lambda x, y: y > 0,
        edges=_weighted_edges(0, lambda dtype: math.log(smallest(dtype))),
        naive=torch.xlogy,
        idiom=lambda x, y: x * torch.where(y > 0, y, 1).log(),
        epsilon=lambda x, y: x * (y + 1e-8).log(),
    ),
    ElementwiseSpec(
        name="safe_xlog1py",
        call=so.safe_xlog1py,
        ranges=((-4, 4), (-0.9, 4)),
        scipy=special.xlog1py,
        exact=lambda x, y: x * mp.log1p(y),
        slopes=lambda x, y: (mp.log1p(y), x / (1 + y)),
        reference=lambda x, y: (x * y.log1p(), y.log1p(), x / (1 + y)),
        switches=(0,),
        inside=lambda x, y: y > -1,
        edges=_weighted_edges(-1, _lowest_log1p),
        naive=torch.special.xlog1py,
        idiom=lambda x, y: x * torch.where(y > -1, y, 0).log1p(),
        epsilon=lambda x, y: x * (y + 1e-8).log1p(),
    ),
]
