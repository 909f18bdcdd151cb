"""A GPU that isn't there: Inductor generates its real CUDA code, and the caller says how to launch.

It needs a CUDA build of torch, for Triton. Tensors stay on the CPU or the meta device.
"""

import contextlib
import functools
import hashlib
import importlib.util
import inspect
import math
import re
import tempfile
import types
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_heuristics

from safeops._engine.fusion import kernels
from tests.gpu.disguise import as_gpu

A100 = types.SimpleNamespace(
    name="NVIDIA A100",
    gcnArchName="NVIDIA A100",
    major=8,
    minor=0,
    multi_processor_count=108,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=2**36,
    L2_cache_size=40 * 2**20,
)
_ANSWERS = {
    "torch.cuda.get_device_properties": A100,
    "torch.cuda.current_device": 0,
    "torch.cuda.set_device": None,
    "torch.cuda.is_bf16_supported": True,
    "torch._dynamo.device_interface.CudaInterface.is_bf16_supported": True,
    "torch._dynamo.device_interface.CudaInterface.get_device_properties": A100,
    "torch._dynamo.device_interface.CudaInterface.Worker.get_device_properties": A100,
    "torch._inductor.scheduler.has_triton": True,
    "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
    "torch.utils._triton.triton_hash_with_backend": "stand-in",
}
_folder = tempfile.TemporaryDirectory(prefix="stand-in-")


class TritonKernel(NamedTuple):
    source: str
    function: Any
    #: Inductor's settings for Triton and for itself, and the tilings that it would choose from.
    triton_meta: dict
    inductor_meta: dict
    configs: list


@contextlib.contextmanager
def gpu(device, launch):
    """Tensors on `device` count as a GPU's. `launch(kernel, arguments by name)` runs a kernel."""
    compile_for_cuda = functools.partial(_compile, kernels._compile, device, launch)
    with as_gpu(device), mock.patch.object(kernels, "_compile", compile_for_cuda):
        yield


def _compile(compile_, device, launch, op, request):
    def load(graph):
        graph.cache_key, graph.cache_path, graph.cache_linemap = "", __file__, []
        return _load_wrapper(graph.codegen()[0].value, device, launch)

    with contextlib.ExitStack() as stack:
        for target, answer in _ANSWERS.items():
            stack.enter_context(mock.patch(target, return_value=answer))
        stack.enter_context(mock.patch.object(GraphLowering, "compile_to_module", load))
        stack.enter_context(config.patch(fx_graph_cache=False))
        return compile_(op, request._replace(device=torch.device("cuda", 0)))


def _load_wrapper(source, device, launch):
    def allocate(sizes, strides, dtype):
        memory = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
        # An element that no kernel writes must not pass for a result.
        return memory.fill_(math.nan) if dtype.is_floating_point and device == "cpu" else memory

    def launcher(size_hints, configs, triton_meta, inductor_meta=None, **_):
        def decorate(function):
            text = inspect.getsource(function.fn).partition("@triton.jit")[2]
            kernel = TritonKernel(text, function, triton_meta, inductor_meta, configs)
            names = function.arg_names
            return types.SimpleNamespace(
                run=lambda *xs, stream: launch(kernel, dict(zip(names, xs, strict=False)))
            )

        return decorate

    def define(name, text, device_str):
        """Before torch 2.16, each kernel is a module of its own."""
        return _run_as_module(text)[name]

    for pattern, replacement in {
        r"(?m)^(from torch._C import _cuda|empty_strided_cuda =|async_compile\.wait).*": "",
        r"async_compile\.triton\(": "define(",
        r"torch\.cuda\._DeviceGuard\(0\)": "torch.no_grad()",
        r"torch\.cuda\.set_device\(0\)|get_raw_stream\(0\)": "0",
    }.items():
        source = re.sub(pattern, replacement, source)
    with mock.patch.object(triton_heuristics, "cached_autotune", launcher):
        names = _run_as_module(source, empty_strided_cuda=allocate, define=define)
    return types.SimpleNamespace(call=names["call"])


def _run_as_module(source, **names):
    # Triton reads a function's source from its file.
    path = Path(_folder.name) / f"kernel_{hashlib.sha1(source.encode()).hexdigest()}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(names)
    spec.loader.exec_module(module)
    return vars(module)
