"""What a few operators tell fusion about how to build their kernels."""

from typing import NamedTuple

from ..definition import Operator


class Hints(NamedTuple):
    fusable: bool = True
    #: The sizes of the last axes, if the formulas index them. A kernel keeps them as they are.
    fixed_sizes: tuple[int, ...] = ()
    #: Whether a CPU kernel is limited by memory, and should finish one row before the next.
    row_by_row: bool = False
    #: Whether the GPU's own `exp`, which is good to 1e-5, will do for a result in a half type.
    fast_exp: bool = False
    #: For a CPU kernel: an operator whose gradient takes `(statistics, result)` as its statistics.
    from_result: Operator | None = None


#: The hints of each operator class. A subclass inherits them.
HINTS: dict[type, Hints] = {Operator: Hints()}


def hints_for(op: Operator) -> Hints:
    return next(HINTS[base] for base in type(op).__mro__ if base in HINTS)
