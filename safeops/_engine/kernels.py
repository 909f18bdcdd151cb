"""The fused path: finds the kernels for a call, and moves its tensors in and out of them."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import compat, compiler
from .layout import Geometry, Intake, Layout
from .operator import Operands, Operator

_MAX_PLANS = 4096
# Below this torch's own CPU ops use one thread too.
_GRAIN_SIZE = 32768
_plans: dict[tuple[Any, ...], Plan | None] = {}


def plan_for(op: Operator, operands: Operands) -> Plan | None:
    """How to run this call fused, or None if it takes the plain path."""
    key = (
        type(op),
        operands[0].device,
        torch.get_num_threads() > 1,
        *op.__dict__.values(),
        *[x if x is None else (x.shape, x.stride(), x.dtype) for x in operands],
    )
    try:
        return _plans[key]
    except KeyError:
        pass
    plan = None
    tensors = [x for x in operands if x is not None]
    if op.fusable and op.aligned and op.group is None and all(x.numel() for x in tensors):
        layout = Layout(tensors, op.dims)
        if len(layout.blocks) <= compiler.MAX_BLOCKS:
            try:
                plan = Plan(op, operands, layout)
            except compiler.CapturingError:
                return None
    if len(_plans) >= _MAX_PLANS:
        _plans.clear()
    _plans[key] = plan
    return plan


class Plan:
    """The kernels for one operator with its options, shapes and strides. Many share a kernel."""

    def __init__(self, op: Operator, operands: Operands, layout: Layout) -> None:
        self._layout = layout
        self._device = operands[0].device
        self._intakes = [None if x is None else layout.intake(x) for x in operands]
        self._axes = [axis for axis in layout.size if axis not in op.dropped]

        self._op = copy.copy(op)
        self._op.dims, self._op.rank, self._op.keepdim = layout.dims, len(layout.blocks), True
        self._numbers = [value for value in vars(op).values() if type(value) is float]
        # A CUDA graph would keep using a cached tensor after its plan was dropped.
        self._cpu_numbers = self._number_tensors() if self._device.type == "cpu" else None

        size = math.prod(layout.block_sizes)
        cpu = self._device.type == "cpu"
        self._request = compiler.Request(
            forms=tuple(intake and intake.form for intake in self._intakes),
            device=self._device,
            threaded=cpu and size > _GRAIN_SIZE and torch.get_num_threads() > 1,
            huge=not cpu and size >= 2**31 - 1,
        )
        self._kernel = compiler.kernel(self._op, self._request)
        self._result = layout.dense(self._kernel.results[0].extents, self._axes)
        self._backwards: dict[Any, tuple[compiler.Kernel, Intake, list[Geometry]]] = {}

    def forward(self, operands: Operands) -> tuple[Tensor, Sequence[Tensor]]:
        """The result, and the statistics in the kernel's own layout."""
        result, *statistics = self._kernel.run(self._arguments(operands))
        return compat.reinterpret(result, *self._result), statistics

    def backward(
        self, wanted: tuple[int, ...], grad: Tensor, operands: Operands, kept: Sequence[Tensor]
    ) -> list[Tensor] | None:
        """The gradients, or None if they take the plain path."""
        # A saved-tensor hook may hand back other strides than it was given.
        key = (wanted, grad.stride(), grad.dtype, *[x is None or x.stride() for x in operands])
        if key not in self._backwards:
            intakes = [None if x is None else self._layout.intake(x) for x in operands]
            if intakes != self._intakes:
                return None
            intake = self._layout.intake(grad, self._axes)
            incoming = (*self._kernel.results[1:], intake.form)
            try:
                kernel = compiler.kernel(
                    self._op, self._request._replace(wanted=wanted, incoming=incoming)
                )
            except compiler.CapturingError:
                return None
            geometries = [
                self._layout.dense(form.extents, range(-operands[wrt].ndim, 0))
                for wrt, form in zip(wanted, kernel.results, strict=True)
            ]
            self._backwards[key] = kernel, intake, geometries
        kernel, intake, geometries = self._backwards[key]
        results = kernel.run([*self._arguments(operands), *kept, intake(grad)])
        return [compat.reinterpret(x, *g) for x, g in zip(results, geometries, strict=True)]

    def _arguments(self, operands: Operands) -> list[Tensor]:
        arguments = [take(x) for take, x in zip(self._intakes, operands, strict=True) if take]
        return arguments + (self._cpu_numbers or self._number_tensors())

    def _number_tensors(self) -> list[Tensor]:
        dtype = self._op.compute_dtype
        return [torch.scalar_tensor(n, dtype=dtype, device=self._device) for n in self._numbers]
