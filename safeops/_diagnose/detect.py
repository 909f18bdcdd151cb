"""Find the cause of a NaN or inf in any training loop."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .._engine import check
from .guard import NonFiniteError

if TYPE_CHECKING:
    from .detector import Detector


def detect(trace_from: int | None = 0) -> contextlib.AbstractContextManager[None]:
    """Stop a training loop at its first NaN or inf, and say what caused it.

    Put it around your own loop or a framework's. It raises when a NaN or inf reaches a loss, a
    gradient that an optimizer is about to use, or a parameter, and before the update wherever it
    can know by then. An overflow that a `GradScaler` skips is no fault. With several processes,
    all ranks raise at the same update. `python -m safeops train.py` runs a whole program under it.

    Args:
        trace_from: The optimizer step, counted from 0, from which every operator is traced, so
            that the report names the line. Earlier steps are only checked, which costs almost
            nothing, and their report says which `trace_from` will find the line. `None` never
            traces.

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
    return _without_result(trace_from)


@contextlib.contextmanager
def _without_result(trace_from: int | None) -> Iterator[None]:
    with detecting(trace_from):
        yield


@contextlib.contextmanager
def detecting(trace_from: int | None) -> Iterator["Detector"]:
    from .detector import Detector  # on first use, to keep `import safeops` cheap
    from .hooks import listening

    # Every optimizer imports it, and the hooks must be hidden from it before then.
    importlib.import_module("torch._dynamo")
    detector = Detector(trace_from)
    with listening(detector), contextlib.closing(detector):
        detector.resume()
        try:
            yield detector
        except NonFiniteError:
            raise
        except Exception as error:
            detector.suspend()
            if note := detector.note_on(error):
                error.add_note(note)
            raise
        except SystemExit as stop:
            if not stop.code:
                _raise_last(detector)
            raise
        _raise_last(detector)


def _raise_last(detector: "Detector") -> None:
    detector.suspend()
    if report := detector.last_report():
        raise NonFiniteError(report) from None
