"""What an operator's author writes: frozen options, and maths."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, dataclass_transform

from torch import Tensor

from .arithmetic import any_of, is_infinite
from .call import Call

#: Inputs; then other tensors, which may be None and end with the mask; then any statistics.
Operands = Sequence[Any]
DEFINITIONS: dict[str, type[Operator]] = {}


@dataclass_transform(frozen_default=True)
class Operator:
    """A subclass's annotated fields are its options, and `run` runs an instance.

    The formulas take the `Call`, the operands, with floats in float32 or float64, and the
    statistics. They use out-of-place torch ops, never look at a value and keep reduced axes, so
    that one formula serves every path. In a kernel a `float` option arrives as a 0-d tensor, so a
    new value compiles nothing, and a formula can't branch on it. Any other is compiled in.
    """

    name: ClassVar[str]
    #: The leading operands, which promote and get gradients, as error messages name them.
    arguments: ClassVar[tuple[str, ...]] = ("input",)
    #: With more than 1, `value` returns a tuple and `gradient` takes one. Each keeps every axis.
    results: ClassVar[int] = 1
    #: The aten overload whose dtype under autocast this one copies, such as "sum.dim_IntList".
    counterpart: ClassVar[str | None] = None
    is_loss: ClassVar[bool] = False
    #: Whether half types give float32 even without autocast.
    returns_float32: ClassVar[bool] = False
    #: Whether the result has size 1 along `dims`, as a sum has, and not that of the input.
    reduces: ClassVar[bool] = True
    #: Whether the operands and the result broadcast with each other.
    aligned: ClassVar[bool] = True
    fusable: ClassVar[bool] = True
    #: The sizes of the last axes, if the formulas index them. A kernel keeps them as they are.
    fixed_sizes: ClassVar[tuple[int, ...]] = ()
    #: False if every value fits, and no slope is above 1.
    can_overflow: ClassVar[bool] = True

    #: (call, *operands): floats per row, or factors, that value and gradient share.
    statistics: Callable[..., tuple[Tensor, ...]]
    #: (call, *operands, *statistics): the result, maybe in a wider dtype.
    value: Callable[..., Any]
    #: (call, wrt, grad, *operands, *statistics): `grad` pulled back to input `wrt`; linear in
    #: `grad`. It may overflow, and be anything where `flat` holds or no gradient comes in.
    #: Forward mode transposes it, so along `dims` its factors on `grad` must be finite even there.
    gradient: Callable[..., Tensor]
    #: (call, *operands, *statistics): where the result is the option `fill`, unless that is None.
    pole: Callable[..., Tensor | None]
    #: (call, wrt, *operands, *statistics): where input `wrt` has gradient 0. By default, `pole`.
    flat: Callable[..., Tensor | None]
    #: (call, *operands, *statistics): what `watch` counts, one mask or several. By default, `pole`.
    outside: Callable[..., Any]
    #: (call, wrt, grad, *operands) and (call, wrt, tangent, *operands): for an operator whose
    #: `gradient` autograd can't differentiate, one that it can, and the forward-mode derivative.
    smooth_gradient: ClassVar[Callable[..., Tensor] | None] = None
    tangent: ClassVar[Callable[..., Any] | None] = None

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()
        if vars(cls).get("__annotations__"):
            # Making up a docstring is most of what `dataclass` costs at import.
            cls.__doc__ = cls.__doc__ or cls.name
            dataclasses.dataclass(cls, eq=False, repr=False, frozen=True)
        DEFINITIONS[cls.__name__] = cls

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def replace(self, **options: Any) -> Self:
        return type(self)(**{**vars(self), **options})

    def infinite(self, call: Call, value: Tensor, *operands: Any) -> Tensor:
        """Where an infinite value is true. Everything else saturates."""
        return is_infinite(value)

    def reach(self, call: Call, wrt: int, size: Tensor, *operands: Any) -> Tensor:
        """For each element of input `wrt`, the largest `size` among the results that it affects."""
        return size if self.reduces else call.amax(size)

    def objections(self, call: Call, *operands: Any) -> list[tuple[Tensor, str]]:
        """Flags for the values that the public function refuses if it can read them, and why."""
        return []

    def needs_headroom(self) -> bool:
        """Whether float32 is too little for the accuracy bounds, however it is rescaled."""
        return False

    def divisible_axes(self, call: Call, *operands: Any) -> list[int]:
        """The axes along which a call may be cut. Along `dims`, the parts' results must add up."""
        return [axis for axis in range(-operands[0].ndim, 0) if axis not in call.dims]

    def denominator(self, call: Call, *operands: Any) -> Tensor | None:
        """What a mean divides by. It is the first statistic, and adds up over such parts."""
        return None

    def _no_statistics(self, call: Call, *operands: Any) -> tuple[Tensor, ...]:
        return ()

    def _nowhere(self, *operands: Any) -> Tensor | None:
        return None

    def _at_pole(self, call: Call, *operands: Any) -> Tensor | None:
        return self.pole(call, *operands)

    def _flat_at_pole(self, call: Call, wrt: int, *operands: Any) -> Tensor | None:
        return self.pole(call, *operands)

    statistics, pole, outside, flat = _no_statistics, _nowhere, _at_pole, _flat_at_pole


class Elementwise(Operator):
    """Each result depends on one element of each input, and an input may be a Python number.

    `value` may simply overflow: it saturates unless an input is infinite. `gradient` multiplies
    `grad` by the slope in an order that leaves the range only if the result does; see `product`.
    """

    def infinite(self, call: Call, value: Tensor, *operands: Any) -> Tensor:
        return any_of(map(is_infinite, operands))


def is_aligned(op: Operator, call: Call) -> bool:
    return op.aligned and call.segments is None
