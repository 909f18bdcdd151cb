"""The losses as modules. Each ``forward`` takes ``(input, target, *, mask=None)``."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._losses import sqrt_diff as _sqrt_diff
from ._losses.module import LossModule as _LossModule

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from ._losses.pointwise import Reduction

__all__ = ["SqrtDiffLoss"]


class SqrtDiffLoss(_LossModule, function=_sqrt_diff.sqrt_diff_loss):
    """:func:`safeops.sqrt_diff_loss` as a module."""

    def __init__(
        self,
        *,
        quartic: float = 0.0,
        max_slope: float | None = None,
        reduction: Reduction = "mean",
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(quartic=quartic, max_slope=max_slope, reduction=reduction, group=group)
