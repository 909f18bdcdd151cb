"""Trigonometric functions and their inverses."""

import math

import torch
from torch import Tensor

from .._engine import Call, Elementwise, public, run
from .._engine.arithmetic import clamp_finite, detach_where, differentiated_as, is_infinite
from .._engine.compat import detach
from .._numerics.edges import Bounded, margin_to_one
from .._numerics.elementary import Series, branch, keep_subnormals

# sinc, and its slope over x, as functions of x**2, for |x| <= 1/2.
_sinc = Series(lambda k: (-(math.pi**2)) ** k / math.factorial(2 * k + 1), 7, 12)
sinc_slope = Series(
    lambda k: (-(math.pi**2)) ** (k + 1) * (2 * k + 2) / math.factorial(2 * k + 3), 6, 11
)


class SafeAsin(Bounded):
    autocast_like = "asin"
    margin = staticmethod(margin_to_one)

    def value(self, call: Call, x: Tensor) -> Tensor:
        return keep_subnormals(x, x.clamp(-1, 1).asin())

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad / self.margin(x).sqrt()


class SafeAcos(SafeAsin):
    autocast_like = "acos"

    def value(self, call: Call, x: Tensor) -> Tensor:
        return x.clamp(-1, 1).acos()

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return -super().gradient(call, wrt, grad, x)


def _within_half_turn(x: Tensor) -> tuple[Tensor, Tensor]:
    """An angle within ±pi/2 and a sign, which give the sine and cosine of pi * x however large."""
    turns = detach(x).round()
    half = turns / 2
    return (x - turns) * math.pi, 1 - 4 * (half - half.floor())


class StableSinc(Elementwise):
    def value(self, call: Call, x: Tensor) -> Tensor:
        bounded = detach_where(clamp_finite(x), x.abs() < 0.5)
        angle, sign = _within_half_turn(bounded)
        value = torch.where(x.abs() < 1e-10, 1, sign * angle.sin() / (bounded * math.pi))
        # Near 0 the terms of the quotient's derivative cancel.
        return differentiated_as(
            value, lambda: branch(x.abs() < 0.5, lambda x: _sinc(x * x), lambda _: value, x)
        )

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        def near_zero(x: Tensor, grad: Tensor) -> Tensor:
            return grad * x * sinc_slope(x * x)

        def away(x: Tensor, grad: Tensor) -> Tensor:
            angle, sign = _within_half_turn(x)
            return grad * (sign * (angle.cos() - angle.sin() / math.pi / x) / x)

        return branch(x.abs() < 0.5, near_zero, away, x, grad)

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor) -> Tensor:
        return is_infinite(x)


@public
def safe_acos(input: Tensor) -> Tensor:
    """The arc cosine, with a finite gradient at ±1 and no NaN past them.

    The cosine of two parallel vectors is 1, where ``torch.acos`` has slope -inf, or is rounded to
    just above 1, where it is NaN.

    >>> c = torch.tensor([0.0, 1.0, 1.0000001], requires_grad=True)
    >>> torch.autograd.grad(torch.acos(c).sum(), c)
    (tensor([-1., -inf, nan]),)
    >>> torch.autograd.grad(so.safe_acos(c).sum(), c)
    (tensor([-1.,  0.,  0.]),)

    Args:
        input: The cosines.

    Edges:
        At and above 1 the value is 0, and at and below -1 it is pi. The gradient there is 0.
    """
    return run(SafeAcos(), input)


@public
def safe_asin(input: Tensor) -> Tensor:
    """The arc sine, with a finite gradient at ±1 and no NaN past them.

    ``torch.asin`` has slope inf at ±1, and is NaN for a sine that rounding left just outside.

    >>> s = torch.tensor([1.0, 1.0000001])
    >>> torch.asin(s)
    tensor([1.5708,    nan])
    >>> so.safe_asin(s)
    tensor([1.5708, 1.5708])

    Args:
        input: The sines.

    Edges:
        At and past ±1 the value is ±pi/2, and the gradient is 0.
    """
    return run(SafeAsin(), input)


@public
def stable_sinc(input: Tensor) -> Tensor:
    """``sin(pi * input) / (pi * input)``, and 1 at 0.

    The gradient of ``torch.sinc`` cancels to noise near 0, and its second derivative at 0 is NaN.

    >>> x = torch.tensor(0.0)
    >>> torch.autograd.functional.hessian(torch.sinc, x)
    tensor(nan)
    >>> torch.autograd.functional.hessian(so.stable_sinc, x)
    tensor(-3.2899)

    Args:
        input: Any real numbers.

    Edges:
        None: the derivatives at 0 are the true ones. At ±inf the value and the gradient are 0.
    """
    return run(StableSinc(), input)
