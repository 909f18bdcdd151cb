"""What the vector operators share: a p-norm that neither overflows nor underflows."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine import Call, check
from .._engine.arithmetic import detach_where, is_infinite, one_if_zero, saturate
from .exponents import exponent_of

# Stands for inf among widened float32 numbers: they vanish beside it, and its cube still fits.
INFINITY = 2.0**300


def norm_options(function: str, p: Any) -> dict[str, Any]:
    """The options `p` and `kind`, as `Lengths` has them."""
    p = 2.0 if isinstance(p, str) and p == "fro" else p
    p = check.number(function, "p", p, at_least=1, at_most=math.inf)
    kind = "square" if p == 2 else "sum" if p == 1 else "max" if p == math.inf else "power"
    return {"p": p, "kind": kind}


class Pair(NamedTuple):
    x1: Tensor
    x2: Tensor


class Norm(NamedTuple):
    """A norm in two parts, neither of which leaves the range: `scale * total**(1 / p)`."""

    scale: Tensor
    #: The sum of `|x / scale|**p`, in the widest float.
    total: Tensor


class Lengths(NamedTuple):
    """Measures the vectors along `dims`. The infinite elements of one count as equally large."""

    call: Call
    p: float = 2.0
    #: Which formula p needs, since a kernel can't branch on a float.
    kind: str = "square"

    @property
    def needs_scale(self) -> bool:
        return self.kind in ("max", "power") or not self.call.can_widen

    def peak(self, x: Tensor) -> Tensor:
        """The largest magnitude, and 1 for a zero vector."""
        peak = self.call.amax(x.abs())
        return torch.where(peak <= 0, 1, peak)

    def measure(self, x: Tensor) -> Norm:
        scale: Any = self.peak(x) if self.needs_scale else None
        if self.needs_scale and self.kind in ("square", "sum"):
            # Dividing by a power of two is exact.
            scale = torch.where(is_infinite(scale), scale, exponent_of(scale).exp2())
        total = self.call.sum(self.signed_power(x, scale) * self.scaled(x, scale))
        return Norm(scale if self.needs_scale else torch.ones_like(total), total)

    def scaled(self, x: Tensor, scale: Tensor) -> Tensor:
        """`x / scale`, finite and in the widest float."""
        if self.needs_scale:
            return divided(self.call, x, scale)
        return self.call.widen(x).clamp(-INFINITY, INFINITY)

    def signed_power(self, x: Tensor, scale: Tensor) -> Tensor:
        """`sign(x) * |x / scale|**(p - 1)`, to which the norm's gradient is proportional."""
        if self.kind == "square":
            return self.scaled(x, scale)
        sign = x.sign()
        if self.kind != "power":
            sign = sign if self.kind == "sum" else torch.where(x.abs() == scale, sign, 0)
            return self.call.widen(sign)
        size = self.scaled(x, scale).abs()
        return torch.where(size == 0, 0, sign * one_if_zero(size) ** (self.p - 1))

    def root(self, total: Tensor) -> Tensor:
        """The norm of the scaled vector."""
        if self.kind == "square":
            return total.sqrt()
        if self.kind == "sum":
            return total
        if self.kind == "max":
            # 1, with the derivative that the tied elements share.
            return total / one_if_zero(total.detach())
        return total ** (total.new_ones(()) / self.p)

    def length(self, norm: Norm, count: Tensor | None = None, prescale: Any = 1.0) -> Tensor:
        """The norm, or with a `count` the root mean square; infinite only if an element is."""
        total = detach_where(norm.total, norm.total == 0)
        root = self.root(total if count is None else total / one_if_zero(count))
        if self.needs_scale:
            return saturate(root * norm.scale / prescale, unless=is_infinite(norm.scale))
        return torch.where(self.root(total) >= INFINITY, math.inf, root)

    def slope(self, x: Tensor, norm: Norm) -> Tensor:
        """The gradient of the norm."""
        total = one_if_zero(norm.total)
        return self.signed_power(x, norm.scale) * (self.root(total) / total)

    def has_zero_gradient(self, x: Tensor, norm: Norm) -> Tensor:
        return (x == 0) if self.kind == "sum" else norm.total == 0


def prescale_for(call: Call, x: Tensor, y: Tensor) -> Tensor:
    """What each pair of vectors is multiplied by, so that their difference fits."""
    if call.can_widen:
        return x.new_ones((1,) * max(x.ndim, y.ndim))
    peak = call.amax((x - y).abs())
    return torch.where(is_infinite(peak), 0.5, torch.ones_like(peak))


def difference(call: Call, x: Tensor, y: Tensor, prescale: Tensor) -> Tensor:
    return call.widen(x) - call.widen(y) if call.can_widen else x * prescale - y * prescale


def divided(call: Call, x: Tensor, peak: Tensor) -> Tensor:
    """`x / peak` in the widest float, with `inf / inf` as 1."""
    unbounded = is_infinite(peak)
    x = torch.where(unbounded, torch.where(is_infinite(x), x.sign(), 0), x)
    return call.widen(x) / torch.where(unbounded, 1, peak)
