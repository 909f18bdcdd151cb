"""The fused path: finds the kernels for a call, and moves its tensors in and out of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import compat, fusion, rules, shortcuts
from ..call import Call
from ..definition import Operands, Operator
from . import exchange, kernels, tiling
from .layout import Extent, Form, Geometry, Intake, Layout
from .request import Request, float_options

#: Takes a list of the operands and more, which it uses up, and the call's group. Forward, it
#: returns the result and then the statistics, in the kernel's own layout. None if that failed.
Launcher = Callable[[list[Any], str | None], list[Tensor] | None]

_MAX_PLANS = 4096
# Below this torch's own CPU ops use one thread too.
_GRAIN_SIZE = 32768
_ANY_NUMBER = -1
_plans: dict[tuple[Any, ...], Plan | None] = {}


def plan_for(op: Operator, call: Call, operands: Operands) -> Plan | None:
    """How to run this call fused, or None if it takes the plain path."""
    first = operands[0]
    manner = compat.is_deterministic() if fusion.is_gpu(first) else torch.get_num_threads() > 1
    key: Any = [type(op), *op.__dict__.values(), call, first.device, fusion.setting, manner]
    for x in operands:
        key.append(x is None or (x.shape, x.stride(), x.dtype))
    key = tuple(key)
    try:
        return _plans[key]
    except KeyError:
        pass
    try:
        plan = _new_plan(op, call, operands)
    except kernels.NotNow:
        return None
    if len(_plans) >= _MAX_PLANS:
        _plans.clear()
    _plans[key] = plan
    return plan


def _new_plan(op: Operator, call: Call, operands: Operands) -> Plan | None:
    tensors = [x for x in operands if x is not None]
    if not (op.fusable and op.aligned and op.results == 1 and all(x.numel() for x in tensors)):
        return None
    layout = Layout(tensors, call.dims, tiling.MAX_BLOCKS, op.fixed_sizes)
    gpu = fusion.is_gpu(tensors[0])
    if len(layout.blocks) > tiling.MAX_BLOCKS:
        return None
    binned = layout
    if call.segments is not None:
        # Such a kernel scatters, which is slow on the CPU and in no fixed order on a GPU.
        if not gpu or compat.is_deterministic() or not layout.dims or call.segments < 2:
            return None
        binned = layout.resized(call.dims[0], call.segments)
    plan = Plan(op, call, operands, layout, binned)
    return plan if plan.build() else None


class Plan:
    """The kernels for one operator with its options, shapes and strides. Many share a kernel."""

    forward: Launcher

    def __init__(
        self, op: Operator, call: Call, operands: Operands, layout: Layout, binned: Layout
    ) -> None:
        self._layout, self._binned, self._strict = layout, binned, fusion.setting == "on"
        self._intakes = self._intakes_for(operands)
        self._axes = [axis for axis in layout.size if axis not in call.dropped]
        self._op, self._segments = op, call.segments

        first, gpu = operands[0], fusion.is_gpu(operands[0])
        size = max(math.prod(layout.block_sizes), math.prod(binned.block_sizes))
        narrow = call.compute_dtype is torch.float32 and not rules.needs_headroom(
            op, call, operands
        )
        self._request = Request(
            call._replace(
                dims=layout.dims,
                dropped=(),
                rank=len(layout.blocks),
                group=call.group and exchange.ANY_GROUP,
                segments=call.segments and _ANY_NUMBER,
            ),
            forms=tuple(intake and intake.form for intake in self._intakes),
            buckets=self._buckets(gpu, self._intakes, ()),
            device=first.device,
            gpu=gpu,
            narrow=gpu and narrow,
            huge=gpu and size >= tiling.HUGE,
            threaded=not gpu and size > _GRAIN_SIZE and torch.get_num_threads() > 1,
            deterministic=gpu and compat.is_deterministic(),
        )
        # On a GPU, reading the result would cost more than computing it, and rounding rules it out.
        is_usable = not gpu and call.dtype is call.compute_dtype
        self._from_result = shortcuts.find(op, call).from_result if is_usable else None
        self._backwards: dict[Any, Launcher | None] = {}

    def build(self) -> bool:
        """Whether there is a forward kernel."""
        if not (kernel := kernels.kernel(self._op, self._request, self._strict)):
            return False
        self._result, *self._statistics = kernel.results
        self.forward = self._launcher(kernel, self._intakes, [self._axes])
        return True

    def worth_keeping(self, found: list[Tensor]) -> list[Tensor]:
        """Of what `forward` found: the statistics, and the result if backward reads it."""
        return [*found[1:], found[0]] if self._from_result else found[1:]

    def gradients(
        self,
        wanted: tuple[int, ...],
        grad: Tensor,
        operands: Operands,
        kept: Sequence[Tensor],
        group: str | None,
    ) -> tuple[list[Tensor] | None, Sequence[Tensor]]:
        """None if the plain path must; and `kept`, made again if it was gone."""
        if not (launch := self._backward(wanted, grad, operands)):
            return None, kept
        if not kept and (self._statistics or self._from_result):
            if not (found := self.forward([*operands], group)):
                return None, ()
            kept = self.worth_keeping(found)
        return launch([*operands, *kept, grad], group), kept

    def _backward(
        self, wanted: tuple[int, ...], grad: Tensor, operands: Operands
    ) -> Launcher | None:
        # A saved-tensor hook may hand back other strides than it was given.
        key: Any = [wanted, grad.stride(), grad.dtype]
        for x in operands:
            key.append(x is None or x.stride())
        key = tuple(key)
        if key not in self._backwards:
            try:
                self._backwards[key] = self._new_backward(wanted, grad, operands)
            except kernels.NotNow:
                return None
        return self._backwards[key]

    def in_axes(self, statistics: Sequence[Tensor]) -> list[Tensor]:
        """A kernel's statistics as the plain path has them."""
        return [self._layout.in_axes(x) for x in statistics]

    def _new_backward(
        self, wanted: tuple[int, ...], grad: Tensor, operands: Operands
    ) -> Launcher | None:
        if self._intakes_for(operands) != self._intakes:
            return None
        incoming = [Intake(form, None, None) for form in self._statistics]
        if self._from_result:
            as_stored = Geometry(*self._result.geometry(self._layout.block_sizes))
            incoming.append(Intake(self._result, None, as_stored))
        taken = self._layout_of(self._result).intake(grad, self._axes)
        incoming.append(taken._replace(form=taken.form._replace(binned=self._result.binned)))
        intakes = [*self._intakes, *incoming]
        request = self._request._replace(
            buckets=self._buckets(self._request.gpu, intakes, wanted),
            wanted=wanted,
            incoming=tuple(intake.form for intake in incoming),
        )
        kernel = kernels.kernel(self._from_result or self._op, request, self._strict)
        axes = [range(-operands[wrt].ndim, 0) for wrt in wanted]
        return self._launcher(kernel, intakes, axes) if kernel else None

    def _intakes_for(self, operands: Operands) -> list[Intake | None]:
        return [None if x is None else self._layout.intake(x) for x in operands]

    def _layout_of(self, form: Form) -> Layout:
        return self._binned if form.binned else self._layout

    def _buckets(
        self, gpu: bool, intakes: Sequence[Any], wanted: Sequence[int]
    ) -> tuple[tiling.Bucket, ...]:
        sizes = self._layout.block_sizes
        fixed = [tiling.Bucket(size, size, size) for size in self._op.fixed_sizes]
        free = sizes[: len(sizes) - len(fixed)]
        if not gpu:
            return *tiling.for_cpu(len(free)), *fixed
        reduced = set(self._layout.dims if self._segments is None else ())
        for wrt in wanted:
            # The gradient of an input that was broadcast is a sum.
            extents = intakes[wrt].form.extents or [Extent.ONE] * len(sizes)
            reduced |= {i for i, e in enumerate(extents, -len(sizes)) if e is Extent.ONE}
        if fixed:
            return *tiling.for_gpu(free, {i + len(fixed) for i in reduced}, False), *fixed
        steps = [*sizes[-1:], *self._binned.block_sizes[-1:]]
        for intake in intakes:
            if intake and intake.form.has_rows:
                steps += intake.pitches
        return tiling.for_gpu(sizes, reduced, all(n % tiling.ALIGNMENT == 0 for n in steps))

    def _launcher(
        self,
        kernel: kernels.Kernel,
        intakes: Sequence[Intake | None],
        result_axes: Sequence[Sequence[int]],
    ) -> Launcher:
        """Decides all that it can now, since a small call is mostly this Python."""
        layout, strict, count = self._layout, self._strict, len(kernel.results)
        conversions = [(i, take) for i, take in enumerate(intakes) if take and take.is_needed]
        absent = [i for i, take in enumerate(intakes) if take is None][::-1]
        views = []
        for i, (form, axes) in enumerate(zip(kernel.results, result_axes, strict=False)):
            own = self._layout_of(form)
            if (geometry := own.dense(form.extents, axes)) != form.geometry(own.block_sizes):
                views.append((i, *geometry))
        dtype, given = self._request.call.compute_dtype, vars(self._op)
        options: list[Any] = [
            torch.scalar_tensor(given[name], dtype=dtype, device="cpu")
            for name in float_options(self._op)
        ]
        options += [self._segments] if self._segments else []

        def launch(arguments: list[Any], group: str | None) -> list[Tensor] | None:
            if kernel.has_failed and not strict:
                return None
            for i, take in conversions:
                arguments[i] = take(arguments[i])
            for i in absent:
                del arguments[i]
            arguments += options
            if not (kernel.is_trusted or kernel.try_out(arguments, strict)):
                return None
            if group is not None:
                # Once a collective has begun, this rank can't start again on another path.
                with exchange.across(group, layout):
                    results = list(kernel.run(arguments))[:count]
            else:
                try:
                    results = list(kernel.run(arguments))
                except Exception as error:
                    if strict or kernels.is_out_of_memory(error):
                        raise
                    kernel.give_up("run", error, strict)
                    return None
            for i, sizes, strides in views:
                results[i] = compat.reinterpret(results[i], sizes, strides)
            return results

        return launch


def value(op: Operator, call: Call, *operands: Tensor) -> Tensor | None:
    """For an operator that is built on another: the result of its kernel, if there is one."""
    plan = plan_for(op, call, operands)
    results = plan and plan.forward([*operands], None)
    return results[0] if results else None


def gradient(op: Operator, call: Call, grad: Tensor, *operands: Tensor) -> Tensor | None:
    """The same for the first input's gradient."""
    plan = plan_for(op, call, operands)
    results = plan and plan.gradients((0,), grad, operands, (), None)[0]
    return results[0] if results else None
