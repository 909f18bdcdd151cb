"""Functions of a symmetric matrix: its root, powers and logarithm, and a floor on its spectrum."""

import torch
from torch import Tensor

from .._engine import Call, public
from .._numerics import shape_checks
from .._numerics.curves import AtLeast, Curve, Logarithm, Power, Spectrum
from .._numerics.edges import log_of_smallest
from .._numerics.matrices import symmetric_part
from .._numerics.matrix_operators import run_on_matrices
from .._numerics.spectral import SpectralFunction


def _one_per_eigenvalue(flags: Tensor) -> Tensor:
    """`watch` counts along the result, so each eigenvalue gets one element of it."""
    return flags.squeeze(-2).diag_embed()


class SafeSqrtm(SpectralFunction):
    def curve(self) -> Curve:
        return Power(0.5, 0.0)

    def outside_domain(self, call: Call, x: Tensor, spectrum: Spectrum) -> Tensor:
        return _one_per_eigenvalue(spectrum.points < 0)


class SafePowm(SpectralFunction):
    exponent: float
    fill: float

    def curve(self) -> Curve:
        return Power(self.exponent, self.fill if self.exponent < 0 else 0.0)

    def outside_domain(self, call: Call, x: Tensor, spectrum: Spectrum) -> Tensor:
        return _one_per_eigenvalue(spectrum.past_edge if self.exponent < 0 else spectrum.points < 0)


class SafeLogm(SpectralFunction):
    fill: float

    def curve(self) -> Curve:
        return Logarithm(self.fill)

    def outside_domain(self, call: Call, x: Tensor, spectrum: Spectrum) -> Tensor:
        return _one_per_eigenvalue(spectrum.past_edge)


class ClampEigenvalues(SpectralFunction):
    requires_symmetry = False

    min: float

    def curve(self) -> AtLeast:
        return AtLeast(self.min)

    def value(self, call: Call, x: Tensor, spectrum: Spectrum) -> Tensor:
        untouched = (spectrum.points > self.curve().edge(spectrum.exponent)).all(-1, keepdim=True)
        return torch.where(untouched, symmetric_part(x), super().value(call, x, spectrum))


@public
def safe_sqrtm(input: Tensor, *, rtol: float | None = None) -> Tensor:
    """The square root of a symmetric matrix: ``V @ diag(sqrt(w)) @ V.mT``.

    Written on ``torch.linalg.eigh``, its gradient divides by the gaps between the eigenvalues
    ``w``, so it is NaN at the identity. This has true first and second derivatives there.

    >>> a = torch.eye(2, requires_grad=True)
    >>> w, v = torch.linalg.eigh(a)
    >>> torch.autograd.grad((v * w.sqrt() @ v.mT)[0, 1], a)[0].isnan().all()
    tensor(True)
    >>> torch.autograd.grad(so.safe_sqrtm(a)[0, 1], a)[0]
    tensor([[0.0000, 0.2500],
            [0.2500, 0.0000]])

    Args:
        input: Symmetric matrices of shape ``(..., n, n)``. ``(A + A.mT) / 2`` is read.
        rtol: An eigenvalue of at most this share of the largest counts as 0. By default only one
            that rounding the input's elements could have made does.

    Raises:
        ValueError: If ``A - A.mT`` is above 2% of ``A`` by norm, or 1e-4 in float64.

    Edges:
        A negative eigenvalue counts as 0. At a singular matrix the derivatives are true along
        every path that keeps the rank, and 0 within the null space. A matrix that holds a NaN or
        inf gives NaN. A third derivative raises.
    """
    shape_checks.square("safe_sqrtm", input)
    return run_on_matrices(SafeSqrtm(**shape_checks.tolerance("safe_sqrtm", input, rtol)), input)


@public
def safe_powm(
    input: Tensor, exponent: float, *, rtol: float | None = None, fill: float = 0.0
) -> Tensor:
    """A power of a symmetric matrix: ``V @ diag(w ** exponent) @ V.mT``.

    An exponent of -0.5 whitens, and -1 gives the pseudo-inverse. Written on ``torch.linalg.eigh``,
    it is not finite for a singular matrix, and its gradient is NaN at repeated eigenvalues.

    >>> covariance = torch.tensor([[2.0, 2.0], [2.0, 2.0]])
    >>> w, v = torch.linalg.eigh(covariance)
    >>> (v * w**-0.5 @ v.mT).isfinite().any()
    tensor(False)
    >>> so.safe_powm(covariance, -0.5)
    tensor([[0.2500, 0.2500],
            [0.2500, 0.2500]])

    Args:
        input: Symmetric matrices of shape ``(..., n, n)``.
        exponent: A Python number other than 0.
        rtol: As in :func:`safe_sqrtm`.
        fill: What a negative power of an eigenvalue of 0 is. It must be finite.

    Edges:
        As :func:`safe_sqrtm`. A negative eigenvalue counts as 0 for whole exponents too.
    """
    name = "safe_powm"
    shape_checks.square(name, input)
    exponent = shape_checks.finite(name, "exponent", exponent)
    if exponent == 0:
        raise ValueError(
            f"{name}: exponent must not be 0, got {exponent}. Use torch.eye for the identity, or "
            "input @ safe_powm(input, -1) for the projection on its range."
        )
    tolerance = shape_checks.tolerance(name, input, rtol)
    op = SafePowm(**tolerance, exponent=exponent, fill=shape_checks.finite(name, "fill", fill))
    return run_on_matrices(op, input)


@public
def safe_logm(input: Tensor, *, rtol: float | None = None, fill: float | None = None) -> Tensor:
    """The logarithm of a symmetric matrix: ``V @ diag(safe_log(w)) @ V.mT``.

    Written on ``torch.linalg.eigh``, it is not finite for a singular matrix, and its gradient is
    NaN at repeated eigenvalues.

    >>> a = torch.tensor([[0.0, 0.0], [0.0, 2.0]])
    >>> w, v = torch.linalg.eigh(a)
    >>> v * w.log() @ v.mT
    tensor([[-inf, nan],
            [nan, nan]])
    >>> so.safe_logm(a, fill=-10)
    tensor([[-10.0000,   0.0000],
            [  0.0000,   0.6931]])

    Args:
        input: Symmetric matrices of shape ``(..., n, n)``.
        rtol: As in :func:`safe_sqrtm`.
        fill: The logarithm of an eigenvalue of 0. It must be finite. By default, that of the
            smallest positive number of the dtype: -103.28 in float32.

    Edges:
        As :func:`safe_sqrtm`.
    """
    name = "safe_logm"
    shape_checks.square(name, input)
    tolerance = shape_checks.tolerance(name, input, rtol)
    fill = log_of_smallest(tolerance["precision"]) if fill is None else fill
    op = SafeLogm(**tolerance, fill=shape_checks.finite(name, "fill", fill))
    return run_on_matrices(op, input)


@public
def clamp_eigenvalues(input: Tensor, min: float = 0.0) -> Tensor:
    """The nearest symmetric matrix with no eigenvalue below ``min``.

    That is ``V @ diag(w.clamp(min)) @ V.mT``, whose gradient through ``torch.linalg.eigh`` is NaN
    at repeated eigenvalues, even if none is clamped.

    >>> a = torch.eye(2, requires_grad=True)
    >>> w, v = torch.linalg.eigh(a)
    >>> torch.autograd.grad((v * w.clamp(0) @ v.mT)[0, 1], a)[0].isnan().all()
    tensor(True)
    >>> torch.autograd.grad(so.clamp_eigenvalues(a)[0, 1], a)[0]
    tensor([[0.0000, 0.5000],
            [0.5000, 0.0000]])

    Args:
        input: Any matrices of shape ``(..., n, n)``. Their symmetric part is read.
        min: The lowest eigenvalue of the result, up to the rounding of its elements.

    Edges:
        A symmetric matrix whose eigenvalues are above ``min`` comes back bit for bit. One that is
        on ``min``, or below it by no more than rounding explains, has slope 1, and a lower one 0. A
        matrix that holds a NaN or inf gives NaN. A third derivative raises.
    """
    name = "clamp_eigenvalues"
    shape_checks.square(name, input)
    lowest = shape_checks.finite(name, "min", min)
    op = ClampEigenvalues(**shape_checks.tolerance(name, input, rtol=None), min=lowest)
    return run_on_matrices(op, input)
