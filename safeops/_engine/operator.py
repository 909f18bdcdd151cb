"""The base of every definition: what an author writes, and the defaults they get."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, dataclass_transform

import torch
from torch import Tensor

from . import collective
from .arithmetic import SUM_SCALE, expand_to, freeze, is_finite, is_infinite, is_nan, saturate
from .check import MASK_CONVERSIONS, NEGATIVE_WEIGHTS
from .compat import detach
from .dtypes import has_headroom, widen

# Inputs, then masks and indices (which may be None), then statistics. They broadcast.
Operands = Sequence[Any]
DEFINITIONS: dict[str, type[Operator]] = {}
# Up to here computing again costs mostly calls, and the memory that it would save is negligible.
_WORTH_REMEMBERING = 4096


@dataclass_transform()
class Operator:
    """One call of an operator that works along `dims`, and the maths of it.

    A subclass is a dataclass of the call's options, and `call.run` runs an instance. The methods
    that an author writes take the operands in order, floats already in float32 or float64, and
    then the statistics. They use out-of-place torch ops, never look at a value, count axes from
    the end and keep reduced axes, so that one formula serves every path and `vmap`.

    In a kernel a `float` option arrives as a 0-d tensor, so a new value compiles nothing, and a
    formula can't branch on it. An option of any other type is compiled in.
    """

    name: ClassVar[str]
    #: The leading operands, which promote and get gradients, as error messages name them.
    arguments: ClassVar[tuple[str, ...]] = ("input",)
    #: The aten overload whose dtype under autocast this one copies, such as "sum.dim_IntList".
    counterpart: ClassVar[str | None] = None
    is_loss: ClassVar[bool] = False
    takes_numbers: ClassVar[bool] = False
    #: Whether the result has size 1 along `dims`, as a sum has, and not that of the input.
    reduces: ClassVar[bool] = True
    #: Whether the operands broadcast with each other. If not, only a `length_option` is fused.
    aligned: ClassVar[bool] = True
    fusable: ClassVar[bool] = True
    #: The int option that is the result's size along `dims`. A kernel serves all its values.
    length_option: ClassVar[str | None] = None
    #: False spares a kernel the saturation, where every value fits and no slope is above 1.
    can_overflow: ClassVar[bool] = True
    #: Whether a CPU kernel makes so many passes that it had better finish one row before the next.
    is_memory_bound: ClassVar[bool] = False
    #: Whether even its shortcut holds several times the input, so that it needs `blocks` sooner.
    is_bulky: ClassVar[bool] = False
    #: Whether the second input's gradient is minus the first's, which spares the shortcut one.
    antisymmetric: ClassVar[bool] = False
    #: Whether the gradient is faster with the result: see `holding`, and `result` below.
    holds_result: ClassVar[bool] = False

    # The engine sets these for each call.
    dims: tuple[int, ...]
    keepdim: bool
    group: str | None
    rank: int
    dtype: torch.dtype
    compute_dtype: torch.dtype
    input_dtypes: tuple[torch.dtype, ...]
    under_autocast: bool
    #: The forward pass's, in the CPU backward kernel of an operator that `holds_result`.
    result: Tensor | None = None
    #: In a call that is cut into `blocks`, the `denominator` of them all.
    whole: Tensor | None = None
    #: With a `group`, the forward pass's statistics, so that backward needn't exchange them again.
    agreed: Sequence[Tensor] | None = None
    # What the forward pass leaves for the first backward pass.
    remembered: tuple[Any, ...]
    held: tuple[Tensor, int]

    # What an author writes. Each takes as many operands as the operator has.
    #: (*operands, *statistics): the result, maybe in a wider dtype.
    value: Callable[..., Tensor]
    #: (wrt, grad, *operands, *statistics): `grad` pulled back to input `wrt`; linear in `grad`.
    #: It may overflow, and be anything where `flat` holds or no gradient comes in.
    gradient: Callable[..., Tensor]
    #: (*operands): per-row floats that value and gradient share. A kernel keeps them.
    statistics: Callable[..., tuple[Tensor, ...]]
    #: (*operands, *statistics): where the result is the option `fill`, unless that is None.
    pole: Callable[..., Tensor | None]
    #: (wrt, *operands, *statistics): where input `wrt` has gradient 0. By default, `pole`.
    flat: Callable[..., Tensor | None]
    #: (*operands, *statistics): what `watch` reports. By default, `pole`.
    outside: Callable[..., Tensor | None]
    #: (*operands) and (wrt, grad, *operands): the optional CPU shortcut, which may work in place
    #: on its own tensors and look at values. An element that it returns finite must be right;
    #: the engine recomputes the others. None stands for the formulas above.
    quick_value: Callable[..., Tensor | None]
    quick_gradient: Callable[..., Tensor | None]
    #: (*operands): work that the `quick_gradient`s share, which they get after the operands.
    quick_shared: Callable[..., tuple[Any, ...]]

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()
        if vars(cls).get("__annotations__"):
            # Making up a docstring is most of what `dataclass` costs at import.
            cls.__doc__ = cls.__doc__ or cls.name
            dataclasses.dataclass(cls, eq=False, repr=False)
        DEFINITIONS[cls.__name__] = cls

    @property
    def axes(self) -> tuple[int, ...]:
        """All axes of the call, which leaves out those that `vmap` adds."""
        return tuple(range(-self.rank, 0))

    @property
    def dropped(self) -> tuple[int, ...]:
        """The axes, of size 1 in `value`, that the caller's result lacks."""
        return self.dims if self.reduces and not self.keepdim else ()

    def has_shortcut(self) -> bool:
        """Whether the result has elements if the operands have, so that a shortcut can look."""
        return True

    def weights(self, operands: Operands) -> Tensor | None:
        """The mask, if it holds weights."""
        mask = operands[-1] if len(operands) > len(self.arguments) else None
        return mask if mask is not None and mask.is_floating_point() else None

    def objections(self, operands: Operands) -> list[tuple[Tensor, str]]:
        """Flags for the values that `check` refuses where it can read them, and what is wrong."""
        weights = self.weights(operands)
        if weights is None or not weights.numel():
            return []
        return [(weights.amin() <= -1, f"{NEGATIVE_WEIGHTS}. {MASK_CONVERSIONS}")]

    def needs_headroom(self, operands: Operands) -> bool:
        """Whether a GPU kernel on float32 or half inputs must still work in float64."""
        # A weight times a term can leave float32's range either way, and ranks must exchange the
        # same sums on every path.
        extras = operands[len(self.arguments) :]
        return self.group is not None or any(
            x is not None and x.is_floating_point() for x in extras
        )

    def divisible_axes(self, operands: Operands) -> list[int]:
        """The axes that `blocks` may cut. Along one of `dims`, the blocks' results must add up."""
        axes = range(-operands[0].ndim, 0)
        return [axis for axis in axes if axis not in self.dims] if self.aligned else []

    def denominator(self, *operands: Any) -> Tensor | None:
        """What a mean divides by. It is the first statistic, and adds up over blocks."""
        return None

    def remember(self, *shared: Any, size: int = 0) -> None:
        """For `quick_value`: spares backward `quick_shared`, which would give these very numbers.

        None of them may become the result. `size` counts the elements of their largest tensor, and
        may be left out for statistics of rows, which a kernel would keep too.
        """
        if size <= _WORTH_REMEMBERING:
            self.remembered = shared

    def sum(self, x: Tensor, dims: tuple[int, ...] | None = None) -> Tensor:
        """The sum along `dims` and across `group`, in the widest float."""
        dims = self.dims if dims is None else dims
        total = widen(x).sum(dims, keepdim=True) if dims else widen(x)
        return total if self.group is None else collective.sum_across(total, self.group)

    def amax(self, x: Tensor, dims: tuple[int, ...] | None = None) -> Tensor:
        """The maximum along `dims` and across `group`, -inf for nothing, with no derivative."""
        dims = self.dims if dims is None else dims
        x = detach(x)
        if any(x.shape[dim] == 0 for dim in dims):
            x = x.sum(dims, keepdim=True) - math.inf
        elif dims:
            x = x.amax(dims, keepdim=True)
        return x if self.group is None else collective.max_across(x, self.group)

    def infinite(self, value: Tensor, operands: Operands, statistics: Operands) -> Tensor:
        """Where an infinite value is true. Everything else saturates."""
        return is_infinite(value)

    def reach(self, wrt: int, size: Tensor, operands: Operands) -> Tensor:
        """For each element of input `wrt`, the largest `size` among the results that it affects."""
        return size if self.reduces else self.amax(size)

    def count_outside(self, operands: Operands, shape: Sequence[int]) -> Tensor | int:
        """How many elements `watch` reports; `shape` is that of `value`."""
        outside = self.outside(*operands)
        return 0 if outside is None else count(outside, shape)

    def pull_back(self, wrt: int, grad: Tensor, reach: Tensor, operands: Operands) -> Tensor:
        """`gradient` with its zeros in place, for first derivatives."""
        zero = _either(self.flat(wrt, *operands), reach == 0)
        return torch.where(zero, 0, self.gradient(wrt, grad, *operands))

    def smooth_pull_back(self, wrt: int, grad: Tensor, reach: Tensor, operands: Operands) -> Tensor:
        """`pull_back` in a form that can be differentiated; `operands` has no statistics.

        A gradient of 0 still has a derivative, so only a NaN is replaced for it.
        """
        with torch.no_grad():
            trial = (*operands, *self.statistics(*operands))
            unused = (reach == 0) & is_nan(self.gradient(wrt, grad, *trial))
            zero = _either(self.flat(wrt, *trial), unused)
        frozen = [
            freeze(x, zero) if i == wrt or (self.aligned and i < len(self.arguments)) else x
            for i, x in enumerate(operands)
        ]
        if self.aligned and not self.dims:
            grad = freeze(grad, zero)
        return torch.where(zero, 0, self.gradient(wrt, grad, *frozen, *self.statistics(*frozen)))

    def push_forward(self, wrt: int, tangent: Tensor, like: Tensor, operands: Operands) -> Tensor:
        """The forward-mode derivative: the transpose of the gradient, which is linear."""

        def pull(grad: Tensor) -> Tensor:
            grad = self.gather(grad)
            return self.smooth_pull_back(wrt, grad, grad.new_ones(()), operands)

        pulled, transpose = torch.func.vjp(pull, like)[:2]
        pushed: Tensor = transpose(tangent.to(pulled.dtype).expand_as(pulled))[0]
        if not self.aligned:
            return pushed
        still = self.amax(tangent.abs().expand_as(pulled), tuple({*self.dims, *self.dropped})) == 0
        return torch.where(still & is_nan(pushed), 0, pushed)

    def gather(self, grad: Tensor) -> Tensor:
        """Every rank holds a copy of a reduced result, so its gradient is the sum of theirs."""
        if self.group is None or not self.reduces:
            return grad
        return collective.sum_across(grad, self.group)

    def _no_statistics(self, *operands: Any) -> tuple[Tensor, ...]:
        return ()

    def _nowhere(self, *operands: Any) -> Tensor | None:
        return None

    def _at_pole(self, *operands: Any) -> Tensor | None:
        return self.pole(*operands)

    def _flat_at_pole(self, wrt: int, *operands: Any) -> Tensor | None:
        return self.pole(*operands)

    statistics = quick_shared = _no_statistics
    pole = quick_value = quick_gradient = _nowhere
    outside = _at_pole
    flat = _flat_at_pole


def count(flags: Tensor, shape: Sequence[int]) -> Tensor:
    """How many flags are set once they are broadcast with `shape`."""
    return expand_to(flags, flags.new_ones(()).expand(shape)).sum()


def divided_sum(add_up: Callable[[float], Tensor], divisor: Tensor | None, like: Tensor) -> Tensor:
    """`add_up(1) / divisor`, infinite only if a term is.

    `add_up(scale)` sums terms times `scale` in the widest float. Where that is no wider than
    `like`, a sum that overflows is taken again at a smaller scale.
    """
    total = add_up(1.0)
    result = total if divisor is None else total / divisor
    if has_headroom(like):
        return result
    small = add_up(SUM_SCALE)
    rescaled = (small if divisor is None else small / divisor) / SUM_SCALE
    return torch.where(is_finite(total), result, saturate(rescaled, unless=is_infinite(small)))


def _either(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first | second
