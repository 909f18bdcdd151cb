"""The orthogonal factor of a matrix's polar decomposition."""

import torch
from torch import Tensor

from .._engine import Call, cast, check, public
from .._numerics import shape_checks
from .._numerics.exponents import normalised, peak_of, propagate_nan, restored
from .._numerics.factorisations import Decomposed, Truncating, svd
from .._numerics.matrices import identity_like, minus_transpose, plus_transpose, reciprocal_unless
from .._numerics.matrix_operators import differentiable_once, run_on_matrices


class NearestRotation(Truncating[Decomposed]):
    """With x = R S, the gradient is R X, where S X + X S is the skew part of 2 Rᵀ grad.

    That divides by sums of singular values, never by their differences.
    """

    proper: bool

    def statistics(self, call: Call, x: Tensor) -> Decomposed:
        """An SVD with signed values. Its `ties` are the planes in which turning is free."""
        factors = svd(call, x.detach(), self.tolerance).ordered(descending=True)
        u, values, v, gap_noise = factors.left, factors.values, factors.right, factors.gap_noise
        if self.proper:
            is_last = torch.arange(x.shape[-1], device=x.device) == x.shape[-1] - 1
            mirrors = torch.linalg.det(u @ v.mT)[..., None, None] < 0
            signs = torch.where(is_last & mirrors, -1, 1)
            u, values = u * signs, values * signs
        # A mirror's last value is negative, so there a sum is a gap.
        sums = values + values.mT
        is_free = sums <= torch.where(values.minimum(values.mT) < 0, gap_noise + gap_noise.mT, 0)
        return Decomposed(u, values, v.mT, factors.exponent, is_free & (identity_like(x) == 0))

    def value(self, call: Call, x: Tensor, stats: Decomposed) -> Tensor:
        rotation = propagate_nan(stats.u @ stats.vh, stats.exponent)
        is_zero = self.zero_gradient_where(call, 0, x, stats)
        result = torch.where(is_zero, identity_like(x), rotation)
        return self.with_own_derivative(result, call, x, stats)

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Tensor, stats: Decomposed) -> Tensor:
        u, vh, exponent = stats.u, stats.vh, stats.exponent
        (grad, grad_exponent), (weights, weight_exponent) = normalised(grad), _weights(stats)
        turned = u @ (minus_transpose(u.mT @ grad @ vh.mT) * weights) @ vh
        return restored(turned, grad_exponent + weight_exponent - exponent)

    def gradient_of_finite(self, call: Call, grad: Tensor, x: Tensor) -> Tensor:
        stats = self.statistics(call, x)
        vh, exponent = stats.vh, stats.exponent
        (grad, grad_exponent), (weights, weight_exponent) = normalised(grad), _weights(stats)

        def solve(right_side: Tensor) -> Tensor:
            return vh.mT @ (vh @ right_side @ vh.mT * weights) @ vh

        scaled = differentiable_once(self.name, restored(x, -exponent))
        rotation = run_on_matrices(self, scaled)
        spin = solve(minus_transpose(rotation.mT @ grad))
        # The change of S is 0, but gives the solution its derivative.
        stretch = plus_transpose(rotation.mT @ scaled) * 0.5
        change = restored(stretch - stretch.detach(), weight_exponent)
        turned = rotation @ (spin - solve(change @ spin + spin @ change))
        turned = restored(turned, grad_exponent + weight_exponent - exponent)
        return torch.where(self.zero_gradient_where(call, 0, x, stats), 0, turned)

    def zero_gradient_where(self, call: Call, wrt: int, x: Tensor, stats: Decomposed) -> Tensor:
        return peak_of(stats.values) == 0

    def outside_domain(self, call: Call, x: Tensor, stats: Decomposed) -> Tensor:
        """Where several are nearest: one element for each matrix."""
        ties = stats.ties.any(-1, keepdim=True)
        ties = ties if self.proper else ties | (stats.values.mT == 0)
        first = torch.arange(x.shape[-1], device=x.device) == 0
        return ties.any(-2, keepdim=True) & first & first.unsqueeze(-1)


def _weights(stats: Decomposed) -> tuple[Tensor, Tensor]:
    """One over each sum of two values, over a power of two, and its exponent."""
    skipped = stats.ties | (identity_like(stats.values) == 1)
    weights, exponent = normalised(reciprocal_unless(skipped, stats.values + stats.values.mT))
    return cast(weights, stats.u.dtype), exponent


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
        rtol: As in :func:`safe_svd`.

    Edges:
        Where several are nearest, as for points on a line, it gives one of them, turning between
        them adds 0 to the gradient, and :func:`watch` reports it. A zero matrix gives the identity,
        with gradient 0. A matrix that holds a NaN or inf gives NaN. A third derivative raises.
    """
    name = "nearest_rotation"
    shape_checks.square(name, input)
    proper = check.flag(name, "proper", proper)
    op = NearestRotation(**shape_checks.tolerance(name, input, rtol), proper=proper)
    return run_on_matrices(op, input)
