"""Find the cause of a NaN or inf in any training loop."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Literal

from .._engine import check
from . import what_torch_lacks
from .loop.run import Log, Run, Settings, file_to_write
from .report import NonFiniteError


def detect(
    trace_from: int | None = None,
    *,
    on_fault: Literal["raise", "skip"] = "raise",
    verify: bool = True,
    save: str | os.PathLike[str] | None = None,
) -> contextlib.AbstractContextManager[Run]:
    """Stop a training loop at its first NaN or inf, and say what caused it.

    Put it around your own loop or a framework's, and leave it on: a healthy step is only recorded
    and checked, and its results stay the same to the bit. When a NaN or inf reaches a loss or a
    gradient, or is computed into a parameter, a buffer or an optimizer's state, that step is run
    again under a tracer to find the line. An overflow that a `GradScaler` skips is no fault. With
    several processes, all ranks stop or skip at the same update. `python -m safeops train.py` runs
    a whole program under it.

    Args:
        trace_from: The optimizer step, counted from 0, from which every operator is traced as it
            runs. That is slow, and needed only when a report asks for it.
        on_fault: `"raise"` stops before the update, wherever the fault is known by then. `"skip"`
            logs the report, drops that update and puts the buffers back. It raises after 20 skips
            in a row, and where dropping the update would not undo the fault.
        verify: Tries the advice before giving it, as in `explain`.
        save: A file for the first step that fails: its inputs, weights and random state.

    Returns:
        A context manager. It yields an object with `reports`, one for each line at fault,
        `updates`, the number of optimizer steps that were checked, and `skipped`, how many of
        those were dropped. Each report is also logged once, to the logger `"safeops"`.

    Raises:
        NonFiniteError: With the cause in its `report`, as `explain` gives it, and the `step`.

    Example:
        >>> import torch, safeops as so
        >>> x = torch.tensor([2.0], requires_grad=True)
        >>> optimizer = torch.optim.SGD([x], lr=1.0)
        >>> try:
        ...     with so.detect():
        ...         for _ in range(10):
        ...             optimizer.zero_grad()
        ...             x.square().sum().sqrt().backward()
        ...             optimizer.step()
        ... except so.NonFiniteError as error:
        ...     print(error.report.step, error.report.op, error.report.cause)
        2 sqrt edge
    """
    if trace_from is not None and check.integer("detect", "trace_from", trace_from) < 0:
        raise ValueError(
            f"detect: trace_from must be at least 0, got {trace_from}. Pass None never to trace."
        )
    if on_fault not in ("raise", "skip"):
        raise ValueError(f"detect: on_fault must be 'raise' or 'skip', got {on_fault!r}.")
    verify = check.flag("detect", "verify", verify)
    if not isinstance(save, str | os.PathLike | None):
        raise TypeError(
            f"detect: save must be a path, got {type(save).__name__}. Write save='fault.pt'."
        )
    path = None if save is None else file_to_write("detect: save", save)
    return detecting(Log(), Settings(trace_from, on_fault == "skip", verify, path))


@contextlib.contextmanager
def detecting(log: Log, settings: Settings) -> Iterator[Run]:
    if reason := what_torch_lacks():
        log.say(f"safeops: this run is not checked: {reason}.")
        log.is_unavailable = True
        yield log.run
        return
    from .loop import hooks
    from .loop.boundaries import BOUNDARIES
    from .loop.detector import Detector

    detector, outer = Detector(log, settings), hooks.current()
    with hooks.listening(detector), BOUNDARIES:
        try:
            with detector.watching():
                yield log.run
        except NonFiniteError:
            raise
        except Exception as error:
            detector.add_note(error)
            raise
        except SystemExit as stop:
            if not stop.code:
                detector.finish()
            raise
        finally:
            if isinstance(outer, Detector):  # so that the command doesn't say that it saw none
                outer.log.run.updates += log.run.updates
                outer.log.run.skipped += log.run.skipped
        detector.finish()
