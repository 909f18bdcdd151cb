"""The orthogonal factor of a matrix's polar decomposition."""

from __future__ import annotations

import torch
from torch import Tensor

from .._engine import check
from .._engine.call import Call
from .._engine.public import public
from .._numerics import shape_checks
from .._numerics.exponents import normalised, peak_of, restored
from .._numerics.last_derivative import differentiable_once
from .._numerics.matrices import (
    Factorising,
    identity_like,
    minus_transpose,
    nan_where_spoiled,
    plus_transpose,
    reciprocal_unless,
    resolution,
    run_on_matrices,
    scaled_svd,
    without_noise,
)


class NearestRotation(Factorising):
    """With x = R S, the gradient is R X, where S X + X S is the skew part of 2 Rᵀ grad.

    That divides by sums of singular values, never by their differences.
    """

    proper: bool
    rtol: float

    def statistics(self, call: Call, x: Tensor) -> tuple[Tensor, ...]:
        u, values, vh, exponent = scaled_svd(x)
        values = without_noise(values, self.rtol)
        if self.proper:
            is_last = torch.arange(x.shape[-1], device=x.device) == x.shape[-1] - 1
            mirrors = torch.linalg.det(u @ vh)[..., None, None] < 0
            signs = torch.where(is_last & mirrors, -1, torch.ones_like(values))
            u, values = u * signs, values * signs
        return u, values, vh, exponent

    def value(self, call: Call, x: Tensor, *factors: Tensor) -> Tensor:
        u, _, vh, exponent = factors
        is_zero = self.flat(call, 0, x, *factors)
        return torch.where(is_zero, identity_like(x), nan_where_spoiled(u @ vh, exponent))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, *factors: Tensor) -> Tensor:
        u, values, vh, exponent = factors
        (grad, grad_exponent), (weights, weight_exponent) = normalised(grad), self._weights(values)
        turned = u @ (minus_transpose(u.mT @ grad @ vh.mT) * weights) @ vh
        return restored(turned, grad_exponent + weight_exponent - exponent)

    def differentiable_gradient(self, call: Call, grad: Tensor, x: Tensor) -> Tensor:
        factors = _, values, vh, exponent = self.statistics(call, x.detach())
        (grad, grad_exponent), (weights, weight_exponent) = normalised(grad), self._weights(values)

        def solve(right_side: Tensor) -> Tensor:
            return vh.mT @ (vh @ right_side @ vh.mT * weights) @ vh

        scaled = differentiable_once(self.name, x * (-exponent).exp2())
        rotation = run_on_matrices(self, scaled)
        spin = solve(minus_transpose(rotation.mT @ grad))
        # The change of S is 0, but gives the solution its derivative.
        stretch = plus_transpose(rotation.mT @ scaled) * 0.5
        change = (stretch - stretch.detach()) * weight_exponent.exp2()
        turned = rotation @ (spin - solve(change @ spin + spin @ change))
        turned = restored(turned, grad_exponent + weight_exponent - exponent)
        return torch.where(self.flat(call, 0, x, *factors), 0, turned)

    def flat(self, call: Call, wrt: int, x: Tensor, u: Tensor, *factors: Tensor) -> Tensor:
        return peak_of(factors[0]) == 0

    def outside(self, call: Call, x: Tensor, u: Tensor, values: Tensor, *others: Tensor) -> Tensor:
        """Where several are nearest: one element for each matrix."""
        ties = self._is_free(values).any(-1, keepdim=True)
        ties = ties if self.proper else ties | (values.mT == 0)
        first = torch.arange(x.shape[-1], device=x.device) == 0
        return ties.any(-2, keepdim=True) & first & first.unsqueeze(-1)

    def _is_free(self, values: Tensor) -> Tensor:
        """The planes in which turning the result doesn't change its distance."""
        is_plane = identity_like(values) == 0
        return is_plane & (values + values.mT <= resolution(values, self.rtol))

    def _weights(self, values: Tensor) -> tuple[Tensor, Tensor]:
        skipped = self._is_free(values) | (identity_like(values) == 1)
        return normalised(reciprocal_unless(skipped, values + values.mT))


@public
def nearest_rotation(input: Tensor, *, proper: bool = True, rtol: float | None = None) -> Tensor:
    """The rotation nearest to a square matrix, as in the Kabsch and Procrustes problems.

    That is ``U @ Vh`` of its SVD, with the last column of ``U`` flipped if it would be a mirror.
    Through ``torch.linalg.svd`` the gradient is NaN at equal singular values, as at every rotation.

    >>> a = torch.eye(2, requires_grad=True)
    >>> u, _, vh = torch.linalg.svd(a)
    >>> torch.autograd.grad((u @ vh)[1, 0], a)[0].isnan().all()
    tensor(True)
    >>> torch.autograd.grad(so.nearest_rotation(a)[1, 0], a)[0]
    tensor([[ 0.0000, -0.5000],
            [ 0.5000,  0.0000]])

    Args:
        input: Matrices of shape ``(..., n, n)``.
        proper: With ``False``, the nearest orthogonal matrix, whose determinant may be -1.
        rtol: A singular value or gap of at most this share of the largest counts as 0. By default
            16 eps, float32's for the half types.

    Edges:
        Where several are nearest, as for points on a line, it gives one of them, turning between
        them adds 0 to the gradient, and :func:`watch` reports it. A zero matrix gives the identity,
        with gradient 0. A matrix that holds a NaN or inf gives NaN. A third derivative raises.
    """
    name = "nearest_rotation"
    shape_checks.square(name, input)
    op = NearestRotation(check.flag(name, "proper", proper), shape_checks.rtol(name, rtol, input))
    return run_on_matrices(op, input)
