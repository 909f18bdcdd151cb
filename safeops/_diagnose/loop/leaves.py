"""Find the tensors that a backward pass gives gradients to."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from ..values import tensors_in

# A chain of this many nodes can still be freed by recursion, on a thread's small stack too.
_SHALLOW = 1000


class Leaves:
    """The leaves of the graph behind `outputs`.

    A reentrant checkpoint builds its part of the graph during the backward pass. If there is one,
    `is_complete` is false, and the leaves inside it are added when that pass has run.
    """

    def __init__(self, outputs: Iterable[Tensor]) -> None:
        self._found: dict[int, Tensor] = {}
        self.is_complete = True
        self._search(outputs)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._found.values())

    def _search(self, outputs: Iterable[Tensor]) -> None:
        nodes: list[Any] = []
        for output in outputs:
            if output.grad_fn is not None:
                nodes.append(output.grad_fn)
            elif output.requires_grad:
                self._found[id(output)] = output
        seen = {None, *nodes}
        for node in nodes:  # grows as it is read
            kind = type(node).__name__
            if kind == "AccumulateGrad":
                self._found[id(node.variable)] = node.variable
                continue
            if kind == "CheckpointFunctionBackward" and hasattr(node, "run_function"):
                self.is_complete = False
                node.run_function = self._searching(node.run_function)
            for following, _ in node.next_functions:
                if following not in seen:
                    seen.add(following)
                    nodes.append(following)
        if len(nodes) > _SHALLOW:
            _prepare_to_be_freed(nodes)

    def _searching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def recompute(*inputs: Any) -> Any:
            outputs = function(*inputs)
            self._search(tensors_in([outputs]))
            for stand_in in inputs:  # detached activations, which only look like leaves
                self._found.pop(id(stand_in), None)
            return outputs

        return recompute


def _prepare_to_be_freed(nodes: list[Any]) -> None:
    """Once Python has seen a node, torch frees it by recursion, which overflows the C stack.

    Python frees nested containers without deep recursion, so each node holds the next in one.
    """
    for node in nodes:
        node.metadata["safeops"] = node.next_functions
