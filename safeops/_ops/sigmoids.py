"""The logistic function and its relatives."""

from __future__ import annotations

import torch
from torch import Tensor

from .._engine.arithmetic import magnitude
from .._engine.call import run
from .._engine.elementwise import Elementwise
from .._engine.quick import distrust_below


class StableSigmoid(Elementwise):
    def value(self, x: Tensor) -> Tensor:
        tail = (-x.abs()).exp()
        return torch.where(x < 0, tail, 1) / (1 + tail)

    def gradient(self, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        # The slope's square root, so that a large `grad` meets it before it underflows.
        half = (magnitude(x) * -0.5).exp()
        root = half / (1 + half * half)
        return grad * root * root

    def quick_value(self, x: Tensor) -> Tensor:
        result = x.sigmoid()
        return distrust_below(result, result)

    def quick_gradient(self, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        tail = x.abs().neg_().sigmoid_()
        return distrust_below(torch.addcmul(tail, tail, tail, value=-1).mul_(grad), tail)


def stable_sigmoid(input: Tensor) -> Tensor:
    """``1 / (1 + exp(-input))``, with value and gradient exact in both tails.

    Written out, the formula overflows and has a NaN gradient. ``torch.sigmoid`` takes its
    gradient from the rounded result, so it is 0 from 17 up in float32.

    >>> x = torch.tensor([20.0], requires_grad=True)
    >>> torch.autograd.grad(torch.sigmoid(x), x)
    (tensor([0.]),)
    >>> torch.autograd.grad(so.stable_sigmoid(x), x)
    (tensor([2.0612e-09]),)

    Args:
        input: The logits.

    Edges:
        None. At -inf and inf the value is 0 and 1, with gradient 0.
    """
    return run(StableSigmoid(), input)
