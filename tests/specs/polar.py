"""A complex input is `safe_hypot` or `safe_atan2` of its parts; tests/elementwise covers it."""

from math import inf, nan, pi

import mpmath as mp
import numpy as np
import torch

import safeops as so

from .elementwise_record import ElementwiseSpec, guarded
from .record import Edge


def _off_origin(function):
    def idiom(a, b):
        keep = (a != 0) | (b != 0)
        return torch.where(keep, function(a, torch.where(keep, b, 1)), 0)

    return idiom


def _hypot_reference(a, b):
    length = torch.hypot(a, b)
    return length, a / length, b / length


def _atan2_slopes(y, x):
    return x / (x**2 + y**2), -y / (x**2 + y**2)


SPECS = [
    ElementwiseSpec(
        name="safe_hypot",
        call=so.safe_hypot,
        ranges=((-4, 4), (0.1, 4)),
        scipy=np.hypot,
        exact=mp.hypot,
        slopes=lambda a, b: (a / mp.hypot(a, b), b / mp.hypot(a, b)),
        reference=_hypot_reference,
        switches=(0, 2.0**-400, 2.0**-50, 2.0**50, 2.0**400),
        inside=lambda a, b: (a != 0) | (b != 0),
        edges=lambda dtype: [
            Edge((0, 0), 0, (0, 0)),
            Edge((-inf, 2), inf, (-1, 0)),
            Edge((inf, nan), nan, (nan, nan)),
        ],
        naive=torch.hypot,
        idiom=_off_origin(torch.hypot),
        epsilon=lambda a, b: (a * a + b * b + 1e-8).sqrt(),
    ),
    ElementwiseSpec(
        name="safe_atan2",
        call=so.safe_atan2,
        ranges=((0.1, 4), (-4, 4)),
        scipy=np.arctan2,
        exact=mp.atan2,
        slopes=_atan2_slopes,
        reference=lambda y, x: (torch.atan2(y, x), *_atan2_slopes(y, x)),
        switches=(2.0**-400, 2.0**400),
        # mpmath has no -0 to tell the two sides of the cut apart.
        inside=lambda y, x: (y != 0) | (x > 0),
        edges=lambda dtype: [
            *(Edge((y, x), 0, (0, 0)) for y in (0.0, -0.0) for x in (0.0, -0.0)),
            Edge((inf, 1), pi / 2, (0, 0)),
            Edge((-1, -inf), -pi, (0, 0)),
            Edge((inf, inf), pi / 4, (0, 0)),
        ],
        naive=torch.atan2,
        idiom=_off_origin(torch.atan2),
        epsilon=lambda y, x: torch.atan2(y, x + 1e-8),
    ),
    ElementwiseSpec(
        name="safe_abs",
        call=so.safe_abs,
        ranges=((-4, 4),),
        scipy=np.abs,
        exact=abs,
        slopes=lambda x: (mp.sign(x),),
        reference=lambda x: (x.abs(), x.sign()),
        inside=lambda x: x != 0,
        edges=lambda dtype: [Edge((0,), 0, (0,)), Edge((-inf,), inf, (-1,))],
        naive=torch.abs,
        idiom=guarded(torch.abs, lambda x: x != 0, 1),
        epsilon=lambda x: (x * x + 1e-8).sqrt(),
    ),
    ElementwiseSpec(
        name="safe_angle",
        call=so.safe_angle,
        ranges=((-4, 4),),
        scipy=np.angle,
        exact=mp.arg,
        slopes=lambda x: (mp.mpf(0),),
        reference=lambda x: (x.angle(), torch.zeros_like(x)),
        inside=lambda x: x != 0,
        edges=lambda dtype: [*(Edge((x,), 0, (0,)) for x in (0.0, -0.0)), Edge((-inf,), pi, (0,))],
        naive=torch.angle,
        idiom=guarded(torch.angle, lambda x: x != 0, 1),
    ),
]
