"""Arranges a GPU kernel's reductions so that they are parallel, accurate and hold no temporary.

A reduction over all elements takes its innermost axis first, in the terms' own dtype, and in
chunks if that axis is long. What is left is small, and is added up in float64.

Each round of reductions computes its terms anew from the inputs. Inductor would store terms that
two rounds share, and its own way to split a long axis would store them even for one.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from . import toolchain
from .tiling import LONGEST_COLUMN, LONGEST_ROW, ROW_CHUNK, Bucket

aten = torch.ops.aten
_NEUTRAL = {aten.sum.dim_IntList: 0.0, aten.amax.default: -math.inf, aten.amin.default: math.inf}
_UNTAGGED_POINTWISE = (
    torch.ops.prims.convert_element_type.default,
    aten.alias.default,
    aten.detach.default,
    aten.view.dtype,
)


def has_reductions(module: GraphModule) -> bool:
    return any(node.target in _NEUTRAL for node in module.graph.nodes)


def run_in_chunks(module: GraphModule, buckets: Sequence[Bucket], *arguments: Any) -> list[Tensor]:
    """Computes what `module` does. It is meant to be traced."""
    values: dict[Node, Any] = {}
    depths: dict[Node, int] = {}
    rounds: dict[tuple[int, int], _Round] = {}
    given = iter(arguments)
    for node in module.graph.nodes:
        depth = max((depths[x] for x in node.all_input_nodes), default=0)
        depths[node] = depth + (node.target in _NEUTRAL)
        if node.op == "placeholder":
            values[node] = next(given)
        elif node.target in _NEUTRAL and (axes := _reduced_axes(node)):
            terms = node.args[0]
            if _is_full(terms, len(buckets)):
                first = axes.pop()
                own = rounds.setdefault((depth, first), _Round(values, buckets, first))
                partial, chunked = own.reduce(node.target, terms)
                axes += [first] * chunked
            else:
                partial = values[terms]
            result = _finish(node.target, partial, axes)
            values[node] = result.view(node.meta["val"].shape)
        elif node.op != "output":
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
    output: Any = module.graph.output_node()
    return [values[node] for node in output.args[0]]


def _finish(reduce: Any, partial: Tensor, axes: list[int]) -> Tensor:
    if not axes:
        return partial
    if reduce is not aten.sum.dim_IntList or partial.dtype is not torch.float32:
        return reduce(partial, axes, True)
    # Unless it is stored, each element that uses the sum would round it again.
    return toolchain.store_op()(partial.double().sum(axes, keepdim=True).float())


def _reduced_axes(node: Any) -> list[int]:
    shape = node.args[0].meta["val"].shape
    dims = (node.args[1] if len(node.args) > 1 else ()) or range(len(shape))
    axes = [dim % len(shape) - len(shape) for dim in dims] if shape else []
    return sorted(axis for axis in axes if type(shape[axis]) is not int)


def _is_full(node: Any, rank: int) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and sum(type(n) is not int for n in value.shape) == rank


class _Round:
    """Reductions along one axis that don't depend on each other, and so share a pass."""

    def __init__(self, values: dict[Node, Any], buckets: Sequence[Bucket], axis: int) -> None:
        self._values, self._rank, self._axis = values, len(buckets), axis
        longest, chunk = (LONGEST_ROW, ROW_CHUNK) if axis == -1 else (LONGEST_COLUMN,) * 2
        self._chunk = chunk if buckets[axis].least > longest else None
        self._terms: dict[Node, Any] = {}

    def reduce(self, reduce: Any, node: Any) -> tuple[Tensor, bool]:
        """The partial results, and whether they still have one for each chunk."""
        terms, axis = self._recompute(node), self._axis
        if self._chunk is None:
            return reduce(terms, [-1], False).unsqueeze(axis), False
        places = torch.arange(terms.shape[axis - 1] * self._chunk, device=terms.device)
        inside = places.view(-1, *[1] * (-1 - axis), self._chunk) < self._values[node].shape[axis]
        return reduce(torch.where(inside, terms, _NEUTRAL[reduce]), [-1], False), True

    def _recompute(self, node: Node) -> Any:
        if node not in self._terms:
            self._terms[node] = self._compute(node)
        return self._terms[node]

    def _compute(self, node: Any) -> Any:
        value, target = self._values[node], node.target
        if not isinstance(value, Tensor):
            return value
        if _is_full(node, self._rank):
            if target is aten.expand.default:
                return self._recompute(node.args[0]).expand(self._cut_shape(value))
            if target in _UNTAGGED_POINTWISE or torch.Tag.pointwise in getattr(target, "tags", ()):
                args, kwargs = map_arg((node.args, node.kwargs), self._recompute)
                return target(*args, **kwargs)
        return self._cut(value)

    def _cut_shape(self, x: Tensor) -> list[Any]:
        shape: list[Any] = list(x.shape)
        if self._chunk is None:
            length = shape.pop(self._axis)
            return [*shape, length]
        shape[self._axis] = (shape[self._axis] + self._chunk - 1) // self._chunk
        return [*shape, self._chunk]

    def _cut(self, x: Tensor) -> Tensor:
        """x with what is reduced as its last axis, and the chunks where that was."""
        if not x.ndim:
            return x
        x, axis = x[(None,) * (self._rank - x.ndim)], self._axis
        if self._chunk is None:
            return x.movedim(axis, -1)
        if type(x.shape[axis]) is int:
            return x.unsqueeze(-1)
        count = self._cut_shape(x)[axis - 1]
        padding = [0, 0] * (-1 - axis) + [0, count * self._chunk - x.shape[axis]]
        return (
            torch.constant_pad_nd(x, padding)
            .unflatten(axis, (count, self._chunk))
            .movedim(axis, -1)
        )
