from math import inf, log

import mpmath as mp
import torch
from scipy import special

import safeops as so

from ..floats import smallest
from .elementwise_record import ElementwiseSpec
from .record import Edge

# A step this much smaller than its start is taken by the slope at its middle.
_SHORT = mp.mpf("1e-20")


def exact_lgamma_rise(x, step):
    """`lgamma(x + step) - lgamma(x)`."""
    if step < x * _SHORT:
        return step * mp.digamma(x + step / 2)
    return mp.loggamma(x + step) - mp.loggamma(x)


def exact_digamma_rise(x, step):
    if step < x * _SHORT:
        return step * mp.psi(1, x + step / 2)
    return mp.digamma(x + step) - mp.digamma(x)


def _digamma_rise(x, step):
    short = step * torch.from_numpy(special.polygamma(1, (x + step / 2).numpy()))
    return torch.where(step < x * 1e-5, short, (x + step).digamma() - x.digamma())


def _reference(a, b):
    low, high = torch.minimum(a, b), torch.maximum(a, b)
    short, long = low * (high + low / 2).digamma(), (low + high).lgamma() - high.lgamma()
    value = low.lgamma() - torch.where(low < high * 1e-5, short, long)
    return value, -_digamma_rise(a, b), -_digamma_rise(b, a)


def _naive(a, b):
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


SPECS = [
    ElementwiseSpec(
        name="log_beta",
        call=so.log_beta,
        ranges=((0.2, 8), (0.2, 8)),
        scipy=special.betaln,
        exact=lambda a, b: mp.loggamma(min(a, b)) - exact_lgamma_rise(max(a, b), min(a, b)),
        slopes=lambda a, b: (-exact_digamma_rise(a, b), -exact_digamma_rise(b, a)),
        reference=_reference,
        switches=(1,),
        # The function is 0 at (1, 1), and next to this curve through it.
        partner=lambda a: 1 / a,
        inside=lambda a, b: (a > 0) & (b > 0),
        edges=lambda dtype: [
            *(
                Edge((a, 1), -log(smallest(dtype)), (0, -smallest(dtype) * special.zeta(2)))
                for a in (0, -1, -inf)
            ),
            Edge((0, 0), log(2) - log(smallest(dtype)), (0, 0)),
            Edge((inf, inf), -inf, (0, 0)),
        ],
        naive=_naive,
        idiom=lambda a, b: _naive(a.double(), b.double()).to(a.dtype),
    )
]
