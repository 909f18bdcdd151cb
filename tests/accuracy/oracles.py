"""The true value and slopes of an elementwise operator, and a result's distance from them."""

import functools
from typing import NamedTuple

import mpmath as mp
import torch

from ..floats import largest, neighbours, saturated, ulp

_EXPONENT_BITS = 0x7FF << 52


class Truth(NamedTuple):
    """A saturated true result as float64, the ULP there, and what float64 rounded off in ULP."""

    nearest: torch.Tensor
    ulp: torch.Tensor
    rest: torch.Tensor | None = None

    def error(self, got):
        """In ULP, with its sign."""
        error = got.to(torch.float64, copy=True).sub_(self.nearest).div_(self.ulp)
        return error if self.rest is None else error.sub_(self.rest)


class Oracle:
    """Called on inputs inside the domain, it gives a Truth for the value and for each slope."""

    def __init__(self, spec):
        self.spec = spec

    def play(self, inputs, k):
        """How many ULP result k moves when each input moves by one."""
        centre = self(inputs)[k]
        total = torch.zeros_like(centre.nearest)
        for i, x in enumerate(inputs):
            moves = []
            for step in neighbours(x):
                near = [*inputs[:i], step, *inputs[i + 1 :]]
                near[i] = step.where(step.isfinite() & self.spec.is_inside(near), x)
                moved = self(near)[k]
                move = centre.error(moved.nearest)
                moves.append(
                    move if moved.rest is None else move + moved.rest * moved.ulp / centre.ulp
                )
            total += torch.maximum(*(move.abs() for move in moves))
        return total


class Reference(Oracle):
    """The record's float64 formula, for the narrower dtypes."""

    def __call__(self, inputs):
        info = torch.finfo(inputs[0].dtype)
        truths = []
        for exact in self.spec.reference(*(x.double() for x in inputs)):
            nearest = exact.clamp(-largest(inputs[0].dtype), info.max)
            binade = (nearest.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
            truths.append(Truth(nearest, binade.clamp_min_(info.tiny).mul_(info.eps)))
        return truths


class Mpmath(Oracle):
    def __init__(self, spec):
        super().__init__(spec)
        self._at = functools.cache(self._at)

    def _at(self, point, dtype):
        point = [mp.mpf(x) for x in point]
        fields = []
        for exact in (self.spec.exact(*point), *self.spec.slopes(*point)):
            exact = mp.mpf(saturated(exact, dtype))
            nearest, unit = float(exact), ulp(exact, dtype)
            fields.append((nearest, unit, float((exact - nearest) / unit)))
        return fields

    def __call__(self, inputs):
        points = zip(*(x.tolist() for x in inputs), strict=True)
        fields = [self._at(point, inputs[0].dtype) for point in points]
        return [
            Truth(*columns)
            for columns in torch.tensor(fields, dtype=torch.float64).permute(1, 2, 0)
        ]


def needs_mpmath(spec, dtype):
    return dtype == torch.float64 or spec.reference is None


def oracle_for(spec, dtype):
    return Mpmath(spec) if needs_mpmath(spec, dtype) else Reference(spec)
