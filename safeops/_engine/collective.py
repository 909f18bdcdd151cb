"""A differentiable sum across the ranks of a process group."""

from typing import Any

import torch
from torch import Tensor

from . import compat, private


class SumAcross(torch.autograd.Function):
    """An all-reduce is linear and its own transpose, so every derivative is another."""

    @staticmethod
    def forward(x: Tensor, group: str) -> Tensor:
        return private.all_reduce(x, "sum", group)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.group = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_across(grad, ctx.group), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        with compat.inside_jvp():
            return sum_across(tangent, ctx.group)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int, None], x: Tensor, group: str) -> tuple[Tensor, int]:
        return sum_across(x.movedim(in_dims[0], 0), group), 0


def sum_across(x: Tensor, group: str) -> Tensor:
    return SumAcross.apply(x, group)
