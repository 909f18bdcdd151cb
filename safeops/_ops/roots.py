"""Square roots."""

import torch
from torch import Tensor

from .._engine import Call, Elementwise, check, public, run
from .._numerics.edges import Bounded
from .._numerics.elementary import root


class SafeSqrt(Elementwise):
    max_slope: float | None

    def value(self, call: Call, x: Tensor) -> Tensor:
        return x.clamp_min(0).sqrt()

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        if self.max_slope is None:
            return grad / (2 * x.sqrt())
        capped = 2 * self.value(call, x) * self.max_slope <= 1
        return torch.where(capped, grad * self.max_slope, grad / (2 * root(x.where(~capped, 1))))

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor) -> Tensor | None:
        return x <= 0 if self.max_slope is None else None

    def outside_domain(self, call: Call, x: Tensor) -> Tensor:
        return x < 0


class SafeRsqrt(Bounded):
    autocast_like = "rsqrt"

    fill: float

    def value(self, call: Call, x: Tensor) -> Tensor:
        # Inductor turns the reciprocal of a root into `rsqrt`, which flushes subnormals on CUDA.
        return torch.ones_like(x) / x.sqrt()

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad / (-2 * x.sqrt()) / x

    def pole(self, call: Call, x: Tensor) -> Tensor:
        return x <= 0

    outside_domain = pole


class Sqrt1pm1(Bounded):
    def margin(self, x: Tensor) -> Tensor:
        return 1 + x

    def value(self, call: Call, x: Tensor) -> Tensor:
        full_root = (1 + x).clamp_min(0).sqrt()
        return torch.where((x > -0.75) & (x < 3), x / (1 + full_root), full_root - 1)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad / (2 * (1 + x).sqrt())


@public
def safe_sqrt(input: Tensor, *, max_slope: float | None = None) -> Tensor:
    """The square root, with a finite gradient at 0 and no NaN below it.

    ``torch.sqrt`` has slope inf at 0, and is NaN for a number that rounding left just below 0.

    >>> x = torch.tensor([4.0, 0.0, -1e-9], requires_grad=True)
    >>> torch.autograd.grad(torch.sqrt(x).sum(), x)
    (tensor([0.2500,    inf,    nan]),)
    >>> torch.autograd.grad(so.safe_sqrt(x).sum(), x)
    (tensor([0.2500, 0.0000, 0.0000]),)

    Args:
        input: The numbers to take the root of.
        max_slope: Caps the slope, which grows without bound near 0. The value doesn't change.

    Edges:
        At and below 0 the value is 0, and the slope is 0, or ``max_slope`` if that is given.
    """
    max_slope = check.optional_number("safe_sqrt", "max_slope", max_slope, above=0)
    return run(SafeSqrt(max_slope=max_slope), input)


@public
def safe_rsqrt(input: Tensor, *, fill: float = 0.0) -> Tensor:
    """``1 / sqrt(input)``, and ``fill`` at and below 0.

    ``torch.rsqrt`` is inf at 0, as for an isolated node in a graph's normalisation.

    >>> degree = torch.tensor([4.0, 0.0])
    >>> torch.rsqrt(degree)
    tensor([0.5000,    inf])
    >>> so.safe_rsqrt(degree)
    tensor([0.5000, 0.0000])

    Args:
        input: The numbers to take the root of.
        fill: The result at and below 0.

    Edges:
        Where the result is ``fill``, the gradient is 0.
    """
    return run(SafeRsqrt(fill=check.number("safe_rsqrt", "fill", fill)), input)


@public
def sqrt1pm1(input: Tensor) -> Tensor:
    """``sqrt(1 + input) - 1``, exact near 0, as in the Charbonnier and pseudo-Huber losses.

    Written out, it is 0 for any input that is lost beside 1.

    >>> x = torch.tensor([1e-8])
    >>> torch.sqrt(1 + x) - 1
    tensor([0.])
    >>> so.sqrt1pm1(x)
    tensor([5.0000e-09])

    Args:
        input: Numbers from -1 up.

    Edges:
        At and below -1 the value is -1, and the gradient is 0.
    """
    return run(Sqrt1pm1(), input)
