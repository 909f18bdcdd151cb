"""Where each operator is defined, and how far outside of that an operand lay."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..values import magnitude, readable, unravel


class Domain(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    has_poles: bool = False  # the value is infinite on an edge
    excludes_zero: bool = False  # and has no other edge
    operand: int = 0  # the argument that it applies to

    def excess(self, values: Tensor) -> Tensor:
        """How far outside each value lies: 0 on an edge, and negative inside."""
        if self.excludes_zero:
            return -values.abs()
        return torch.maximum(self.low - values, values - self.high)

    def nearest(self, value: float) -> float:
        return min(max(value, self.low), self.high)

    def __str__(self) -> str:
        if self.excludes_zero:
            return "other than 0"
        if self.high < math.inf:
            return f"between {self.low:g} and {self.high:g}"
        return f"{'above' if self.has_poles else 'at least'} {self.low:g}"


POSITIVE = Domain(0, has_poles=True)
NON_NEGATIVE = Domain(0)
_NOT_ZERO = Domain(has_poles=True, excludes_zero=True)

_DOMAINS = {
    "sqrt": NON_NEGATIVE,
    **dict.fromkeys(("rsqrt", "log", "log2", "log10", "lgamma", "digamma"), POSITIVE),
    "log1p": Domain(-1, has_poles=True),
    **dict.fromkeys(("logit", "ndtri"), Domain(0, 1, has_poles=True)),
    **dict.fromkeys(("acos", "asin"), Domain(-1, 1)),
    **dict.fromkeys(("atanh", "erfinv"), Domain(-1, 1, has_poles=True)),
    "acosh": Domain(1),
    "xlogy": POSITIVE._replace(operand=1),
    "xlog1py": Domain(-1, has_poles=True, operand=1),
    "reciprocal": _NOT_ZERO,
    **dict.fromkeys(("hypot", "atan2"), Domain(excludes_zero=True)),
    **dict.fromkeys(("div", "remainder", "fmod"), _NOT_ZERO._replace(operand=1)),
    "addcdiv": _NOT_ZERO._replace(operand=2),
}

# The aten operators whose inputs explain a fault better than their backward's own operands do.
SINGULAR_KERNELS = frozenset(
    {*_DOMAINS, "special_xlog1py", "special_ndtri", "pow", "exp", "expm1", "abs", "angle"}
    | {"std", "var", "linalg_vector_norm", "logaddexp", "logcumsumexp"}
)


class Reading(NamedTuple):
    """The worst of the elements at which an operator failed, in the operand that has a domain."""

    domain: Domain
    value: float
    excess: float
    element: tuple[int, ...]  # its index in the result
    scale: float  # the operand's largest finite magnitude
    name: str | None = None
    is_number: bool = False  # a Python number


def read(
    kernel: str, operands: list[Any], failed: Tensor, name_of: Callable[[Tensor], str | None]
) -> Reading | None:
    """What a pointwise operator was given where it `failed`, if it has a domain."""
    domain = _DOMAINS.get(kernel.removeprefix("special_"))
    if kernel == "pow":
        exponents = torch.as_tensor(operands[1], device=failed.device).expand(failed.shape)
        domain = _domain_of_power(exponents[failed])
    if domain is None or domain.operand >= len(operands):
        return None
    operand = operands[domain.operand]
    values = torch.as_tensor(operand, device=failed.device)
    if values.is_complex():
        values = values.abs()
    reading = read_worst(domain, values, failed)
    if not isinstance(operand, Tensor):
        return reading._replace(is_number=True)
    return reading._replace(name=name_of(operand) if reading.excess >= 0 else None)


def read_worst(domain: Domain, values: Tensor, failed: Tensor) -> Reading:
    values = readable(values)
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    excess = domain.excess(values).expand(failed.shape).masked_fill(~failed, -math.inf)
    index = unravel(int(excess.argmax()), failed.shape)
    value = values.expand(failed.shape)[index].item()
    scale = magnitude(values.nan_to_num(0.0, 0.0, 0.0))
    return Reading(domain, value, excess[index].item(), index, scale)


def _domain_of_power(exponents: Tensor) -> Domain | None:
    if exponents.is_complex():
        return _NOT_ZERO
    is_negative = bool((exponents < 0).any())
    if (exponents % 1 != 0).any():
        return POSITIVE if is_negative else NON_NEGATIVE
    return _NOT_ZERO if is_negative else None
