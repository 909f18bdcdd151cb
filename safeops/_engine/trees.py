"""Results, gradients and statistics may each be a tensor, None, or nested tuples of those."""

from collections.abc import Callable
from typing import Any


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to each leaf but None. A NamedTuple keeps its type."""
    if not isinstance(tree, (tuple, list)):
        return None if tree is None else function(tree)
    items = tuple([tree_map(function, item) for item in tree])
    return type(tree)(*items) if hasattr(tree, "_fields") else items


def tree_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    tree_map(leaves.append, tree)
    return leaves


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
