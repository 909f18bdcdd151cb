"""What a kernel is built for, and how its arguments reach the formulas."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..operator import Operator
from .layout import Form
from .tiling import Bucket


class Request(NamedTuple):
    """What a kernel assumes. Nothing checks it at run time, so all of it is in the cache key.

    The kernel takes the operands that are there, `incoming`, the float options as 0-d tensors on
    the CPU, and the operator's `length_option` if it has one.
    """

    forms: tuple[Form | None, ...]
    buckets: tuple[Bucket, ...]
    device: torch.device
    gpu: bool
    #: Whether the formulas do without a wider dtype than they compute in.
    narrow: bool
    #: Whether a GPU kernel needs 64-bit indices.
    huge: bool
    threaded: bool
    deterministic: bool
    #: For a backward kernel: the inputs to differentiate; the statistics, the gradient, and the
    #: result if the kernel `reads_result`.
    wanted: tuple[int, ...] = ()
    incoming: tuple[Form, ...] = ()
    reads_result: bool = False

    @property
    def tensor_forms(self) -> list[Form]:
        return [*(form for form in self.forms if form is not None), *self.incoming]

    def unpack(
        self, op: Operator, arguments: Sequence[Any]
    ) -> tuple[Operator, list[Any], list[Tensor]]:
        """A copy of the operator with its options in place, the operands, and `incoming`."""
        forms = self.tensor_forms
        pairs = zip(arguments, forms, strict=False)
        given = (x.float() != 0 if form.dtype is torch.bool else x for x, form in pairs)
        operands = [None if form is None else next(given) for form in self.forms]
        op = copy.copy(op)
        for name, option in zip(free_options(op), arguments[len(forms) :], strict=True):
            if self.gpu and isinstance(option, Tensor):
                # A product with it is computed within the kernel, where a copy would be a launch.
                option = option * operands[0].new_ones((), dtype=option.dtype)  # type: ignore[union-attr]
            setattr(op, name, option)
        return op, operands, list(given)


def free_options(op: Operator) -> list[str]:
    """The options that are arguments of a kernel, rather than compiled in."""
    floats = [name for name, value in vars(op).items() if type(value) is float]
    return [*floats, op.length_option] if op.length_option else floats
