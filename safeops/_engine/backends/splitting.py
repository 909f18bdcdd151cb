"""Along which axes a call may be split, to run it in blocks or to recompute some of its rows."""

from typing import Any

from torch import Tensor

from ..call import Call
from ..definition import Operator, Tensors, named
from ..rules import promote


class Splittable(Operator):
    """Overrides the default, which is to split along any axis that isn't in `call.dims`."""

    def split_axes(self, call: Call, *operands: Any) -> list[int]:
        """The axes to split along. Along `dims`, the results of the parts must add up."""
        raise NotImplementedError

    def denominator(self, call: Call, *operands: Any) -> Tensor | None:
        """What a mean divides by, which must add up over the parts. None if it is no mean.

        Each part gets the total as `call.denominator`. The statistics have a field of that name.
        """
        return None


def split_axes(op: Operator, call: Call, operands: Tensors) -> list[int]:
    if isinstance(op, Splittable):
        return op.split_axes(call, *named(op, operands))
    return [axis for axis in range(-operands[0].ndim, 0) if axis not in call.dims]


def denominator(op: Operator, call: Call, operands: Tensors) -> Tensor | None:
    if not isinstance(op, Splittable):
        return None
    return op.denominator(call, *named(op, promote(call, operands)))
