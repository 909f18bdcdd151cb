"""The interface of a backend, and the choice of one for each forward and backward pass.

A backend is a way to compute an operator: a compiled kernel, say, or its formulas op by op. Each is
asked in turn, and either runs the pass or declines by returning None. `backends` lists them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from .call import Call
from .definition import Operator, Tensors


@dataclass(slots=True)
class Forward:
    """A forward pass to run. Its result has the shape that the caller gets."""

    op: Operator
    call: Call
    operands: Tensors
    #: Whether the operands are real CPU or CUDA memory, with no subclass, transform or tracer.
    is_ordinary: bool
    #: Whether values such as class indices have been checked. If not, the backend asserts on them.
    is_validated: bool = True


@dataclass(slots=True)
class Backward:
    """A backward pass to run. Its result is a gradient for each input in `wanted`."""

    op: Operator
    call: Call
    operands: Tensors
    #: As in `Forward`, for the operands and `grad`.
    is_ordinary: bool
    #: The positions of the inputs that need a gradient.
    wanted: tuple[int, ...]
    #: The gradient of the result, or a tuple for several results.
    grad: Any
    #: `Saved.statistics` of the forward pass.
    statistics: Any = None


@dataclass(slots=True)
class Saved:
    """What a forward pass leaves for backward. Checkpointing and offloading drop all but `plan`."""

    #: How the backend ran the call, such as which kernels it used. No other backend sees this.
    plan: Any = None
    #: The backend's intermediates, of which the last may be the result. No other sees these.
    tensors: Tensors = ()
    #: What the operator's `statistics` returned. Any backend may use this.
    statistics: Any = None


class Backend(Protocol):
    def forward(self, job: Forward) -> tuple[Any, Saved] | None: ...

    def backward(self, job: Backward, saved: Saved | None) -> list[Tensor] | None:
        """`saved` is None unless this backend ran the forward pass."""


def forward(backends: Sequence[Backend], job: Forward) -> tuple[Any, Saved, Backend]:
    """Runs the pass on the first backend that accepts. Returns what it did, and that backend."""
    for backend in backends:
        if (done := backend.forward(job)) is not None:
            return *done, backend
    raise AssertionError("the last backend never declines")


def backward(
    backends: Sequence[Backend],
    job: Backward,
    saved: Saved | None = None,
    saved_by: Backend | None = None,
) -> list[Tensor]:
    for backend in backends:
        if (grads := backend.backward(job, saved if backend is saved_by else None)) is not None:
            return grads
    raise AssertionError("the last backend never declines")
