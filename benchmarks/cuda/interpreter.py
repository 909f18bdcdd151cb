"""Runs the generated CUDA kernels on CPU tensors, in Triton's interpreter.

NumPy does the arithmetic and stands in for libdevice, and blocks run one after the other.
`TRITON_INTERPRET=1` must be set before Triton is imported.
"""

import contextlib
import math
from unittest import mock

import numpy as np
import scipy.special
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton import next_power_of_2
from triton.runtime import interpreter

from . import stand_in

_LIBDEVICE = {
    **{name: getattr(np, name) for name in ("sqrt", "exp", "exp2", "expm1", "sin", "cos", "tanh")},
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "floor", "ceil")},
    **{name: getattr(np, name) for name in ("trunc", "isnan", "isinf", "signbit")},
    **{name: getattr(np, "arc" + name[1:]) for name in ("asin", "acos", "atan2")},
    "pow": np.power,
    "nearbyint": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erfc": scipy.special.erfc,
}


def _tensor(data, dtype):
    data = np.asarray(data)
    kind = tl.block_type(dtype, list(data.shape)) if data.shape not in ((), (1,)) else dtype
    return tl.tensor(interpreter.TensorHandle(np.atleast_1d(data), dtype), kind)


def _correctly_rounded(function):
    def call(*tensors):
        first = tensors[0].handle
        result = function(*(x.handle.data.astype(np.float64) for x in tensors))
        if result.dtype == bool:
            return _tensor(result, tl.int1)
        return _tensor(result.astype(first.data.dtype), first.dtype)

    return call


def _along(function):
    """The interpreter would call Inductor's own combining function for every pair of elements."""
    return lambda x, axis: tl.tensor(
        interpreter.TensorHandle(function(x.handle.data, axis), x.dtype),
        tl.block_type(x.dtype, [n for i, n in enumerate(x.shape) if i != axis]),
    )


def _cast(builder, source, kind, cast=interpreter.InterpreterBuilder.cast_impl):
    """The interpreter's own bfloat16 conversions truncate, and lose subnormals."""
    if kind.scalar == tl.bfloat16:
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(rounded, tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        widened = (source.data.astype(np.uint32) << 16).view(np.float32)
        source = interpreter.TensorHandle(widened, tl.float32)
    return cast(builder, source, kind)


def _atomic(
    builder, kind, pointers, values, *rest, rmw=interpreter.InterpreterBuilder.create_atomic_rmw
):
    """The interpreter would read past the end of a value that was broadcast."""
    dense = interpreter.TensorHandle(np.ascontiguousarray(values.data), values.dtype)
    return rmw(builder, kind, pointers, dense, *rest)


def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    patch(tensor, scope)
    # NumPy 2.4 no longer takes an array of one element for a number.
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _device_assert(condition, message=""):
    if not condition.handle.data.all():
        raise RuntimeError(f"device-side assert triggered: {message}")


def _argument(value, kind):
    """A number with the type that the kernel is compiled for, which the interpreter would guess."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    dtype = {"i32": tl.int32, "i64": tl.int64, "fp32": tl.float32, "fp64": tl.float64}[kind]
    return _tensor(np.array(value, interpreter._get_np_dtype(dtype)), dtype)


def _launch(kernel, arguments):
    # Of the tilings that a GPU might pick, this one adds the most terms in sequence.
    blocks = dict(min(kernel.configs, key=lambda c: c.kwargs.get("R0_BLOCK", 0)).kwargs)
    blocks = {name: size for name, size in blocks.items() if name in kernel.function.arg_names}
    if "xmask = xindex < xnumel" in kernel.source:
        # Each block costs the interpreter milliseconds, and its width changes no result.
        blocks["XBLOCK"] = max(blocks["XBLOCK"], min(64, next_power_of_2(arguments["xnumel"]) // 2))
    grid = [
        math.ceil(arguments[f"{axis}numel"] / blocks.get(f"{axis.upper()}BLOCK", 1))
        for axis in "xyz"
        if f"{axis}numel" in arguments
    ]
    names = kernel.function.arg_names
    for (position,), _ in kernel.triton_meta["configs"][0].items():
        value = arguments[names[position]]
        if (value.data_ptr() if isinstance(value, torch.Tensor) else value) % 16:
            raise AssertionError(f"{names[position]} is not aligned as the kernel assumes")
    signature = kernel.triton_meta["signature"]
    typed = {
        name: x if signature[name] == "constexpr" else _argument(x, signature[name])
        for name, x in arguments.items()
    }
    modules = set()

    def call(helper, *args, **kwargs):
        # The interpreter would patch the whole language again for each call of a helper.
        if helper.fn.__module__ not in modules:
            modules.add(helper.fn.__module__)
            interpreter._patch_lang(helper.fn)
        return helper.rewrite()(*args, **kwargs)

    with (
        np.errstate(all="ignore"),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call),
    ):
        kernel.function[tuple(grid)](**typed, **blocks)


@contextlib.contextmanager
def gpu():
    """CPU tensors get the kernels that CUDA tensors would. Gives the source of each launch."""
    launches = []

    def launch(kernel, arguments):
        launches.append(kernel.source)
        _launch(kernel, arguments)

    libdevice = {name: _correctly_rounded(function) for name, function in _LIBDEVICE.items()}
    reductions = {"max2": _along(np.max), "min2": _along(np.min), "any": _along(np.any)}
    with (
        stand_in.gpu("cpu", launch),
        mock.patch.multiple(triton_helpers.libdevice, **libdevice),
        mock.patch.multiple(triton_helpers, **reductions),
        mock.patch.multiple(
            interpreter.InterpreterBuilder, cast_impl=_cast, create_atomic_rmw=_atomic
        ),
        mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor),
        mock.patch.object(tl, "device_assert", _device_assert),
    ):
        yield launches
