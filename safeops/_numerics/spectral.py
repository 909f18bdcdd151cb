"""One definition for every function of a symmetric matrix's eigenvalues, given its curve.

The derivatives are those of Daleckii and Krein: in the eigenvectors' basis, products with the
curve's divided differences. They never divide by a gap that may be 0, as those of `eigh` do.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._engine import compat
from .._engine.call import Call
from .._engine.dtypes import cast, widen
from .curves import Curve, Spectrum, first_differences, second_differences
from .exponents import normalised, restored
from .last_derivative import differentiable_once
from .matrices import Factorising, OnMatrices, plus_transpose, run_on_matrices, scaled_eigh

# Second differences in a block: what the cache holds, or what keeps an accelerator busy.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**16, 2**22


class SpectralFunction(Factorising):
    rtol: float

    def curve(self) -> Curve:
        raise NotImplementedError

    def statistics(self, call: Call, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(_spectrum(self.curve(), self.rtol, x))

    def value(self, call: Call, x: Tensor, *statistics: Tensor) -> Tensor:
        spectrum = Spectrum(*statistics)
        half = spectrum.vectors * cast(spectrum.heights, x.dtype) @ spectrum.vectors.mT
        return restored(plus_transpose(half), spectrum.height_exponent - 1)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, *stats: Tensor) -> Tensor:
        return _first_derivative(self.curve(), Spectrum(*stats), grad)

    def flat(self, call: Call, wrt: int, x: Tensor, *statistics: Tensor) -> Tensor:
        return Spectrum(*statistics).level.all(-1, keepdim=True)

    def differentiable_gradient(self, call: Call, grad: Tensor, x: Tensor) -> Tensor:
        return _run_first(self.curve(), self.rtol, grad, differentiable_once(self.name, x))

    def tangent(self, call: Call, wrt: int, tangent: Tensor, x: Tensor) -> Tensor:
        return self.smooth_gradient(call, wrt, tangent, x)


class SpectralSlope(OnMatrices):
    """The derivative in one direction. It is its own transpose, so it is the gradient too."""

    arguments = ("direction", "input")

    curve: Curve
    rtol: float

    def value(self, call: Call, direction: Tensor, x: Tensor) -> Tensor:
        spectrum = _spectrum(self.curve, self.rtol, x)
        slope = _first_derivative(self.curve, spectrum, direction)
        return torch.where(spectrum.level.all(-1, keepdim=True), 0, slope)

    def gradient(self, call: Call, wrt: int, grad: Tensor, direction: Tensor, x: Tensor) -> Tensor:
        if wrt == 0:
            return _run_first(self.curve, self.rtol, grad, x)
        return _run_second(self.curve, self.rtol, grad, direction, x)

    smooth_gradient = tangent = gradient


class SpectralBend(OnMatrices):
    """The second derivative in two directions, so that a graph through it keeps no block."""

    arguments = ("first", "second", "input")

    curve: Curve
    rtol: float

    def value(self, call: Call, first: Tensor, second: Tensor, x: Tensor) -> Tensor:
        return _second_derivative(self.curve, _spectrum(self.curve, self.rtol, x), first, second)

    def gradient(self, call: Call, wrt: int, grad: Tensor, *operands: Tensor) -> Tensor:
        if wrt == 2:
            # Whoever would use this meets the error of `differentiable_once`.
            return torch.zeros_like(grad)
        return _run_second(self.curve, self.rtol, grad, operands[1 - wrt], operands[2])

    smooth_gradient = tangent = gradient


def _run_first(curve: Curve, rtol: float, direction: Tensor, x: Tensor) -> Tensor:
    if not _loses_its_graph(direction):
        result: Tensor = run_on_matrices(SpectralSlope(curve, rtol), direction, x)
        return result
    spectrum = _spectrum(curve, rtol, x.detach())
    slope = _first_derivative(curve, spectrum, direction)
    if not compat.is_differentiated():
        return slope
    return slope + _second_derivative(curve, spectrum, direction, x - x.detach())


def _run_second(curve: Curve, rtol: float, first: Tensor, second: Tensor, x: Tensor) -> Tensor:
    if _loses_its_graph(first) or _loses_its_graph(second):
        return _second_derivative(curve, _spectrum(curve, rtol, x.detach()), first, second)
    result: Tensor = run_on_matrices(SpectralBend(curve, rtol), first, second, x)
    return result


def _loses_its_graph(x: Tensor) -> bool:
    """Whether x is a batch of `is_grads_batched`, for which autograd records no Function."""
    return type(x) is Tensor and not compat.is_plain_tensor(x)


def _spectrum(curve: Curve, rtol: float, x: Tensor) -> Spectrum:
    values, vectors, exponent = scaled_eigh(x, curve.least_scale)
    points, level = curve.place(values, exponent, rtol)
    return Spectrum(vectors, points, exponent, level, *curve.heights(points, exponent, level))


def _in_basis(vectors: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """The symmetric part in the eigenvectors' basis, over a power of two, and its exponent."""
    scaled, exponent = normalised(direction)
    return vectors.mT @ plus_transpose(scaled) @ vectors, exponent - 1


def _first_derivative(curve: Curve, spectrum: Spectrum, direction: Tensor) -> Tensor:
    vectors = spectrum.vectors
    turned, exponent = _in_basis(vectors, direction)
    slopes, slope_exponent = normalised(first_differences(curve, spectrum))
    exponent = exponent + slope_exponent + spectrum.height_exponent - spectrum.exponent
    return restored(plus_transpose(vectors @ (slopes * turned) @ vectors.mT), exponent - 1)


def _second_derivative(curve: Curve, spectrum: Spectrum, first: Tensor, second: Tensor) -> Tensor:
    dtype, vectors = first.dtype, widen(spectrum.vectors)
    spectrum = spectrum._replace(points=widen(spectrum.points))
    first, first_exponent = _in_basis(vectors, widen(first))
    second, second_exponent = _in_basis(vectors, widen(second))
    slopes, total = first_differences(curve, spectrum), torch.zeros_like(vectors)
    budget = _CPU_BLOCK if vectors.is_cpu else _ACCELERATOR_BLOCK
    step = max(1, budget // max(1, math.prod(vectors.shape)))
    for start in range(0, vectors.shape[-1], step):
        block = slice(start, start + step)
        left, right = (_rows(x, start, step) for x in (first, second))
        terms = left.unsqueeze(-1) * right.unsqueeze(-2)
        total = total + (terms * second_differences(curve, spectrum, slopes, block)).sum(-3)
    exponent = first_exponent + second_exponent + spectrum.height_exponent - 2 * spectrum.exponent
    return cast(restored(plus_transpose(vectors @ total @ vectors.mT), exponent), dtype)


def _rows(x: Tensor, start: int, count: int) -> Tensor:
    return x.narrow(-2, start, min(count, x.shape[-2] - start))
