"""Decide, for each bad element of a result, whether the operator made it or inherited it.

No operator needs a rule of its own. The call is run again with its bad inputs replaced by ones:
what is still bad is the operator's doing. Then the bad inputs go back in, one origin at a time.
"""

import math
from collections.abc import Collection

from torch import Tensor

from ..values import bad_elements, fills_storage, float_parts, has_bad_elements, readable
from .ledger import Ledger, Origin
from .operation import Operation

# For one output: a mask of its elements for each origin. None stands for the operator itself.
Shares = dict[Origin | None, Tensor]


def sole_origin(operation: Operation, outputs: list[Tensor], ledger: Ledger) -> Origin | None:
    """The one fault that explains everything bad in `outputs`, if that is quick to establish.

    This needs no masks, and covers nearly every operator that a NaN spreads through.
    """
    if ledger.limit < math.inf or not operation.schema.can_rerun:
        return None
    sole, replacements = None, {}
    for tensor in operation.inputs:
        for part in float_parts([tensor]):
            if (blame := ledger.record_of(part).blame) is None:
                continue
            if part is not tensor or not isinstance(blame, Origin) or sole not in (None, blame):
                return None
            sole, values = blame, readable(operation.original(tensor))
            replacements[id(tensor)] = values.nan_to_num(1.0, 1.0, 1.0).to(tensor.dtype)
    if sole is None or sole.is_deliberate or not all(map(fills_storage, outputs)):
        return None
    trial = _try_rerun(operation, replacements)
    return sole if trial and not any(map(has_bad_elements, trial)) else None


def _try_rerun(operation: Operation, replacements: dict[int, Tensor]) -> list[Tensor]:
    try:
        return float_parts(operation.rerun(replacements))
    except RuntimeError:  # such as a Cholesky factorisation, of a matrix that is now all ones
        return []


class Attribution:
    """Splits the bad elements in `outputs`, the float parts of an operation's result."""

    def __init__(self, operation: Operation, outputs: list[Tensor], ledger: Ledger) -> None:
        self._operation, self._outputs, self._limit = operation, outputs, ledger.limit
        self._open = [bad_elements(output, ledger.limit) for output in outputs]
        self._inherited = {
            id(tensor): [
                ledger.origins_in(part, values)
                for part, values in zip(
                    float_parts([tensor]), float_parts([operation.original(tensor)]), strict=False
                )
            ]
            for tensor in operation.inputs
        }
        present = {o for parts in self._inherited.values() for masks in parts for o in masks}
        origins = sorted(present, key=lambda origin: origin.number)
        self.constants = [origin for origin in origins if origin.is_deliberate]
        self.faults = [origin for origin in origins if not origin.is_deliberate]
        self.shares: list[Shares] = [{} for _ in outputs]

        if origins:
            self._claim(None, self._reproduced(keeping=()))
        if self.constants:
            self._claim_for_constants()
        if len(self.faults) > 1:
            for origin in self.faults:
                if any(mask.any() for mask in self._open) and (trial := self._rerun([origin])):
                    self._claim(origin, [bad_elements(part, self._limit) for part in trial])
        self._claim(self.faults[0] if self.faults else None, self._open)

    def _claim_for_constants(self) -> None:
        # An infinite constant stays one while it is only moved or shifted. The operator that turns
        # it into NaN, or lets it decide a reduction, is at fault.
        masks = self._reproduced(keeping=self.constants) if self.faults else self._open
        if masks and not self._operation.schema.is_reduction:
            infinite = [m & ~out.isnan() for m, out in zip(masks, self._outputs, strict=True)]
            self._claim(self.constants[0], infinite)
        self._claim(None, masks)

    def _claim(self, origin: Origin | None, masks: list[Tensor]) -> None:
        for position, mask in enumerate(masks):
            claimed = mask & self._open[position]
            if claimed.any():
                shares = self.shares[position]
                shares[origin] = shares[origin] | claimed if origin in shares else claimed
                self._open[position] = self._open[position] ^ claimed

    def _reproduced(self, keeping: Collection[Origin]) -> list[Tensor]:
        """Masks of the elements that go wrong in the same way without the other origins."""
        return [
            bad_elements(part, self._limit) & (part.isnan() == output.isnan())
            for part, output in zip(self._rerun(keeping), self._outputs, strict=False)
        ]

    def _rerun(self, keeping: Collection[Origin]) -> list[Tensor]:
        """The outputs with only these origins' bad inputs; nothing if that can't be found out."""
        operation = self._operation
        if not operation.schema.can_rerun:
            return []
        replacements = {}
        for tensor in operation.inputs:
            parts = self._inherited[id(tensor)]
            if any(origin not in keeping for masks in parts for origin in masks):
                copy = replacements[id(tensor)] = operation.original(tensor).clone()
                for part, masks in zip(float_parts([copy]), parts, strict=True):
                    for origin in masks.keys() - keeping:
                        part.copy_(readable(part).masked_fill(masks[origin], 1.0))
        trial = _try_rerun(operation, replacements)
        same_shapes = [part.shape for part in trial] == [part.shape for part in self._outputs]
        return trial if same_shapes else []
