"""A Cholesky factor that always exists, and the log-determinant that it gives."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from .._engine import Call, check, public
from .._engine.trees import tree_map
from .._numerics import shape_checks
from .._numerics.edges import log_of_smallest
from .._numerics.exponents import normalised, peak_of, restored
from .._numerics.jitter import MARGIN, Jittered, factorise
from .._numerics.matrices import diagonal_of, identity_like, plus_transpose, symmetric_part
from .._numerics.matrix_operators import Factorising, run_on_matrices
from .._numerics.refusals import read_any, refuse, require_symmetric


def twice_pulled_back(factor: Tensor, grad: Tensor) -> Tensor:
    """Twice the gradient of the matrix, given that of its lower factor."""
    halved_diagonal = factor.new_ones(factor.shape[-2:]).tril() - identity_like(factor) * 0.5
    inner = factor.mT @ grad * halved_diagonal
    inner = torch.linalg.solve_triangular(factor.mT, inner, upper=True)
    return plus_transpose(torch.linalg.solve_triangular(factor, inner, upper=False, left=False))


def twice_the_inverse(factor: Tensor) -> Tensor:
    """Of the matrix, and exactly symmetric. `cholesky_inverse` would wait for the device."""
    inverse = torch.linalg.solve_triangular(factor, identity_like(factor), upper=False)
    return plus_transpose(inverse.mT @ inverse)


class OnCholeskyFactor(Factorising[Jittered]):
    #: The dtype that the matrix was rounded to.
    precision: torch.dtype

    def matrix(self, x: Tensor) -> Tensor:
        """The symmetric matrix that x stands for."""
        raise NotImplementedError

    def pull_back(self, grad: Any, rows: Tensor, exponents: Tensor) -> Tensor:
        """The gradient of the shifted matrix, for the factor `rows * 2**exponents`."""
        raise NotImplementedError

    def statistics(self, call: Call, x: Tensor) -> Jittered:
        return factorise(call, self.matrix(x), self.precision)

    def gradient(self, call: Call, wrt: int, grad: Any, x: Tensor, stats: Jittered) -> Tensor:
        is_zero = self.zero_gradient_where(call, wrt, x, stats)
        factor = torch.where(is_zero, identity_like(x), stats.factor)
        is_shifted = read_any(stats.is_shifted())
        if is_shifted:
            # The matrix is all but singular, so the terms of its gradient cancel to few digits.
            grad, factor = tree_map(call.widen, grad), call.widen(factor)
        gradient = self.pull_back(grad, *normalised(factor, (-1,)))
        return gradient if is_shifted is False else stats.through_shift(gradient, self.matrix(x))

    def gradient_of_finite(self, call: Call, grad: Any, x: Tensor) -> Tensor:
        matrix = self.matrix(x)
        factor = run_on_matrices(SafeCholesky(precision=self.precision, upper=False), matrix)
        stats = factorise(call, matrix.detach(), self.precision)._replace(factor=factor)
        gradient = self.gradient(call, 0, grad, x, stats)
        return torch.where(self.zero_gradient_where(call, 0, x, stats), 0, gradient)

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor, stats: Jittered) -> Tensor:
        return peak_of(diagonal_of(stats.factor)) == 0


class SafeCholesky(OnCholeskyFactor):
    autocast_like = "linalg_cholesky"

    upper: bool

    def matrix(self, x: Tensor) -> Tensor:
        """One triangle, as in torch. Its derivative is that of the symmetric part, as there."""
        lower = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).tril()
        own, mirrored = x.detach(), x.detach().mT
        triangle = torch.where(lower, *((mirrored, own) if self.upper else (own, mirrored)))
        # This is 0, or NaN for an element that is not finite.
        return triangle + plus_transpose((x - own) * 0.5)

    def value(self, call: Call, x: Tensor, stats: Jittered) -> Any:
        return stats.factor.mT.clone() if self.upper else stats.factor

    def pull_back(self, grad: Any, rows: Tensor, exponents: Tensor) -> Tensor:
        grad, first = normalised((grad.mT if self.upper else grad).tril())
        grad, second = normalised(grad * exponents.exp2())
        exponent = first + second - 1 - exponents - exponents.mT
        return restored(twice_pulled_back(rows, grad), exponent)

    def outside_domain(self, call: Call, x: Tensor, stats: Jittered) -> Tensor:
        """Each diagonal element that was shifted."""
        return stats.is_shifted() & (identity_like(x) == 1)


class SafeCholeskyAndJitter(SafeCholesky):
    name = "safe_cholesky"
    results = 2

    def value(self, call: Call, x: Tensor, stats: Jittered) -> Any:
        shift = stats.shift(self.matrix(x))
        return super().value(call, x, stats), shift.squeeze(-2)

    def pull_back(self, grad: Any, rows: Tensor, exponents: Tensor) -> Tensor:
        of_factor, _ = grad
        return super().pull_back(of_factor, rows, exponents)


class PsdLogdet(OnCholeskyFactor):
    reduces = True

    def matrix(self, x: Tensor) -> Tensor:
        return symmetric_part(x)

    def statistics(self, call: Call, x: Tensor) -> Jittered:
        require_symmetric(self.name, x, self.precision)
        stats = super().statistics(call, x)
        refuse(
            stats.peak_share > MARGIN / 8,
            ValueError,
            "psd_logdet: input must be positive semidefinite, got a matrix that needs more than "
            "1/8 of its largest diagonal element added. To repair it on purpose, pass "
            "clamp_eigenvalues(input, min); for any other matrix, use torch.linalg.slogdet.",
        )
        return stats

    def value(self, call: Call, x: Tensor, stats: Jittered) -> Tensor:
        pivots = diagonal_of(stats.factor)
        logs = torch.where(pivots == 0, log_of_smallest(call.input_dtypes[0]), pivots.log())
        return 2 * call.sum(logs)

    def pull_back(self, grad: Any, rows: Tensor, exponents: Tensor) -> Tensor:
        grad, exponent = normalised(grad)
        return restored(twice_the_inverse(rows) * grad, exponent - 1 - exponents - exponents.mT)

    def outside_domain(self, call: Call, x: Tensor, stats: Jittered) -> Tensor:
        return (stats.is_shifted() | (diagonal_of(stats.factor) == 0)).any(-1, keepdim=True)


@overload
def safe_cholesky(
    input: Tensor, *, upper: bool = ..., return_jitter: Literal[False] = ...
) -> Tensor: ...
@overload
def safe_cholesky(
    input: Tensor, *, upper: bool = ..., return_jitter: Literal[True]
) -> tuple[Tensor, Tensor]: ...
@public
def safe_cholesky(
    input: Tensor, *, upper: bool = False, return_jitter: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The lower triangular ``L`` with ``L @ L.mT = input``, for a matrix that may be singular.

    ``torch.linalg.cholesky`` raises for the whole batch if rounding leaves one pivot at or below 0.
    This gives torch's result wherever torch succeeds. To any other matrix it adds a
    rounding-sized share of each diagonal element or, failing that, one amount for all: at most 3
    times the least that works.

    >>> a = torch.ones(2, 2)
    >>> torch.linalg.cholesky_ex(a).info
    tensor(2, dtype=torch.int32)
    >>> factor, jitter = so.safe_cholesky(a, return_jitter=True)
    >>> factor @ factor.mT, jitter
    (tensor([[1.0000, 1.0000],
            [1.0000, 1.0000]]), tensor([7.1526e-07, 7.1526e-07]))

    Args:
        input: Matrices of shape ``(..., n, n)``. As in torch, the lower triangle is read, and the
            gradient is symmetric.
        upper: Whether to read the upper triangle and return ``L.mT``.
        return_jitter: Whether to return what was added to the diagonal too, of shape ``(..., n)``.
            It has no gradient.

    Edges:
        The gradient is that of the result, with the shift held constant as a share of the matrix,
        and :func:`watch` reports a shift. The largest element stands in for a diagonal one at or
        below 0. A zero matrix gives 0, with gradient 0. A matrix that holds a NaN or inf gives NaN.
    """
    name = "safe_cholesky"
    shape_checks.square(name, input)
    dtype, upper = shape_checks.float_dtype(input), check.flag(name, "upper", upper)
    if not check.flag(name, "return_jitter", return_jitter):
        return run_on_matrices(SafeCholesky(precision=dtype, upper=upper), input)
    factor, added = run_on_matrices(SafeCholeskyAndJitter(precision=dtype, upper=upper), input)
    return factor, added.detach()


@public
def psd_logdet(input: Tensor) -> Tensor:
    """The log-determinant of a symmetric semidefinite matrix, such as a covariance.

    It is twice the summed :func:`safe_log` of the diagonal of :func:`safe_cholesky`.
    ``torch.logdet`` is ``-inf`` for a singular matrix, and NaN if rounding makes it indefinite.

    >>> a = torch.tensor([[1.0, 1.0], [1.0, 1.0 - 1e-7]])
    >>> torch.logdet(a)
    tensor(nan)
    >>> so.psd_logdet(a)
    tensor(-13...)

    Args:
        input: Symmetric matrices of shape ``(..., n, n)``.

    Returns:
        A tensor of shape ``(...)``.

    Raises:
        ValueError: If a matrix is not symmetric, as in :func:`safe_sqrtm`, or needs more than 1/8
            of its largest diagonal element added to be definite.

    Edges:
        Where :func:`safe_cholesky` shifts the diagonal, value and gradient are the shifted
        matrix's, and :func:`watch` reports it. A zero matrix gives ``2 * n * safe_log(0)``, with
        gradient 0. A matrix that holds a NaN or inf gives NaN.
    """
    shape_checks.square("psd_logdet", input)
    return run_on_matrices(PsdLogdet(precision=shape_checks.float_dtype(input)), input)
