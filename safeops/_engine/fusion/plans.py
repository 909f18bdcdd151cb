"""The fused path: finds the kernels for a call, and moves its tensors in and out of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import fusion, private, rules
from ..call import Call
from ..definition import Operator, Tensors
from ..passes import Backward
from . import exchange, kernels, policy, tiling
from .hints import hints_for
from .layout import Adapter, Extent, Form, Geometry, Layout
from .request import Request, float_options, unflatten

#: Takes a list of the operands and more, which it uses up, and the call's group. Forward, it
#: returns the result and then the statistics, in the kernel's own layout. None if that failed.
Launcher = Callable[[list[Any], str | None], list[Tensor] | None]

_MAX_PLANS = 4096
# Below this torch's own CPU ops use one thread too.
_GRAIN_SIZE = 32768
_ANY_NUMBER = -1
_plans: dict[tuple[Any, ...], Plan | None] = {}


def plan_for(op: Operator, call: Call, operands: Tensors) -> Plan | None:
    """How to run this call fused, or None if it takes the plain path."""
    first = operands[0]
    mode = (
        torch.are_deterministic_algorithms_enabled()
        if fusion.is_gpu(first)
        else torch.get_num_threads() > 1
    )
    layouts = [x is None or (x.shape, x.stride(), x.dtype) for x in operands]
    key = type(op), *vars(op).values(), call, first.device, fusion.setting, mode, *layouts
    try:
        return _plans[key]
    except KeyError:
        pass
    if fusion.setting == "auto" and not policy.repays_a_kernel(op, call, operands):
        return None
    try:
        plan = _new_plan(op, call, operands)
    except kernels.NotNow:
        return None
    if len(_plans) >= _MAX_PLANS:
        _plans.clear()
    _plans[key] = plan
    return plan


def _new_plan(op: Operator, call: Call, operands: Tensors) -> Plan | None:
    tensors = [x for x in operands if x is not None]
    hints = hints_for(op)
    is_fusable = hints.fusable and op.broadcasts and op.results == 1
    if not (is_fusable and all(x.numel() for x in tensors)):
        return None
    layout = Layout(tensors, call.dims, tiling.MAX_BLOCKS, hints.fixed_sizes)
    gpu = fusion.is_gpu(tensors[0])
    if len(layout.blocks) > tiling.MAX_BLOCKS:
        return None
    binned = layout
    if call.segments is not None:
        # Such a kernel scatters, which is slow on the CPU and in no fixed order on a GPU.
        if (
            not gpu
            or torch.are_deterministic_algorithms_enabled()
            or not layout.dims
            or call.segments < 2
        ):
            return None
        binned = layout.resized(call.dims[0], call.segments)
    plan = Plan(op, call, operands, layout, binned)
    return plan if plan.build() else None


class Plan:
    """The kernels for one operator with its options, shapes and strides. Many share a kernel."""

    forward: Launcher

    def __init__(
        self, op: Operator, call: Call, operands: Tensors, layout: Layout, binned: Layout
    ) -> None:
        self._layout, self._binned, self._strict = layout, binned, fusion.setting == "on"
        self._adapters = self._adapters_for(operands)
        self._strides = [x is None or x.stride() for x in operands]
        self._axes = [axis for axis in layout.size if axis not in call.dropped]
        self._op, self._segments = op, call.segments

        first, gpu = operands[0], fusion.is_gpu(operands[0])
        size = max(math.prod(layout.block_sizes), math.prod(binned.block_sizes))
        self._request = Request(
            call._replace(
                dims=layout.dims,
                dropped=(),
                rank=len(layout.blocks),
                group=call.group and exchange.ANY_GROUP,
                segments=call.segments and _ANY_NUMBER,
                allows_float64=not gpu or rules.needs_float64(op, call, operands),
            ),
            forms=tuple(adapter and adapter.form for adapter in self._adapters),
            buckets=self._buckets(gpu, self._adapters, ()),
            device=first.device,
            gpu=gpu,
            huge=gpu and size >= tiling.HUGE,
            threaded=not gpu and size > _GRAIN_SIZE and torch.get_num_threads() > 1,
            deterministic=gpu and torch.are_deterministic_algorithms_enabled(),
        )
        # A GPU recomputes the result faster than it reads it, and a half type has lost digits.
        is_usable = not gpu and call.dtype is call.compute_dtype
        self._from_result = hints_for(op).from_result if is_usable else None
        self._backwards: dict[Any, Launcher | None] = {}

    def build(self) -> bool:
        """Whether there is a forward kernel."""
        if not (kernel := kernels.kernel(self._op, self._request, self._strict)):
            return False
        self._result, *self._statistics = kernel.results
        self._structure = kernel.structure
        self.forward = self._launcher(kernel, self._adapters, [self._axes])
        return True

    def backward_inputs(self, outputs: list[Tensor]) -> list[Tensor]:
        """Of the forward kernel's outputs: the statistics, and the result if backward reads it."""
        result, *statistics = outputs
        return [*statistics, result] if self._from_result else statistics

    def statistics(self, outputs: list[Tensor]) -> Any:
        """The forward kernel's statistics, as the operator's own method would return them."""
        return unflatten(self._structure, map(self._layout.in_axes, outputs[1:]))

    def backward(self, job: Backward, saved: Sequence[Tensor]) -> list[Tensor] | None:
        """None if there is no working kernel. `saved` is `backward_inputs`, unless dropped."""
        if not (launch := self._backward_launcher(job)):
            return None
        if not saved and (self._statistics or self._from_result):
            if not (outputs := self.forward([*job.operands], job.call.group)):
                return None
            saved = self.backward_inputs(outputs)
        return launch([*job.operands, *saved, job.grad], job.call.group)

    def _backward_launcher(self, job: Backward) -> Launcher | None:
        # A saved-tensor hook may hand back other strides than it was given.
        strides = [x is None or x.stride() for x in job.operands]
        key = job.wanted, job.grad.stride(), job.grad.dtype, *strides
        if key not in self._backwards:
            try:
                self._backwards[key] = self._new_backward(job.wanted, job.grad, job.operands)
            except kernels.NotNow:
                return None
        return self._backwards[key]

    def _new_backward(
        self, wanted: tuple[int, ...], grad: Tensor, operands: Tensors
    ) -> Launcher | None:
        has_moved = [x is None or x.stride() for x in operands] != self._strides
        if has_moved and self._adapters_for(operands) != self._adapters:
            return None
        incoming = [Adapter(form, None, None) for form in self._statistics]
        if self._from_result:
            as_stored = Geometry(*self._result.geometry(self._layout.block_sizes))
            incoming.append(Adapter(self._result, None, as_stored))
        taken = self._layout_of(self._result).adapter(grad, self._axes)
        incoming.append(taken._replace(form=taken.form._replace(binned=self._result.binned)))
        adapters = [*self._adapters, *incoming]
        request = self._request._replace(
            buckets=self._buckets(self._request.gpu, adapters, wanted),
            wanted=wanted,
            incoming=tuple(adapter.form for adapter in incoming),
            structure=(self._structure, ...) if self._from_result else self._structure,
        )
        kernel = kernels.kernel(self._from_result or self._op, request, self._strict)
        axes = [range(-operands[wrt].ndim, 0) for wrt in wanted]
        return self._launcher(kernel, adapters, axes) if kernel else None

    def _adapters_for(self, operands: Tensors) -> list[Adapter | None]:
        return [None if x is None else self._layout.adapter(x) for x in operands]

    def _layout_of(self, form: Form) -> Layout:
        return self._binned if form.binned else self._layout

    def _buckets(
        self, gpu: bool, adapters: Sequence[Any], wanted: Sequence[int]
    ) -> tuple[tiling.Bucket, ...]:
        sizes = self._layout.block_sizes
        fixed = [tiling.Bucket(size, size, size) for size in hints_for(self._op).fixed_sizes]
        free = sizes[: len(sizes) - len(fixed)]
        if not gpu:
            return *tiling.for_cpu(len(free)), *fixed
        reduced = set(self._layout.dims if self._segments is None else ())
        for wrt in wanted:
            # The gradient of an input that was broadcast is a sum.
            extents = adapters[wrt].form.extents or [Extent.ONE] * len(sizes)
            reduced |= {i for i, e in enumerate(extents, -len(sizes)) if e is Extent.ONE}
        if fixed:
            return *tiling.for_gpu(free, {i + len(fixed) for i in reduced}, False), *fixed
        steps = [*sizes[-1:], *self._binned.block_sizes[-1:]]
        for adapter in adapters:
            if adapter and adapter.form.has_rows:
                steps += adapter.pitches
        return tiling.for_gpu(sizes, reduced, all(n % tiling.ALIGNMENT == 0 for n in steps))

    def _launcher(
        self,
        kernel: kernels.Kernel,
        adapters: Sequence[Adapter | None],
        result_axes: Sequence[Sequence[int]],
    ) -> Launcher:
        """Does all that it can ahead of the launch, whose Python is most of a small call's time."""
        layout, strict, count = self._layout, self._strict, len(kernel.results)
        conversions = [(i, take) for i, take in enumerate(adapters) if take and take.is_needed]
        absent = [i for i, take in enumerate(adapters) if take is None][::-1]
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
                # Once a collective has begun, this rank can't fall back to another backend.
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
                results[i] = private.reinterpret(results[i], sizes, strides)
            return results

        return launch
