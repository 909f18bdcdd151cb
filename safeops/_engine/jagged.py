"""Runs an elementwise operator on the values of jagged nested tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .definition import Operator, Tensors


def is_jagged(x: Any) -> bool:
    return type(x) is not Tensor and isinstance(x, Tensor) and x.layout is torch.jagged


def on_values(run: Callable[..., Tensor], op: Operator, operands: Tensors) -> Tensor:
    nested: Any = next(filter(is_jagged, operands))
    ragged = next(axis for axis, size in enumerate(nested.shape) if not isinstance(size, int))

    def values(x: Any) -> Any:
        if is_jagged(x):
            if x.ndim != nested.ndim or x.shape[ragged] != nested.shape[ragged]:
                raise ValueError(
                    f"{op.name}: nested tensors must share their offsets, got shapes "
                    f"{tuple(nested.shape)} and {tuple(x.shape)}. Build both on the same ones."
                )
            return x.values()
        if not isinstance(x, Tensor) or x.ndim < nested.ndim - ragged:
            return x
        # torch knows how to line a dense tensor up with the batch.
        return (torch.ones_like(nested, dtype=x.dtype) * x).values()

    result = run(op, *map(values, operands))
    return torch.nested.nested_tensor_from_jagged(
        result, nested.offsets(), nested.lengths(), ragged
    )
