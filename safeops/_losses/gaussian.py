"""The negative log-likelihood of a normal distribution."""

import functools
import math
from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._engine import Call, cast, check, public
from .._numerics.normal import LOG_ROOT_2_PI, Residual
from .checks import parameter
from .pointwise import PointwiseLoss, Reduction, floored, run_loss

P = ParamSpec("P")


class GaussianNllLoss(PointwiseLoss):
    arguments = ("input", "target", "log_var")

    full: bool

    def term(self, call: Call, weight: Tensor, x: Tensor, y: Tensor, log_var: Tensor) -> Tensor:
        residual = Residual(call, x, y, log_var)
        misfit, width = residual.half_square(weight), weight * 0.5 * log_var
        width = width + weight * LOG_ROOT_2_PI if self.full else width
        total = floored(call, width, weight, log_var, log_var) + misfit
        return torch.where((log_var == -math.inf) & ((x - y).abs() > 0), math.inf, total)

    def term_gradient(
        self, call: Call, wrt: int, grad: Tensor, x: Tensor, y: Tensor, log_var: Tensor
    ) -> Tensor:
        residual = Residual(call, x, y, log_var)
        if wrt == 2:
            return grad * 0.5 - cast(residual.half_square(grad), grad.dtype)
        slope = cast(residual.slope(grad), grad.dtype)
        return -slope if wrt else slope


def _as_log_var(var: object, input: object) -> str:
    """The code that means what `var` does in torch."""
    if not isinstance(var, Tensor):
        return "math.log(var)"
    # torch gives such a variance to each row, where broadcasting would give it to each column.
    per_row = isinstance(input, Tensor) and var.ndim > 0 and var.shape == input.shape[:-1]
    return "var.log().unsqueeze(-1)" if per_row else "var.log()"


def refuses_var(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Explains what to pass if it gets torch's `var`, by name or by position."""
    positional = function.__code__.co_argcount

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        if len(args) > positional or "var" in kwargs:
            input = args[positional - 2] if len(args) > positional - 2 else kwargs.get("input")
            var = args[positional] if len(args) > positional else kwargs["var"]
            raise TypeError(
                "gaussian_nll_loss: takes log_var by name, got var or a third positional argument. "
                "A variance at or below 0 has no gradient to come back with, so predict its "
                "logarithm and pass log_var=. For a fixed variance, pass "
                f"log_var={_as_log_var(var, input)}."
            )
        return function(*args, **kwargs)

    return checked


@public
@refuses_var
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    *,
    log_var: Tensor | float,
    full: bool = False,
    reduction: Reduction = "mean",
    mask: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """``(log_var + (input - target)**2 / exp(log_var)) / 2``, with no floor on the variance.

    torch's clamps the variance at 1e-6, which changes the loss of any data on a small scale.
    Written out, it is NaN once the variance underflows.

    >>> x, log_var = torch.ones(1), torch.tensor([-200.0])
    >>> (log_var + (x - x).square() / log_var.exp()).mean() / 2
    tensor(nan)
    >>> so.gaussian_nll_loss(x, x, log_var=log_var)
    tensor(-100.)

    Args:
        input: The predicted means.
        target: The observations, which broadcast to the input's shape.
        log_var: The logarithms of the variances, which broadcast to the input's shape.
        full: Whether to add the constant ``log(2 * pi) / 2``.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        mask: Which terms count, or their weights, as in :func:`masked_mean`.
        group: A process group whose ranks' terms all count in the mean.

    Edges:
        A loss that doesn't fit saturates and keeps its gradient. A ``log_var`` of -inf gives -inf
        for a perfect fit and inf for any other. A mean of nothing is 0.
    """
    name = "gaussian_nll_loss"
    log_var = parameter(name, "log_var", log_var, input)
    op = GaussianNllLoss(reduction=reduction, full=check.flag(name, "full", full))
    return run_loss(op, input, target, log_var, mask=mask, group=group)
