"""Name the cause of a NaN or inf in one step."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .report import Report


def explain(step: Callable[[], Tensor]) -> Report:
    """Run a step forward and backward, and name the line that made a NaN or inf.

    Only a value that reaches the loss or a gradient counts, so a causal mask of `-inf` is no
    fault, and neither is NaN padding that is masked out. `step` runs once, eagerly even where it
    is compiled. Gradients, buffers and the random state are left as they were.

    Args:
        step: Takes no arguments and returns the loss. It doesn't call `backward`.

    Returns:
        A report that prints as a few lines. It has `ok`, and if that is false: `phase`
        (`"input"`, `"forward"` or `"backward"`), `op`, `file`, `line`, `module` (its path in the
        model, or None) and `suggestion`.

    Example:
        >>> import torch, safeops as so
        >>> x = torch.tensor([0.5, 1.0], requires_grad=True)
        >>> report = so.explain(lambda: x.acos().sum())
        >>> report.ok, report.phase, report.op
        (False, 'backward', 'acos')
        >>> so.explain(lambda: (x * 0.9).acos().sum()).ok
        True
    """
    check_step("explain", step)
    return explain_with_limit(step, math.inf)


def explain_with_limit(step: Callable[[], Tensor], limit: float) -> Report:
    """`explain`, where a gradient above `limit` in magnitude is a fault too."""
    from .tracer import trace  # on first use, to keep `import safeops` cheap

    with torch.compiler.set_stance("force_eager"):
        return trace(lambda: [checked_loss("explain", step())], "the loss", limit)


def check_step(function: str, step: object) -> None:
    if not callable(step):
        raise TypeError(
            f"{function}: step must be a function that computes the loss, got "
            f"{type(step).__name__}. Write {function}(lambda: loss_fn(model(x), y))."
        )


def checked_loss(function: str, loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        got = f"a {loss.dtype} tensor" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(
            f"{function}: step must return the loss as a floating-point tensor, got {got}. "
            "Return the tensor on which you would call backward()."
        )
    if loss.numel() != 1:
        raise ValueError(
            f"{function}: step must return a loss with one element, got shape "
            f"{tuple(loss.shape)}. Reduce it with .mean() or .sum()."
        )
    return loss
