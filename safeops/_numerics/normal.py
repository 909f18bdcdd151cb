"""The normal distribution: its mass on an interval, and the exponent of its density."""

import math
from typing import Any

import torch
from torch import Tensor

from .._engine import Call, cast
from .._engine.arithmetic import clamp_finite, is_infinite
from .._engine.compat import detach
from .elementary import difference_error, polynomial
from .product import times_exp

LOG_ROOT_2_PI = math.log(2 * math.pi) / 2
_DENSITY_AT_0 = 1 / math.sqrt(2 * math.pi)

# The slope of (1 + t) * ndtr(-t) / density(t) from t = 0, by z = (t - 4) / (t + 4) and in powers of
# z, from `scripts/fit_coefficients.py`.
_MILLS = {
    torch.float32: [
        -0.07005222175337922,
        -0.17234744592898515,
        0.20743925634613467,
        -0.13574898000200453,
        0.05504167750055969,
        -0.010080133204485264,
        -0.00246101752684652,
        0.0017345368412321923,
        7.509597094880385e-06,
        -0.0002230589645564825,
        1.0399730058052765e-05,
        2.2411169331584198e-05,
    ],
    torch.float64: [
        -0.0700522227476969,
        -0.17234744777411043,
        0.20743932800885953,
        -0.13574884680750282,
        0.05504083712838949,
        -0.010081708048834074,
        -0.0024573955702064496,
        0.0017414446294198303,
        4.0412864845815946e-07,
        -0.00023710560349435788,
        1.689013519268967e-05,
        3.637543151058962e-05,
        -2.2170891576540673e-06,
        -6.384562482428196e-06,
        -1.6740369634200625e-07,
        1.177043692554797e-06,
        2.1092708359698049e-07,
        -1.995455675684834e-07,
        -8.353346969368215e-08,
        2.4356997766968233e-08,
        2.2838478359353393e-08,
        -1.732334716240663e-10,
        -4.24021156720614e-09,
        -7.065609178837538e-10,
        4.0441168399502747e-10,
        1.1579000966326946e-10,
    ],
}
# An interval is narrow while half its width, and that times its midpoint, are at most this.
# Any other holds over 0.4 of the mass below its upper end, so that a difference cancels little.
_NARROW = 0.75
_NARROW_DEGREE = {torch.float32: 6, torch.float64: 13}


def _scaled_tail(t: Tensor) -> Tensor:
    """`(1 + t) * ndtr(-t) * exp(t**2 / 2)`, which is exactly 1/2 at 0."""
    rise = t / (t + 4) * 2
    return 0.5 + rise * polynomial(rise - 1, [c * _DENSITY_AT_0 for c in _MILLS[t.dtype]])


def _mean_density(tilt: Tensor, half: Tensor) -> Tensor:
    """Over a narrow interval, relative to its midpoint's. `tilt` is midpoint times half width."""
    p, q = tilt * tilt, half * half
    count = _NARROW_DEGREE[p.dtype]
    # The mean of exp(-tilt * u - q * u**2 / 2) for u from -1 to 1, by powers of p and q.
    result: Any = 1 / (math.factorial(2 * count + 1))
    for i in reversed(range(count)):
        row = [
            (-0.5) ** j / (math.factorial(2 * i) * math.factorial(j) * (2 * (i + j) + 1))
            for j in range(count + 1 - i)
        ]
        result = result * p + polynomial(q, row)
    return result


def _tails_error(near: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The share that rounding the sums and the square takes from both tails' mass."""
    # Further out the tails are 0.
    near = detach(near).clamp_max(40)
    head = (near * 64).round() / 64
    square_error = (head * head - near * near) + (near - head) * (near + head)
    sum_error = difference_error(first, -second) / detach(first + second)
    return sum_error - difference_error(near, -near.new_ones(())) / (1 + near) - 0.5 * square_error


class Interval:
    """From b up to a, mirrored so that its midpoint is at most 0.

    It is narrow, or else lies across 0, or else in the lower tail. Each formula gets harmless
    inputs where it isn't chosen, so that it adds no NaN to a derivative.
    """

    def __init__(self, call: Call, a: Tensor, b: Tensor) -> None:
        self.mirrored = mirrored = a + b > 0
        high, low = torch.where(mirrored, -b, a), torch.where(mirrored, -a, b)
        self._width = width = clamp_finite(high - low)
        self._high, self._low = high, low = clamp_finite(high), clamp_finite(low)
        self._middle = middle = high * 0.5 + low * 0.5
        # density(low) / density(high) is exp of this, which would magnify its factors' rounding.
        error = (difference_error(high, low) * middle).clamp(-1, 1)
        error = error + (difference_error(high * 0.5, low * -0.5) * width).clamp(-1, 1)
        self._drop = width * middle + error

        self._narrow = narrow = (width <= 2 * _NARROW) & (self._drop >= -2 * _NARROW)
        self._across = across = ~narrow & (high > 0)
        self._half = half = torch.where(narrow, width, 0) * 0.5
        self._tilt = torch.where(narrow, self._drop, 0) * 0.5
        self._mean_density = _mean_density(self._tilt, half)

        near, far = torch.where(high > 0, high, -high), -low
        far = torch.where(narrow, 1, far)
        self._span = 1 + near
        beyond_near = _scaled_tail(near)
        beyond_far = _scaled_tail(far) * (self._span / (1 + far)) * self._drop.exp()
        #: The mass of an interval in the tail is this times exp(-high**2 / 2) / span.
        self._body = torch.where(narrow | across, 1, beyond_near - beyond_far)
        # The logarithm of 1 - tails magnifies each rounding here.
        both = (call.widen(beyond_near) + call.widen(beyond_far)) / (1 + call.widen(near))
        tails = both * torch.where(across, (-0.5 * call.widen(near).square()).exp(), 0)
        self._rest = rest = 1 - cast(tails, near.dtype)
        lost = (1 - call.widen(rest)) - tails
        if not call.can_widen:
            lost = lost - tails * _tails_error(near, beyond_near, beyond_far)
        self._lost = cast(lost, near.dtype)

    def log_mass(self) -> Tensor:
        narrow, across, rest = self._narrow, self._across, self._rest
        size = torch.where(narrow, self._width, self._span)
        shape = torch.where(narrow, self._mean_density, torch.where(across, rest, self._body))
        centre, log_size = torch.where(narrow, self._middle, self._high), size.log()
        scale = torch.where(narrow, log_size - LOG_ROOT_2_PI, -log_size) - 0.5 * centre * centre
        # Next to 1, `rest` has lost digits of the tails, which one term of the series puts back.
        return shape.log() + torch.where(across, self._lost / rest, scale)

    def density_over_mass(self, at_high: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        """At one end, as an exponent, a factor and two divisors."""
        narrow, across = self._narrow, self._across
        end = torch.where(across, torch.where(at_high, self._high, self._low), 0)
        from_middle = torch.where(at_high, -self._tilt, self._tilt) - 0.5 * self._half.square()
        wide = torch.where(across, -0.5 * end * end, torch.where(at_high, 0, self._drop))
        factor = torch.where(narrow, 1, torch.where(across, 1, self._span) * _DENSITY_AT_0)
        shape = torch.where(across, self._rest, self._body)
        divisors = (
            torch.where(narrow, self._width, 1),
            torch.where(narrow, self._mean_density, shape),
        )
        return torch.where(narrow, from_middle, wide), factor, divisors


class Residual:
    """Of `(x - y)**2 / (2 * exp(log_var))`, where each part alone may leave the range."""

    def __init__(self, call: Call, x: Tensor, y: Tensor, log_var: Tensor) -> None:
        self._call, self._log_var = call, log_var
        self._unit: Tensor | None = None
        if call.can_widen:
            self._gap = call.widen(x) - call.widen(y)
        else:
            overflows = is_infinite(x - y)
            self._gap = torch.where(overflows, x * 0.5 - y * 0.5, x - y)
            self._unit = torch.where(overflows, 2, torch.ones_like(self._gap))

    def half_square(self, factor: Tensor) -> Tensor:
        """`factor` times that, in the widest float."""
        gap, log_var = self._gap, self._log_var
        if self._unit is None:
            return times_exp(self._call, -log_var, factor, gap, gap) * 0.5
        return times_exp(self._call, -log_var, factor, gap, gap, self._unit.square() * 0.5)

    def slope(self, factor: Tensor) -> Tensor:
        """`factor` times its derivative by x."""
        units = () if self._unit is None else (self._unit,)
        return times_exp(self._call, -self._log_var, factor, self._gap, *units)
