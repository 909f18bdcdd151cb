"""Makes a third derivative raise, where a formula for the gradient is true to first order only."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._engine.call import Call
from .matrices import OnMatrices, run_on_matrices


class NoDerivative(OnMatrices):
    """A 1 for each matrix. Autograd gets here only if it is asked for a derivative by x."""

    function: str

    def value(self, call: Call, x: Tensor) -> Tensor:
        return x.new_ones((*x.shape[:-2], 1, 1))

    def gradient(self, call: Call, wrt: int, grad: Any, x: Tensor) -> Tensor:
        raise NotImplementedError(
            f"{self.function} has first and second derivatives, but no third. Detach its input "
            "before the derivative that you don't need."
        )

    smooth_gradient = tangent = gradient


class OneDerivative(OnMatrices):
    """The identity, whose derivative is no constant to autograd but a `NoDerivative`."""

    function: str

    def value(self, call: Call, x: Tensor) -> Tensor:
        return torch.clone(x)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad

    def smooth_gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        one: Tensor = run_on_matrices(NoDerivative(self.function), x)
        return grad * one

    tangent = smooth_gradient


def differentiable_once(function: str, x: Tensor) -> Tensor:
    result: Tensor = run_on_matrices(OneDerivative(function), x)
    return result
