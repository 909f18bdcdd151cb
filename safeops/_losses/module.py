"""The base of the modules in `safeops.nn`."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._engine import check
from .checks import check_reduction

# Buffers, as in torch, so that they follow `.to()` and are in the state dict.
_TENSOR_OPTIONS = ("weight", "pos_weight")


class LossModule(torch.nn.Module):
    """Calls `function` with its options, which are attributes that may be changed.

    Pickles hold these attributes by name, so none may be renamed, and a new one needs a default.
    """

    _function: ClassVar[Callable[..., Tensor]]
    _means: ClassVar[tuple[str, ...]] = ("mean",)
    _takes_labels: ClassVar[bool] = False
    #: The tensor that `forward` takes by keyword, if any.
    _second_parameter: ClassVar[str | None] = None
    _option_names: tuple[str, ...]

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None) -> None:
        if function is not None:
            cls._function = staticmethod(function)

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._option_names = tuple(options)
        self._check_options(options)
        for name, value in options.items():
            if name in _TENSOR_OPTIONS:
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def _check_options(self, options: dict[str, Any]) -> None:
        """A bad option fails here, and not at the first batch."""
        function = type(self)._function
        name, trial = function.__name__, dict(options)
        # Which axes exist, and which shape suits a tensor option, depends on the batch.
        for option in _TENSOR_OPTIONS:
            if (value := trial.pop(option, None)) is not None:
                check.tensor(name, option, value)
        if (dim := trial.pop("dim", None)) is not None:
            for axis in dim if isinstance(dim, tuple | list) else (dim,):
                check.integer(name, "dim", axis)
        group, reduction = trial.pop("group"), trial.pop("reduction", "mean")
        check_reduction(name, reduction, group, self._means)
        if trial:
            # An empty batch compiles no kernel, and unreduced it gives `watch` nothing to report.
            nothing = torch.empty(0, 4, device="cpu")
            labels = nothing[:, 0].long() if self._takes_labels else nothing
            if self._second_parameter:
                trial[self._second_parameter] = nothing
            function(nothing, labels, reduction="none", **trial)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def _call(self, input: Tensor, target: Tensor, **tensors: Any) -> Tensor:
        return type(self)._function(input, target, **tensors, **self._options())

    def forward(self, input: Tensor, target: Tensor, *, mask: Tensor | None = None) -> Tensor:
        return self._call(input, target, mask=mask)

    def extra_repr(self) -> str:
        shown = {k: v for k, v in self._options().items() if k not in _TENSOR_OPTIONS}
        return ", ".join(f"{k}={v!r}" for k, v in shown.items() if v is not None)
