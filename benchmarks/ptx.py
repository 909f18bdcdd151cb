"""Compiles every fused operator's CUDA kernels without a GPU, and reads their PTX.

It needs a CUDA build of torch (see `scripts/check-ptx`). Inductor generates Triton for a stand-in
device, and Triton compiles that to PTX and cubin. Nothing is run, so this shows that the kernels
build and which arithmetic they use, not that their results are right.
"""

import argparse
import collections
import contextlib
import importlib.util
import re
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import torch
import triton
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_heuristics
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import safeops as so
from safeops._engine import compiler, kernels
from safeops._engine.layout import Layout
from tests.specs import BY_ID, SPECS

from . import harness

ARCHITECTURES = (80, 90)
# Arithmetic that flushes subnormals, and approximate division or roots.
FORBIDDEN = re.compile(
    r"\b(?:(?:add|sub|mul|fma|div|sqrt|abs|neg|min|max|setp|cvt)\.[\w.]*ftz[\w.]*"
    r"|(?:div\.full|div\.approx|sqrt\.approx)[\w.]*)"
)
# libdevice refines these, or scales their argument first, within its stated error.
SEEDS = re.compile(r"\b(?:ex2|lg2|rcp|rsqrt|sin|cos|tanh)\.approx")
# These two start from an approximate root, which counts only if the kernel asks for none itself.
ROOT_INSIDE = re.compile(r"libdevice\.a(?:cos|sin)\(")


@contextlib.contextmanager
def stand_in_gpu(sources):
    """Lets Inductor generate code for an A100, which goes to `sources` and is not loaded."""
    properties = types.SimpleNamespace(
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

    def keep_source(graph):
        sources.append(graph.codegen()[0].value)
        graph.cache_key, graph.cache_path, graph.cache_linemap = "", __file__, []
        return types.SimpleNamespace(call=None)

    with contextlib.ExitStack() as stack:
        for target, result in {
            "torch.cuda.get_device_properties": properties,
            "torch.cuda.current_device": 0,
            "torch._dynamo.device_interface.CudaInterface.get_device_properties": properties,
            "torch._dynamo.device_interface.CudaInterface.Worker.get_device_properties": properties,
            "torch._inductor.scheduler.has_triton": True,
            "torch.utils._triton.triton_hash_with_backend": "stand-in",
        }.items():
            stack.enter_context(mock.patch(target, return_value=result))
        stack.enter_context(mock.patch.object(GraphLowering, "compile_to_module", keep_source))
        stack.enter_context(config.patch(fx_graph_cache=False))
        yield


def generate(spec, dtype):
    """The Python source of the forward and backward kernels of the record's call."""
    calls, sources = [], []
    inputs, extras = spec.ordinary(dtype)
    with so.set_fusion("on"), mock.patch.object(kernels, "plan_for", lambda *c: calls.append(c)):
        spec.call(*inputs, *extras)
    with stand_in_gpu(sources):
        for op, operands in calls:
            layout = Layout([x for x in operands if x is not None], op.dims)
            op.dims, op.rank, op.keepdim = layout.dims, len(layout.blocks), True
            forms = tuple(None if x is None else layout.intake(x).form for x in operands)
            forward = compiler.Request(forms, torch.device("cuda", 0), threaded=False, huge=False)
            result, *statistics = compiler._compile(op, forward).results
            wanted = tuple(range(len(op.arguments)))
            compiler._compile(op, forward._replace(wanted=wanted, incoming=(*statistics, result)))
    return sources


def load(source, folder):
    """A Triton function and Inductor's settings for it. Triton reads its source from a file."""
    path = Path(folder) / f"kernel{len(list(Path(folder).iterdir()))}.py"
    path.write_text(source.replace("triton_helpers.set_driver_to_gpu()", ""))
    found = []

    def decorator(**settings):
        return lambda function: found.append((function, settings["triton_meta"]))

    names = ("pointwise", "reduction", "persistent_reduction", "split_scan")
    with mock.patch.multiple(triton_heuristics, **dict.fromkeys(names, decorator)):
        module = importlib.util.spec_from_file_location(path.stem, path)
        module.loader.exec_module(importlib.util.module_from_spec(module))
    return found[0]


def compile_to_ptx(function, settings, architecture):
    blocks = [name for name in function.arg_names if name.endswith("BLOCK")]
    # A persistent reduction has a whole row in each block, so it gets few rows.
    flat = len(blocks) == 1 and "R0_BLOCK" not in function.src
    sizes = {name: 128 if flat else 2 if name == "XBLOCK" else 64 for name in blocks}
    constants = {**settings["constants"], **sizes}
    options = {
        "enable_fp_fusion": settings["enable_fp_fusion"],
        "enable_reflect_ftz": not settings["disable_ftz"],
    }
    source = ASTSource(function, settings["signature"], constants, settings["configs"][0])
    built = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    if not built.asm["cubin"]:
        raise RuntimeError(f"no cubin for {function}")
    return built.asm["ptx"]


def inspect(spec, dtype, folder):
    wrappers = "".join(generate(spec, dtype))
    sources = re.findall(r"async_compile\.triton\('\w+', '''(.*?)'''", wrappers, re.DOTALL)
    if not sources:
        raise RuntimeError(f"{spec.id} has no Triton kernel")
    ptx = ""
    for source in sources:
        kernel = load(source, folder)
        code = "".join(compile_to_ptx(*kernel, architecture) for architecture in ARCHITECTURES)
        if ROOT_INSIDE.search(source) and "sqrt" not in source:
            code = code.replace("sqrt.approx", "libdevice_root")
        ptx += code
    return {
        "operator": spec.id,
        "dtype": str(dtype).removeprefix("torch."),
        "kernels": len(sources),
        "forbidden": " ".join(sorted(set(FORBIDDEN.findall(ptx)))),
        "approximate seeds": " ".join(sorted(set(SEEDS.findall(ptx)))),
        "uses float64": ".f64" in ptx,
        "torch": torch.__version__,
        "triton": triton.__version__,
    }


def check_the_check(folder):
    """With Inductor's default arithmetic, a division must be caught."""
    defaults = {"eager_numerics.disable_ftz": False, "eager_numerics.division_rounding": False}
    with mock.patch.dict(compiler._OPTIONS, defaults):
        found = inspect(BY_ID["safe_div"], torch.float32, folder)["forbidden"]
    if not found:
        raise RuntimeError("the check missed an approximate division")
    print(f"Control, safe_div with Inductor's defaults: {found}")


def draw(rows):
    by_dtype = collections.defaultdict(list)
    for row in rows:
        by_dtype[row["dtype"]].append(row)
    header = ["dtype", "records", "kernels", "with forbidden instructions", "using float64"]
    lines = [
        [
            dtype,
            len(own),
            sum(int(row["kernels"]) for row in own),
            sum(bool(row["forbidden"]) for row in own),
            sum(str(row["uses float64"]) == "True" for row in own),
        ]
        for dtype, own in by_dtype.items()
    ]
    targets = " and ".join(f"sm_{architecture}" for architecture in ARCHITECTURES)
    flagged = "".join(
        f"- `{r['operator']}`, {r['dtype']}: `{r['forbidden']}`\n" for r in rows if r["forbidden"]
    )
    return (
        f"# CUDA kernels\n\nCompiled, not run, for {targets} with torch {torch.__version__} and "
        f"Triton {triton.__version__}, by `scripts/check-ptx`.\n\n"
        f"{harness.markdown_table(header, lines)}\n{flagged}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operators", nargs="*", metavar="NAME", help="by default all")
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    arguments = parser.parse_args()
    specs = [s for s in SPECS if s.fused and s.name in (arguments.operators or [s.name])]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        check_the_check(folder)
        for spec in specs:
            for dtype in arguments.dtypes:
                rows.append(inspect(spec, getattr(torch, dtype), folder))
                print(*list(rows[-1].values())[:5], sep=" | ", flush=True)
    if arguments.operators:
        done = {row["operator"] for row in rows}
        rows += [row for row in harness.read_rows("ptx") if row["operator"] not in done]
    rows.sort(key=lambda row: row["operator"])
    harness.write_rows("ptx", rows)
    harness.write_table("ptx", draw(rows))
    print(draw(rows))
    return any(row["forbidden"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
