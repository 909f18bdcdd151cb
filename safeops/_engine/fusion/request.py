"""What a kernel is built for, and how its arguments reach the formulas."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call import Call
from ..definition import Operator
from ..trees import tree_map
from .layout import Form
from .tiling import Bucket


class Request(NamedTuple):
    """What a kernel assumes. Nothing checks it at run time, so all of it is in the cache key.

    The kernel takes the operands that are there, `incoming`, the float options as 0-d tensors on
    the CPU, and the number of segments if there is one.
    """

    #: The call along the layout's blocks, for any group and any number of segments.
    call: Call
    forms: tuple[Form | None, ...]
    buckets: tuple[Bucket, ...]
    device: torch.device
    gpu: bool
    #: Whether a GPU kernel needs 64-bit indices.
    huge: bool
    threaded: bool
    deterministic: bool
    #: For a backward kernel: the inputs to differentiate; what forward kept, and the gradient.
    wanted: tuple[int, ...] = ()
    incoming: tuple[Form, ...] = ()
    #: The operator's statistics, with `...` in place of each tensor.
    structure: Any = None

    @property
    def tensor_forms(self) -> list[Form]:
        return [*(form for form in self.forms if form is not None), *self.incoming]

    def unpack(
        self, op: Operator, arguments: Sequence[Any]
    ) -> tuple[Operator, Call, list[Any], list[Tensor]]:
        """The operator with its options in place, the call, the operands, and `incoming`."""
        forms, call = self.tensor_forms, self.call
        pairs = zip(arguments, forms, strict=False)
        given = (x.float() != 0 if form.dtype is torch.bool else x for x, form in pairs)
        operands: list[Any] = [None if form is None else next(given) for form in self.forms]
        options = dict(zip(float_options(op), arguments[len(forms) :], strict=False))
        if self.gpu:
            # Multiplying moves a CPU scalar to the GPU within the kernel. A copy would be a launch.
            options = {k: x * operands[0].new_ones((), dtype=x.dtype) for k, x in options.items()}
        if call.segments is not None:
            call = call._replace(segments=arguments[-1])
        return op.replace(**options), call, operands, list(given)


def float_options(op: Operator) -> list[str]:
    """The options that are arguments of a kernel, rather than compiled in."""
    return [name for name, value in vars(op).items() if type(value) is float]


def compiled_options(op: Operator) -> tuple[Any, ...]:
    """The others, with `float` in the place of each of those."""
    return tuple(float if type(value) is float else value for value in vars(op).values())


def unflatten(structure: Any, tensors: Iterable[Tensor]) -> Any:
    """Statistics from a kernel's list of tensors."""
    remaining = iter(tensors)
    return tree_map(lambda _: next(remaining), structure)
