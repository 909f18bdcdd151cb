"""Stand-ins for the torch ops that ONNX lacks, or that lose digits or a NaN on the way there."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Below this erfc is 1 less a series, and from there on a continued fraction. Their lengths:
_ERFC_SPLIT = 1.25
_ERFC_TERMS = {torch.float32: (14, 32), torch.float64: (23, 130)}


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    # The exporter merges `Min` and `Max` nodes into an invalid model.
    x = x if min is None else torch.where(x < min, min, x)
    return x if max is None else torch.where(x > max, max, x)


def _log1p(x: Tensor) -> Tensor:
    """The exporter writes `log(1 + x)`. This corrects that for the rounding of the sum."""
    total = 1 + x
    error = torch.where(x.abs() < 1, (x - (total - 1)) / total, 0)
    return total.log() + error.detach()


def _expm1(x: Tensor) -> Tensor:
    """Kahan's form, in which the rounding of the exponential cancels."""
    power = x.exp()
    logarithm = torch.where(power == 1, 1, power.log())
    near = torch.where(power == 1, x, (power - 1) * (x / logarithm)).detach()
    return torch.where(x.abs() < 1, near + (power - power.detach()), power - 1)


def _erfc(x: Tensor) -> Tensor:
    """The exporter writes `1 - erf(x)`, which has no tail."""
    terms, levels = _ERFC_TERMS[x.dtype]
    size = torch.where(x < 0, -x, x).double()
    near, far = _clamp(size, max=_ERFC_SPLIT), _clamp(size, _ERFC_SPLIT, 30.0)
    series, fraction, square = torch.ones_like(near), far, 2 * near * near
    for k in range(terms, 0, -1):
        series = 1 + series * square / (2 * k + 1)
    for k in range(levels, 0, -1):
        fraction = far + (k / 2) / fraction
    density = (-size * size).exp() / math.sqrt(math.pi)
    tail = torch.where(size < _ERFC_SPLIT, 1 - 2 * near * series * density, density / fraction)
    return torch.where(x < 0, 2 - tail, tail).to(x.dtype)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The exporter's is -π where y is 0 and x negative, and ONNX Runtime's is float32 only."""
    below = (y < 0) | (1 / y < 0)
    rise, run = torch.where(below, -y, y), torch.where(x < 0, -x, x)
    steep = rise > run
    low, high = torch.where(steep, run, rise), torch.where(steep, rise, run)
    ratio = torch.where(low == math.inf, 1, low / torch.where(high == 0, 1, high))
    angle = _atan(ratio)
    angle = torch.where(steep, math.pi / 2 - angle, angle)
    angle = torch.where(x < 0, math.pi - angle, angle)
    return torch.where(below, -angle, angle)


def _atan(x: Tensor) -> Tensor:
    """For x from 0 to 1: two halvings of the angle, and then the series."""
    half = x / (1 + (1 + x * x).sqrt())
    quarter = half / (1 + (1 + half * half).sqrt())
    series, square = torch.zeros_like(x), quarter * quarter
    for k in range(12 if x.dtype is torch.float64 else 6, -1, -1):
        series = 1 / (2 * k + 1) - series * square
    return torch.where(x < 1e-9, x, 4 * quarter * series)


_STAND_INS: dict[str, Callable[..., Tensor]] = {
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "log1p": _log1p,
    "expm1": _expm1,
    "erfc": _erfc,
    "atan2": _atan2,
    "asin": lambda x: _atan2(x, ((1 - x) * (1 + x)).sqrt()),
    "acos": lambda x: _atan2(((1 - x) * (1 + x)).sqrt(), x),
    "exp2": lambda x: x.new_full((), 2) ** x,
    "log2": lambda x: (x.double().log() / math.log(2)).to(x.dtype),
    "log10": lambda x: (x.double().log() / math.log(10)).to(x.dtype),
    "trunc": lambda x: torch.where(x < 0, x.ceil(), x.floor()),
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_TAKES_NUMBERS = re.compile(r"where|(__)?r?(add|sub|mul|div|truediv|pow|[lg][te]|eq|ne)(__)?")


class Portable(TorchFunctionMode):
    """While this is on, formulas run in ops that every runtime gets right."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _STAND_INS:
            with self:
                return _STAND_INS[name](*args, **kwargs or {})
        if name in _NEUTRAL and _is_nearly(args[1], _NEUTRAL[name]):
            # The exporter's optimizer would drop the op.
            x, number = args[0], _in_double(args[1]) if _is_double(args[0]) else args[1]
            if _NEUTRAL[name]:
                return -function(x, -number)
            return torch.rsub(-x, number) if name == "add" else -torch.rsub(x, number)
        if _TAKES_NUMBERS.fullmatch(name) and any(_is_double(x) for x in args):
            args = [_in_double(x) if type(x) is float else x for x in args]
        return function(*args, **kwargs or {})


def _is_nearly(x: Any, number: int) -> bool:
    return type(x) is float and 0 < abs(x - number) < 1e-4


def _is_double(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype is torch.float64


def _in_double(number: float) -> Tensor | float:
    """The exporter rounds a Python number to float32, whatever it meets."""
    with np.errstate(over="ignore"):
        survives = float(np.float32(number)) == number or math.isnan(number)
    return number if survives else torch.tensor(number, dtype=torch.float64)
