"""Name the cause of a NaN or inf in one step."""

import math
from collections.abc import Callable

from torch import Tensor

from .._engine import check
from .report import Report
from .rerun.dry_run import dry_run
from .rerun.verify import verified_report
from .torch_internals import eagerly


def explain(step: Callable[[], Tensor], *, verify: bool = False) -> Report:
    """Run a step forward and backward, and name the line and the cause of a NaN or inf.

    Only a value that reaches a loss, a gradient or a parameter counts, so a causal mask of `-inf`
    is no fault, and neither is NaN padding that is masked out. `step` runs once, eagerly even
    where it is compiled. Parameters, gradients, buffers, optimizers and the random state are left
    as they were. If `step` raises over a value, the exception goes on with the report as a note.

    Args:
        step: Takes no arguments and returns the loss. It may call `backward` and optimizers.
        verify: Tries the advice before giving it. `step` then runs several more times, in float64
            and with the fix in place, so it must be repeatable.

    Returns:
        A report that prints as a few lines. It has `ok`, and if that is false: `phase`
        (`"input"`, `"forward"`, `"backward"` or `"update"`), `op`, `file`, `line`, `module` (its
        path in the model, or None), `cause` (`"edge"`, `"precision"`, `"domain"`, `"data"`,
        `"update"` or `"divergence"`), `suggestion`, and `verified` (True if that fix was run and
        held, False if every fix that was tried failed, else None).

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
    verify = check.flag("explain", "verify", verify)

    def run() -> list[Tensor]:
        return [checked_loss("explain", step())]

    with eagerly():
        outcome = dry_run(run, "the loss")
        if verify and outcome.diagnosis:
            return outcome.deliver(verified_report(outcome.diagnosis, run, math.inf))
        return outcome.report()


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
