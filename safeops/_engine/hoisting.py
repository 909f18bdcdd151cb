"""Takes the work that is the same for a whole row out of a CPU kernel's inner loop.

Inductor inlines a row's value into the loop over its elements, and the C++ compiler can't move it
out again, since the loop's stores might change what it reads. A stored value is computed once.
"""

from __future__ import annotations

from torch import Tensor
from torch.fx import GraphModule, Node

from . import compat

# Costs are in additions. Below this, computing a value again is as cheap as another loop.
_WORTH_STORING = 4
_COSTS = dict.fromkeys(("div", "reciprocal", "sqrt", "rsqrt", "pow"), _WORTH_STORING)
_COSTS |= dict.fromkeys(("exp", "exp2", "log", "log2", "log1p"), _WORTH_STORING)
_COSTS |= dict.fromkeys(("scalar_tensor", "full", "expand"), 0)
_ALREADY_STORED = ("sum", "amax")


def hoist_row_values(module: GraphModule) -> None:
    """Stores each costly value that is broadcast into a larger one."""
    graph = module.graph
    costs: dict[Node, int] = {}
    for node in list(graph.nodes):
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if node.op != "call_function" or name in _ALREADY_STORED or (loops := _loops(node)) < 0:
            continue
        inlined = sum(costs.get(x, 0) for x in node.all_input_nodes if _loops(x) == loops)
        costs[node] = inlined + _COSTS.get(name, 1)
        larger = [user for user in node.users if _loops(user) > loops]
        if larger and costs[node] >= _WORTH_STORING:
            with graph.inserting_after(node):
                stored = graph.call_function(compat.store_op(), (node,))
            stored.meta.update(node.meta)
            for user in larger:
                user.replace_input_with(node, stored)
    module.recompile()


def _loops(node: Node) -> int:
    """How many of a tensor's sizes are symbols, as all but 1 are; -1 for anything else."""
    value = node.meta.get("val")
    return sum(type(size) is not int for size in value.shape) if isinstance(value, Tensor) else -1
