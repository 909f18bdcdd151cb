"""Turns a near miss such as `so.sqrt` into an error that names the right function."""

from __future__ import annotations

from collections.abc import Iterable

_PREFIXES = ("safe_", "stable_")


def missing_attribute(name: str, exported: Iterable[str]) -> AttributeError:
    message = f"module 'safeops' has no attribute {name!r}"
    for candidate in exported:
        if _stem(candidate) == _stem(name):
            # Without a name, Python doesn't append a guess of its own.
            return AttributeError(f"{message}. Use safeops.{candidate}.", name="")
    return AttributeError(message)


def _stem(name: str) -> str:
    for prefix in _PREFIXES:
        name = name.removeprefix(prefix)
    return name
