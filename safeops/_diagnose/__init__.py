"""Find the cause of a NaN or inf. None of this is imported until it is used."""

import functools
import importlib
from typing import Any, NoReturn


@functools.cache
def what_torch_lacks() -> str | None:
    """Why nothing can be diagnosed with this torch, if that is so."""
    try:
        importlib.import_module(".torch_internals", __name__)
    except (ImportError, AttributeError) as error:
        version = importlib.import_module("torch").__version__
        return f"diagnosis needs a part of torch that {version} lacks ({error}). Upgrade safeops"
    return None


def load(module: str, name: str) -> Any:
    if module in ("audit", "explain", "guard") and (reason := what_torch_lacks()):

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise RuntimeError(f"{name}: {reason}.")

        return refuse
    return getattr(importlib.import_module(f".{module}", __name__), name)
