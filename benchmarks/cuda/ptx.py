"""Compiles a generated kernel for real GPUs without one, and reads its PTX."""

import math
import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

ARCHITECTURES = (80, 90)
# Arithmetic that flushes subnormals, and approximate division or roots.
_FORBIDDEN = re.compile(
    r"\b(?:(?:add|sub|mul|fma|div|sqrt|abs|neg|min|max|setp|cvt)\.[\w.]*ftz[\w.]*"
    r"|(?:div\.full|div\.approx|sqrt\.approx)[\w.]*)"
)
# These two start from an approximate root, which counts only if the kernel asks for none itself.
_ROOT_INSIDE = re.compile(r"libdevice\.a(?:cos|sin)\(")
_FLOAT64 = re.compile(
    r"^\s*(?:@\S+ )?(?!ld\.|st\.|mov\.|selp\.)[a-z][\w.]*\.f64\b", flags=re.MULTILINE
)


def compile_for(kernel, architecture):
    """With the first of the tilings that Inductor would try, and Inductor's options."""
    settings, tiling = kernel.triton_meta, kernel.configs[0]
    blocks = {name: n for name, n in tiling.kwargs.items() if name in kernel.function.arg_names}
    options = {
        "num_warps": tiling.num_warps,
        "debug": kernel.inductor_meta["assert_indirect_indexing"],
        "sanitize_overflow": False,
        "enable_fp_fusion": settings["enable_fp_fusion"],
        "enable_reflect_ftz": not settings["disable_ftz"],
    }
    constants = {**settings["constants"], **blocks}
    source = ASTSource(kernel.function, settings["signature"], constants, settings["configs"][0])
    built = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    if not built.asm["cubin"]:
        raise RuntimeError(f"no cubin for {kernel.function}")
    return built


def forbidden(kernel, ptx):
    if _ROOT_INSIDE.search(kernel.source) and "sqrt" not in kernel.source:
        ptx = ptx.replace("sqrt.approx", "libdevice_root")
    return set(_FORBIDDEN.findall(ptx))


def elements_per_thread(kernel):
    """How many one thread takes at a time."""
    tiling = kernel.configs[0]
    blocks = {name: size for name, size in tiling.kwargs.items() if name.endswith("BLOCK")}
    if fixed := re.search(r"R0_BLOCK: tl.constexpr = (\d+)", kernel.source):
        blocks["R0_BLOCK"] = int(fixed[1])
    return max(1, math.prod(blocks.values()) / (32 * tiling.num_warps))


def float64_per_element(kernel, ptx):
    return len(_FLOAT64.findall(ptx)) / elements_per_thread(kernel)
