"""Has Inductor compile an operator's formulas, once per process for each form of call."""

from __future__ import annotations

import concurrent.futures
import contextlib
import copy
import functools
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import careful, compat
from .hoisting import hoist_into_one_loop, hoist_row_values
from .layout import Extent, Form
from .operator import Operator

# Inductor tunes a kernel for these sizes, innermost last. Their product has a 32-bit index.
_SIZE_HINTS = (5, 7, 11, 1021, 2053)
_ONE_BLOCK_HINT = 2**20 + 7
MAX_BLOCKS = len(_SIZE_HINTS)

_OPTIONS = {
    # Keep subnormals, exact division and every cast that the formulas ask for.
    "eager_numerics.disable_ftz": True,
    "eager_numerics.division_rounding": True,
    "emulate_precision_casts": True,
    "cpp.enable_unsafe_math_opt_flag": False,
    "size_asserts": True,
    # A pool of compile workers would outlive the call and not survive a fork.
    "compile_threads": 1,
}


class Request(NamedTuple):
    """What a kernel assumes. Nothing checks it at run time, so all of it is in the cache key."""

    forms: tuple[Form | None, ...]
    device: torch.device
    threaded: bool
    huge: bool
    #: For a backward kernel: the inputs to differentiate; the statistics, the gradient, and the
    #: result if the kernel `reads_result`.
    wanted: tuple[int, ...] = ()
    incoming: tuple[Form, ...] = ()
    reads_result: bool = False


class Kernel(NamedTuple):
    run: Callable[[list[Tensor]], Sequence[Tensor]]
    results: tuple[Form, ...]


class CapturingError(Exception):
    """The kernel is new, and compiling would break the CUDA graph that is being captured."""


_kernels: dict[tuple[Any, ...], Kernel] = {}
_lock = threading.Lock()
_spare_cache: tempfile.TemporaryDirectory[str] | None = None


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def kernel(op: Operator, request: Request) -> Kernel:
    """The kernel takes the operands, `incoming`, and then the float options as 0-d tensors."""
    fixed = [float if type(value) is float else value for value in vars(op).values()]
    key = (type(op), request, *fixed)
    if key not in _kernels:
        if request.device.type == "cuda" and compat.is_capturing_cuda_graph():
            raise CapturingError
        with _lock:
            if key not in _kernels:
                _kernels[key] = _compile_or_explain(op, request)
    return _kernels[key]


def _compile_or_explain(op: Operator, request: Request) -> Kernel:
    global _spare_cache
    try:
        if not _spare_cache and (folder := os.environ.get("TORCHINDUCTOR_CACHE_DIR")):
            # Dynamo does this halfway through its import, which can't be tried twice.
            os.makedirs(folder, exist_ok=True)
        return _compile_apart(op, request, _spare_cache)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        # The cache may be damaged or read-only, so try an empty one.
        spare = _spare_cache or tempfile.TemporaryDirectory(prefix="safeops-")
        try:
            built = _compile_apart(op, request, spare)
        except Exception:
            cuda = request.device.type == "cuda"
            needs = "Triton" if cuda else "a C++ compiler (g++, or the one that CXX names)"
            raise RuntimeError(
                f"{op.name}: could not compile its fused kernel ({reason}). Fusion needs {needs}. "
                'To run without it, call safeops.set_fusion("off") or set SAFEOPS_FUSION=off.'
            ) from error
    _spare_cache = spare
    warnings.warn(
        f"safeops could not use Inductor's cache ({reason}), so this process compiles into a "
        "temporary one. Delete the cache, or set TORCHINDUCTOR_CACHE_DIR to a writable folder.",
        stacklevel=2,
    )
    return built


def _compile_apart(
    op: Operator, request: Request, cache: tempfile.TemporaryDirectory[str] | None
) -> Kernel:
    # A new thread has none of the caller's autocast, inference mode, hooks or torch modes.
    with (
        compat.inductor_cache_in(cache.name) if cache else contextlib.nullcontext(),
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        return pool.submit(_compile, op, request).result()


@torch.no_grad()
def _compile(op: Operator, request: Request) -> Kernel:
    numbers = [name for name, value in vars(op).items() if type(value) is float]
    forms = [form for form in request.forms if form is not None]
    forms += [*request.incoming, *[Form(op.compute_dtype, ())] * len(numbers)]

    def examples(sizes: list[Any]) -> list[Tensor]:
        return [
            torch.empty_strided(
                *form.geometry(sizes),
                dtype=torch.uint8 if form.dtype is torch.bool else form.dtype,
                device=request.device,
            )
            for form in forms
        ]

    hints = list(_SIZE_HINTS[len(_SIZE_HINTS) - op.rank :]) if op.rank != 1 else [_ONE_BLOCK_HINT]
    if request.huge:
        hints[0] *= 2**12
    options = {
        **_OPTIONS,
        "cpp.dynamic_threads": request.threaded,
        "cpp.threads": 1 + request.threaded,
    }
    run, results = compat.compile_with_inductor(
        functools.partial(_formulas, op, request, numbers, forms),
        functools.partial(_arrange_loops, op, request),
        examples,
        hints,
        options,
        cache_tag=f"safeops {hints}",
    )
    return Kernel(run, tuple(map(_form_of, results)))


def _arrange_loops(op: Operator, request: Request, graph: torch.fx.GraphModule) -> None:
    # On a GPU each stored value would cost a launch.
    if request.device.type != "cpu":
        return
    if op.is_memory_bound and op.rank == 2 and op.dims == (-1,):
        hoist_into_one_loop(graph)
    else:
        hoist_row_values(graph)


def _formulas(
    op: Operator, request: Request, numbers: list[str], forms: list[Form], *arguments: Tensor
) -> list[Tensor]:
    pairs = zip(arguments, forms, strict=True)
    given = (x.float() != 0 if form.dtype is torch.bool else x for x, form in pairs)
    operands = [None if form is None else next(given) for form in request.forms]
    incoming = [next(given) for _ in request.incoming]
    op = copy.copy(op)
    vars(op).update({name: next(given) for name in numbers})
    if request.reads_result:
        op.result = incoming.pop()
    if request.wanted:
        *statistics, grad = incoming
        results = careful.gradients(op, request.wanted, grad, operands, statistics)
    else:
        result, kept = careful.value(op, operands)
        results = [result, *kept]
    return [x.contiguous() for x in results]


def _form_of(x: Tensor) -> Form:
    return Form(x.dtype, tuple(Extent.ONE if n == 1 else Extent.FULL for n in x.shape))
