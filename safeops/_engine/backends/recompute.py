"""Recomputes what a shortcut left not finite, at the cost of those rows alone."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..arithmetic import broadcast_shape, sum_along
from ..call import Call
from ..definition import Operator, Tensors, operands_broadcast
from ..passes import Backward, Forward
from ..rules import weights_of
from . import splitting

# Below this many elements, recomputing them all is faster than indexing the bad rows.
_WORTH_PICKING = 4096
# Elements are recomputed in multiples of this. torch's scalar code for a remainder rounds otherwise
# than its vector code, which would make a result depend on its neighbours.
_VECTOR = 64


def all_finite(x: Tensor) -> bool:
    """A fast test. It may give a false alarm, if a sum overflows in both directions."""
    size = x.numel()
    # A sum is the cheapest pass and `dot` the cheapest call, but finite elements can overflow them.
    total = x if size == 1 else x.dot(x) if size < _WORTH_PICKING and x.ndim == 1 else x.sum()
    if not math.isinf(found := total.item()):
        return not math.isnan(found)
    return all(math.isfinite(end.item()) for end in x.aminmax())


def recompute_nonfinite(
    job: Forward | Backward, result: Tensor, formula: Callable[..., Tensor], *grad: Tensor
) -> Tensor:
    """`result`, with `formula(call, *grad, *operands)` where it is not finite."""
    op, call, operands, given = job.op, job.call, job.operands, (*grad, *job.operands)
    if not (axes := _axes_to_pick(op, call, result, operands, given)):
        return torch.where(result.isfinite(), result, formula(call, *given))
    rank = result.ndim
    rest = [axis for axis in range(-rank, 0) if axis not in axes]
    sums = sum_along(result, rest)
    places = (sums - sums).permute(*axes, *rest).nonzero()[:, : len(axes)]
    if not len(places):
        return result
    if 2 * len(places) > sums.numel() and rest:
        return torch.where(result.isfinite(), result, formula(call, *given))
    if not rest:
        places = torch.cat([places, places[:1].expand(-len(places) % _VECTOR, -1)])
    wrong, sizes = places.unbind(1), [result.shape[axis] for axis in axes]

    def picked(x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        x = x[(None,) * (rank - x.ndim)].permute(*axes, *rest)
        if rest and math.prod(x.shape[: len(axes)]) == 1:
            return x.flatten(0, len(axes) - 1)
        return x.expand(*sizes, *x.shape[len(axes) :])[wrong]

    dims = tuple([place for place, axis in enumerate(rest, -len(rest)) if axis in call.dims])
    part = call._replace(dims=dims, rank=len(rest) + 1)
    if call.denominator is None and any(axis in call.dims for axis in axes):
        part = part._replace(denominator=splitting.denominator(op, call, operands))
    part = part._replace(denominator=picked(part.denominator))
    # A gradient may be an expanded tensor, or the very one that came in.
    is_own = result.is_contiguous() and all(x.data_ptr() != result.data_ptr() for x in grad)
    result = result if is_own else result.clone()
    rows = result.permute(*axes, *rest)
    old, new = rows[wrong], formula(part, *map(picked, given))
    rows[wrong] = torch.where(old.isfinite(), old, new)
    return result


def _axes_to_pick(
    op: Operator, call: Call, result: Tensor, operands: Tensors, given: Tensors
) -> Sequence[int]:
    tensors = [x for x in given if x is not None]
    if not operands_broadcast(op, call) or max(x.numel() for x in tensors) < _WORTH_PICKING:
        return ()
    shape = broadcast_shape(*(x.shape for x in tensors))
    if result.ndim != len(shape):
        return ()
    # Without a wider dtype, a mean's weights are scaled by the largest of them.
    is_scaled = not call.can_widen and bool(weights_of(op, operands))
    axes = [
        axis
        for axis in splitting.split_axes(op, call, operands)
        if result.shape[axis] == shape[axis] and not (is_scaled and axis in call.dims)
    ]
    return axes if any(shape[axis] > 1 for axis in axes) else ()
