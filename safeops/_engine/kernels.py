"""The fused path: finds the kernels for a call, and moves its tensors in and out of them."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import compat, compiler, holding
from .layout import Geometry, Intake, Layout
from .operator import Operands, Operator

#: Takes a list of the operands and more, which it uses up. Forward, it returns the result and
#: then the statistics, in the kernel's own layout.
Launcher = Callable[[list[Tensor]], list[Tensor]]

_MAX_PLANS = 4096
# Below this torch's own CPU ops use one thread too.
_GRAIN_SIZE = 32768
_plans: dict[tuple[Any, ...], Plan | None] = {}


def plan_for(op: Operator, operands: Operands) -> Plan | None:
    """How to run this call fused, or None if it takes the plain path."""
    key: Any = [type(op), operands[0].device, torch.get_num_threads() > 1, *op.__dict__.values()]
    for x in operands:
        key.append(x is None or (x.shape, x.stride(), x.dtype))
    key = tuple(key)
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
        self._intakes = self._intakes_for(operands)
        self._axes = [axis for axis in layout.size if axis not in op.dropped]
        self._op = copy.copy(op)
        self._op.dims, self._op.rank, self._op.keepdim = layout.dims, len(layout.blocks), True

        size, device = math.prod(layout.block_sizes), operands[0].device
        cpu = device.type == "cpu"
        self._request = compiler.Request(
            forms=tuple(intake and intake.form for intake in self._intakes),
            device=device,
            threaded=cpu and size > _GRAIN_SIZE and torch.get_num_threads() > 1,
            huge=not cpu and size >= 2**31 - 1,
        )
        kernel = compiler.kernel(self._op, self._request)
        self._statistics = kernel.results[1:]
        self.forward = self._launcher(kernel, self._intakes, [self._axes])
        # On a GPU, reading the result would cost more than computing it.
        self.reads_result = cpu and holding.applies(op)
        self._result = kernel.results[0]
        self._backwards: dict[Any, Launcher] = {}

    def backward(
        self, wanted: tuple[int, ...], grad: Tensor, operands: Operands
    ) -> Launcher | None:
        """What takes the operands, the statistics, `grad` and the result if it `reads_result`.

        None if the plain path must.
        """
        # A saved-tensor hook may hand back other strides than it was given.
        key: list[Any] = [wanted, grad.stride(), grad.dtype]
        for x in operands:
            key.append(x is None or x.stride())
        if launcher := self._backwards.get(tuple(key)):
            return launcher
        if self._intakes_for(operands) != self._intakes:
            return None
        incoming = [Intake(form, None, None) for form in self._statistics]
        incoming.append(self._layout.intake(grad, self._axes))
        if self.reads_result:
            as_stored = Geometry(*self._result.geometry(self._layout.block_sizes))
            incoming.append(Intake(self._result, None, as_stored))
        request = self._request._replace(
            wanted=wanted,
            incoming=tuple(intake.form for intake in incoming),
            reads_result=self.reads_result,
        )
        try:
            kernel = compiler.kernel(self._op, request)
        except compiler.CapturingError:
            return None
        intakes = [*self._intakes, *incoming]
        axes = [range(-operands[wrt].ndim, 0) for wrt in wanted]
        launcher = self._backwards[tuple(key)] = self._launcher(kernel, intakes, axes)
        return launcher

    def _intakes_for(self, operands: Operands) -> list[Intake | None]:
        return [None if x is None else self._layout.intake(x) for x in operands]

    def _launcher(
        self,
        kernel: compiler.Kernel,
        intakes: Sequence[Intake | None],
        result_axes: Sequence[Sequence[int]],
    ) -> Launcher:
        """Decides all that it can now, since a small call is mostly this Python."""
        run, device, dtype = kernel.run, self._request.device, self._op.compute_dtype
        conversions = [(i, take) for i, take in enumerate(intakes) if take and take.is_needed]
        absent = [i for i, take in enumerate(intakes) if take is None][::-1]
        views = []
        for i, (form, axes) in enumerate(zip(kernel.results, result_axes, strict=False)):
            geometry = self._layout.dense(form.extents, axes)
            if geometry != form.geometry(self._layout.block_sizes):
                views.append((i, *geometry))

        numbers = [value for value in vars(self._op).values() if type(value) is float]

        def number_tensors() -> list[Tensor]:
            return [torch.scalar_tensor(n, dtype=dtype, device=device) for n in numbers]

        # A CUDA graph would keep using cached tensors after their plan was dropped.
        cached = number_tensors() if device.type == "cpu" else None

        def launch(arguments: list[Tensor]) -> list[Tensor]:
            for i, take in conversions:
                arguments[i] = take(arguments[i])
            for i in absent:
                del arguments[i]
            arguments += number_tensors() if cached is None else cached
            results = list(run(arguments))
            for i, sizes, strides in views:
                results[i] = compat.reinterpret(results[i], sizes, strides)
            return results

        return launch
