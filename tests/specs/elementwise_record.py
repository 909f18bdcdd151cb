"""The record of an elementwise operator, and how it is held to its oracles."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp
import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ..floats import is_half, largest, neighbours, random_floats, saturated, special_values, ulp
from ..floats import ulp_error as error_in_ulp
from .record import Miss, Spec, moved

# An exponential is split where it leaves the normal range of float32 and of float64.
EXP_SPLITS = tuple(math.log(largest(dtype)) - 2 for dtype in (torch.float32, torch.float64))


def both_signs(*points):
    return tuple(sign * x for x in points for sign in (1, -1))


def exact_exp(x):
    # Past this exponent every float type is out of range, and mpmath is slow.
    return mp.exp(max(-5000, min(5000, x)))


def guarded(function, inside, harmless, fill=0):
    """The double `where` that people write by hand, for a function of one argument."""

    def idiom(x):
        keep = inside(x)
        return torch.where(keep, function(torch.where(keep, x, harmless)), fill)

    return idiom


@dataclass(kw_only=True, eq=False)
class ElementwiseSpec(Spec):
    """`exact` and `slopes` take one mpmath number per input."""

    #: The partial derivatives, as a tuple.
    slopes: Callable
    #: The value and the slopes on float64 tensors, well within a float32 ULP, for large sweeps.
    reference: Callable | None = None
    #: Where the first input's formula changes in some dtype, or is singular, or has a root.
    switches: tuple = ()
    #: (input) -> the second inputs with which the result cancels, on a float64 tensor.
    partner: Callable | None = None
    #: The naive line with the customary epsilon.
    epsilon: Callable | None = None
    value_ulp: float = 4
    gradient_ulp: float = 8

    shape = (37,)
    elementwise = True

    def extreme(self, dtype, device):
        grid = torch.meshgrid(*[special_values(dtype)] * len(self.ranges), indexing="ij")
        generator = torch.Generator().manual_seed(0)
        inputs = [torch.cat([x.flatten(), random_floats((2000,), dtype, generator)]) for x in grid]
        yield moved(inputs, dtype, device), ()

    def is_inside(self, inputs):
        values = [x.cpu().double().numpy() for x in inputs]
        with np.errstate(all="ignore"):
            return torch.tensor(np.broadcast_to(self.inside(*values), values[0].shape))

    def hard_points(self, dtype):
        """Inputs inside the domain: special, random by bit pattern, of moderate size, ordinary."""
        generator = torch.Generator().manual_seed(1)
        ((extreme, _),) = self.extreme(dtype, "cpu")
        keep = torch.randperm(len(extreme[0]) - 1850, generator=generator)[:300]
        inputs = []
        for hard, easy in zip(extreme, self.ordinary(dtype)[0], strict=True):
            spread = torch.empty(100).uniform_(-6, 7, generator=generator).exp()
            spread *= torch.randn(100, generator=generator).sign()
            inputs.append(torch.cat([hard[keep], spread.to(dtype), easy]))
        inside = self.is_inside(inputs)
        return [x[inside] for x in inputs]

    def misses(self, dtype, device):
        inputs = self.hard_points(dtype)
        grad = random_floats(inputs[0].shape, dtype, torch.Generator().manual_seed(2))
        # A larger float16 gradient may overflow on purpose, and a subnormal one has few digits.
        grad = grad.clamp(-1, 1) if dtype == torch.float16 else grad
        grad[::2] = 1
        grad[grad.abs() < torch.finfo(dtype).tiny] = 1
        value, gradients = self.evaluate(moved(inputs, dtype, device), grad=grad)

        bounds = [self.value_ulp, *[self.gradient_ulp] * len(inputs)]
        names = ["value", *(f"gradient {i}" for i in range(len(inputs)))]
        found = []
        for i, g in enumerate(grad.tolist()):
            point = [x[i] for x in inputs]
            results = zip((value, *gradients), self._exact_at(point, g), strict=True)
            for k, (got, exact) in enumerate(results):
                error = error_in_ulp(got[i].item(), exact, dtype)
                if error > (1 if is_half(dtype) else bounds[k]) and error > self._play(point, g, k):
                    at = [x.item() for x in point], g
                    found.append(Miss(names[k], at, got[i].item(), float(exact), error))
        return found

    def _exact_at(self, point, grad):
        key = mp.mp.dps, *(x.item() for x in point)
        if key not in self._known:
            at = [mp.mpf(x) for x in key[1:]]
            self._known[key] = self.exact(*at), *self.slopes(*at)
        value, *slopes = self._known[key]
        return [value, *(grad * slope for slope in slopes)]

    def _play(self, point, grad, k):
        """How many ULP result k moves when each input moves by one."""
        dtype = point[0].dtype
        centre = saturated(self._exact_at(point, grad)[k], dtype)
        total = 0
        for i, x in enumerate(point):
            near = [
                [*point[:i], step, *point[i + 1 :]] for step in neighbours(x) if step.isfinite()
            ]
            near = [self._exact_at(p, grad)[k] for p in near if self.is_inside(p)]
            total += max((abs(saturated(exact, dtype) - centre) for exact in near), default=0)
        return float(total / ulp(centre, dtype))

    def check_against_scipy(self, data, device):
        floats = st.floats(allow_nan=False, allow_infinity=False)
        drawn = [
            data.draw(arrays(np.float64, 8, elements=floats | st.floats(*interval)))
            for interval in self.ranges
        ]
        inputs = [torch.tensor(x) for x in drawn]
        got = self.call(*moved(inputs, torch.float64, device)).cpu()
        assert got.isfinite().all()
        with np.errstate(all="ignore"):
            want = np.clip(self.scipy(*drawn), -largest(got.dtype), largest(got.dtype))
        for i in self.is_inside(inputs).nonzero().flatten().tolist():
            if math.isclose(got[i], want[i], rel_tol=4 * 2.0**-52):
                continue
            # SciPy is itself inexact in places, so mpmath settles a dispute.
            point = [x[i] for x in inputs]
            error = error_in_ulp(got[i].item(), self._exact_at(point, 1)[0], got.dtype)
            assert error <= self.value_ulp or error <= self._play(point, 1, 0), (point, want[i])
