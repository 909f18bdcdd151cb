"""How far a function of matrices lies from mpmath's, relative to the largest element."""

import functools
import math

import mpmath as mp
import numpy as np
import torch

from ..floats import is_half, largest, to_mp, ulp

# A second difference is left with 70 digits, of which 50 are true.
_DIGITS, _STEP = 170, 1e-50


def weights(shape, seed=0):
    """Numbers from -1 to 1 that every dtype holds."""
    return torch.randint(-64, 65, shape, generator=torch.Generator().manual_seed(seed)) / 64


class Truth:
    """The value at one item, and the derivatives of its sum with `weights`."""

    def __init__(self, exact, inputs):
        self._exact, self._at = exact, [to_mp(x) for x in inputs]
        with mp.workdps(_DIGITS):
            self.value = np.asarray(exact(*self._at), object)
            self._steps = [(abs(x).max() or mp.mpf(1)) * _STEP for x in self._at]
        self.grad = weights(self.value.shape, seed=1)
        self.directions = [weights(x.shape, seed=2 + k) for k, x in enumerate(inputs)]

    def _gradients(self, at):
        grad, found = to_mp(self.grad), []
        centre = self._exact(*at)
        for k, (x, step) in enumerate(zip(at, self._steps, strict=True)):
            found.append(np.empty(x.shape, object))
            for index in np.ndindex(x.shape):
                moved = x.copy()
                moved[index] += step
                change = self._exact(*at[:k], moved, *at[k + 1 :]) - centre
                found[k][index] = np.sum(change * grad) / step
        return found

    @functools.cached_property
    def gradients(self):
        with mp.workdps(_DIGITS):
            return self._gradients(self._at)

    @functools.cached_property
    def bends(self):
        """The change of the gradients along `directions`."""
        with mp.workdps(_DIGITS):
            step = min(self._steps)
            at = [x + to_mp(d) * step for x, d in zip(self._at, self.directions, strict=True)]
            return [
                (b - a) / step for a, b in zip(self.gradients, self._gradients(at), strict=True)
            ]


_truths = {}


def truth_at(exact, inputs):
    key = exact, *(tuple(x.flatten().tolist()) for x in inputs)
    if key not in _truths:
        _truths[key] = Truth(exact, inputs)
    return _truths[key]


def error(got, exact, condition=1, floor=0):
    """In ULP of the largest element, times the condition. A half type is computed in float32."""
    if not got.isfinite().all():
        return math.inf
    limit = largest(got.dtype)
    exact = np.asarray(exact, object).reshape(got.shape)
    size = max(np.max(abs(exact)), floor)
    unit = ulp(size, got.dtype) * (1 if is_half(got.dtype) else condition)
    saturated = np.clip(exact, -limit, limit)
    return float(np.max(abs(to_mp(got) - saturated)) / unit)


def second_derivatives(function, inputs, truth):
    """What `truth.bends` should be."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    value = function(*inputs)
    first = torch.autograd.grad(value, inputs, truth.grad.to(value), create_graph=True)
    return torch.autograd.grad(first, inputs, [d.to(value) for d in truth.directions])
