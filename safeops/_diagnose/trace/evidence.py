"""Put the values around a fault into words."""

import math
from typing import Any

import torch
from torch import Tensor

from ..values import first_index, magnitude, readable


def number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    short = f"{value + 0.0:.4g}"  # not "-0"
    # 1.0000001 is outside the domain of acos, and must not read as 1.
    return f"{value:.9g}" if abs(float(short)) == 1 else short


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def layout(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"


def count_bad(values: Tensor, mask: Tensor, noun: str) -> str:
    """Such as "2 of 40 results are bad; the first is NaN at [3, 1]"."""
    index, count = first_index(mask), int(mask.sum())
    value = number(values[index].item())
    if not index:
        return f"the {noun} is {value}"
    if count == 1:
        return f"1 of {mask.numel()} {noun}s is {value}, at {list(index)}"
    return f"{count} of {mask.numel()} {noun}s are bad; the first is {value}, at {list(index)}"


def columns(mask: Tensor) -> str:
    """Such as " (column 2)", if `mask` picks out a few positions along its last dimension."""
    if mask.dim() < 2:
        return ""
    found = mask.flatten(0, -2).any(0).nonzero().flatten().tolist()
    if len(found) == mask.shape[-1] > 1:
        return " (every column)"
    more = f" and {len(found) - 5} more" if len(found) > 5 else ""
    return f" (column{'s' * (len(found) > 1)} {', '.join(map(str, found[:5]))}{more})"


def operands_at(
    operands: list[Any], mask: Tensor, index: tuple[int, ...] | None = None
) -> list[float] | None:
    """What a pointwise operator was given at one element of `mask`, if the shapes agree."""
    index = index or first_index(mask)
    try:
        return [
            value.expand(mask.shape)[index].item() if isinstance(value, Tensor) else value
            for value in operands
            if not (isinstance(value, Tensor) and value.is_complex())
        ] or None
    except RuntimeError:
        return None


def summary(tensor: Tensor) -> str:
    """Such as "float32 [4, 5] from -1.2 to 3, with 5 of -inf"."""
    if not tensor.numel():
        return f"{layout(tensor)}, empty"
    if not tensor.is_floating_point():
        return layout(tensor)
    text, tensor = layout(tensor), readable(tensor)
    finite = tensor[tensor.isfinite()]
    if finite.numel():
        lowest, highest = (number(end.item()) for end in torch.aminmax(finite))
        text += f" all {lowest}" if lowest == highest else f" from {lowest} to {highest}"
    for name, mask in (
        ("-inf", tensor.isneginf()),
        ("inf", tensor.isposinf()),
        ("NaN", tensor.isnan()),
    ):
        if mask.any():
            text += f", with {int(mask.sum())} of {name}"
    return text


def largest_values(tensor: Tensor) -> str:
    """Such as "values up to 2e+16 (column 3)"."""
    finite = readable(tensor).nan_to_num(0.0, 0.0, 0.0)
    largest = magnitude(finite)
    return f"values up to {largest:.3g} in size{columns(finite.abs() > largest / 1000)}"
