"""Stop a training run at the step that would damage the weights."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from torch import Tensor

from .._engine import check
from .._engine.compat import is_capturing_cuda_graph
from .explain import check_step, checked_loss
from .loop.hooks import current, observing_backward
from .loop.leaves import Leaves
from .loop.replay import replay, unexplained
from .loop.sizes import SUSPECT, gradients_of, read, square_limit, total_norm
from .report import NonFiniteError, Report
from .rerun.state import RandomState
from .torch_internals import unobserved
from .trace.callsite import find_callsite
from .trace.refusals import is_refusal
from .values import any_bad

Aux = TypeVar("Aux")


@overload
def guard(
    step: Callable[[], Tensor], *, has_aux: Literal[False] = False, verify: bool = False
) -> Tensor: ...
@overload
def guard(
    step: Callable[[], tuple[Tensor, Aux]], *, has_aux: Literal[True], verify: bool = False
) -> tuple[Tensor, Aux]: ...
def guard(step: Callable[[], Any], *, has_aux: bool = False, verify: bool = False) -> Any:
    """Run a step and its backward pass, and raise before the optimizer can use a bad gradient.

    Use it in place of `loss = step(); loss.backward()`. It checks the loss, every gradient and
    every gradient's square, which Adam keeps. Only if one is not finite does it run `step` again,
    with the same random numbers, to find the cause.

    Args:
        step: Takes no arguments and returns the loss. It must be repeatable: draw the batch
            outside it.
        has_aux: `step` returns `(loss, aux)`, where `aux` is anything else, such as the logits.
        verify: Tries the advice before giving it, as in `explain`.

    Returns:
        What `step` returned.

    Raises:
        NonFiniteError: With the cause in its `report`. The gradients stay as `backward` left
            them, so clear them before you go on.

    Example:
        >>> import torch, safeops as so
        >>> x = torch.tensor([4.0, 0.0], requires_grad=True)
        >>> try:
        ...     so.guard(lambda: x.sqrt().sum())
        ... except so.NonFiniteError as error:
        ...     print(error.report.op, error.report.phase)
        sqrt backward
    """
    check_step("guard", step)
    has_aux, verify = check.flag("guard", "has_aux", has_aux), check.flag("guard", "verify", verify)
    random_state = RandomState()

    def again() -> list[Tensor]:
        random_state.restore()
        return [_loss_in(step(), has_aux)]

    inner_losses: list[Tensor] = []
    searches: list[Leaves] = []

    def record(roots: list[Tensor]) -> None:
        inner_losses.extend(root for root in roots if root.numel() == 1)
        searches.append(Leaves(roots))

    try:
        with observing_backward(record):
            result = step()
    except Exception as error:
        _add_cause(error, again, verify)
        raise
    loss = _loss_in(result, has_aux)
    if not loss.requires_grad:
        raise ValueError(
            "guard: step returned a loss that doesn't require grad. Call guard outside "
            "torch.no_grad(), and don't detach the loss."
        )
    searches.append(Leaves([loss]))
    loss.backward()
    gradients = gradients_of({id(leaf): leaf for leaves in searches for leaf in leaves}.values())
    if not gradients:
        raise RuntimeError(
            "guard: backward left no gradient to check, as happens with FSDP or with an optimizer "
            "that runs in a hook. Call backward() yourself, and use safeops.explain on a bad step."
        )
    with unobserved():
        limit = (
            None if is_capturing_cuda_graph() else _exceeded_limit([loss, *inner_losses], gradients)
        )
    if limit is None:
        return result
    current().guard_has_raised()
    raise NonFiniteError(_report(again, loss, limit, verify))


def _loss_in(result: Any, has_aux: bool) -> Tensor:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError(
            f"guard: with has_aux=True, step must return (loss, aux), got "
            f"{check.describe(result)}. Put all that is not the loss into one value."
        )
    if is_pair and not has_aux:
        raise TypeError(
            "guard: step must return the loss as a floating-point tensor, got a pair. Pass "
            "has_aux=True for (loss, aux)."
        )
    return checked_loss("guard", result[0] if has_aux else result)


def _exceeded_limit(losses: list[Tensor], gradients: list[Tensor]) -> float | None:
    """None if all is well; inf for a NaN or inf; else the bound that a gradient is above."""
    loss, norm = read([total_norm(losses), total_norm(gradients)])
    # No element is above the norm, and float16's squares are the first to overflow.
    has_halves = any(gradient.itemsize <= 2 for gradient in gradients)
    if math.isfinite(loss) and norm < (200 if has_halves else SUSPECT):
        return None
    return math.inf if any_bad([*losses, *gradients]) else square_limit(gradients)


def _add_cause(error: Exception, again: Callable[[], list[Tensor]], verify: bool) -> None:
    """If torch refused a value, say where a replay finds it made."""
    if is_refusal(error) and (found := (replayed := replay(again)).outcome.diagnosis):
        error.add_note(f"safeops: {replayed.verified(found) if verify else found.report()}")


def _report(again: Callable[[], list[Tensor]], loss: Tensor, limit: float, verify: bool) -> Report:
    replayed = replay(again, limit=limit)
    if found := replayed.outcome.diagnosis:
        return replayed.verified(found) if verify else found.report()
    in_loss = not math.isfinite(loss.item())
    what = "the loss" if in_loss else "a gradient" if limit == math.inf else "a gradient's square"
    suggestion = "make sure that step is repeatable, and try safeops.explain on it"
    if not in_loss:
        suggestion = f"clear old gradients with torch.optim.Optimizer.zero_grad; {suggestion}"
    file, line, _ = find_callsite()
    obstacle = (
        f"{replayed.obstacle()}. The fault may lie in accumulated gradients, on another rank or in "
        "compiled code, or step may draw a new batch or use a generator of its own"
    )
    phase = "forward" if in_loss else "backward"
    report = unexplained(f"{what} is not finite, at {file}:{line}", phase, obstacle, suggestion)
    return dataclasses.replace(report, file=file, line=line)
