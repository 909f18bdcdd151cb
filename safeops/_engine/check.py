"""Argument checks. Each names the function, the argument, what it got and the fix."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import private
from .dtypes import FLOATS

_CPU = torch.device("cpu")
NEGATIVE_WEIGHTS = "a float mask holds weights, which can't be negative"
MASK_CONVERSIONS = "Pass mask != 0 for a 0/1 mask, or mask == 0 for an additive (0/-inf) one."


def tensor(function: str, name: str, value: Any) -> None:
    """A dense tensor of real numbers."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{function}: {name} must be a tensor, got {describe(value)}. "
            f"Pass torch.as_tensor({name})."
        )
    if value.dtype not in FLOATS and (value.is_complex() or value.is_floating_point()):
        fix = f"{name}.real or so.safe_abs({name})" if value.is_complex() else f"{name}.float()"
        raise TypeError(
            f"{function}: {name} must be float16, bfloat16, float32, float64 or integer, "
            f"got {value.dtype}. Pass {fix}."
        )
    if value.is_nested:
        raise TypeError(
            f"{function}: {name} must be dense, got a nested tensor. Pass {name}.values(), or "
            f"{name}.to_padded_tensor(0) with a mask."
        )
    if value.layout != torch.strided or value.is_quantized:
        got, fix = (value.dtype, "dequantize") if value.is_quantized else (value.layout, "to_dense")
        raise TypeError(f"{function}: {name} must be dense, got {got}. Pass {name}.{fix}().")


def operand(function: str, name: str, value: Any) -> Any:
    """A Python number that stands for a tensor."""
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return value
    if not _is_real(value):
        raise TypeError(
            f"{function}: {name} must be a tensor or a real number, got {describe(value)}. "
            f"Pass torch.as_tensor({name}) or float({name})."
        )
    return float(value)


def number(
    function: str,
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
) -> float:
    """A real option. One with a lower bound must also be finite, unless `at_most` is inf."""
    if type(value) is not float:
        if not _is_real(value):
            raise TypeError(
                f"{function}: {name} must be a real number, got {describe(value)}. "
                f"Pass a Python float."
            )
        value = float(value)
    if above is None and at_least is None:
        return value
    low_enough = value < math.inf if at_most is None else value <= at_most
    if not (low_enough and (value > above if above is not None else value >= at_least)):
        low = f"above {above:g}" if above is not None else f"at least {at_least:g}"
        high = " and finite" if at_most is None else f" and at most {at_most:g}"
        raise ValueError(f"{function}: {name} must be {low}{high}, got {value}.")
    return value


def optional_number(
    function: str, name: str, value: Any, *, above: float | None = None
) -> float | None:
    return None if value is None else number(function, name, value, above=above)


def integer(function: str, name: str, value: Any) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if isinstance(value, Tensor) and torch.jit.is_tracing():
        # There a size is a tensor.
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(
            f"{function}: {name} must be an int, got {describe(value)}. "
            f"Check the order of the arguments, or pass {name}= by name."
        )
    return int(value)


def flag(function: str, name: str, value: Any) -> bool:
    if type(value) is not bool and not isinstance(value, np.bool_):
        raise TypeError(f"{function}: {name} must be True or False, got {describe(value)}.")
    return bool(value)


def choice(function: str, name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{function}: {name} must be one of {choices}, got {describe(value)}.")
    return value


def dims(function: str, dim: Any, rank: int) -> tuple[int, ...]:
    """The axes that `dim` names, counted from the end. None and () name all, as in torch."""
    if type(dim) is int and -rank <= dim < rank and not torch.compiler.is_dynamo_compiling():
        return (dim - rank if dim >= 0 else dim,)
    given = dim if isinstance(dim, (tuple, list)) else () if dim is None else (dim,)
    if not given:
        return tuple(range(-rank, 0))
    limit = max(rank, 1)
    axes: list[int] = []
    for item in given:
        # Under `torch.compile(dynamic=True)` an axis can arrive as a symbol.
        axis = operator.index(integer(function, "dim", item))
        if not -limit <= axis < limit:
            raise IndexError(
                f"{function}: dim must be from {-limit} to {limit - 1} for an input with "
                f"{rank} dimensions, got {axis}."
            )
        axis = axis - limit if axis >= 0 else axis
        if axis in axes:
            raise ValueError(f"{function}: dim names one axis twice, got {dim}. Name it once.")
        axes.append(axis)
    return tuple(sorted(axes)) if rank else ()


def one_axis(function: str, dim: Any, rank: int) -> tuple[int, ...]:
    """`dims` for an operator that works along a single axis."""
    return dims(function, integer(function, "dim", dim), rank)


def converted(function: str, input: Tensor, dtype: torch.dtype | None) -> Tensor:
    """torch's `dtype` argument, which casts the input first."""
    if dtype is None:
        return input
    tensor(function, "input", input)
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
        got = dtype if isinstance(dtype, torch.dtype) else describe(dtype)
        raise TypeError(
            f"{function}: dtype must be torch.float16, bfloat16, float32, float64 or None, "
            f"got {got}. Pass one of these."
        )
    return input.to(dtype)


def mask(function: str, value: Any, shape: Sequence[int], *, weights: bool) -> Tensor | None:
    """A mask for `shape`, as bools or, where `weights` are allowed, as floats."""
    if value is None:
        return None
    if not isinstance(value, Tensor) or value.dtype is not torch.bool or not is_dense(value):
        tensor(function, "mask", value)
        value = _weights(function, value, weights) if value.is_floating_point() else value.bool()
    if (
        value.shape == shape
        or value.ndim == 0
        or (value.ndim == len(shape) and _fits(value.shape, shape))
    ):
        return value
    raise ValueError(
        f"{function}: mask must be 0-d or have {len(shape)} dimensions, each of size 1 or as in "
        f"{tuple(shape)}, got shape {tuple(value.shape)}. {_mask_fix(value.shape, shape)}"
    )


def is_dense(value: Tensor) -> bool:
    return value.layout is torch.strided and not value.is_nested


def _weights(function: str, value: Tensor, allowed: bool) -> Tensor:
    if not allowed:
        raise TypeError(
            f"{function}: mask must be bool or integer, got {value.dtype}. {MASK_CONVERSIONS}"
        )
    value = value.detach()
    if can_read(value) and (lowest := value.min().item()) < 0:
        raise ValueError(f"{function}: {NEGATIVE_WEIGHTS}, got {lowest:g}. {MASK_CONVERSIONS}")
    return value


def can_read(value: Tensor) -> bool:
    """Whether the tensor has values that can be read without a device sync or a graph break."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return value.is_cpu and private.are_ordinary((value,)) and value.numel() > 0


def _fits(small: Sequence[int], shape: Sequence[int]) -> bool:
    for own, size in zip(small, shape, strict=False):  # noqa: SIM110 (Dynamo 2.7 can't trace `all`)
        if own != size and own != 1:
            return False
    return True


def broadcasts_to(small: Sequence[int], shape: Sequence[int]) -> bool:
    return len(small) <= len(shape) and _fits(small, shape[len(shape) - len(small) :])


def _mask_fix(got: Sequence[int], shape: Sequence[int]) -> str:
    missing = len(shape) - len(got)
    if missing < 0:
        return "Remove the extra axes with mask.squeeze(dim)."
    fixes = []
    for start in range(len(got), -1, -1) if missing else ():
        if _fits((*got[:start], *[1] * missing, *got[start:]), shape):
            fixes.append("mask" + f".unsqueeze({-1 if start == len(got) else start})" * missing)
    if not fixes:
        return "Line its axes up with the input's, with mask.unsqueeze(dim) or mask.permute(...)."
    return f"Pass {' or '.join(fixes)}" + (", whichever is meant." if len(fixes) > 1 else ".")


def target(function: str, input: Any, value: Any) -> None:
    """A loss's input, and a target that broadcasts to its shape and no further."""
    tensor(function, "input", input)
    tensor(function, "target", value)
    got, shape = value.shape, input.shape
    if got == shape or broadcasts_to(got, shape):
        return
    if tuple(shape) == (*got, 1):
        fix = "Pass input.squeeze(-1) or target.unsqueeze(-1)."
    elif tuple(got) == (*shape, 1):
        fix = "Pass target.squeeze(-1) or input.unsqueeze(-1)."
    else:
        fix = "Give them one shape, with unsqueeze, squeeze or expand."
    raise ValueError(
        f"{function}: target must broadcast to the input's shape {tuple(shape)}, "
        f"got {tuple(got)}. {fix}"
    )


def group(function: str, value: Any) -> str | None:
    """A process group, as its name."""
    if value is None:
        return None
    if not (torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup)):
        raise TypeError(
            f"{function}: group must be a process group that this rank is in, "
            f"got {describe(value)}. Pass torch.distributed.group.WORLD for all ranks."
        )
    return str(value.group_name)


def broadcastable(function: str, names: Sequence[str], values: Sequence[Any]) -> None:
    shapes = {n: x.shape for n, x in zip(names, values, strict=True) if isinstance(x, Tensor)}
    for sizes in zip(*(reversed(shape) for shape in shapes.values()), strict=False):
        larger = [size for size in sizes if size != 1]
        if any(size != larger[0] for size in larger):
            got = " and ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
            raise ValueError(
                f"{function}: shapes must broadcast, got {got}. Line them up with unsqueeze."
            )


def one_device(function: str, tensors: Sequence[Tensor]) -> torch.device:
    """The device of the call. As in torch, a 0-d CPU tensor goes with any."""
    devices = [x.device for x in tensors if x.ndim or not x.is_cpu]
    for device in devices[1:]:
        if device != devices[0]:
            raise ValueError(
                f"{function}: tensors must be on one device, got {devices[0]} and {device}. "
                f"Move one with .to('{devices[0]}')."
            )
    return devices[0] if devices else _CPU


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if value is None or isinstance(value, (str, numbers.Number)):
        return repr(value)
    return f"a {type(value).__name__}"


def _is_real(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, (int, float, numbers.Real))
