"""The losses as modules. Each ``forward`` takes ``(input, target, *, mask=None)``.

A distribution's second parameter goes to ``forward`` by keyword. A module that torch has
keeps its name, its positional arguments and its buffers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._losses import bernoulli as _bernoulli
from ._losses import binary as _binary
from ._losses import boxes as _boxes
from ._losses import counts as _counts
from ._losses import cross_entropy as _cross_entropy
from ._losses import dice as _dice
from ._losses import gaussian as _gaussian
from ._losses import kl_div as _kl_div
from ._losses import regression as _regression
from ._losses import rmse as _rmse
from ._losses import sqrt_diff as _sqrt_diff
from ._losses.module import LossModule as _LossModule

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor
    from torch.distributed import ProcessGroup

    from ._losses.boxes import BoxKind
    from ._losses.kl_div import KlReduction
    from ._losses.pointwise import Reduction

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "BoxIoULoss",
    "CrossEntropyLoss",
    "DiceLoss",
    "GaussianNLLLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "LogCoshLoss",
    "MSELoss",
    "NegativeBinomialNLLLoss",
    "PoissonNLLLoss",
    "RMSELoss",
    "SigmoidFocalLoss",
    "SoftmaxFocalLoss",
    "SqrtDiffLoss",
]


class BCELoss(_LossModule, function=_bernoulli.binary_cross_entropy):
    """:func:`safeops.binary_cross_entropy` as a module."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        max_slope: float | None = None,
        reduction: Reduction = "mean",
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(weight=weight, max_slope=max_slope, reduction=reduction, group=group)


class BCEWithLogitsLoss(_LossModule, function=_binary.binary_cross_entropy_with_logits):
    """:func:`safeops.binary_cross_entropy_with_logits` as a module."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        reduction: Reduction = "mean",
        pos_weight: Tensor | None = None,
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(weight=weight, reduction=reduction, pos_weight=pos_weight, group=group)


class BoxIoULoss(_LossModule, function=_boxes.box_iou_loss):
    """:func:`safeops.box_iou_loss` as a module."""

    def __init__(
        self,
        *,
        kind: BoxKind = "giou",
        reduction: Reduction = "mean",
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(kind=kind, reduction=reduction, group=group)


class CrossEntropyLoss(_LossModule, function=_cross_entropy.cross_entropy):
    """:func:`safeops.cross_entropy` as a module."""

    _takes_labels = True

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            group=group,
        )


class DiceLoss(_LossModule, function=_dice.dice_loss):
    """:func:`safeops.dice_loss` as a module."""

    def __init__(
        self,
        *,
        dim: int | Sequence[int] | None = None,
        smooth: float = 1.0,
        reduction: Reduction = "mean",
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(dim=dim, smooth=smooth, reduction=reduction, group=group)


class GaussianNLLLoss(_LossModule, function=_gaussian.gaussian_nll_loss):
    """:func:`safeops.gaussian_nll_loss` as a module."""

    _second_parameter = "log_var"

    def __init__(
        self,
        *,
        full: bool = False,
        reduction: Reduction = "mean",
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(full=full, reduction=reduction, group=group)

    @_gaussian.refuses_var
    def forward(  # type: ignore[override]
        self, input: Tensor, target: Tensor, *, log_var: Tensor | float, mask: Tensor | None = None
    ) -> Tensor:
        return self._call(input, target, log_var=log_var, mask=mask)


class HuberLoss(_LossModule, function=_regression.huber_loss):
    """:func:`safeops.huber_loss` as a module."""

    def __init__(
        self,
        reduction: Reduction = "mean",
        delta: float = 1.0,
        *,
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(reduction=reduction, delta=delta, group=group)


class KLDivLoss(_LossModule, function=_kl_div.kl_div):
    """:func:`safeops.kl_div` as a module."""

    _means = _kl_div.KL_MEANS

    def __init__(
        self,
        *,
        reduction: KlReduction = "mean",
        log_target: bool = False,
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(reduction=reduction, log_target=log_target, group=group)


class L1Loss(_LossModule, function=_regression.l1_loss):
    """:func:`safeops.l1_loss` as a module."""

    def __init__(self, *, reduction: Reduction = "mean", group: ProcessGroup | None = None) -> None:
        super().__init__(reduction=reduction, group=group)


class LogCoshLoss(_LossModule, function=_regression.logcosh_loss):
    """:func:`safeops.logcosh_loss` as a module."""

    def __init__(self, *, reduction: Reduction = "mean", group: ProcessGroup | None = None) -> None:
        super().__init__(reduction=reduction, group=group)


class MSELoss(_LossModule, function=_regression.mse_loss):
    """:func:`safeops.mse_loss` as a module."""

    def __init__(self, *, reduction: Reduction = "mean", group: ProcessGroup | None = None) -> None:
        super().__init__(reduction=reduction, group=group)


class NegativeBinomialNLLLoss(_LossModule, function=_counts.negative_binomial_nll_loss):
    """:func:`safeops.negative_binomial_nll_loss` as a module."""

    _second_parameter = "log_shape"

    def __init__(self, *, reduction: Reduction = "mean", group: ProcessGroup | None = None) -> None:
        super().__init__(reduction=reduction, group=group)

    def forward(  # type: ignore[override]
        self,
        input: Tensor,
        target: Tensor,
        *,
        log_shape: Tensor | float,
        mask: Tensor | None = None,
    ) -> Tensor:
        return self._call(input, target, log_shape=log_shape, mask=mask)


class PoissonNLLLoss(_LossModule, function=_counts.poisson_nll_loss):
    """:func:`safeops.poisson_nll_loss` as a module."""

    def __init__(
        self,
        *,
        full: bool = False,
        reduction: Reduction = "mean",
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(full=full, reduction=reduction, group=group)


class RMSELoss(_LossModule, function=_rmse.rmse_loss):
    """:func:`safeops.rmse_loss` as a module."""

    def __init__(self, *, group: ProcessGroup | None = None) -> None:
        super().__init__(group=group)


class SigmoidFocalLoss(_LossModule, function=_binary.sigmoid_focal_loss):
    """:func:`safeops.sigmoid_focal_loss` as a module."""

    def __init__(
        self,
        *,
        alpha: float | None = None,
        gamma: float = 2.0,
        reduction: Reduction = "mean",
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(alpha=alpha, gamma=gamma, reduction=reduction, group=group)


class SoftmaxFocalLoss(_LossModule, function=_cross_entropy.softmax_focal_loss):
    """:func:`safeops.softmax_focal_loss` as a module."""

    _takes_labels = True

    def __init__(
        self,
        *,
        weight: Tensor | None = None,
        gamma: float = 2.0,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            weight=weight, gamma=gamma, ignore_index=ignore_index, reduction=reduction, group=group
        )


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
