"""The base of operators whose every result depends on one element of each input."""

from __future__ import annotations

from torch import Tensor

from .arithmetic import any_of, is_infinite
from .operator import Operands, Operator


class Elementwise(Operator):
    """`value` may simply overflow: it saturates unless an input is infinite.

    `gradient` multiplies `grad` by the slope in an order that leaves the range only if the result
    does, or with `arithmetic.product`. It also serves as the forward-mode derivative.
    """

    takes_numbers = True

    def infinite(self, value: Tensor, operands: Operands, statistics: Operands) -> Tensor:
        return any_of(map(is_infinite, operands))

    def push_forward(self, wrt: int, tangent: Tensor, like: Tensor, operands: Operands) -> Tensor:
        tangent = tangent.expand_as(like)
        return self.smooth_pull_back(wrt, tangent, tangent, operands)
