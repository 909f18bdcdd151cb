"""Reach the tensors inside arguments and results: containers, batches, distributions."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

_DEPTH = 7
_LONGEST_LIST = 4096  # a longer one is data
SIMPLE = frozenset({int, float, bool, str, slice, type(None)})


def tensors_of(value: Any) -> list[Tensor]:
    return [value] if type(value) is Tensor else leaves_in((Tensor,), value)


def leaves_in(kinds: tuple[type, ...], value: Any, depth: int = _DEPTH) -> list[Any]:
    if issubclass(type(value), kinds):  # `isinstance` would wake up lazy proxies
        return [value]
    parts = _parts(value).values() if depth > 0 else ()
    return [leaf for part in parts for leaf in leaves_in(kinds, part, _below(value, depth))]


def map_leaves(
    kinds: tuple[type, ...], convert: Callable[[Any], Any], value: Any, depth: int = _DEPTH
) -> Any:
    """`value` with each of these kinds converted. What holds one is copied, and never changed."""
    kind = type(value)
    if issubclass(kind, kinds):
        return convert(value)
    if kind in SIMPLE or depth <= 0:
        return value
    if kind in (tuple, list) and len(value) <= _LONGEST_LIST:
        return kind([map_leaves(kinds, convert, item, depth - 1) for item in value])
    if kind is dict and len(value) <= _LONGEST_LIST:
        return {key: map_leaves(kinds, convert, item, depth - 1) for key, item in value.items()}
    if leaves_in(kinds, value, depth) and not hasattr(kind, "__del__"):
        with contextlib.suppress(Exception):  # the class may refuse to be copied
            if issubclass(kind, tuple):
                return value._make(map_leaves(kinds, convert, list(value), depth))
            twin = copy.copy(value)
            for key, part in map_leaves(
                kinds, convert, _parts(twin), _below(twin, depth) + 1
            ).items():
                (twin if issubclass(kind, dict | list) else vars(twin))[key] = part
            return twin
    return value


def _below(value: Any, depth: int) -> int:
    # Objects may lead anywhere, as a logger does, so they count double.
    return depth - (1 if issubclass(type(value), dict | list | tuple) else 2)


def _parts(value: Any) -> dict[Any, Any]:
    kind = type(value)
    if kind in SIMPLE or issubclass(kind, Module | type):
        return {}
    if issubclass(kind, dict | list | tuple):
        items = value.items() if issubclass(kind, dict) else enumerate(value)
        return dict(items) if len(value) <= _LONGEST_LIST else {}
    has_attributes = kind.__dictoffset__ and kind.__module__ != "builtins"
    return dict(object.__getattribute__(value, "__dict__")) if has_attributes else {}
