"""Take an optimizer's step again, with the arguments and the counters that it had."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer


class Retake:
    """Made before a step. It keeps no tensor of the optimizer's, which would cost its memory."""

    def __init__(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        self._optimizer, self._args, self._kwargs = optimizer, args, dict(kwargs)
        self.loss: Any = None  # what the closure last returned
        self._before: dict[int, dict[Any, Any]] | None = None
        # torch's own optimizers are judged by their settings, with no second step.
        if not type(optimizer).__module__.startswith("torch."):
            self._before = {
                id(values): {
                    name: None if isinstance(x, Tensor) else x for name, x in values.items()
                }
                for values in self._dictionaries()
            }

    def __call__(self) -> None:
        """Call this where the optimizer's attributes will be restored."""
        for values in self._dictionaries() if self._before else []:
            before = (self._before or {}).get(id(values), {})
            for name in list(values):
                if name not in before:
                    del values[name]
                elif isinstance(before[name], int | float):
                    values[name] = before[name]
        args = [(lambda *_, **__: self.loss) if callable(x) else x for x in self._args]
        closure = {"closure": lambda *_, **__: self.loss} if self._kwargs.get("closure") else {}
        self._optimizer.step(*args, **self._kwargs | closure)

    def _dictionaries(self) -> list[dict[Any, Any]]:
        optimizer = self._optimizer
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        return [vars(optimizer), *optimizer.param_groups, *states]
