"""Numerically safe PyTorch operators: exact inside the domain, finite at its edges."""

from . import nn
from ._diagnose import NonFiniteError, audit, explain, guard
from ._engine.fusion import set_fusion
from ._losses.sqrt_diff import sqrt_diff_loss
from ._ops.powers import safe_pow
from ._ops.quotients import safe_div
from ._ops.roots import safe_sqrt
from ._ops.sigmoids import stable_sigmoid
from ._ops.sums import masked_mean

__version__ = "0.1.0"

__all__ = [
    "NonFiniteError",
    "audit",
    "explain",
    "guard",
    "masked_mean",
    "nn",
    "safe_div",
    "safe_pow",
    "safe_sqrt",
    "set_fusion",
    "sqrt_diff_loss",
    "stable_sigmoid",
]
