"""The bases of the matrix operators, and two that make a derivative raise rather than be wrong."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._engine import Call, CustomDerivatives, Operator, S, WithStatistics, run
from .._engine.arithmetic import differentiated_as, is_finite
from .._engine.trees import as_tuple
from .exponents import peak_of
from .matrices import MATRIX


class OnMatrices(CustomDerivatives):
    """Works on the last two axes. An infinite element gives NaN, so any inf is an overflow."""

    reduces = False
    broadcasts = False

    def infinite_where(self, call: Call, value: Tensor, *args: Any) -> Tensor:
        return value.new_zeros((), dtype=torch.bool)


class Factorising(WithStatistics[Tensor, S], OnMatrices):
    """Its statistics are factors from torch, whose own derivatives fail at the edges."""

    def gradient_of_finite(self, call: Call, grad: Any, x: Tensor) -> Tensor:
        """`gradient` for a finite x, built on operators that have the right derivatives."""
        raise NotImplementedError

    def with_own_derivative(self, value: Tensor, call: Call, x: Tensor, factors: S) -> Tensor:
        """For an exported model, if the derivative is its own transpose and so is `gradient`."""
        return differentiated_as(value, lambda: self.gradient(call, 0, x - x.detach(), x, factors))

    def max_incoming(self, call: Call, wrt: int, size: Tensor, x: Tensor) -> Tensor:
        return peak_of(size if size.ndim == x.ndim else size.unsqueeze(-2))

    def differentiable_gradient(self, call: Call, wrt: int, grad: Any, x: Tensor) -> Tensor:
        sizes = [self.max_incoming(call, wrt, part, x) for part in as_tuple(grad)]
        gives_nan = ~is_finite(peak_of(x)) & (functools.reduce(torch.maximum, sizes) != 0)
        gradient = self.gradient_of_finite(call, grad, x.nan_to_num(0.0, 0.0, 0.0))
        return gradient * torch.where(gives_nan, math.nan, x.new_ones(()))


def run_on_matrices(op: Operator, *matrices: Tensor | None) -> Any:
    # Of several results, some lack an axis.
    return run(op, *matrices, dims=MATRIX if op.results == 1 else ())


class NoDerivative(OnMatrices):
    """A 1 for each matrix. Autograd gets here only if it is asked for a derivative by x."""

    message: str

    def value(self, call: Call, x: Tensor) -> Tensor:
        return x.new_ones((*x.shape[:-2], 1, 1))

    def gradient(self, call: Call, wrt: int, grad: Any, x: Tensor) -> Tensor:
        raise NotImplementedError(self.message)

    differentiable_gradient = tangent = gradient


class OneDerivative(OnMatrices):
    """The identity, whose derivative is no constant to autograd but a `NoDerivative`."""

    function: str

    def value(self, call: Call, x: Tensor) -> Tensor:
        return torch.clone(x)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad

    def differentiable_gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad * without_derivative(
            f"{self.function} has first and second derivatives, but no third. Detach its input "
            "before the derivative that you don't need.",
            x,
        )

    tangent = differentiable_gradient


def without_derivative(message: str, x: Tensor) -> Tensor:
    return run_on_matrices(NoDerivative(message=message), x)


def differentiable_once(function: str, x: Tensor) -> Tensor:
    return run_on_matrices(OneDerivative(function=function), x)
