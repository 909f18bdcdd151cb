"""Remember which forward call made each node of the autograd graph."""

from collections import deque
from typing import TYPE_CHECKING

from torch.autograd.graph import Node

from ..torch_internals import next_node_number, node_number

if TYPE_CHECKING:
    from .sites import Site

# A graph can wait this many backward passes for its own, as a GAN's generator does.
_PASSES_KEPT = 8
# For a loop that builds graphs and never runs them.
_NODES_PER_PASS = 100_000
# A node made just after its operator, for an in-place op on a view, has a later number.
_LATE_NODES = 4


class NodeSites:
    def __init__(self) -> None:
        self._passes: deque[dict[int, Site]] = deque([{}], maxlen=_PASSES_KEPT)
        self._ran: set[int] = set()
        self._next = next_node_number()

    def has_new_node(self) -> bool:
        """Whether autograd has made a node for the operator that is about to run."""
        return next_node_number() != self._next

    def assign_new_node(self, site: "Site") -> None:
        self._next = next_node_number()
        if len(self._passes[-1]) >= _NODES_PER_PASS:
            self._passes.append({})
        self._passes[-1][self._next - 1] = site

    def assign_node_in_place(self, site: "Site") -> None:
        """An operator that overwrites its input makes its node, and then one to copy that input."""
        sites = self._passes[-1]
        if (
            (copy := sites.get(self._next - 1))
            and copy.kernel == "clone"
            and copy.call is site.call
        ):
            sites[self._next - 2] = site

    def site_of(self, node: Node) -> "Site | None":
        last = node_number(node)
        for number in range(last, last - _LATE_NODES, -1):
            for sites in self._passes:
                if number in sites:
                    return sites[number]
        return None

    def note_run(self, node: Node) -> None:
        self._ran.add(node_number(node))

    def end_pass(self) -> None:
        """Forget the nodes that a backward pass has used up, and with them their operands."""
        for sites in self._passes:
            for number in self._ran & sites.keys():
                del sites[number]
        self._ran.clear()
        self._passes.append({})
