"""The base of the modules in `safeops.nn`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor


class LossModule(torch.nn.Module):
    """Calls `function` with its options, which are attributes that may be changed.

    Pickles hold these attributes by name, so none may be renamed, and a new one needs a default.
    """

    _function: ClassVar[Callable[..., Tensor]]
    _option_names: tuple[str, ...]

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None) -> None:
        if function is not None:
            cls._function = staticmethod(function)

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._option_names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)
        self._check_options()

    def _check_options(self) -> None:
        """A bad option fails here, and not at the first batch."""
        nothing = torch.empty(0, device="meta")
        options = {**self._options(), "group": None}
        type(self)._function(nothing, nothing, **options)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def forward(self, input: Tensor, target: Tensor, *, mask: Tensor | None = None) -> Tensor:
        return type(self)._function(input, target, mask=mask, **self._options())

    def extra_repr(self) -> str:
        return ", ".join(f"{k}={v!r}" for k, v in self._options().items() if v is not None)
