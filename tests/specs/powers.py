from math import inf

import mpmath as mp
import numpy as np
import torch

import safeops as so

from .elementwise_record import ElementwiseSpec, exact_exp
from .record import Edge


def exact_power(x, p):
    size = exact_exp(p * mp.log(abs(x)))
    return -size if x < 0 and p % 2 else size


def _power_reference(x, p):
    value = x**p
    return value, (p * value / x).nan_to_num(0), (value * x.log()).nan_to_num(0).where(x > 0, 0)


def _signed_reference(x, p):
    value, by_base, by_exponent = _power_reference(x.abs(), p)
    return x.sign() * value, by_base, x.sign() * by_exponent


def _signed_idiom(x, p):
    return x.sign() * torch.where(x != 0, x.abs(), 1) ** p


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
        reference=_power_reference,
        switches=(1,),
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
    ElementwiseSpec(
        name="signed_pow",
        call=so.signed_pow,
        ranges=((-4, -0.1), (0.2, 2.5)),
        scipy=lambda x, p: np.sign(x) * np.power(abs(x), p),
        exact=lambda x, p: mp.sign(x) * exact_power(abs(x), p),
        slopes=lambda x, p: (
            p * exact_power(abs(x), p) / abs(x),
            mp.sign(x) * exact_power(abs(x), p) * mp.log(abs(x)),
        ),
        reference=_signed_reference,
        switches=(-1, 1),
        inside=lambda x, p: x != 0,
        edges=lambda dtype: [
            Edge((0, 1), 0, (1, 0)),
            *(Edge((0, p), 0, (0, 0)) for p in (0, 0.5, 2, 3, -1, -0.5, inf, -inf)),
            Edge((-inf, -1), 0, (0, 0)),
            Edge((-0.5, inf), 0, (0, 0)),
        ],
        naive=lambda x, p: x.sign() * x.abs() ** p,
        idiom=_signed_idiom,
        epsilon=lambda x, p: x.sign() * (x.abs() + 1e-8) ** p,
        counterpart=torch.pow,
    ),
]
