"""What the engine knows of one call, and hands to its formulas."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import collective
from .arithmetic import SUM_SCALE, is_finite, is_infinite, saturate, sum_along
from .compat import detach
from .dtypes import cast
from .private import all_reduce, untracked_view


class Call(NamedTuple):
    """Axes count from the end, so that `vmap` can add more in front."""

    #: The dtype of the result.
    dtype: torch.dtype
    #: The dtype of the floats that the formulas are given: float32 or float64.
    compute_dtype: torch.dtype
    input_dtypes: tuple[torch.dtype, ...]
    #: False on MPS, which has none, and in most GPU kernels, where it may be 64 times slower.
    allows_float64: bool
    rank: int
    #: The axes that the operator works along.
    dims: tuple[int, ...]
    #: Those of them, of size 1 in the formula's result, that the caller's result lacks.
    dropped: tuple[int, ...] = ()
    #: The name of the process group whose elements count too.
    group: str | None = None
    #: For a segment operator, which has an index in the mask's place: the number of segments.
    segments: int | None = None
    under_autocast: bool = False
    #: Where a mean is computed in parts, the denominator of all parts together.
    denominator: Tensor | None = None
    #: In a backward pass of several results, which of them the loss depends on.
    used_results: tuple[bool, ...] = ()

    @property
    def axes(self) -> tuple[int, ...]:
        """All axes, but for those of `vmap`."""
        return tuple(range(-self.rank, 0))

    @property
    def wide_dtype(self) -> torch.dtype:
        """The widest float that the formulas may use."""
        return torch.float64 if self.allows_float64 else torch.float32

    @property
    def can_widen(self) -> bool:
        """Whether float64 is there to hold products of float32s. If not, formulas rescale."""
        return self.allows_float64 and self.compute_dtype is torch.float32

    def widen(self, x: Tensor) -> Tensor:
        return cast(x, self.wide_dtype)

    def size(self, x: Tensor) -> int:
        """How many of x's elements lie along `dims`."""
        return math.prod([x.shape[dim] for dim in self.dims])

    def sum(self, x: Tensor, dims: Sequence[int] | None = None) -> Tensor:
        """The sum along `dims` and across `group`, in the widest float."""
        total = sum_along(self.widen(x), self.dims if dims is None else dims)
        return total if self.group is None else collective.sum_across(total, self.group)

    def divided_sum(self, add_up: Callable[[float], Tensor], divisor: Tensor | None) -> Tensor:
        """`add_up(1) / divisor`, infinite only if a term is.

        `add_up(scale)` sums terms times `scale` in the widest float. Unless that is wider than the
        terms, a sum that overflows is taken again at a smaller scale.
        """
        total = add_up(1.0)
        result = total if divisor is None else total / divisor
        if self.can_widen:
            return result
        small = add_up(SUM_SCALE)
        rescaled = (small if divisor is None else small / divisor) / SUM_SCALE
        return torch.where(is_finite(total), result, saturate(rescaled, unless=is_infinite(small)))

    def amax(self, x: Tensor, dims: Sequence[int] | None = None) -> Tensor:
        """The maximum along `dims` and across `group`, -inf for nothing, with no derivative."""
        dims = self.dims if dims is None else tuple(dims)
        x = detach(x)
        if any(x.shape[dim] == 0 for dim in dims):
            x = x.sum(dims, keepdim=True) - math.inf
        elif dims:
            x = x.amax(dims, keepdim=True)
        return x if self.group is None else all_reduce(x, "max", self.group)

    def drop_axes(self, result: Any) -> Any:
        """A formula's result in the caller's shape. It is no view, so it may change in place."""
        if not self.dropped:
            return result
        shape = [n for dim, n in enumerate(result.shape, -result.ndim) if dim not in self.dropped]
        is_plain = type(result) is Tensor
        return untracked_view(result, shape) if is_plain else result.reshape(shape).clone()

    def restore_axes(self, grad: Any) -> Any:
        """The inverse of `drop_axes`, for the gradient of the result."""
        if len(self.dropped) == 1:
            return grad.unsqueeze(self.dropped[0])
        return grad.reshape(self.keepdim_shape(grad.shape)) if self.dropped else grad

    def keepdim_shape(self, shape: Sequence[int]) -> list[int]:
        """The shape of the caller's result, with a 1 for each dropped axis."""
        sizes = list(shape)
        for dim in sorted(self.dropped, reverse=True):
            sizes.insert(len(sizes) + 1 + dim, 1)
        return sizes
