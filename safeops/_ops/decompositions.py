"""Eigenvectors and singular vectors, with a gradient where their values are equal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine.arithmetic import clamp_finite
from .._engine.call import Call
from .._engine.public import public
from .._numerics import shape_checks
from .._numerics.exponents import exponent_of, normalised, peak_of, restored
from .._numerics.matrices import (
    Factorising,
    minus_transpose,
    nan_where_spoiled,
    plus_transpose,
    reciprocal_unless,
    resolution,
    run_on_matrices,
    scaled_eigh,
    scaled_svd,
    without_noise,
)


def _ties(values: Tensor, rtol: float) -> Tensor:
    """Which pairs of a sorted row are joined by gaps that count as 0. Each value is its own tie."""
    values = values.detach()
    steps = values - torch.cat([values[..., :1], values[..., :-1]], -1)
    groups = (~(steps.abs() <= resolution(values, rtol))).to(values.dtype).cumsum(-1)
    return groups == groups.mT


def _has_a_twin(values: Tensor, rtol: float) -> Tensor:
    return _ties(values, rtol).sum(-1) > 1


class SafeEigh(Factorising):
    results = 2
    counterpart = "linalg_eigh"

    rtol: float

    def statistics(self, call: Call, x: Tensor) -> tuple[Tensor, ...]:
        values, vectors, exponent = scaled_eigh(x)
        return without_noise(values, self.rtol), vectors, exponent

    def value(self, call: Call, x: Tensor, *factors: Tensor) -> tuple[Tensor, ...]:
        values, vectors, exponent = factors
        return restored(values, exponent).squeeze(-2), nan_where_spoiled(vectors, exponent)

    def gradient(
        self, call: Call, wrt: int, grad: Sequence[Tensor], x: Tensor, *factors: Tensor
    ) -> Tensor:
        values, vectors, exponent = factors
        by_values = plus_transpose(vectors * (grad[0] * 0.5).unsqueeze(-2) @ vectors.mT)
        by_vectors, grad_exponent = normalised(grad[1])
        weights = reciprocal_unless(_ties(values, self.rtol), values - values.mT)
        weights, weight_exponent = normalised(weights)
        turned = plus_transpose(vectors @ (vectors.mT @ by_vectors * weights) @ vectors.mT)
        turned = restored(turned, grad_exponent + weight_exponent - exponent - 1)
        return by_values + clamp_finite(turned)

    def differentiable_gradient(self, call: Call, grad: Sequence[Tensor], x: Tensor) -> Tensor:
        scaled, exponent = normalised(x)
        values, vectors = run_on_matrices(self, scaled)
        return self.gradient(call, 0, grad, x, values.unsqueeze(-2), vectors, exponent)

    def outside(self, call: Call, x: Tensor, values: Tensor, *others: Tensor) -> Tensor:
        return _has_a_twin(values, self.rtol)


class SafeSvd(Factorising):
    results = 3
    counterpart = "linalg_svd"

    rtol: float

    def statistics(self, call: Call, x: Tensor) -> tuple[Tensor, ...]:
        u, values, vh, exponent = scaled_svd(x)
        return u, without_noise(values, self.rtol), vh, exponent

    def value(self, call: Call, x: Tensor, *factors: Tensor) -> tuple[Tensor, ...]:
        u, values, vh, exponent = factors
        values = restored(values, exponent).squeeze(-2)
        return nan_where_spoiled(u, exponent), values, nan_where_spoiled(vh, exponent)

    def gradient(
        self, call: Call, wrt: int, grad: Sequence[Tensor], x: Tensor, *factors: Tensor
    ) -> Tensor:
        u, values, vh, exponent = factors
        # Halved, since an element of u may be rounded to just above 1.
        by_values = u * torch.where(values == 0, 0, grad[1].unsqueeze(-2) * 0.5) @ vh * 2
        grad_exponent = exponent_of(torch.maximum(peak_of(grad[0]), peak_of(grad[2])))
        by_u, by_vh = (part * (-grad_exponent).exp2() for part in (grad[0], grad[2]))
        turned, weight_exponent = self._turn(by_u, by_vh, u, values, vh)
        return by_values + clamp_finite(
            restored(turned, grad_exponent + weight_exponent - exponent)
        )

    def _turn(
        self, by_u: Tensor, by_vh: Tensor, u: Tensor, values: Tensor, vh: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The part of the gradient that turns the vectors, and the exponent of its scale."""
        sums = values + values.mT
        over_sums = reciprocal_unless(sums == 0, sums)
        over_gaps = reciprocal_unless(_ties(values, self.rtol), values - values.mT)
        exponent = exponent_of(torch.maximum(peak_of(over_sums), peak_of(over_gaps)))
        unit = (-exponent).exp2()
        left, right = u.mT @ by_u, vh @ by_vh.mT
        # Turning U and V together changes nothing at a tie. Turning them apart does.
        together, apart = minus_transpose(left + right), minus_transpose(left - right)
        inner = (together * (over_gaps * unit) + apart * (over_sums * unit)) * 0.5
        inverse = reciprocal_unless(values == 0, values) * unit
        if u.shape[-2] > vh.shape[-1]:
            return (u @ inner + (by_u - u @ left) * inverse) @ vh, exponent
        if u.shape[-2] < vh.shape[-1]:
            return u @ (inner @ vh + inverse.mT * (by_vh - right.mT @ vh)), exponent
        return u @ inner @ vh, exponent

    def differentiable_gradient(self, call: Call, grad: Sequence[Tensor], x: Tensor) -> Tensor:
        scaled, exponent = normalised(x)
        u, values, vh = run_on_matrices(self, scaled)
        return self.gradient(call, 0, grad, x, u, values.unsqueeze(-2), vh, exponent)

    def outside(self, call: Call, x: Tensor, u: Tensor, values: Tensor, *others: Tensor) -> Tensor:
        return _has_a_twin(values, self.rtol)


@public
def safe_eigh(input: Tensor, *, rtol: float | None = None) -> Any:
    """The eigenvalues, in ascending order, and the eigenvectors of a symmetric matrix.

    The gradient of ``torch.linalg.eigh`` is NaN if any two eigenvalues are equal, even when the
    loss uses neither. **For** ``V @ diag(f(w)) @ V.mT`` **this one is wrong there**, as any
    gradient of ``eigh`` must be: use :func:`safe_sqrtm`, :func:`safe_powm`, :func:`safe_logm` or
    :func:`clamp_eigenvalues`.

    >>> a = torch.tensor([1.0, 1.0, 3.0]).diag().requires_grad_()
    >>> top = torch.linalg.eigh(a).eigenvectors[:, -1]
    >>> torch.autograd.grad(top[0] * top[2], a)[0][0]
    tensor([nan, nan, nan])
    >>> top = so.safe_eigh(a).eigenvectors[:, -1]
    >>> torch.autograd.grad(top[0] * top[2], a)[0][0]
    tensor([0.0000, 0.0000, 0.2500])

    Args:
        input: Matrices of shape ``(..., n, n)``. Their symmetric part is read.
        rtol: An eigenvalue, or a gap between neighbours, of at most this share of the largest
            counts as 0. By default 16 eps, float32's for the half types.

    Returns:
        torch's named tuple ``(eigenvalues, eigenvectors)``, with the vectors in columns.

    Edges:
        Turning within a group of equal eigenvalues adds 0 to the gradient, so that is true for a
        loss that sees the group only through its subspace and symmetric functions of its values.
        Second derivatives are only finite there, and :func:`watch` reports the tie. A matrix that
        holds a NaN or inf gives NaN.
    """
    name = "safe_eigh"
    shape_checks.square(name, input)
    op = SafeEigh(shape_checks.rtol(name, rtol, input))
    return torch.return_types.linalg_eigh(run_on_matrices(op, input))  # type: ignore[attr-defined]


@public
def safe_svd(input: Tensor, *, rtol: float | None = None) -> Any:
    """The reduced singular value decomposition, ``input = U @ diag(S) @ Vh``.

    The gradient of ``torch.linalg.svd`` is NaN if any two singular values are equal, even when the
    loss uses neither. **For** ``U @ diag(f(S)) @ Vh`` **this one is wrong there**, as for
    :func:`safe_eigh`. For ``U @ Vh``, use :func:`nearest_rotation`.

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
        As :func:`safe_eigh`. A singular value of 0 has gradient 0.
    """
    name = "safe_svd"
    shape_checks.matrix(name, input)
    op = SafeSvd(shape_checks.rtol(name, rtol, input))
    return torch.return_types.linalg_svd(run_on_matrices(op, input))  # type: ignore[attr-defined]
