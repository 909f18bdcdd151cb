"""The sigmoid and softplus, in forms that keep their tails."""

import torch
from torch import Tensor

from .elementary import SplitExp, log1p_of_fraction, magnitude, split_exp


def decay(x: Tensor, error: Tensor | None = None) -> SplitExp:
    """`exp(-|x + error|)`, where `error` is what rounding took from x."""
    return split_exp(-magnitude(x), None if error is None else torch.where(x < 0, error, -error))


def times_sigmoid(
    factor: Tensor, x: Tensor, error: Tensor | None = None, *, mirrored: bool = False
) -> Tensor:
    """`factor * sigmoid(x + error)`, or of minus that, where the sigmoid alone may underflow."""
    tail = decay(x, error)
    below, above = (factor, tail.times(factor)) if mirrored else (tail.times(factor), factor)
    return torch.where(x < 0, below, above) / (1 + tail.value())


def softplus(x: Tensor) -> Tensor:
    return x.clamp_min(0) + log1p_of_fraction((-magnitude(x)).exp())
