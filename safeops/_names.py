"""The names that `import safeops` leaves undefined: diagnosis, and near misses like `so.sqrt`."""

from __future__ import annotations

from collections.abc import Iterable

#: The module of `_diagnose` that holds each name.
DIAGNOSIS = {name: name for name in ("audit", "detect", "explain", "guard", "watch")}
DIAGNOSIS |= {"NonFiniteError": "report", "DomainError": "watch"}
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
