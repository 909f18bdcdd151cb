"""Eigenvectors and singular vectors, with a gradient where their values are equal."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._engine import Call, Tensors, cast, public
from .._engine.arithmetic import clamp_finite
from .._numerics import shape_checks
from .._numerics.exponents import exponent_of, normalised, peak_of, propagate_nan, restored
from .._numerics.factorisations import Decomposed, Factors, Truncating, eigh, svd
from .._numerics.matrices import identity_like, minus_transpose, plus_transpose, reciprocal_unless
from .._numerics.matrix_operators import run_on_matrices
from .._numerics.refusals import read_any, refuse, require_symmetric
from .._numerics.ties import is_undetermined, ties_among


class Decomposition(Truncating[Decomposed]):
    #: The field of `Decomposed` that each result comes from.
    result_names: ClassVar[tuple[str, ...]]
    #: What to write for a loss whose gradient a tie leaves undetermined.
    advice: ClassVar[str]

    #: Whether this call is part of a second derivative, which at a tie is only finite.
    is_inner: bool = False

    def gradient_of_finite(self, call: Call, grad: Sequence[Tensor], x: Tensor) -> Tensor:
        stats = self.statistics(call, x.detach())
        scaled, exponent = (call.widen(x), x.new_zeros(())) if call.can_widen else normalised(x)
        results = run_on_matrices(self.replace(is_inner=True), scaled)
        stats = stats._replace(**dict(zip(self.result_names, results, strict=True)))
        stats = stats._replace(values=stats.values.unsqueeze(-2), exponent=exponent)
        return self.gradient(call, 0, [cast(part, scaled.dtype) for part in grad], x, stats)

    def outside_domain(self, call: Call, x: Tensor, stats: Decomposed) -> Tensor:
        return stats.ties.sum(-1) > 1

    def checked(
        self, call: Call, gradient: Tensor, stats: Decomposed, evidence: Callable[[], Tensors]
    ) -> Tensor:
        """Refuses a gradient that `is_undetermined`, for which `evidence` gives the arguments."""
        used = dict(zip(self.result_names, call.used_results, strict=False))
        # Only a loss on both the values and the vectors can be undetermined.
        checks = used.get("values") and sum(used.values()) > 1 and not self.is_inner
        if not checks or read_any(stats.ties & (identity_like(stats.ties) == 0)) is False:
            return gradient
        with torch.no_grad():
            is_wrong = is_undetermined(gradient, stats, self.precision, *evidence())
        refuse(
            is_wrong,
            RuntimeError,
            f"{self.name}: the loss depends on values that are equal and on their vectors, and no "
            f"gradient of the vectors is right there. {self.advice}",
        )
        # Under `is_grads_batched` nothing can be read or asserted.
        return torch.where(is_wrong, math.nan, gradient)


def _with_ties(factors: Factors) -> Decomposed:
    ties = ties_among(factors.values, factors.gap_noise)
    return Decomposed(factors.left, factors.values, factors.right.mT, factors.exponent, ties)


class SafeEigh(Decomposition):
    results = 2
    result_names = ("values", "u")
    autocast_like = "linalg_eigh"
    advice = "For V @ diag(fn(w)) @ V.mT, write safeops.matrix_function(input, fn)."

    def statistics(self, call: Call, x: Tensor) -> Decomposed:
        require_symmetric(self.name, x, self.precision)
        return _with_ties(eigh(call, x, self.tolerance).ordered(descending=False))

    def value(self, call: Call, x: Tensor, stats: Decomposed) -> tuple[Tensor, Tensor]:
        values = restored(stats.values, stats.exponent).squeeze(-2)
        return values, propagate_nan(stats.u, stats.exponent)

    def gradient(self, call: Call, wrt: int, grad: Any, x: Tensor, stats: Decomposed) -> Tensor:
        (of_values, of_vectors), vectors, values = grad, stats.u, stats.values
        by_values = plus_transpose(vectors * (of_values * 0.5).unsqueeze(-2) @ vectors.mT)
        by_vectors, grad_exponent = normalised(of_vectors)
        by_vectors, exponent = vectors.mT @ by_vectors, grad_exponent - stats.exponent
        weights, weight_exponent = normalised(reciprocal_unless(stats.ties, values - values.mT))
        turned = plus_transpose(vectors @ (by_vectors * cast(weights, vectors.dtype)) @ vectors.mT)
        gradient = by_values + clamp_finite(restored(turned, exponent + weight_exponent - 1))
        return self.checked(call, gradient, stats, lambda: (of_values, by_vectors, exponent))


class SafeSvd(Decomposition):
    results = 3
    result_names = ("u", "values", "vh")
    autocast_like = "linalg_svd"
    advice = (
        "For U @ Vh, write safeops.nearest_rotation(input, proper=False). For U @ diag(f(S)) @ Vh, "
        "write input @ safeops.matrix_function(input.mT @ input, fn), with fn(w) = f(sqrt(w)) / "
        "sqrt(w)."
    )

    def statistics(self, call: Call, x: Tensor) -> Decomposed:
        return _with_ties(svd(call, x, self.tolerance).ordered(descending=True))

    def value(self, call: Call, x: Tensor, stats: Decomposed) -> tuple[Tensor, Tensor, Tensor]:
        u, vh = (propagate_nan(vectors, stats.exponent) for vectors in (stats.u, stats.vh))
        return u, restored(stats.values, stats.exponent).squeeze(-2), vh

    def gradient(self, call: Call, wrt: int, grad: Any, x: Tensor, stats: Decomposed) -> Tensor:
        (of_u, of_values, of_vh), u, vh = grad, stats.u, stats.vh
        # Halved, since an element of u may be rounded to just above 1.
        by_values = u * torch.where(stats.values == 0, 0, of_values.unsqueeze(-2) * 0.5) @ vh * 2
        grad_exponent = exponent_of(torch.maximum(peak_of(of_u), peak_of(of_vh)))
        by_u, by_vh = (part * (-grad_exponent).exp2() for part in (of_u, of_vh))
        turned, weight_exponent = _turn(by_u, by_vh, stats)
        exponent = grad_exponent - stats.exponent
        gradient = by_values + clamp_finite(restored(turned, exponent + weight_exponent))
        return self.checked(
            call, gradient, stats, lambda: (of_values, u.mT @ by_u + vh @ by_vh.mT, exponent)
        )


def _turn(by_u: Tensor, by_vh: Tensor, stats: Decomposed) -> tuple[Tensor, Tensor]:
    """The part of the SVD's gradient that turns the vectors, and the exponent of its scale."""
    u, values, vh = stats.u, stats.values, stats.vh
    sums = values + values.mT
    over_sums = reciprocal_unless(sums == 0, sums)
    over_gaps = reciprocal_unless(stats.ties, values - values.mT)
    exponent = exponent_of(torch.maximum(peak_of(over_sums), peak_of(over_gaps)))
    over_sums, over_gaps, inverse = (
        cast(weights * (-exponent).exp2(), u.dtype)
        for weights in (over_sums, over_gaps, reciprocal_unless(values == 0, values))
    )
    left, right = u.mT @ by_u, vh @ by_vh.mT
    # Turning U and V together changes nothing at a tie. Turning them apart does.
    together, apart = minus_transpose(left + right), minus_transpose(left - right)
    inner = (together * over_gaps + apart * over_sums) * 0.5
    if u.shape[-2] > vh.shape[-1]:
        return (u @ inner + (by_u - u @ left) * inverse) @ vh, exponent
    if u.shape[-2] < vh.shape[-1]:
        return u @ (inner @ vh + inverse.mT * (by_vh - right.mT @ vh)), exponent
    return u @ inner @ vh, exponent


@public
def safe_eigh(input: Tensor, *, rtol: float | None = None) -> Any:
    """The eigenvalues, in ascending order, and the eigenvectors of a symmetric matrix.

    The gradient of ``torch.linalg.eigh`` is NaN if any two eigenvalues are equal, even when the
    loss uses neither. For ``V @ diag(f(w)) @ V.mT``, use :func:`matrix_function`.

    >>> a = torch.tensor([1.0, 1.0, 3.0]).diag().requires_grad_()
    >>> top = torch.linalg.eigh(a).eigenvectors[:, -1]
    >>> torch.autograd.grad(top[0] * top[2], a)[0][0]
    tensor([nan, nan, nan])
    >>> top = so.safe_eigh(a).eigenvectors[:, -1]
    >>> torch.autograd.grad(top[0] * top[2], a)[0][0]
    tensor([0.0000, 0.0000, 0.2500])

    Args:
        input: Symmetric matrices of shape ``(..., n, n)``.
        rtol: An eigenvalue, or a gap between two, of at most this share of the largest counts as
            0. By default only one that rounding the input's elements could have made does.

    Returns:
        torch's named tuple ``(eigenvalues, eigenvectors)``, with the vectors in columns.

    Raises:
        ValueError: If the matrix is not symmetric, as in :func:`safe_sqrtm`.
        RuntimeError: In backward, if equal eigenvalues leave a significant share of the gradient
            undetermined, as they do for ``V @ diag(f(w)) @ V.mT``.

    Edges:
        Rotating the vectors of equal eigenvalues adds 0 to the gradient, so that is true for a
        loss that sees the group only through its subspace and symmetric functions of its values.
        Second derivatives are only finite there, and :func:`watch` reports the tie. A matrix that
        holds a NaN or inf gives NaN.
    """
    shape_checks.square("safe_eigh", input)
    op = SafeEigh(**shape_checks.tolerance("safe_eigh", input, rtol))
    return torch.return_types.linalg_eigh(run_on_matrices(op, input))  # type: ignore[attr-defined]


@public
def safe_svd(input: Tensor, *, rtol: float | None = None) -> Any:
    """The reduced singular value decomposition, ``input = U @ diag(S) @ Vh``.

    The gradient of ``torch.linalg.svd`` is NaN if any two singular values are equal, even when the
    loss uses neither. For ``U @ Vh``, use :func:`nearest_rotation`.

    >>> a = torch.tensor([2.0, 0.0, 0.0]).diag().requires_grad_()
    >>> top = torch.linalg.svd(a).U[:, 0]
    >>> torch.autograd.grad(top[0] * top[1], a)[0][:, 0]
    tensor([nan, nan, nan])
    >>> top = so.safe_svd(a).U[:, 0]
    >>> torch.autograd.grad(top[0] * top[1], a)[0][:, 0]
    tensor([0.0000, 0.5000, 0.0000])

    Args:
        input: Matrices of shape ``(..., m, n)``.
        rtol: As in :func:`safe_eigh`, for the singular values.

    Returns:
        torch's named tuple ``(U, S, Vh)``, as with ``full_matrices=False``.

    Edges:
        As :func:`safe_eigh`, so at equal values backward refuses ``U @ diag(f(S)) @ Vh``. A
        singular value of 0 has gradient 0.
    """
    shape_checks.matrix("safe_svd", input)
    op = SafeSvd(**shape_checks.tolerance("safe_svd", input, rtol))
    return torch.return_types.linalg_svd(run_on_matrices(op, input))  # type: ignore[attr-defined]
