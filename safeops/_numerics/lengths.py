"""What the vector operators share: a p-norm that neither overflows nor underflows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine import check
from .._engine.arithmetic import is_infinite, saturate
from .._engine.call import Call
from .._engine.dtypes import has_headroom, wide_dtype, widen
from .exponents import exponent_of

# Stands for inf among widened float32 numbers: they vanish beside it, and its cube still fits.
INFINITY = 2.0**300


def norm_options(function: str, p: Any) -> tuple[float, str]:
    """The `p` and `kind` of `Lengths`."""
    p = 2.0 if isinstance(p, str) and p == "fro" else p
    p = check.number(function, "p", p, at_least=1, at_most=math.inf)
    return p, "square" if p == 2 else "sum" if p == 1 else "max" if p == math.inf else "power"


def nonzero(x: Tensor) -> Tensor:
    """A divisor for results that are unused or 0 where x is 0."""
    return torch.where(x == 0, 1, x)


class Lengths(NamedTuple):
    """Measures the vectors along `dims`, each by two statistics: `scale` and `total`.

    `total` is the sum of `|x / scale|**p` in the widest float, so the norm is
    `scale * root(total)`. The infinite elements of a vector count as equally large.
    """

    call: Call
    p: float = 2.0
    #: Which formula p needs, since a kernel can't branch on a float.
    kind: str = "square"

    def has_room(self, x: Tensor) -> bool:
        """`has_headroom` of the inputs, for an x that may have been widened already."""
        return self.call.compute_dtype != wide_dtype(x)

    def needs_scale(self, x: Tensor) -> bool:
        return self.kind in ("max", "power") or not self.has_room(x)

    def peak(self, x: Tensor) -> Tensor:
        """The largest magnitude, and 1 for a zero vector."""
        peak = self.call.amax(x.abs())
        return torch.where(peak <= 0, 1, peak)

    def measure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.needs_scale(x):
            total = self.total(x, x)
            return torch.ones_like(total), total
        scale = self.peak(x)
        if self.kind in ("square", "sum"):
            # Dividing by a power of two is exact.
            scale = torch.where(is_infinite(scale), scale, exponent_of(scale).exp2())
        return scale, self.total(x, scale)

    def total(self, x: Tensor, scale: Tensor) -> Tensor:
        return self.call.sum(self.leverage(x, scale) * self.scaled(x, scale))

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

    def is_flat(self, x: Tensor, total: Tensor) -> Tensor:
        return (x == 0) if self.kind == "sum" else total == 0


def shrinkage_of(call: Call, x: Tensor, y: Tensor) -> Tensor:
    """What each pair of vectors is multiplied by, so that their difference fits."""
    if has_headroom(x):
        return x.new_ones((1,) * max(x.ndim, y.ndim))
    peak = call.amax((x - y).abs())
    return torch.where(is_infinite(peak), 0.5, torch.ones_like(peak))


def difference(x: Tensor, y: Tensor, shrinkage: Tensor) -> Tensor:
    return widen(x) - widen(y) if has_headroom(x) else x * shrinkage - y * shrinkage


def divided(x: Tensor, peak: Tensor) -> Tensor:
    """`x / peak` in the widest float, with `inf / inf` as 1."""
    unbounded = is_infinite(peak)
    x = torch.where(unbounded, torch.where(is_infinite(x), x.sign(), 0), x)
    return widen(x) / torch.where(unbounded, 1, peak)
