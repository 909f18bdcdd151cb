"""One definition for every function of a symmetric matrix's eigenvalues, given its curve.

The derivatives are those of Daleckii and Krein: in the eigenvectors' basis, products with the
curve's divided differences. They never divide by a gap that may be 0, as those of `eigh` do.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._engine import Call, cast, compat, private
from .curves import Curve, Spectrum, first_differences, second_differences
from .exponents import normalised, restored
from .factorisations import Tolerance, Truncating, eigh
from .matrices import plus_transpose
from .matrix_operators import OnMatrices, differentiable_once, run_on_matrices
from .refusals import require_symmetric

# Second differences in a block: what the cache holds, or what keeps an accelerator busy.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**16, 2**22


class SpectralFunction(Truncating[Spectrum]):
    #: Whether a matrix that is not symmetric is a wrong value.
    requires_symmetry = True

    def curve(self) -> Curve:
        raise NotImplementedError

    def statistics(self, call: Call, x: Tensor) -> Spectrum:
        if self.requires_symmetry:
            require_symmetric(self.name, x, self.precision)
        return _spectrum(call, self.curve(), self.tolerance, x.detach())

    def value(self, call: Call, x: Tensor, spectrum: Spectrum) -> Tensor:
        result = recomposed(spectrum.vectors, spectrum.outputs, spectrum.output_exponent)
        return self.with_own_derivative(result, call, x, spectrum)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, spectrum: Spectrum) -> Tensor:
        return _first_derivative(self.curve(), spectrum, grad)

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor, spectrum: Spectrum) -> Tensor:
        return spectrum.past_edge.all(-1, keepdim=True)

    def gradient_of_finite(self, call: Call, grad: Tensor, x: Tensor) -> Tensor:
        slope = SpectralSlope(curve=self.curve(), tolerance=self.tolerance)
        return slope.run_first(call, grad, differentiable_once(self.name, x))

    def tangent(self, call: Call, wrt: int, tangent: Tensor, x: Tensor) -> Tensor:
        return self.differentiable_gradient(call, wrt, tangent, x)


class SpectralDerivative(OnMatrices):
    """Each derivative is an operator of its own, so that a graph through it keeps no block."""

    curve: Curve
    tolerance: Tolerance

    def spectrum(self, call: Call, x: Tensor) -> Spectrum:
        return _spectrum(call, self.curve, self.tolerance, x)

    def run_first(self, call: Call, direction: Tensor, x: Tensor) -> Tensor:
        # Autograd records no Function for a batch of `is_grads_batched`.
        if not private.is_legacy_batch(direction):
            return run_on_matrices(SpectralSlope(**vars(self)), direction, x)
        spectrum = self.spectrum(call, x.detach())
        slope = _first_derivative(self.curve, spectrum, direction)
        if not compat.is_differentiated():
            return slope
        return slope + _second_derivative(self.curve, spectrum, direction, x - x.detach())

    def run_second(self, call: Call, first: Tensor, second: Tensor, x: Tensor) -> Tensor:
        if private.is_legacy_batch(first) or private.is_legacy_batch(second):
            return _second_derivative(self.curve, self.spectrum(call, x.detach()), first, second)
        return run_on_matrices(SpectralBend(**vars(self)), first, second, x)


class SpectralSlope(SpectralDerivative):
    """The derivative in one direction. It is its own transpose, so it is the gradient too."""

    arguments = ("direction", "input")

    def value(self, call: Call, direction: Tensor, x: Tensor) -> Tensor:
        spectrum = self.spectrum(call, x)
        slope = _first_derivative(self.curve, spectrum, direction)
        return torch.where(spectrum.past_edge.all(-1, keepdim=True), 0, slope)

    def gradient(self, call: Call, wrt: int, grad: Tensor, direction: Tensor, x: Tensor) -> Tensor:
        return self.run_second(call, grad, direction, x) if wrt else self.run_first(call, grad, x)

    differentiable_gradient = tangent = gradient


class SpectralBend(SpectralDerivative):
    """The second derivative in the directions u and v."""

    arguments = ("u", "v", "input")

    def value(self, call: Call, u: Tensor, v: Tensor, x: Tensor) -> Tensor:
        return _second_derivative(self.curve, self.spectrum(call, x), u, v)

    def gradient(self, call: Call, wrt: int, grad: Any, u: Tensor, v: Tensor, x: Tensor) -> Tensor:
        if wrt == 2:
            # Whoever would use this meets the error of `differentiable_once`.
            return torch.zeros_like(grad)
        return self.run_second(call, grad, u if wrt else v, x)

    differentiable_gradient = tangent = gradient


def _spectrum(call: Call, curve: Curve, tolerance: Tolerance, x: Tensor) -> Spectrum:
    factors = eigh(call, x, tolerance, curve.least_scale)
    (points, past_edge), exponent = curve.place(factors), factors.exponent
    outputs = curve.outputs(points, exponent, past_edge)
    return Spectrum(factors.left, points, exponent, past_edge, *outputs)


def recomposed(vectors: Tensor, outputs: Tensor, exponent: Tensor) -> Tensor:
    """`V diag(outputs * 2**exponent) Vᵀ`, exactly symmetric."""
    half = vectors * cast(outputs, vectors.dtype) @ vectors.mT
    return restored(plus_transpose(half), exponent - 1)


def derivative(vectors: Tensor, slopes: Tensor, exponent: Any, direction: Tensor) -> Tensor:
    """Of a matrix function in one direction, given divided differences `slopes * 2**exponent`."""
    turned, direction_exponent = _in_basis(vectors, direction)
    slopes, slope_exponent = normalised(slopes)
    half = vectors @ (cast(slopes, vectors.dtype) * turned) @ vectors.mT
    return restored(plus_transpose(half), exponent + direction_exponent + slope_exponent - 1)


def _in_basis(vectors: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """The symmetric part in the eigenvectors' basis, over a power of two, and its exponent."""
    scaled, exponent = normalised(direction)
    return vectors.mT @ plus_transpose(scaled) @ vectors, exponent - 1


def _first_derivative(curve: Curve, spectrum: Spectrum, direction: Tensor) -> Tensor:
    exponent = spectrum.output_exponent - spectrum.exponent
    return derivative(spectrum.vectors, first_differences(curve, spectrum), exponent, direction)


def _second_derivative(curve: Curve, spectrum: Spectrum, first: Tensor, second: Tensor) -> Tensor:
    dtype, vectors = first.dtype, spectrum.vectors.to(spectrum.points.dtype)
    first, first_exponent = _in_basis(vectors, first.to(spectrum.points.dtype))
    second, second_exponent = _in_basis(vectors, second.to(spectrum.points.dtype))
    slopes, total = first_differences(curve, spectrum), torch.zeros_like(vectors)
    budget = _CPU_BLOCK if vectors.is_cpu else _ACCELERATOR_BLOCK
    step = max(1, budget // max(1, math.prod(vectors.shape)))
    for start in range(0, vectors.shape[-1], step):
        block = slice(start, start + step)
        left, right = (x.narrow(-2, start, min(step, x.shape[-2] - start)) for x in (first, second))
        terms = left.unsqueeze(-1) * right.unsqueeze(-2)
        total = total + (terms * second_differences(curve, spectrum, slopes, block)).sum(-3)
    exponent = first_exponent + second_exponent + spectrum.output_exponent - 2 * spectrum.exponent
    return cast(restored(plus_transpose(vectors @ total @ vectors.mT), exponent), dtype)
