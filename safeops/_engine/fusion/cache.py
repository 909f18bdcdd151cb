"""Keeps each kernel's generated code on disk, under a key that is known before any tracing.

Inductor's own cache is keyed by the traced graph, and tracing takes longer than loading. Entries
lie in Inductor's folder, and are trusted as torch trusts that. The binaries are in Inductor's care.
"""

import base64
import functools
import hashlib
import importlib
import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.runtime.cache_dir_utils import cache_dir

from ..definition import Operator
from . import toolchain
from .layout import Form, storage_span
from .request import Request, compiled_options

Run = Callable[[list[Any]], Sequence[Tensor]]
_PACKAGE = Path(__file__).parents[2]
_POINTER_ALIGNMENT = 16


class Code(NamedTuple):
    """What Inductor generated, and under which options."""

    source: str
    options: dict[str, Any]
    #: The positions of the arguments whose addresses it takes to be aligned.
    aligned: tuple[int, ...]


class Built(NamedTuple):
    run: Run
    results: tuple[Form, ...]
    #: `Request.structure`, for the backward kernel.
    structure: Any
    #: None if the source is not all that it needs.
    code: Code | None


def load_or_build(op: Operator, request: Request, build: Callable[[], Built]) -> Built:
    """An entry that is damaged, or made for anything else, is compiled again."""
    is_ours = type(op).__module__.startswith("safeops.")
    if not is_ours or not config.fx_graph_cache or config.force_disable_caches:
        return build()
    key = _key(op, request)
    path = Path(cache_dir(), "safeops", f"kernel_{hashlib.sha256(key).hexdigest()}.py")
    # An entry is a module, since Triton reads a kernel's source from its file. Its first two lines
    # are comments: a digest of the key and of the rest, and all that is not source.
    digest, _, rest = (path.read_bytes() if path.exists() else b"").partition(b"\n")
    if digest == _digest(key, rest):
        results, structure, code = pickle.loads(base64.b64decode(rest.partition(b"\n")[0][1:]))
        return Built(_load(path, code, request.device), results, structure, code)
    built = build()
    if code := built.code:
        facts = pickle.dumps((built.results, built.structure, code._replace(source="")))
        rest = b"#%s\n%s" % (base64.b64encode(facts), code.source.encode())
        path.parent.mkdir(exist_ok=True)
        # Other processes see the whole entry or none.
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(b"%s\n%s" % (_digest(key, rest), rest))
        os.replace(file.name, path)
    return built


def _digest(key: bytes, entry: bytes) -> bytes:
    return b"#" + hashlib.sha256(key + entry).hexdigest().encode()


def _key(op: Operator, request: Request) -> bytes:
    hardware: object = torch.backends.cpu.get_cpu_capability()
    if request.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(request.device)
        triton = importlib.import_module("triton").__version__
        hardware = gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count, triton
    versions = _hash_of_sources(), torch.__version__, torch.version.git_version
    return repr((type(op), compiled_options(op), request, hardware, versions)).encode()


@functools.cache
def _hash_of_sources() -> str:
    """A version number would miss the edits in a checkout."""
    files = sorted(file for file in _PACKAGE.rglob("*.py") if "_diagnose" not in file.parts)
    version = importlib.import_module("safeops").__version__
    return version + hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _load(path: Path, code: Code, device: torch.device) -> Run:
    from torch._inductor.codecache import PyCodeCache

    # The process that made the entry has shown that the compiler supports this CPU's vectors.
    with config.patch({**code.options, "cpp.vec_isa_ok": True}), toolchain.compiling_for(device):
        call: Run = PyCodeCache.load_by_key_path(path.stem, str(path)).call

    def with_aligned_arguments(arguments: list[Any]) -> Sequence[Tensor]:
        for position in code.aligned:
            if (x := arguments[position]).data_ptr() % _POINTER_ALIGNMENT:
                memory = x.as_strided([storage_span(x.shape, x.stride())], [1])
                arguments[position] = memory.clone().as_strided(x.shape, x.stride())
        return call(arguments)

    return with_aligned_arguments if code.aligned else call
