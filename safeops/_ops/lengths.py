"""What the vector operators share: a p-norm that neither overflows nor underflows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import is_infinite, saturate
from .._engine.dtypes import LARGEST, SMALLEST_NORMAL, wide_dtype, widen
from .._engine.operator import Operands, Operator
from .._engine.quick import is_within, lowest

# Stands for inf among widened float32 numbers: they vanish beside it, and its cube still fits.
INFINITY = 2.0**300


def norm_options(function: str, p: Any) -> tuple[float, str]:
    """A `VectorOperator`'s `p` and `kind`."""
    p = check.number(function, "p", p, at_least=1, at_most=math.inf)
    return p, "square" if p == 2 else "sum" if p == 1 else "max" if p == math.inf else "power"


def nonzero(x: Tensor) -> Tensor:
    """A divisor for results that are unused or 0 where x is 0."""
    return torch.where(x == 0, 1, x)


class VectorOperator(Operator):
    """Works on the vectors along `dims`, each measured by two statistics: `scale` and `total`.

    `total` is the sum of `|x / scale|**p` in the widest float, so the norm is
    `scale * root(total)`. The infinite elements of a vector count as equally large.
    """

    p = 2.0
    #: Which formula p needs, since a kernel can't branch on a float.
    kind = "square"

    def needs_headroom(self, operands: Operands) -> bool:
        # A power magnifies the rounding of `x / scale` p times.
        return self.kind == "power" or super().needs_headroom(operands)

    def has_room(self, x: Tensor) -> bool:
        """`has_headroom` of the inputs, for an x that may have been widened already."""
        return self.compute_dtype != wide_dtype(x)

    def needs_scale(self, x: Tensor) -> bool:
        return self.kind in ("max", "power") or not self.has_room(x)

    def peak(self, x: Tensor) -> Tensor:
        """The largest magnitude, and 1 for a zero vector."""
        peak = self.amax(x.abs())
        return torch.where(peak <= 0, 1, peak)

    def measure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.needs_scale(x):
            total = self.total(x, x)
            return torch.ones_like(total), total
        scale = self.peak(x)
        if self.kind in ("square", "sum"):
            # Dividing by a power of two is exact.
            limit = math.frexp(LARGEST[scale.dtype])[1] - 2
            power = scale.log2().floor().clamp(-limit, limit).exp2()
            scale = torch.where(is_infinite(scale), scale, power)
        return scale, self.total(x, scale)

    def total(self, x: Tensor, scale: Tensor) -> Tensor:
        return self.sum(self.leverage(x, scale) * self.scaled(x, scale))

    def scaled(self, x: Tensor, scale: Tensor) -> Tensor:
        """`x / scale`, finite and in the widest float."""
        return divided(x, scale) if self.needs_scale(x) else widen(x).clamp(-INFINITY, INFINITY)

    def leverage(self, x: Tensor, scale: Tensor) -> Tensor:
        """`sign(x) * |x / scale|**(p - 1)`, to which the norm's gradient is proportional."""
        if self.kind == "square":
            return self.scaled(x, scale)
        sign = x.sign()
        if self.kind != "power":
            return widen(sign if self.kind == "sum" else torch.where(x.abs() == scale, sign, 0))
        size = self.scaled(x, scale).abs()
        return torch.where(size == 0, 0, sign * nonzero(size) ** (self.p - 1))

    def root(self, total: Tensor) -> Tensor:
        """The norm of the scaled vector."""
        if self.kind == "square":
            return total.sqrt()
        if self.kind == "sum":
            return total
        if self.kind == "max":
            # 1, with the derivative that the tied elements share.
            return total / nonzero(total.detach())
        return total ** (total.new_ones(()) / self.p)

    def length(
        self,
        scale: Tensor,
        total: Tensor,
        count: Tensor | None = None,
        shrinkage: Tensor | float = 1.0,
    ) -> Tensor:
        """The norm, or with a `count` the root mean square; infinite only if an element is."""
        root = self.root(total if count is None else total / nonzero(count))
        if self.needs_scale(total):
            return saturate(root * scale / shrinkage, unless=is_infinite(scale))
        return torch.where(self.root(total) >= INFINITY, math.inf, root)

    def slope(self, x: Tensor, scale: Tensor, total: Tensor) -> Tensor:
        """The gradient of the norm."""
        total = nonzero(total)
        return self.leverage(x, scale) * (self.root(total) / total)

    def quick_sum(self, x: Tensor) -> Tensor:
        return x.sum(self.dims, keepdim=True) if self.dims else x

    def quick_squares(self, x: Tensor) -> Tensor:
        """The sum of squares: inf for a zero vector, NaN where its square could be inexact.

        Dividing by inf gives the 0 that a zero vector has for a gradient.
        """
        total, least = self.quick_sum(x * x), math.sqrt(SMALLEST_NORMAL[x.dtype])
        if is_within(total, least, 1 / least):
            return total
        total.masked_fill_((total < least) | (total > 1 / least), math.nan)
        return total.masked_fill_(self.quick_sum(x.abs()) == 0, math.inf)

    def quick_length(self, x: Tensor) -> Tensor | None:
        """The roots of `quick_squares`, if the norm is Euclidean."""
        return self.quick_squares(x).sqrt_() if self.kind == "square" else None


def zero_if_infinite(size: Tensor) -> Tensor:
    """A copy of `quick_squares`, or of their roots, with 0 for a zero vector."""
    return size.nan_to_num(math.nan, 0.0)


def divided(x: Tensor, peak: Tensor) -> Tensor:
    """`x / peak` in the widest float, with `inf / inf` as 1."""
    unbounded = is_infinite(peak)
    x = torch.where(unbounded, torch.where(is_infinite(x), x.sign(), 0), x)
    return widen(x) / torch.where(unbounded, 1, peak)


def quick_share(grad: Tensor, divisor: Tensor) -> Tensor:
    """`grad / divisor`, and NaN where that underflows."""
    share = grad / divisor
    size, least = share.abs(), SMALLEST_NORMAL[share.dtype]
    if not lowest(size) >= least:
        share.masked_fill_((size < least) & (grad != 0) & (divisor != math.inf), math.nan)
    return share
