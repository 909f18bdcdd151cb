"""The logistic function and its relatives."""

import math

import torch
from torch import Tensor

from .._engine import SMALLEST, Call, Elementwise, public, run
from .._numerics.edges import Bounded, gap_below_one
from .._numerics.elementary import log1p, magnitude
from .._numerics.logistic import decay, softplus, times_sigmoid


class StableSigmoid(Elementwise):
    can_overflow = False

    def value(self, call: Call, x: Tensor) -> Tensor:
        tail = (-magnitude(x)).exp()
        return torch.where(x < 0, tail, 1) / (1 + tail)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        tail = decay(x)
        total = 1 + tail.value()
        return tail.times(grad) / (total * total)


class StableLogsigmoid(Elementwise):
    can_overflow = False

    def value(self, call: Call, x: Tensor) -> Tensor:
        return -softplus(-x)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return times_sigmoid(grad, x, mirrored=True)


class SafeLogit(Bounded):
    def margin(self, x: Tensor) -> Tensor:
        return x * (1 - x)

    def value(self, call: Call, x: Tensor) -> Tensor:
        dtype = call.input_dtypes[0]
        x = x.clamp_max(1 - gap_below_one(dtype))
        smaller = torch.where(x < 0.5, x, 1 - x)
        # The reciprocal of a subnormal overflows.
        tiny = smaller < 2.0**-120
        size = log1p((1 - 2 * smaller) / torch.where(tiny, smaller * 2.0**64, smaller))
        size = torch.where(tiny, size + 64 * math.log(2), size)
        size = torch.where(x <= 0, -math.log(SMALLEST[dtype]), size)
        return torch.where(x < 0.5, -size, size)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad / self.margin(x)

    def outside_domain(self, call: Call, x: Tensor) -> Tensor:
        return self.margin(x) <= 0


@public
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


@public
def stable_logsigmoid(input: Tensor) -> Tensor:
    """``log(sigmoid(input))``, with value and gradient exact in both tails.

    Written out, it is -inf once the sigmoid underflows, and 0 once that rounds to 1.

    >>> x = torch.tensor([-200.0, 20.0])
    >>> torch.log(torch.sigmoid(x))
    tensor([-inf, 0.])
    >>> so.stable_logsigmoid(x)
    tensor([-2.0000e+02, -2.0612e-09])

    Args:
        input: The logits.

    Edges:
        None. At -inf the value is -inf with slope 1; at inf the value and the gradient are 0.
    """
    return run(StableLogsigmoid(), input)


@public
def safe_logit(input: Tensor) -> Tensor:
    """``log(input / (1 - input))``, the inverse of the sigmoid, finite at and past 0 and 1.

    ``torch.logit`` is infinite at 0 and 1, and with its ``eps`` it is flat for every smaller
    probability.

    >>> p = torch.tensor([0.0, 1e-12, 1.0])
    >>> torch.logit(p)
    tensor([    -inf, -27.6310,      inf])
    >>> so.safe_logit(p)
    tensor([-103.2789,  -27.6310,   16.6355])

    Args:
        input: Probabilities.

    Edges:
        At and past 0 and 1 the value is that at the nearest number inside, in the input's dtype,
        and the gradient is 0.
    """
    return run(SafeLogit(), input)
