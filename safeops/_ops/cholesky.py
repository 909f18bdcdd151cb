"""A Cholesky factor that always exists, and the log-determinant that it gives."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch
from torch import Tensor

from .._engine import check
from .._engine.call import Call
from .._engine.public import public
from .._numerics import jitter, shape_checks
from .._numerics.edges import log_of_smallest
from .._numerics.exponents import normalised, peak_of, restored
from .._numerics.matrices import (
    Factorising,
    diagonal_of,
    identity_like,
    plus_transpose,
    run_on_matrices,
)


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


class OnCholeskyFactor(Factorising):
    """The statistics are those of `jitter.factorise`."""

    def pull_back(self, grad: Any, rows: Tensor, exponents: Tensor) -> Tensor:
        """The gradient, for the factor `rows * 2**exponents`."""
        raise NotImplementedError

    def statistics(self, call: Call, x: Tensor) -> tuple[Tensor, ...]:
        return jitter.factorise(x)

    def gradient(
        self, call: Call, wrt: int, grad: Any, x: Tensor, factor: Tensor, *shift: Tensor
    ) -> Tensor:
        factor = torch.where(self.flat(call, wrt, x, factor), identity_like(x), factor)
        return self.pull_back(grad, *normalised(factor, (-1,)))

    def differentiable_gradient(self, call: Call, grad: Any, x: Tensor) -> Tensor:
        factor = run_on_matrices(SafeCholesky(False), x)
        gradient = self.gradient(call, 0, grad, x, factor)
        return torch.where(self.flat(call, 0, x, factor), 0, gradient)

    def flat(self, call: Call, wrt: int, x: Tensor, factor: Tensor, *shift: Tensor) -> Tensor:
        return peak_of(diagonal_of(factor)) == 0


class SafeCholesky(OnCholeskyFactor):
    counterpart = "linalg_cholesky"

    upper: bool

    def value(self, call: Call, x: Tensor, factor: Tensor, *shift: Tensor) -> Any:
        return factor.mT.clone() if self.upper else factor

    def pull_back(self, grad: Any, rows: Tensor, exponents: Tensor) -> Tensor:
        grad, first = normalised((grad.mT if self.upper else grad).tril())
        grad, second = normalised(grad * exponents.exp2())
        exponent = first + second - 1 - exponents - exponents.mT
        return restored(twice_pulled_back(rows, grad), exponent)

    def outside(self, call: Call, x: Tensor, *statistics: Tensor) -> Tensor:
        """Each diagonal element that was shifted."""
        return statistics[2] & (identity_like(x) == 1)


class SafeCholeskyAndJitter(SafeCholesky):
    name = "safe_cholesky"
    results = 2

    def value(self, call: Call, x: Tensor, factor: Tensor, *shift: Tensor) -> Any:
        return super().value(call, x, factor), shift[0].squeeze(-2)

    def pull_back(self, grad: Any, rows: Tensor, exponents: Tensor) -> Tensor:
        return super().pull_back(grad[0], rows, exponents)


class PsdLogdet(OnCholeskyFactor):
    reduces = True

    def value(self, call: Call, x: Tensor, factor: Tensor, *shift: Tensor) -> Tensor:
        pivots = diagonal_of(factor)
        logs = torch.where(pivots == 0, log_of_smallest(call.input_dtypes[0]), pivots.log())
        return 2 * call.sum(logs)

    def pull_back(self, grad: Any, rows: Tensor, exponents: Tensor) -> Tensor:
        grad, exponent = normalised(grad)
        return restored(twice_the_inverse(rows) * grad, exponent - 1 - exponents - exponents.mT)

    def outside(self, call: Call, x: Tensor, *statistics: Tensor) -> Tensor:
        return statistics[2] | (diagonal_of(statistics[0]) == 0).any(-1, keepdim=True)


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
    This gives torch's result wherever torch succeeds. Any other matrix ``A`` is factorised as
    ``A + j * diag(A)``, for the first ``j`` of 4, 2**7, 2**12 and 2**17 eps that works, and failing
    that is made diagonally dominant.

    >>> a = torch.ones(2, 2)
    >>> torch.linalg.cholesky_ex(a).info
    tensor(2, dtype=torch.int32)
    >>> factor, jitter = so.safe_cholesky(a, return_jitter=True)
    >>> factor @ factor.mT, jitter
    (tensor([[1.0000, 1.0000],
            [1.0000, 1.0000]]), tensor([4.7684e-07, 4.7684e-07]))

    Args:
        input: Matrices of shape ``(..., n, n)``. Their symmetric part is read.
        upper: Whether to return ``L.mT``.
        return_jitter: Whether to return what was added to the diagonal too, of shape ``(..., n)``.
            It has no gradient.

    Edges:
        The gradient is that of the shifted matrix, with the shift held constant, and :func:`watch`
        reports a shift. The largest element stands in for a diagonal one at or below 0. A zero
        matrix gives 0, with gradient 0. A matrix that holds a NaN or inf gives NaN.
    """
    name = "safe_cholesky"
    shape_checks.square(name, input)
    upper = check.flag(name, "upper", upper)
    if not check.flag(name, "return_jitter", return_jitter):
        return run_on_matrices(SafeCholesky(upper), input)
    factor, added = run_on_matrices(SafeCholeskyAndJitter(upper), input)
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
        input: Matrices of shape ``(..., n, n)``. Their symmetric part is read.

    Returns:
        A tensor of shape ``(...)``.

    Edges:
        Where :func:`safe_cholesky` shifts the diagonal, value and gradient are the shifted
        matrix's, and :func:`watch` reports it. A zero matrix gives ``2 * n * safe_log(0)``, with
        gradient 0. A matrix that holds a NaN or inf gives NaN.
    """
    shape_checks.square("psd_logdet", input)
    return run_on_matrices(PsdLogdet(), input)
