"""Stop a training run at the step that would damage the weights."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor

from .._engine import check
from .callsite import find_callsite
from .explain import check_step, checked_loss, explain_with_limit
from .hooks import recording_backward
from .leaves import Leaves
from .report import Report
from .state import RandomState
from .torch_internals import norms
from .values import float_parts, has_bad_elements, readable, summed

Aux = TypeVar("Aux")


class NonFiniteError(FloatingPointError):
    """Raised by `detect` and `guard` when a loss, a gradient or a parameter is not finite.

    Attributes:
        report: The cause, as `explain` reports it.
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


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

    def replay(limit: float) -> Report:
        after_step = RandomState()
        random_state.restore()
        try:
            return explain_with_limit(lambda: _loss_in(step(), has_aux), limit, verify)
        finally:
            after_step.restore()

    inner_losses: list[Tensor] = []
    searches: list[Leaves] = []

    def record(roots: list[Tensor]) -> None:
        inner_losses.extend(root for root in roots if root.numel() == 1)
        searches.append(Leaves(roots))

    try:
        with recording_backward(record):
            result = step()
    except Exception as error:
        _add_cause(error, replay)
        raise
    loss = _loss_in(result, has_aux)
    if not loss.requires_grad:
        raise ValueError(
            "guard: step returned a loss that doesn't require grad. Call guard outside "
            "torch.no_grad(), and don't detach the loss."
        )
    searches.append(Leaves([loss]))
    loss.backward()
    gradients = {id(g): g for leaves in searches for g in leaves.gradients()}.values()
    if not gradients:
        raise RuntimeError(
            "guard: backward left no gradient to check, as happens with FSDP or with an optimizer "
            "that runs in a hook. Call backward() yourself, and use safeops.explain on a bad step."
        )
    with torch.no_grad():
        limit = _exceeded_limit(
            float_parts([loss, *inner_losses]), float_parts(map(summed, gradients))
        )
    if limit is None:
        return result
    report = replay(limit)
    raise NonFiniteError(_not_reproduced(loss, limit) if report.ok else report)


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


def _add_cause(error: Exception, replay: Callable[[float], Report]) -> None:
    """If torch refused a value, copy the report that a replay puts on the same error."""
    from .refusals import is_refusal  # on first use, to keep `import safeops` cheap

    if is_refusal(error):
        try:
            replay(math.inf)
        except type(error) as again:
            for note in getattr(again, "__notes__", []):
                error.add_note(note)


def _square_limit(dtype: torch.dtype) -> float:
    return math.sqrt(torch.finfo(dtype).max)


def _exceeded_limit(loss: list[Tensor], gradients: list[Tensor]) -> float | None:
    """None if all is well; inf for a NaN or inf; else the bound that a gradient is above."""
    if any(has_bad_elements(part) for part in loss):
        return math.inf
    groups: defaultdict[Any, list[Tensor]] = defaultdict(list)
    for gradient in gradients:
        groups[gradient.device, gradient.dtype].append(gradient)
    # No element is above its tensor's norm, so one number clears a whole group.
    suspects = [
        gradient
        for (_, dtype), group in groups.items()
        if not torch.stack(norms([*map(readable, group)])).max().item() < _square_limit(dtype) / 2
        for gradient in group
    ]
    if any(has_bad_elements(gradient) for gradient in suspects):
        return math.inf
    too_large = (g for g in suspects if has_bad_elements(g, _square_limit(g.dtype)))
    return min((_square_limit(gradient.dtype) for gradient in too_large), default=None)


def _not_reproduced(loss: Tensor, limit: float) -> Report:
    in_loss = not math.isfinite(loss.item())
    what = "the loss" if in_loss else "a gradient" if limit == math.inf else "a gradient's square"
    suggestion = "make sure that step is repeatable, and try safeops.explain on it"
    if not in_loss:
        suggestion = f"clear old gradients with torch.optim.Optimizer.zero_grad; {suggestion}"
    file, line, _ = find_callsite()
    return Report(
        ok=False,
        phase="forward" if in_loss else "backward",
        file=file,
        line=line,
        suggestion=suggestion,
        _text=(
            f"{what} is not finite, but a replay of the step was fine\n"
            f"  at {file}:{line}\n"
            "  the fault may lie in accumulated gradients, on another rank or in compiled code,\n"
            "  or step may draw a new batch or use a generator of its own\n"
            f"  fix: {suggestion}"
        ),
    )
