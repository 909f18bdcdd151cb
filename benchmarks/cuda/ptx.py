"""Compiles a generated kernel for real GPUs without one, and reads its PTX."""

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


def compile_to_ptx(kernel, architecture):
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
    return built.asm["ptx"]


def forbidden(kernel, ptx):
    if _ROOT_INSIDE.search(kernel.source) and "sqrt" not in kernel.source:
        ptx = ptx.replace("sqrt.approx", "libdevice_root")
    return set(_FORBIDDEN.findall(ptx))


def float64_per_element(kernel, ptx):
    """Its float64 instructions, over the elements that one thread takes at a time."""
    tiling = kernel.configs[0]
    fixed = re.search(r"R0_BLOCK: tl.constexpr = (\d+)", kernel.source)
    tile = tiling.kwargs.get("XBLOCK", 1) * tiling.kwargs.get(
        "R0_BLOCK", int(fixed[1]) if fixed else 1
    )
    return len(_FLOAT64.findall(ptx)) / max(1, tile / (32 * tiling.num_warps))
