"""Multiplication."""

import torch
from torch import Tensor

from .._engine import Call, Elementwise, public, run
from .._engine.arithmetic import is_infinite


class SafeMul(Elementwise):
    arguments = ("input", "other")

    def value(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(self.pole(call, a, b), 0, a * b)

    def gradient(self, call: Call, wrt: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return grad * (b if wrt == 0 else a)

    def pole(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        return ((a == 0) & is_infinite(b)) | (is_infinite(a) & (b == 0))


@public
def safe_mul(input: Tensor | float, other: Tensor | float) -> Tensor:
    """``input * other``, where 0 times inf is 0.

    In ``p * log_p``, a probability of 0 meets a logarithm of -inf, and torch makes that NaN.

    >>> p = torch.tensor([1.0, 0.0])
    >>> p * p.log()
    tensor([0., nan])
    >>> so.safe_mul(p, p.log())
    tensor([0., 0.])

    Args:
        input: One factor.
        other: The other.

    Edges:
        For 0 times ±inf the value and both gradients are 0. NaN times anything is NaN.
    """
    return run(SafeMul(), input, other)
