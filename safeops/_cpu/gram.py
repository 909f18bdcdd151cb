"""The CPU shortcut of Euclidean `safe_cdist`: a float64 matrix product, wherever that is exact.

`|x - y|**2 = |x|**2 + |y|**2 - 2 x·y` cancels for points that are close together, compared with
their distance from the centre. Those pairs are found and left to the direct formula.
"""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._engine import LARGEST, SMALLEST_NORMAL
from .tools import is_within, lowest

# A squared distance is trusted above this share of |x|**2 + |y|**2.
_TRUSTED_SHARE = {torch.float32: 2.0**-22, torch.float64: 0.25}
# Squares, distances and incoming gradients within this of 1 can't overflow or underflow together.
_RANGE = 2.0**300
# Sizes that stay in the cache, in elements: a block of the result, and of gathered points.
_BLOCK, _GATHERED = 2**19, 2**18
# From so many doubtful pairs for each point on, it pays to look for equal points.
_MANY = 4

Pairs = tuple[Tensor, Tensor, Tensor]


def distances(x: Tensor, y: Tensor, squared: bool, direct: Callable[..., Tensor]) -> Tensor:
    """For batches of points. `direct(x, y)` gives the distances of paired rows."""
    gram, result = _Gram(x, y), x.new_empty(*x.shape[:2], y.shape[1])
    for rows, sums in gram.blocks():
        squares = torch.baddbmm(sums, gram.x[:, rows], gram.y.mT, alpha=-2)
        (doubtful, equal), block = gram.doubtful(rows, squares, sums), result[:, rows]
        if equal is not None:
            squares.masked_fill_(equal, 0)
        block.copy_(squares if squared else squares.sqrt_()).clamp_max_(LARGEST[x.dtype])
        for batch, i, j in _in_parts(doubtful, x.shape[2]):
            block[batch, i, j] = direct(x[:, rows][batch, i], y[batch, j]).squeeze(-1)
    return result


def suits(grad: Tensor) -> bool:
    """Whether `gradient` keeps its range for this incoming gradient."""
    peak = max(abs(end.item()) for end in grad.aminmax())
    return not math.isfinite(peak) or peak == 0 or 1 / _RANGE < peak < _RANGE


def gradient(
    grad: Tensor,
    distances: Tensor,
    x: Tensor,
    y: Tensor,
    squared: bool,
    direct: Callable[..., Tensor],
) -> Tensor:
    """The gradient of x, in float64. `direct(grad, x, y)` gives it for paired rows."""
    gram = _Gram(x, y)
    result = torch.empty_like(gram.x)
    for rows, sums in gram.blocks():
        incoming, known = grad[:, rows], torch.empty_like(sums).copy_(distances[:, rows])
        # A distance that is subnormal or saturated has lost its digits.
        low, high = SMALLEST_NORMAL[x.dtype], LARGEST[x.dtype] / 2
        if not is_within(known, low, high):
            known.masked_fill_((known < low) | (known > high), 0)
        doubtful, equal = gram.doubtful(rows, known if squared else known * known, sums)
        weights = (
            known.fill_(2).mul_(incoming) if squared else torch.div(incoming, known, out=known)
        )
        weights[doubtful] = 0
        if equal is not None:
            # A gradient that isn't finite must still show in a square.
            weights = torch.where(equal, incoming * 0 if squared else 0, weights)
        block = gram.x[:, rows] * weights.sum(-1, keepdim=True) - weights @ gram.y
        for batch, i, j in _in_parts(doubtful, x.shape[2]):
            terms = direct(incoming[batch, i, j, None], x[:, rows][batch, i], y[batch, j])
            block.view(-1, x.shape[2]).index_add_(0, batch * block.shape[1] + i, terms.double())
        result[:, rows] = block
    return result


class _Gram:
    def __init__(self, x: Tensor, y: Tensor) -> None:
        self._points = x, y
        self._share = _TRUSTED_SHARE[x.dtype]
        # A median is not drawn away by outliers, and is a coordinate, so integers stay integers.
        sample = y[:, :: max(1, y.shape[1] // 64)]
        centre = sample.nanmedian(1, keepdim=True).values.nan_to_num(0, 0, 0).double()
        self.x, self._x_squares = _centred(x, centre)
        self.y, self._y_squares = _centred(y, centre)

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Some rows of x, and |x|**2 + |y|**2 for their pairs."""
        step = max(1, _BLOCK // self._y_squares.numel())
        for start in range(0, self.x.shape[1], step):
            rows = slice(start, start + step)
            yield rows, self._x_squares[:, rows] + self._y_squares.mT

    def doubtful(self, rows: slice, squares: Tensor, sums: Tensor) -> tuple[Pairs, Tensor | None]:
        """The pairs for which a matrix product cancels too much. Overwrites `sums`.

        If they are many, the pairs of equal points come apart, as a mask.
        """
        margin = torch.sub(squares, sums, alpha=self._share, out=sums)
        if lowest(margin) > 1 / _RANGE:
            nothing = margin.new_empty(0, dtype=torch.int64)
            return (nothing, nothing, nothing), None
        flags, equal = (margin > 1 / _RANGE).logical_not_(), None
        if flags.count_nonzero() > _MANY * sum(flags.shape[1:]):
            equal = self._names[0][:, rows, None] == self._names[1][:, None]
            flags.logical_and_(~equal)
        batch, i, j = flags.nonzero().unbind(1)
        return (batch, i, j), equal

    @functools.cached_property
    def _names(self) -> list[Tensor]:
        """A number for each point of x and of y, which equal finite points share."""
        both = torch.cat(self._points, 1)
        points, own = both.flatten(0, 1), torch.arange(both.shape[0] * both.shape[1], device="cpu")
        # Points with one key are equal only if they prove to be.
        weights = torch.arange(2, points.shape[1] + 2, dtype=torch.float64, device="cpu").sqrt_()
        keys = (points * weights).sum(-1).nan_to_num_().unique(return_inverse=True)[1]
        first = torch.empty_like(own).scatter_reduce_(0, keys, own, "amin", include_self=False)[
            keys
        ]
        names = torch.where((points - points[first] == 0).all(-1), first, -1 - own)
        return list(names.view(both.shape[:2]).split([x.shape[1] for x in self._points], 1))


def _centred(points: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """A point that is too far out, or NaN, becomes 0 with a NaN square, so it affects no other."""
    points = (points.double() - centre).contiguous()
    squares = points.square().sum(-1, keepdim=True)
    if not squares.max().item() < _RANGE:
        unusable = ~(squares < _RANGE)
        points.masked_fill_(unusable, 0)
        squares.masked_fill_(unusable, math.nan)
    return points, squares


def _in_parts(pairs: Pairs, width: int) -> Iterator[tuple[Tensor, ...]]:
    step = max(1, _GATHERED // width)
    for start in range(0, len(pairs[0]), step):
        yield tuple(index[start : start + step] for index in pairs)
