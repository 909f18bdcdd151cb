"""Hyperbolic functions, their logarithms and their inverses."""

import math

import torch
from torch import Tensor

from .._engine import Call, Elementwise, public, run
from .._numerics.edges import Bounded, gap_below_one, margin_to_one
from .._numerics.elementary import branch, log1p, log_cosh, magnitude, split_exp, tanh

# From here on 1 is lost beside x**2 in any float type.
_HUGE = 1e9


class StableTanh(Elementwise):
    def value(self, call: Call, x: Tensor) -> Tensor:
        return tanh(x)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        tail = split_exp(-2 * magnitude(x))
        mean = (1 + tail.value()) * 0.5
        return tail.times_rest(grad * (tail.first / (mean * mean)))


class Logcosh(Elementwise):
    def value(self, call: Call, x: Tensor) -> Tensor:
        return log_cosh(x)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad * tanh(x)


class TanhLogDet(Elementwise):
    def value(self, call: Call, x: Tensor) -> Tensor:
        return -2 * log_cosh(x)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad * (-2 * tanh(x))


class SafeAtanh(Bounded):
    margin = staticmethod(margin_to_one)

    def value(self, call: Call, x: Tensor) -> Tensor:
        size = magnitude(x).clamp_max(1 - gap_below_one(call.input_dtypes[0]))
        # 2 * size / (1 - size), with the rounding of the quotient in its smaller part.
        result = 0.5 * log1p(2 * (size + size * size / (1 - size)))
        return torch.where(x < 0, -result, result)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad / self.margin(x)

    def outside_domain(self, call: Call, x: Tensor) -> Tensor:
        return x.abs() >= 1


class SafeAcosh(Bounded):
    def margin(self, x: Tensor) -> Tensor:
        return x - 1

    def value(self, call: Call, x: Tensor) -> Tensor:
        t = (x - 1).clamp_min(0)
        result = log1p(branch(x > _HUGE, lambda t: t, lambda t: t + (t * (t + 2)).sqrt(), t))
        return torch.where(x > _HUGE, result + math.log(2), result)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad / branch(x > _HUGE, lambda x: x, lambda x: ((x - 1) * (x + 1)).sqrt(), x)


@public
def stable_tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent, with its gradient exact in both tails.

    ``torch.tanh`` takes its gradient from the rounded result, so it is 0 from 9.1 up in float32,
    and from 3.5 up in bfloat16.

    >>> x = torch.tensor([10.0], requires_grad=True)
    >>> torch.autograd.grad(torch.tanh(x), x)
    (tensor([0.]),)
    >>> torch.autograd.grad(so.stable_tanh(x), x)
    (tensor([8.2446e-09]),)

    Args:
        input: Any real numbers.

    Edges:
        None. At ±inf the value is ±1, with gradient 0.
    """
    return run(StableTanh(), input)


@public
def logcosh(input: Tensor) -> Tensor:
    """``log(cosh(input))``, exact near 0 and far from it.

    Written out, it is 0 for a small input and overflows for a large one.

    >>> x = torch.tensor([1e-4, 100.0])
    >>> torch.log(torch.cosh(x))
    tensor([0., inf])
    >>> so.logcosh(x)
    tensor([5.0000e-09, 9.9307e+01])

    Args:
        input: Any real numbers.

    Edges:
        None. At ±inf the value is inf, with slope ±1.
    """
    return run(Logcosh(), input)


@public
def tanh_log_det(input: Tensor) -> Tensor:
    """``log(1 - tanh(input)**2)``: the log-determinant of a squashed Gaussian or a tanh flow.

    Written out, it is -inf once ``tanh`` rounds to ±1, and an epsilon makes it flat from there.

    >>> u = torch.tensor([1.0, 10.0])
    >>> torch.log(1 - torch.tanh(u) ** 2)
    tensor([-0.8676,    -inf])
    >>> so.tanh_log_det(u)
    tensor([ -0.8676, -18.6137])

    Args:
        input: The values before squashing.

    Edges:
        None. At ±inf the value is -inf, with slope ∓2.
    """
    return run(TanhLogDet(), input)


@public
def safe_atanh(input: Tensor) -> Tensor:
    """The inverse hyperbolic tangent, finite at and past ±1.

    ``torch.atanh`` is infinite for an action or a pixel that a ``tanh`` has rounded to ±1.

    >>> x = torch.tensor([0.5, 1.0, -1.5])
    >>> torch.atanh(x)
    tensor([0.5493,    inf,    nan])
    >>> so.safe_atanh(x)
    tensor([ 0.5493,  8.6643, -8.6643])

    Args:
        input: Numbers between -1 and 1.

    Edges:
        At and past ±1 the value is that at the nearest number inside, in the input's dtype, and
        the gradient is 0.
    """
    return run(SafeAtanh(), input)


@public
def safe_acosh(input: Tensor) -> Tensor:
    """The inverse hyperbolic cosine, with a finite gradient at 1 and no NaN below it.

    The hyperbolic distance of a point from itself is ``acosh(1)``, where torch has slope inf.

    >>> x = torch.tensor([2.0, 1.0, 0.9999999], requires_grad=True)
    >>> torch.autograd.grad(torch.acosh(x).sum(), x)
    (tensor([0.5774,    inf,    nan]),)
    >>> torch.autograd.grad(so.safe_acosh(x).sum(), x)
    (tensor([0.5774, 0.0000, 0.0000]),)

    Args:
        input: Numbers from 1 up.

    Edges:
        At and below 1 the value and the gradient are 0.
    """
    return run(SafeAcosh(), input)
