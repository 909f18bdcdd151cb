"""Every private name of torch's that an operator needs, and what takes its place without it.

Each is looked up when it is used, so a torch that lacks one still imports, and only loses speed.
The compiler's are in `fusion/`, where a failure leads to the unfused formulas.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# What a name that is gone raises, or one whose arguments have changed.
_CHANGED = (AttributeError, TypeError)
ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_ORDINARY_KEY = re.compile(r"(Autograd|Autocast)?(CPU|CUDA)|ADInplaceOrView")
_ordinary_key_sets: set[int] = set()
_new_numbers = itertools.count()


class _RefusedByTransforms(torch.autograd.Function):
    """It has no `setup_context`, which `torch.func` insists on."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def transform_is_active() -> bool:
    """Whether the ops now running are under a transform of `torch.func`."""
    try:
        return torch._C._are_functorch_transforms_active()
    except _CHANGED:
        try:
            if not torch.jit.is_tracing():  # which would record the call
                _RefusedByTransforms.apply()
        except RuntimeError:
            return True
        return False


def forward_mode_is_on() -> bool:
    try:
        return torch.autograd.forward_ad._current_level >= 0
    except _CHANGED:
        probe = torch.empty(0)
        return torch.autograd.forward_ad.unpack_dual(probe).primal is not probe


def is_legacy_batch(x: Tensor) -> bool:
    """Whether x stands for a batch of gradients, under `is_grads_batched`."""
    try:
        return torch._C._functorch.is_legacy_batchedtensor(x)
    except _CHANGED:
        try:
            x.detach()
        except RuntimeError:
            return True
        return False


def are_ordinary(tensors: Sequence[Tensor | None]) -> bool:
    """Whether these are surely CPU or CUDA memory with their values, with nobody intercepting.

    An allow-list, since a kernel crashes or is silently wrong on anything else: fake, meta,
    batched, sharded, sparse, zero and lazily negated tensors. Every call asks this twice.
    """
    try:
        if (
            torch.autograd.forward_ad._current_level >= 0
            or torch._C._are_functorch_transforms_active()
            or torch._C._len_torch_dispatch_stack()
            or torch._C._is_tracing()
        ):
            return False
        for tensor in tensors:
            if tensor is None:
                continue
            if type(tensor) not in ORDINARY_TYPES:
                return False
            keys = torch._C._dispatch_keys(tensor)
            if keys.raw_repr() not in _ordinary_key_sets:
                if not all(map(_ORDINARY_KEY.fullmatch, re.findall(r"\w+", str(keys))[1:])):
                    return False
                _ordinary_key_sets.add(keys.raw_repr())
    except _CHANGED:
        return False
    return True


def reinterpret(x: Tensor, sizes: Sequence[int], strides: Sequence[int]) -> Tensor:
    """A tensor on x's memory that autograd doesn't know as a view, so it may change in place."""
    try:
        return torch._C._dynamo.guards._reinterpret_tensor(x, sizes, strides)  # type: ignore[attr-defined]
    except _CHANGED:
        return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), sizes, strides)


def untracked_view(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x.view(shape)` that may change in place, as a Function's result that is a view may not."""
    try:
        return torch.ops.aten._unsafe_view.default(x, shape)
    except _CHANGED:
        return x.view(shape).clone()


def untracked_alias(x: Tensor) -> Tensor:
    """The same for a subclass, whose ops all return views. Any other tensor stays as it is."""
    if type(x) is Tensor or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return x
    try:
        result: Tensor = torch.Tensor._make_subclass(type(x), x)
    except _CHANGED:
        result = x.as_subclass(Tensor).clone()
        result.__class__ = type(x)
    vars(result).update(vars(x))
    return result


def version(x: Tensor) -> int:
    """A number that is no longer the same once x or a view of it has changed in place."""
    try:
        return x._version
    except _CHANGED:
        return next(_new_numbers)


def saved_tensor_hooks() -> tuple[Callable[..., Any], ...] | None:
    """The innermost pack and unpack hooks; empty if none are set, and None if that is not known."""
    try:
        return torch._C._autograd._top_saved_tensors_default_hooks(True) or ()
    except _CHANGED:  # as on torch 2.7
        return None


def all_reduce(tensor: Tensor, reduction: str, group_name: str) -> Tensor:
    """A traceable collective that leaves its input alone."""
    try:
        reduce = torch.ops._c10d_functional.all_reduce
        wait = torch.ops._c10d_functional.wait_tensor
    except _CHANGED:
        if group_name != torch.distributed.group.WORLD.group_name:  # type: ignore[union-attr]
            raise RuntimeError(
                f"With torch {torch.__version__}, group= must be the default process group. "
                "Upgrade safeops to use another."
            ) from None
        result = tensor.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(result, getattr(torch.distributed.ReduceOp, reduction.upper()))
        return result
    return wait(reduce(tensor.contiguous(), reduction, group_name))


def assert_async(condition: Tensor, message: str) -> None:
    """Raises on the CPU. On an accelerator it doesn't wait, and a later call fails."""
    try:
        torch._assert_async(condition, message)
    except _CHANGED:
        if not condition:
            raise RuntimeError(message) from None


def norms(tensors: Sequence[Tensor], p: float, dtype: torch.dtype | None) -> Sequence[Tensor]:
    try:
        return torch._foreach_norm(list(tensors), p, dtype=dtype)
    except _CHANGED:
        return [torch.linalg.vector_norm(x, p, dtype=dtype) for x in tensors]


def multiply_(tensors: list[Tensor], factor: Tensor | float) -> None:
    try:
        torch._foreach_mul_(tensors, factor)
    except _CHANGED:
        for x in tensors:
            x.mul_(factor)
