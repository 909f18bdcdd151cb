"""What an operator's author writes: frozen options, and maths."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar, TypeVarTuple, dataclass_transform

from torch import Tensor

from .arithmetic import any_of, is_infinite
from .call import Call

#: An operator's operands in one list: the inputs, then any other tensors or None, mask last.
Tensors = Sequence[Any]
DEFINITIONS: dict[str, type[Operator]] = {}
Args = TypeVarTuple("Args")
X = TypeVar("X")
S = TypeVar("S")


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Operator(Generic[*Args]):
    """An operator's maths. A subclass's annotated fields are its options; `run` runs an instance.

    A formula takes the `Call` and `args`: the operands, with floats in `call.compute_dtype`, and
    then the statistics, if there are any. It uses out-of-place torch ops, never reads a value and
    keeps reduced axes, so that it can also be compiled. In a kernel a `float` option arrives as a
    0-d tensor, so a new value compiles nothing, and a formula can't branch on it.
    """

    name: ClassVar[str]
    option_names: ClassVar[tuple[str, ...]] = ()
    #: The leading operands, which promote and get gradients, as error messages name them.
    arguments: ClassVar[tuple[str, ...]] = ("input",)
    #: A NamedTuple for the operands. Without one, the formulas take each as an argument.
    Operands: ClassVar[Callable[..., Any] | None] = None
    #: With more than 1, `value` returns a tuple and `gradient` takes one. Each keeps every axis.
    results: ClassVar[int] = 1
    #: The aten overload whose dtype under autocast this one copies, such as "sum.dim_IntList".
    autocast_like: ClassVar[str | None] = None
    #: A loss returns float32 under autocast.
    is_loss: ClassVar[bool] = False
    #: Whether half types give float32 even without autocast.
    returns_float32: ClassVar[bool] = False
    #: Whether the result has size 1 along `dims`, as a sum has, and not that of the input.
    reduces: ClassVar[bool] = True
    #: Whether the operands and the result broadcast with each other.
    broadcasts: ClassVar[bool] = True
    #: False if every value fits the dtype and no slope is above 1, so that nothing saturates.
    can_overflow: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()
        if inspect.get_annotations(cls):
            # Making up a docstring is most of what `dataclass` costs at import.
            cls.__doc__ = cls.__doc__ or cls.name
            made: Any = dataclasses.dataclass(cls, eq=False, repr=False, frozen=True, kw_only=True)
            cls.option_names = tuple(field.name for field in dataclasses.fields(made))
        DEFINITIONS[cls.__name__] = cls

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    @classmethod
    def from_options(cls, values: Sequence[Any]) -> Self:
        return cls(**dict(zip(cls.option_names, values, strict=True)))

    def replace(self, **options: Any) -> Self:
        return type(self)(**{**vars(self), **options})

    def value(self, call: Call, *args: *Args) -> Any:
        """The result, in any float dtype. The engine clamps overflows to the largest float."""
        raise NotImplementedError

    def gradient(self, call: Call, wrt: int, grad: Any, *args: *Args) -> Tensor:
        """The gradient of input number `wrt`, linear in the result's gradient `grad`.

        It may overflow, and be anything where `grad` is 0 or `zero_gradient_where` holds. Forward
        mode transposes it, so along `dims` what multiplies `grad` must be finite even there.
        """
        raise NotImplementedError

    def pole(self, call: Call, *args: *Args) -> Tensor | None:
        """Where there is no true value, as for 1 / 0. The option `fill`, if any, goes there."""
        return None

    def zero_gradient_where(self, call: Call, wrt: int, *args: *Args) -> Tensor | None:
        """Where input number `wrt` gets a gradient of 0, whatever comes in."""
        return self.pole(call, *args)

    def outside_domain(self, call: Call, *args: *Args) -> Any:
        """What `watch` reports: None, a bool tensor, or one for rows and one for elements."""
        return self.pole(call, *args)

    def infinite_where(self, call: Call, value: Tensor, *args: *Args) -> Tensor:
        """Where an infinite value is the true result. Any other is an overflow, and saturates."""
        return is_infinite(value)

    def max_incoming(self, call: Call, wrt: int, size: Tensor, *operands: Any) -> Tensor:
        """For each element of an input, the largest `size = abs(grad)` of the results it affects.

        Where that is 0 the element is unused, and its gradient is 0 even if it is NaN.
        """
        return size if self.reduces else call.amax(size)

    def validate(self, call: Call, *operands: Any) -> list[tuple[Tensor, str]]:
        """Flags of wrong values, with messages, to assert on where values can't be read."""
        return []

    def needs_float64(self) -> bool:
        """Whether float32 is too little for the accuracy bounds, however it is rescaled."""
        return False


class WithStatistics(Operator[X, S]):
    """An operator with operands of type X, whose formulas share intermediates of type S."""

    def statistics(self, call: Call, x: X, /) -> S:
        """Floats per row, or a matrix's factors: a NamedTuple or one tensor, kept for backward."""
        raise NotImplementedError


class Elementwise(Operator):
    """Each result depends on one element of each input, and an input may be a Python number.

    `value` may simply overflow: it saturates unless an input is infinite. `gradient` multiplies
    `grad` by the slope in an order that leaves the range only if the result does; see `product`.
    """

    def infinite_where(self, call: Call, value: Tensor, *inputs: Any) -> Tensor:
        return any_of(map(is_infinite, inputs))


def operands_broadcast(op: Operator, call: Call) -> bool:
    return op.broadcasts and call.segments is None


def named(op: Operator, operands: Tensors, statistics: Any = None) -> Tensors:
    """The `args` of the formulas, from a list of promoted operands."""
    args = operands if op.Operands is None else (op.Operands(*operands),)
    return args if statistics is None else (*args, statistics)


def statistics_of(op: Operator, call: Call, operands: Tensors, known: Any = None) -> Any:
    if known is None and isinstance(op, WithStatistics):
        return op.statistics(call, *named(op, operands))
    return known
