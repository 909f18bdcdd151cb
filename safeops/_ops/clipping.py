"""Clipping gradients by their norm."""

import math
import types
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine import LARGEST, SMALLEST_NORMAL, check, compat, private, public
from .._engine.dtypes import widest_dtype

_NAME = "clip_grad_norm_"
# Up to this power, float64 holds any sum of powers of float32s.
_WIDE_POWERS = 6
# On the CPU a norm adds its terms one after the other, so its error grows with their number. A
# large tensor is measured in rows of this length, and only a small one is copied to float64.
_ROW, _SMALL = 128, 2**13


class Norm(NamedTuple):
    """`size * multiple`, so that it may exceed the largest float."""

    size: Tensor
    multiple: Tensor


def _norms(tensors: Sequence[Tensor], p: float, dtype: torch.dtype | None = None) -> Tensor:
    return torch.stack(list(private.norms(tensors, p, dtype)))


def _cpu_norm(tensors: Sequence[Tensor], p: float, dtype: torch.dtype) -> Tensor:
    """In float64, from powers that are mostly taken in `dtype`."""
    parts = []
    for x in tensors:
        if x.numel() > _SMALL:
            if not x.is_contiguous():
                # In the order of memory, so that a channels-last tensor isn't copied.
                x = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
            if rest := x.numel() % _ROW:
                x, last = x.flatten().tensor_split([-rest])
                parts.append(last)
            x = torch.linalg.vector_norm(x.reshape(-1, _ROW), p, 1, dtype=dtype)
        parts.append(x)
    return torch.linalg.vector_norm(_norms(parts, p, torch.float64), p)


def _unit(size: Tensor) -> Tensor:
    return torch.where((size > 0) & (size < math.inf), size, 1)


def _is_trusted(norm: float, p: float, dtype: torch.dtype) -> bool:
    """Whether no power overflowed on the way to this norm, and none that counts underflowed."""
    return norm > 0 and math.log(SMALLEST_NORMAL[dtype]) / 2 < p * math.log(norm) < math.inf


def _measure(tensors: Sequence[Tensor], p: float) -> Norm:
    """Of tensors with one dtype, on one device."""
    first = tensors[0]
    wide, own = widest_dtype(first), torch.promote_types(first.dtype, torch.float32)
    one = first.new_ones((), dtype=wide)
    if p == math.inf:
        return Norm(torch.linalg.vector_norm(_norms(tensors, p).to(wide), p), one)
    if check.can_read(first):
        quick = _cpu_norm(tensors, p, own)
        if _is_trusted(quick.item(), p, own):
            return Norm(quick, one)
    if own is not wide and p <= _WIDE_POWERS:
        return Norm(torch.linalg.vector_norm(_norms(tensors, p, wide), p), one)
    unit = _unit(_norms(tensors, math.inf).amax().to(wide))
    parts = [torch.linalg.vector_norm(x.to(wide) / unit, p) for x in tensors]
    return Norm(unit, torch.linalg.vector_norm(torch.stack(parts), p))


def _combine(sizes: Tensor, multiples: Tensor, p: float) -> Norm:
    unit = _unit(sizes.amax())
    return Norm(unit, torch.linalg.vector_norm(sizes / unit * multiples, p))


def _local(grad: Any) -> Tensor:
    return grad.to_local() if compat.is_distributed(grad) else grad


def _real_values(grad: Any) -> Tensor:
    """This rank's elements, as a dense tensor of real numbers with their magnitudes."""
    if compat.is_distributed(grad) and any(p.is_partial() for p in grad.placements):
        from torch.distributed.tensor import Replicate

        summed = [Replicate() if p.is_partial() else p for p in grad.placements]
        grad = grad.redistribute(placements=summed)
    values = _local(grad)
    values = values.coalesce().values() if values.is_sparse else values
    return values.abs() if values.is_complex() else values


def _measure_group(grads: Sequence[Any], p: float) -> Norm:
    """Of gradients with one dtype, device and sharding."""
    first = grads[0]
    values = [x for x in map(_real_values, grads) if x.numel()]
    norm = _measure(values or [torch.zeros(1, device=first.device)], p)
    if not compat.is_distributed(first):
        return norm
    from torch.distributed.tensor import Replicate, Shard

    # Ranks gather their norms, since a collective's maximum may drop a NaN.
    spread = [
        Replicate() if x.is_replicate() or x.is_partial() else Shard(0) for x in first.placements
    ]
    shares = first.from_local(torch.stack(norm)[None], first.device_mesh, spread).full_tensor()
    return _combine(shares[:, 0], shares[:, 1], p)


def _scale_(tensors: list[Tensor], target: Tensor, size: Tensor) -> None:
    """Multiplies tensors with one dtype, on one device, by `target / size`, which is at most 1."""
    first, factor = tensors[0], target / size
    own = torch.promote_types(first.dtype.to_real(), torch.float32)
    if check.can_read(factor) and first.is_cpu:
        steps = [factor] if factor != 1 else []
        if factor < SMALLEST_NORMAL[own]:
            # A subnormal factor has lost digits.
            steps = [target.sqrt() / size.sqrt()] * 2
        for step in steps:
            private.multiply_(tensors, step.to(own))
        return
    factor = factor.to(device=first.device, dtype=own, non_blocking=not first.is_cpu)
    if first.dtype is torch.float16 and not any(x.is_sparse for x in tensors):
        # A 0-d factor would be rounded to float16, where it may be 0.
        for x in tensors:
            x.unsqueeze(0).mul_(factor.unsqueeze(0))
    else:
        private.multiply_(tensors, factor)


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if not isinstance(parameters, Tensor | Iterable):
        raise TypeError(
            f"{_NAME}: parameters must be a tensor or an iterable of tensors, got "
            f"{check.describe(parameters)}. Pass model.parameters()."
        )
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not listed and isinstance(parameters, types.GeneratorType):
        warnings.warn(
            f"{_NAME}: parameters is a used-up generator, so nothing is clipped.", stacklevel=4
        )
    for parameter in listed:
        if not isinstance(parameter, Tensor):
            raise TypeError(
                f"{_NAME}: parameters must hold tensors, got {check.describe(parameter)}. "
                "Pass model.parameters()."
            )
    return [grad for parameter in listed if (grad := parameter.grad) is not None]


def _clip(grads: list[Tensor], max_norm: float, p: float, error_if_nonfinite: bool) -> Tensor:
    groups: dict[Any, list[Any]] = defaultdict(list)
    for grad in grads:
        given: Any = grad
        sharding = compat.is_distributed(grad) and (given.device_mesh, given.placements)
        groups[grad.device, grad.dtype, sharding].append(grad)

    home, wide = grads[0].device, widest_dtype(grads[0])
    norms = [torch.stack(_measure_group(group, p)).to(home, wide) for group in groups.values()]
    sizes, multiples = torch.stack(norms, 1)
    size, multiple = norms[0] if len(norms) == 1 else _combine(sizes, multiples, p)
    is_finite = size.isfinite() & multiple.isfinite()
    if error_if_nonfinite and not is_finite:
        raise RuntimeError(
            f"{_NAME}: a gradient is not finite, so it can't be clipped. Find its cause with "
            "safeops.detect, or pass error_if_nonfinite=False and skip the update."
        )

    norm = size * multiple
    clips = is_finite & (norm > max_norm)
    target = torch.where(clips, size.new_full((), max_norm) / multiple, 1)
    for group in groups.values():
        _scale_([_local(grad) for grad in group], target, torch.where(clips, size, 1))

    is_double = any(dtype.to_real() is torch.float64 for _, dtype, _ in groups)
    dtype = wide if is_double else torch.float32
    norm = torch.where(is_finite, norm.clamp_max(LARGEST[dtype]), norm).to(dtype)
    first: Any = grads[0]
    return first.from_local(norm, first.device_mesh) if compat.is_distributed(first) else norm


@public
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients in place, so that their joint norm is at most ``max_norm``.

    torch's norm overflows from 1.8e19 up in float32, and from 65,504 in float16. It then sets
    every gradient to 0 without a word, and turns an infinite one into NaN.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([3e19, 4e19])
    >>> torch.nn.utils.clip_grad_norm_(weight, 1.0), weight.grad
    (tensor(inf), tensor([0., 0.]))
    >>> weight.grad = torch.tensor([3e19, 4e19])
    >>> so.clip_grad_norm_(weight, 1.0), weight.grad
    (tensor(5.0000e+19), tensor([0.6000, 0.8000]))

    Args:
        parameters: A tensor or an iterable of them, of any dtypes and devices, ``DTensor`` too.
            Those without a gradient are skipped.
        max_norm: The largest norm that is left alone.
        norm_type: The norm's order, which may be ``inf``.
        error_if_nonfinite: Whether a gradient that is not finite raises a ``RuntimeError``. Only
            this waits for an accelerator.
        foreach: Ignored; torch's foreach ops choose their own method.

    Returns:
        The norm before clipping, in float32, or in float64 if a gradient is.

    Edges:
        If a gradient is not finite, nothing changes and the norm is not finite, so the caller can
        skip the update. A norm that doesn't fit saturates, and the gradients are still clipped.
        On an accelerator, a ``max_norm`` below 1e-38 of the norm gives a subnormal factor, which
        has fewer digits.
    """
    max_norm = max_norm.item() if isinstance(max_norm, Tensor) else max_norm
    max_norm = check.number(_NAME, "max_norm", max_norm, at_least=0, at_most=math.inf)
    p = (
        math.inf
        if norm_type == "inf"
        else check.number(_NAME, "norm_type", norm_type, above=0, at_most=math.inf)
    )
    error_if_nonfinite = check.flag(_NAME, "error_if_nonfinite", error_if_nonfinite)
    if not (grads := _gradients(parameters)):
        return torch.tensor(0.0)
    with torch.no_grad():
        return _clip(grads, max_norm, p, error_if_nonfinite)
