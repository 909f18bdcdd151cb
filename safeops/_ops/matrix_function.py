"""Any function of a symmetric matrix's eigenvalues, written by the caller.

The caller's function runs outside the operator, so autograd reaches the tensors that it closes
over. The operator is handed its values and slopes, and gives the matrix its gradient.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy

from .._engine import Call, cast, check, compat
from .._engine.arithmetic import clamp_finite, is_infinite, is_nan
from .._numerics import shape_checks
from .._numerics.exponents import normalised, peak_of, restored
from .._numerics.factorisations import Decomposed
from .._numerics.matrices import diagonal_of
from .._numerics.matrix_operators import OnMatrices, run_on_matrices, without_derivative
from .._numerics.refusals import refuse
from .._numerics.spectral import derivative, recomposed
from .decompositions import SafeEigh, safe_eigh

_NO_SECOND_DERIVATIVE = (
    "matrix_function has first derivatives, but no second. safe_sqrtm, safe_powm, safe_logm and "
    "clamp_eigenvalues have both."
)


class Eigenbasis(SafeEigh):
    name = "matrix_function"
    returns_float32 = True

    def outside_domain(self, call: Call, x: Tensor, stats: Decomposed) -> Any:
        """A tie is no edge of a matrix function."""


class Evaluated(NamedTuple):
    input: Tensor
    #: `fn` of the eigenvalues, which are the `points`. Both are rows.
    outputs: Tensor
    vectors: Tensor
    points: Tensor
    #: `fn` and its slope midway between each two points, if the input needs a derivative.
    midway_outputs: Any
    midway_slopes: Any
    mask: None = None


class MatrixFunction(OnMatrices):
    arguments = ("input", "fn")
    Operands = Evaluated

    def value(self, call: Call, x: Evaluated) -> Tensor:
        if x.midway_outputs is not None:
            eps = torch.finfo(x.outputs.dtype).eps
            change = (diagonal_of(x.midway_outputs) - x.outputs).abs()
            refuse(
                change > math.sqrt(eps) * peak_of(x.outputs).clamp_min(math.sqrt(eps)),
                ValueError,
                "matrix_function: fn must be elementwise, got one whose result depends on the "
                "other eigenvalues. Scale the matrix or the result instead, such as by its trace.",
            )
        return recomposed(x.vectors, *normalised(x.outputs))

    def gradient(self, call: Call, wrt: int, grad: Tensor, x: Evaluated) -> Tensor:
        if wrt == 0:
            return derivative(x.vectors, _divided_differences(call, x), 0, grad)
        grad, exponent = normalised(grad)
        return restored((x.vectors * (grad @ x.vectors)).sum(-2, keepdim=True), exponent)

    def differentiable_gradient(self, call: Call, wrt: int, grad: Tensor, x: Evaluated) -> Tensor:
        return _final(self.gradient(call, wrt, grad, x), grad, x)

    def tangent(self, call: Call, wrt: int, tangent: Tensor, x: Evaluated) -> Tensor:
        if wrt == 0:
            return self.differentiable_gradient(call, wrt, tangent, x)
        return _final(recomposed(x.vectors, *normalised(tangent)), tangent, x)


def _final(result: Tensor, incoming: Tensor, x: Evaluated) -> Tensor:
    """A first derivative that is 0 where nothing came in, and raises if it is differentiated."""
    result = torch.where((peak_of(incoming) == 0) & is_nan(result), 0, result)
    for operand in (x.input, x.outputs):
        result = result * without_derivative(_NO_SECOND_DERIVATIVE, operand)
    return result


def _midpoints(points: Tensor) -> Tensor:
    return torch.where(points == points.mT, points, points / 2 + points.mT / 2)


def _divided_differences(call: Call, x: Evaluated) -> Tensor:
    """`(fn(a) - fn(b)) / (a - b)` for each pair of points.

    For a close pair that quotient is mostly rounding, so Simpson's rule on the slope stands in.
    """
    eps = torch.finfo(x.outputs.dtype).eps
    points, outputs, middle = map(call.widen, (x.points, x.outputs.detach(), x.midway_slopes))
    # As in `safe_sqrtm`, an infinite slope within the null space counts as 0.
    middle = torch.where((points == 0) & (points.mT == 0) & is_infinite(middle), 0, middle)
    ends, rise, run = diagonal_of(middle), outputs - outputs.mT, points - points.mT
    simpson = (ends + ends.mT + 4 * middle) / 6

    # Where the slope is a straight line, only a jump can make Simpson's rule wrong. So the
    # quotient may differ by the digits that `fn` loses on the way, as `log(1 + w)` does.
    is_straight = (ends + ends.mT - 2 * middle).abs() < 4 * math.sqrt(eps) * middle.abs()
    sizes = outputs.abs() + outputs.abs().mT
    lost = math.sqrt(eps) * (sizes + middle.abs() * _midpoints(points).abs().clamp_min(1))
    agrees = (simpson * run - rise).abs() <= torch.where(is_straight, lost, eps * sizes)
    return torch.where(agrees | (run == 0), simpson, rise / run)


def _evaluate(fn: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    # A copy, since `fn` may work in place.
    outputs = fn(points.clone())
    check.tensor("matrix_function", "the result of fn", outputs)
    if outputs.shape != points.shape:
        raise ValueError(
            f"matrix_function: fn must be elementwise, got shape {tuple(outputs.shape)} from "
            f"{tuple(points.shape)}. A tensor that it closes over must broadcast to (..., n)."
        )
    return cast(outputs, points.dtype)


def _midway(fn: Callable[[Tensor], Tensor], input: Tensor, points: Tensor) -> tuple[Any, Any]:
    """`Evaluated.midway_outputs` and `midway_slopes`."""
    is_compiling = torch.compiler.is_dynamo_compiling()
    if not (is_compiling or compat.needs_derivative(input)):
        return None, None
    with contextlib.nullcontext() if is_compiling else compat.without_saved_tensor_hooks():
        # The extra axis goes in front, where it broadcasts with whatever `fn` closes over.
        grid = _midpoints(points).movedim(-2, 0)
        outputs, pull_back = torch.func.vjp(lambda w: _evaluate(fn, w), grid)[:2]
        (slopes,) = pull_back(torch.ones_like(outputs))
    return outputs.detach().movedim(0, -2), slopes.detach().movedim(0, -2)


def matrix_function(
    input: Tensor, fn: Callable[[Tensor], Tensor], *, rtol: float | None = None
) -> Tensor:
    """A function of a symmetric matrix's eigenvalues: ``V @ diag(fn(w)) @ V.mT``.

    Written on ``torch.linalg.eigh``, its gradient is NaN at repeated eigenvalues, and no gradient
    of ``eigh`` could be right there. This one is, also for the tensors that ``fn`` closes over.

    >>> a = torch.zeros(2, 2, requires_grad=True)
    >>> w, v = torch.linalg.eigh(a)
    >>> torch.autograd.grad((v * w.sigmoid() @ v.mT)[0, 1], a)[0].isnan().all()
    tensor(True)
    >>> torch.autograd.grad(so.matrix_function(a, torch.sigmoid)[0, 1], a)[0]
    tensor([[0.0000, 0.1250],
            [0.1250, 0.0000]])

    Args:
        input: Symmetric matrices of shape ``(..., n, n)``.
        fn: An elementwise function in torch or safeops operators. It is called on the eigenvalues,
            of shape ``(..., n)``, and for a gradient on the midpoints of their pairs, of shape
            ``(n, ..., n)``. Half types arrive as float32.
        rtol: As in :func:`safe_sqrtm`.

    Edges:
        An eigenvalue that is only rounding reaches ``fn`` as exactly 0, where an infinite slope
        counts as 0. A matrix that holds a NaN or inf gives NaN, as does a result of ``fn`` that is
        not finite. A second derivative raises.
    """
    if not callable(fn):
        raise TypeError(
            f"matrix_function: fn must be a function of the eigenvalues, got {check.describe(fn)}. "
            "Pass one such as torch.exp."
        )
    # Before torch 2.13, Dynamo takes every compile for an export.
    can_tell = compat.VERSION >= (2, 13) or not torch.compiler.is_dynamo_compiling()
    if isinstance(input, Proxy) or (can_tell and compat.is_shipping()):
        # These graphs can't hold a derivative of `fn`.
        factors = safe_eigh(input, rtol=rtol)
        vectors = factors.eigenvectors
        return vectors * fn(factors.eigenvalues).unsqueeze(-2) @ vectors.mT
    name = "matrix_function"
    shape_checks.square(name, input)
    dtype = shape_checks.float_dtype(input)
    basis = Eigenbasis(**shape_checks.tolerance(name, input, rtol))
    values, vectors = run_on_matrices(basis, input.detach())
    # The vectors keep the NaN. In `fn` it would give NaN gradients even for an unused matrix.
    values = values.nan_to_num(1.0)
    outputs, points = _evaluate(fn, values).unsqueeze(-2), values.unsqueeze(-2)
    operands = Evaluated(input, outputs, vectors, points, *_midway(fn, input, points))
    result = run_on_matrices(MatrixFunction(), *operands)
    if result.dtype is dtype:
        return result
    # A saturated value keeps its gradient.
    return (clamp_finite(result.detach(), dtype) + (result - result.detach())).to(dtype)
