"""The record of a reduction, vector operator or loss, and how it is held to its oracles."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp
import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ..floats import is_half, random_floats, special_values, to_mp, ulp_error
from .record import Miss, Spec, moved

BOUND = 16


def random_mask(shape, generator):
    """Keeps about four in five elements, and the first two of each row."""
    mask = torch.rand(shape, generator=generator) < 0.8
    mask[..., :2] = True
    return (mask,)


def random_weights(shape, generator):
    (mask,) = random_mask(shape, generator)
    return (mask * (0.25 + torch.rand(shape, generator=generator, dtype=torch.float64)),)


@dataclass(kw_only=True, eq=False)
class RowSpec(Spec):
    """Inputs are matrices of one shape. `exact` takes NumPy arrays, with mpmath numbers as floats.

    Gradients are finite differences of `exact` at high precision.
    """

    #: Like `exact`: the sum of the terms' magnitudes. By default, the result's own.
    magnitude: Callable | None = None
    #: Whether a gradient is a difference, and so only as accurate as its row's largest.
    cancels: bool = False
    #: (wrt, grad, *operands), like `exact`: the sum of the magnitudes of a gradient's terms, for
    #: one whose terms can cancel to nothing.
    gradient_magnitude: Callable | None = None
    #: dtype -> the largest error, in ULP, that is no miss.
    tolerance: Callable = lambda dtype: 1 if is_half(dtype) else BOUND

    shape = (3, 5)

    def extreme(self, dtype, device):
        generator = torch.Generator().manual_seed(0)
        values, shape = special_values(dtype), (40, 5)

        def pick(*size):
            return values[torch.randint(len(values), size, generator=generator)]

        draws = (
            lambda: pick(*shape),
            lambda: pick(shape[0], 1).expand(shape).contiguous(),
            lambda: random_floats(shape, dtype, generator),
        )
        for draw in draws:
            inputs = [draw() for _ in self.ranges]
            yield moved(inputs, dtype, device), moved(self.extras(shape, generator), dtype, device)

    def scales(self, dtype):
        """Factors for the ordinary inputs, at which squares underflow and overflow."""
        info = torch.finfo(dtype)
        return 1, 8, info.tiny**0.75, info.max**0.75

    def misses(self, dtype, device):
        found, scales = [], self.scales(dtype)
        cases = [(scale, 1) for scale in scales]
        if any(x.is_floating_point() for x in self.ordinary()[1]):
            # Weights that are tiny beside huge inputs, and the other way round.
            light, heavy = torch.finfo(dtype).tiny ** 0.75, torch.finfo(dtype).max ** 0.75
            cases += [(max(scales), light), (min(scales), heavy), (max(scales), heavy)]
        for seed, (scale, weight) in enumerate(cases):
            inputs, extras = self.ordinary(dtype, device, seed=seed)
            inputs = [x * scale for x in inputs]
            extras = [x * weight if x.is_floating_point() else x for x in extras]
            if np.all(self.inside(*map(_to_numpy, (*inputs, *extras)))):
                with mp.workdps(120 + int(2 * abs(mp.log10(scale)))):
                    found += self.value_misses(self.call(*inputs, *extras), inputs, extras)
                    found += self._gradient_misses(inputs, extras)
        return found

    def value_misses(self, value, inputs, extras):
        at = [_to_exact(x) for x in (*inputs, *extras)]
        exact = self.exact(*at)
        scale = (self.magnitude or self.exact)(*at)
        return _compare("value", inputs, value, exact, scale, self.tolerance(value.dtype))

    def _gradient_misses(self, inputs, extras):
        at = [_to_exact(x) for x in (*inputs, *extras)]
        centre = np.asarray(self.exact(*at), object)
        generator = torch.Generator().manual_seed(0)
        grad = (torch.rand(centre.shape, generator=generator) * 2 - 1).to(inputs[0].dtype)
        found, info = [], torch.finfo(grad.dtype)
        # A larger float16 gradient may overflow on purpose.
        sizes = (1,) if grad.dtype is torch.float16 else (1, *_powers_of_2_near(info))
        results = {size: self.evaluate(inputs, extras, grad * size)[1] for size in sizes}
        for wrt in range(len(inputs)):
            key = wrt, grad.dtype, *(tuple(x.flatten().tolist()) for x in (*inputs, *extras))
            if key not in self._known:
                self._known[key] = self._exact_gradient(wrt, grad, at, centre)
            exact, scale = self._known[key]
            for size, gradients in results.items():
                what, got = f"gradient {wrt} of {size:.0e}", gradients[wrt]
                tolerance = self.tolerance(got.dtype)
                found += _compare(what, inputs, got, exact * size, scale * size, tolerance)
        return found

    def _exact_gradient(self, wrt, grad, at, centre):
        """And the size that its error is measured by."""
        exact, scale = np.empty((2, *at[wrt].shape), object)
        for index in np.ndindex(exact.shape):
            step = min(abs(at[wrt][index]) or 1, 1) * mp.mpf("1e-60")
            stepped = at[wrt].copy()
            stepped[index] += step
            slopes = (self.exact(*at[:wrt], stepped, *at[wrt + 1 :]) - centre) / step
            terms = np.ravel(slopes * to_mp(grad))
            exact[index], scale[index] = mp.fsum(terms), mp.fsum(terms, absolute=True)
        scale = scale.max(-1, keepdims=True) if self.cancels else scale
        if self.gradient_magnitude:
            scale = np.maximum(scale, self.gradient_magnitude(wrt, to_mp(grad), *at))
        return exact, scale

    def check_against_scipy(self, data, device):
        floats = st.floats(allow_nan=False, allow_infinity=False)
        shape = data.draw(st.tuples(st.integers(2, 3), st.integers(2, 6)))
        drawn = []
        for interval in self.ranges:
            elements = data.draw(st.sampled_from([st.floats(*interval), floats]))
            drawn.append(torch.tensor(data.draw(arrays(np.float64, shape, elements=elements))))
        inputs = moved(drawn, torch.float64, device)
        extras = self.ordinary(torch.float64, device, shape, data.draw(st.integers(0, 9)))[1]
        got = self.call(*inputs, *extras).cpu()
        assert got.isfinite().all()
        at = [_to_numpy(x) for x in (*inputs, *extras)]
        with np.errstate(all="ignore"):
            if not np.all(self.inside(*at)):
                return
            agree = np.allclose(got.numpy(), self.scipy(*at), rtol=BOUND * 2.0**-52, atol=0)
        if not agree:
            # SciPy overflows and cancels in places, so mpmath settles a dispute.
            with mp.workdps(700):
                assert self.value_misses(got, inputs, extras) == []


def _powers_of_2_near(info):
    """Sizes of an incoming gradient at both ends of the range, which scale it exactly."""
    return info.tiny * 2.0**12, 2.0 ** (math.frexp(info.max)[1] - 4)


def _to_numpy(x):
    return (x.double() if x.is_floating_point() else x).cpu().numpy()


def _to_exact(x):
    return to_mp(x) if x.is_floating_point() else x.cpu().numpy()


def _compare(what, inputs, got, exact, scale, tolerance):
    exact, scale = (np.broadcast_to(np.asarray(x, object), got.shape) for x in (exact, scale))
    found = []
    for index in np.ndindex(got.shape):
        error = ulp_error(got[index].item(), exact[index], got.dtype, scale[index])
        if error > tolerance:
            at = index, [x.tolist() for x in inputs]
            found.append(Miss(what, at, got[index].item(), float(exact[index]), error))
    return found
