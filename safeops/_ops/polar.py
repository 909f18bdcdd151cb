"""The length and the angle of a point in the plane, or of a complex number."""

import torch
from torch import Tensor

from .._engine import Call, Elementwise, check, public, run
from .._engine.arithmetic import clamp_finite, is_finite, is_infinite, is_nan
from .._engine.compat import detach
from .._numerics.elementary import atan2
from .._numerics.product import product

# (limit, scale): the square of a number beyond the limit, or below its reciprocal, needs the scale.
_SCALING = {torch.float32: (2.0**50, 2.0**90), torch.float64: (2.0**400, 2.0**700)}


def _scaled_square(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """`(a**2 + b**2) * scale**2`, and a power of 2 as the scale that keeps it in range."""
    limit, factor = _SCALING[a.dtype]
    size = detach(torch.maximum(a.abs(), b.abs()))
    scale = torch.where(size > limit, 1 / factor, torch.ones_like(size))
    scale = torch.where(size < 1 / limit, factor, scale)
    a, b = a * scale, b * scale
    return a * a + b * b, scale


def _square(call: Call, a: Tensor, b: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """`_scaled_square` for `product`, which needs no scale where there is a wider dtype."""
    if call.can_widen:
        a, b = call.widen(a), call.widen(b)
        return a * a + b * b, ()
    square, scale = _scaled_square(a, b)
    return square, (scale,)


def _is_origin(a: Tensor, b: Tensor) -> Tensor:
    return (a == 0) & (b == 0)


class SafeHypot(Elementwise):
    arguments = ("input", "other")

    def value(self, call: Call, a: Tensor, b: Tensor) -> Tensor:
        square, scale = _scaled_square(a, b)
        return square.sqrt() / scale

    def gradient(self, call: Call, wrt: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        a, b = clamp_finite(a), clamp_finite(b)
        square, scales = _square(call, a, b)
        return product(call, grad, b if wrt else a, *scales, over=(square.sqrt(),))

    def zero_gradient_where(self, call: Call, wrt: int, a: Tensor, b: Tensor) -> Tensor:
        own, other = (b, a) if wrt else (a, b)
        return _is_origin(a, b) | (is_finite(own) & is_infinite(other))


class SafeComplexAbs(SafeHypot):
    name = "safe_abs"


class SafeAbs(Elementwise):
    can_overflow = False

    def value(self, call: Call, x: Tensor) -> Tensor:
        return x.abs()

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        return grad * torch.where(is_nan(x), x, x.sign())

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor) -> Tensor:
        return x == 0


class SafeAtan2(Elementwise):
    arguments = ("input", "other")

    def value(self, call: Call, y: Tensor, x: Tensor) -> Tensor:
        return torch.where(_is_origin(y, x), 0, atan2(y, x))

    def gradient(self, call: Call, wrt: int, grad: Tensor, y: Tensor, x: Tensor) -> Tensor:
        square, scales = _square(call, y, x)
        return product(call, grad, -y if wrt else x, *scales, *scales, over=(square,))

    def pole(self, call: Call, y: Tensor, x: Tensor) -> Tensor:
        return _is_origin(y, x)

    def zero_gradient_where(self, call: Call, wrt: int, y: Tensor, x: Tensor) -> Tensor:
        return _is_origin(y, x) | is_infinite(torch.maximum(y.abs(), x.abs()))


class SafeComplexAngle(SafeAtan2):
    name = "safe_angle"


class SafeAngle(Elementwise):
    can_overflow = False

    def value(self, call: Call, x: Tensor) -> Tensor:
        return torch.where(x < 0, torch.pi, torch.where(is_nan(x), x, 0))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor) -> Tensor:
        # Only a NaN gets past `zero_gradient_where`.
        return grad * x

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor) -> Tensor:
        return ~is_nan(x)


def _parts(function: str, input: Tensor) -> tuple[Tensor, ...] | None:
    """The real and imaginary parts of a complex tensor, and None for anything else."""
    if not isinstance(input, Tensor) or not input.is_complex():
        return None
    if input.layout != torch.strided:
        check.tensor(function, "input", input.abs())
    return torch.view_as_real(input.resolve_conj()).unbind(-1)


@public
def safe_hypot(input: Tensor | float, other: Tensor | float) -> Tensor:
    """``sqrt(input**2 + other**2)``, with a finite gradient at the origin.

    ``torch.hypot`` has a NaN gradient at the origin. Written out, the squares also overflow and
    underflow long before the result does.

    >>> a, b = torch.tensor([3.0, 0.0], requires_grad=True), torch.tensor([4.0, 0.0])
    >>> torch.autograd.grad(torch.hypot(a, b).sum(), a)
    (tensor([0.6000,    nan]),)
    >>> torch.autograd.grad(so.safe_hypot(a, b).sum(), a)
    (tensor([0.6000, 0.0000]),)

    Args:
        input: One side.
        other: The other.

    Edges:
        At the origin the value and both gradients are 0. A NaN gives NaN, also beside an inf.
    """
    return run(SafeHypot(), input, other)


@public
def safe_atan2(input: Tensor | float, other: Tensor | float) -> Tensor:
    """The angle of the point ``(other, input)``, from -pi to pi.

    The gradient of ``torch.atan2`` divides by a sum of squares, which underflows near the origin.

    >>> y, x = torch.tensor([1e-20], requires_grad=True), torch.tensor([1e-20])
    >>> torch.autograd.grad(torch.atan2(y, x), y)
    (tensor([inf]),)
    >>> torch.autograd.grad(so.safe_atan2(y, x), y)
    (tensor([5.0000e+19]),)

    Args:
        input: The y coordinate.
        other: The x coordinate.

    Edges:
        At the origin the value and both gradients are 0, whatever the signs of the zeros. Where a
        coordinate is infinite, both gradients are 0.
    """
    return run(SafeAtan2(), input, other)


@public
def safe_abs(input: Tensor) -> Tensor:
    """The magnitude of a real or complex number.

    Written out as ``sqrt(re**2 + im**2)``, it is 0 for a faint bin of a spectrogram, with a
    gradient that is not finite. ``torch.abs`` is inf where the result doesn't fit.

    >>> z = torch.tensor([3e-24 + 4e-24j], requires_grad=True)
    >>> torch.autograd.grad((z.real**2 + z.imag**2).sqrt(), z)[0].isfinite()
    tensor([False])
    >>> torch.autograd.grad(so.safe_abs(z), z)
    (tensor([0.6000+0.8000j]),)

    Args:
        input: Real or complex numbers. The result is real.

    Edges:
        At 0 the gradient is 0.
    """
    parts = _parts("safe_abs", input)
    return run(SafeAbs(), input) if parts is None else run(SafeComplexAbs(), *parts)


@public
def safe_angle(input: Tensor) -> Tensor:
    """The phase of a complex number, from -pi to pi. That of a real one is 0 or pi.

    The gradient of ``torch.angle`` divides by the squared magnitude, which underflows for a faint
    bin of a spectrogram.

    >>> z = torch.tensor([3e-24 + 4e-24j], requires_grad=True)
    >>> torch.autograd.grad(torch.angle(z), z)[0].isfinite()
    tensor([False])
    >>> torch.autograd.grad(so.safe_angle(z), z)
    (tensor([-1.6000e+23+1.2000e+23j]),)

    Args:
        input: Real or complex numbers. The result is real.

    Edges:
        At 0 the value and the gradient are 0. The gradient of a real input is 0 everywhere.
    """
    parts = _parts("safe_angle", input)
    return run(SafeAngle(), input) if parts is None else run(SafeComplexAngle(), *parts[::-1])
