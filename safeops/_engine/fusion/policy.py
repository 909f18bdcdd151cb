"""Which calls repay a compile in the default mode. That depends on the calls, never on a clock."""

import collections
import math

import torch

from ..arithmetic import broadcast_shape
from ..call import Call
from ..definition import Operator, Tensors
from .tiling import LARGE

#: A small call is fused from this one on. By estimate, each saves about a millisecond of launches,
#: and its two kernels take a few seconds to compile.
FREQUENT = 1000
_calls: collections.Counter[object] = collections.Counter()


def repays_a_kernel(op: Operator, call: Call, operands: Tensors) -> bool:
    """Counts the call. Calls of one operator count together, whatever their shapes."""
    # Results must not change in the middle of a run that asks for the same bits every time.
    if torch.are_deterministic_algorithms_enabled():
        return True
    if math.prod(broadcast_shape(*(x.shape for x in operands if x is not None))) >= LARGE:
        return True
    kind = type(op), call.dtype, operands[0].device
    _calls[kind] += 1
    return _calls[kind] >= FREQUENT
