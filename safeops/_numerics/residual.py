"""A difference in units of a standard deviation that is given as a log-variance."""

from __future__ import annotations

import torch
from torch import Tensor

from .._engine.arithmetic import is_infinite
from .._engine.dtypes import has_headroom, widen
from .exp_product import times_exp


class Residual:
    """Of `(x - y)**2 / (2 * exp(log_var))`, where each part alone may leave the range."""

    def __init__(self, x: Tensor, y: Tensor, log_var: Tensor) -> None:
        self._log_var = log_var
        self._unit: Tensor | None = None
        if has_headroom(x):
            self._gap = widen(x) - widen(y)
        else:
            overflows = is_infinite(x - y)
            self._gap = torch.where(overflows, x * 0.5 - y * 0.5, x - y)
            self._unit = torch.where(overflows, 2, torch.ones_like(self._gap))

    def half_square(self, factor: Tensor) -> Tensor:
        """`factor` times that, in the widest float."""
        gap, log_var = self._gap, self._log_var
        if self._unit is None:
            return times_exp(-log_var, factor, gap, gap, like=log_var) * 0.5
        return times_exp(-log_var, factor, gap, gap, self._unit.square() * 0.5, like=log_var)

    def slope(self, factor: Tensor) -> Tensor:
        """`factor` times its derivative by x."""
        units = () if self._unit is None else (self._unit,)
        return times_exp(-self._log_var, factor, self._gap, *units, like=self._log_var)
