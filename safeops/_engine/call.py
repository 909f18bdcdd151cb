"""What the engine knows of one call, and hands to its formulas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import collective
from .arithmetic import sum_along
from .compat import detach
from .dtypes import widen


class Call(NamedTuple):
    """Axes count from the end, so that `vmap` can add more in front."""

    #: The axes that the operator works along.
    dims: tuple[int, ...]
    #: Those of them, of size 1 in the formula's result, that the caller's result lacks.
    dropped: tuple[int, ...]
    rank: int
    #: The name of the process group whose elements count too.
    group: str | None
    #: With an index in the mask's place, the number of groups. A kernel serves every number.
    segments: int | None
    dtype: torch.dtype
    compute_dtype: torch.dtype
    input_dtypes: tuple[torch.dtype, ...]
    under_autocast: bool
    #: For one of a large call's `blocks`, the `denominator` of them all.
    whole: Tensor | None = None

    @property
    def axes(self) -> tuple[int, ...]:
        """All axes, but for those of `vmap`."""
        return tuple(range(-self.rank, 0))

    def size(self, x: Tensor) -> int:
        """How many of x's elements lie along `dims`."""
        return math.prod([x.shape[dim] for dim in self.dims])

    def sum(self, x: Tensor, dims: Sequence[int] | None = None) -> Tensor:
        """The sum along `dims` and across `group`, in the widest float."""
        total = sum_along(widen(x), self.dims if dims is None else dims)
        return total if self.group is None else collective.sum_across(total, self.group)

    def amax(self, x: Tensor, dims: Sequence[int] | None = None) -> Tensor:
        """The maximum along `dims` and across `group`, -inf for nothing, with no derivative."""
        dims = self.dims if dims is None else tuple(dims)
        x = detach(x)
        if any(x.shape[dim] == 0 for dim in dims):
            x = x.sum(dims, keepdim=True) - math.inf
        elif dims:
            x = x.amax(dims, keepdim=True)
        return x if self.group is None else collective.max_across(x, self.group)
