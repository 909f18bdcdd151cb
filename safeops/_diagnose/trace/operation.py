"""One call of an aten operator, which can be run again on other values."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..rerun.state import RandomState
from ..torch_internals import schema_of, version_of
from ..values import tensors_in


class Operands:
    """The tensors and numbers that an operator was given, kept to describe a later fault."""

    def __init__(self, values: list[Any], are_pointwise: bool) -> None:
        self.values, self.are_pointwise = values, are_pointwise
        self._versions = self._present_versions()

    def are_intact(self) -> bool:
        return self._versions == self._present_versions()

    def _present_versions(self) -> list[int]:
        return [version_of(tensor) for tensor in tensors_in(self.values)]


class Operation:
    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.schema = schema_of(operator)
        self.inputs = tensors_in((*args, *kwargs.values()))
        self.written = tensors_in(
            args[position] if position < len(args) else kwargs.get(name)
            for position, name in self.schema.writes
        )
        self._originals: dict[int, Tensor] = {}

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    def outputs(self, returned: Any) -> list[Tensor]:
        """The tensors that the call changed, then those that it made."""
        made = tensors_in([returned])
        if not self.written:
            return made
        return self.written + [t for t in made if not any(t is w for w in self.written)]

    def keep_originals(self) -> None:
        """Copy the arguments that the call is about to overwrite."""
        self._originals = self._originals or {id(t): t.clone() for t in self.written}

    def original(self, tensor: Tensor) -> Tensor:
        return self._originals.get(id(tensor), tensor)

    def operands(self) -> Operands | None:
        """The arguments that carry data, or None if one has been overwritten."""
        if self.written and not self._originals:
            return None
        # Only a pointwise operator's numbers are data: elsewhere they are dims and flags.
        kinds = (Tensor, int, float) if self.schema.is_pointwise else (Tensor,)
        values = [self._originals.get(id(v), v) for v in self.args if isinstance(v, kinds)]
        return Operands(values, self.schema.is_pointwise)

    def has_constant(self, matches: Callable[[float], bool]) -> bool:
        values = (*self.args, *self.kwargs.values())
        return any(isinstance(value, float) and matches(value) for value in values)

    def rerun(self, replacements: Mapping[int, Tensor]) -> list[Tensor]:
        """The outputs with some inputs, given by id, replaced. Changes no state."""
        substitutes = {id(t): self.original(t).clone() for t in self.written} | dict(replacements)

        def substitute(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [substitute(item) for item in value]
            if isinstance(value, torch.Generator):
                return value.clone_state()
            return substitutes.get(id(value), value)

        kwargs = {name: substitute(value) for name, value in self.kwargs.items()}
        trial = Operation(self.operator, tuple(substitute(self.args)), kwargs)
        random_state = RandomState() if self.schema.is_random else None
        try:
            return trial.outputs(trial.run())
        finally:
            if random_state:
                random_state.restore()
