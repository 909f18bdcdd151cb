"""Euclidean `safe_cdist` of float32 points, unfused and without reading any value.

In float64 their differences are exact and no square leaves the range, so torch's own direct
kernel gives the distances, and a block's gradient takes two ops.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._engine.arithmetic import is_infinite, is_nan, saturate
from .lengths import INFINITY

# So many float64s are held at a time: distances, or differences.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**18, 2**22


def distances(x: Tensor, y: Tensor, squared: bool) -> Tensor:
    """For batches of points."""
    result, other = x.new_empty(*x.shape[:2], y.shape[1]), y.double()
    for rows in _blocks(x, y.shape[1]):
        found = _direct(x[:, rows].double(), other)
        found = found * found if squared else found
        result[:, rows] = saturate(found, unless=is_infinite(found), dtype=x.dtype)
    return result


def gradient(grad: Tensor, x: Tensor, y: Tensor, squared: bool) -> Tensor:
    """The gradient of x, in float64."""
    x, y = x.double(), y.double()
    # A NaN shows in its pairs' weights, so that an unused pair can drop it.
    own, other = (points.nan_to_num(0, INFINITY, -INFINITY) for points in (x, y))
    parts = []
    for rows in _blocks(x, y.shape[1]):
        incoming, points = grad[:, rows], own[:, rows]
        lengths = _direct(x[:, rows], y)
        if squared:
            weights = torch.where(is_nan(lengths), lengths, 2 * incoming.double())
        else:
            finite = torch.where(is_infinite(lengths), _direct(points, other), lengths)
            weights = torch.where(finite == 0, 0, incoming / finite)
        weights = torch.where(incoming == 0, 0, weights)
        for few in _blocks(points, y.shape[1] * y.shape[2]):
            gaps = points[:, few, None] - other[:, None]
            parts.append((weights[:, few, None] @ gaps).squeeze(2))
    return torch.cat(parts, 1)


def _direct(x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")


def _blocks(x: Tensor, per_point: int) -> Iterator[slice]:
    block = _CPU_BLOCK if x.is_cpu else _ACCELERATOR_BLOCK
    step = max(1, block // (x.shape[0] * per_point))
    return (slice(start, start + step) for start in range(0, x.shape[1], step))
