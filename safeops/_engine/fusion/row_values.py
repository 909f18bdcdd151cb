"""Takes the work that is the same for a whole row out of a kernel's inner loop.

Inductor inlines a row's value into the loop over its elements, and the C++ compiler can't move it
out again, since the loop's stores might change what it reads. A stored value is computed once.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from . import toolchain

# Costs are in additions. Below this, computing a value again is as cheap as another loop.
_WORTH_STORING = 4
_COSTS = dict.fromkeys(("div", "reciprocal", "sqrt", "rsqrt", "pow"), _WORTH_STORING)
_COSTS |= dict.fromkeys(("exp", "exp2", "log", "log2", "log1p"), _WORTH_STORING)
_COSTS |= dict.fromkeys(("scalar_tensor", "full", "expand"), 0)
# A formula of more steps than this, counting each as often as it is used.
_LONG_FORMULA = 40
_ALREADY_STORED = ("sum", "amax")


def hoist_row_values(module: GraphModule, slow: torch.dtype | None = None) -> None:
    """Stores each costly value that is broadcast into a larger one. Any use of `slow` is costly."""
    graph = module.graph
    costs: dict[Node, int] = {}
    for node in list(graph.nodes):
        if not _is_inlined(node) or (loops := _loops(node)) < 0:
            continue
        inlined = sum(costs.get(x, 0) for x in node.all_input_nodes if _loops(x) == loops)
        is_slow = slow and any(_dtype(x) is slow for x in node.all_input_nodes)
        costs[node] = inlined + _COSTS.get(_name(node), _WORTH_STORING if is_slow else 1)
        larger = [user for user in node.users if _loops(user) > loops]
        if larger and costs[node] >= _WORTH_STORING:
            _store_for(larger, node)
    module.recompile()


def store_long_formulas(module: GraphModule) -> None:
    """Stores a value that has several uses and a long formula. It stays in the same loop.

    Inductor walks an inlined formula once for each use, which takes it exponential time.
    """
    graph = module.graph
    steps: dict[Node, int] = {}
    for node in list(graph.nodes):
        if not _is_inlined(node) or node.target is toolchain.store_op() or _loops(node) < 1:
            continue
        steps[node] = 1 + sum(steps.get(x, 0) for x in node.all_input_nodes)
        if steps[node] > _LONG_FORMULA and len(node.users) > 1 and _dtype(node) is not torch.bool:
            _store_for(list(node.users), node)
    module.recompile()


def _store_for(users: list[Node], node: Node) -> None:
    with node.graph.inserting_after(node):
        stored = node.graph.call_function(toolchain.store_op(), (node,))
    stored.meta.update(node.meta)
    for user in users:
        user.replace_input_with(node, stored)


def hoist_into_one_loop(module: GraphModule) -> None:
    """`hoist_row_values` for a matrix, so that all passes over a row find it in the cache.

    Inductor joins the loops over the rows only if none of them is vectorised.
    """
    hoist_row_values(module)
    graph, store = module.graph, toolchain.store_op()
    for user in [node for node in graph.nodes if node.op == "output" or node.target is store]:
        for node in user.all_input_nodes:
            if _is_inlined(node) and _loops(node) == 1 and node.meta["val"].is_floating_point():
                with graph.inserting_before(user):
                    user.replace_input_with(node, _unvectorised(node))
    module.recompile()


def _unvectorised(node: Node) -> Node:
    """`x - int16(x != x)`, which equals x, and has no vector code because of the int16."""
    value, convert = node.meta["val"], torch.ops.prims.convert_element_type.default

    def call(target: Any, *arguments: Any) -> Node:
        result = node.graph.call_function(target, arguments)
        with value.fake_mode:
            result.meta["val"] = target(*map_arg(arguments, lambda x: x.meta["val"]))
        return result

    is_nan = call(convert, call(torch.ops.aten.ne.Tensor, node, node), torch.int16)
    return call(torch.ops.aten.sub.Tensor, node, call(convert, is_nan, value.dtype))


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _dtype(node: Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def _is_inlined(node: Node) -> bool:
    return node.op == "call_function" and _name(node) not in _ALREADY_STORED


def _loops(node: Node) -> int:
    """How many of a tensor's sizes are symbols, as all but 1 are; -1 for anything else."""
    value = node.meta.get("val")
    return sum(type(size) is not int for size in value.shape) if isinstance(value, Tensor) else -1
