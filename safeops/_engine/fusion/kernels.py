"""Builds and tries each kernel once per process, and decides what follows if that fails."""

import concurrent.futures
import contextlib
import os
import re
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..definition import Operator
from . import probe, toolchain
from .layout import Form
from .request import Request, compiled_options

# So many seconds of compiling pass in a process before its user is told why they wait.
_NOTICE_AFTER = 3.0
_TO_TURN_OFF = 'call safeops.set_fusion("off") or set SAFEOPS_FUSION=off'

# What only a change to the installation would mend.
_TOOL_IS_MISSING = re.compile(
    r"ImportError|ModuleNotFoundError|InvalidCxxCompiler|TritonMissing|GPUTooOld|C compiler"
    r"|Python\.h|libcuda|CalledProcessError: Command '\['\S*(cc|clang)"
)


class NotNow(Exception):
    """This call takes the plain path, and the next one tries again."""


class Kernel:
    """With `strict`, a failure is an error. Without, it is a warning and sets `has_failed`."""

    run: Callable[[list[Any]], Sequence[Tensor]]
    results: tuple[Form, ...]
    #: Of a forward kernel: `Request.structure`.
    structure: Any

    def __init__(self, op: Operator, request: Request) -> None:
        self.op, self.request = op, request
        self.is_built = self.is_trusted = self.has_failed = False

    def build(self, strict: bool) -> bool:
        """Whether the kernel is there."""
        if not (strict or self.is_built or _hopeless.isdisjoint(self._kinds())):
            return False
        if not self.is_built:
            self._attempt("compile", self._build, strict)
        return self.is_built and (strict or not self.has_failed)

    def try_out(self, arguments: list[Any], strict: bool) -> bool:
        """Whether it may be launched, which the first call finds out."""
        with contextlib.suppress(NotNow):
            self._attempt("run", lambda _: self._try_out(arguments), strict)
        return self.is_trusted

    def give_up(self, verb: str, error: Exception, strict: bool) -> None:
        self.is_trusted, self.has_failed = False, True
        reason = _reason(error)
        is_general = _TOOL_IS_MISSING.search("".join(traceback.format_exception(error, limit=0)))
        if is_general or verb == "compile":
            _hopeless.add(self._kinds()[not is_general])
        failure = f"{self.op.name}: could not {verb} its fused kernel ({reason})."
        if verb == "compile" and not isinstance(error, toolchain.UnsupportedError):
            cpu = "a C++ compiler (g++, or the one that CXX names)"
            needs = "Triton, a C compiler and Python.h" if self.request.gpu else cpu
            failure += f" Fusion needs {needs}."
        if strict:
            raise RuntimeError(f"{failure} To run without it, {_TO_TURN_OFF}.") from error
        if reason not in _told:
            _told.add(reason)
            _warn(
                f"safeops.{failure} Such calls now run as ordinary torch ops, which are correct "
                f"but slower. To stop safeops from trying, {_TO_TURN_OFF}."
            )

    def _kinds(self) -> tuple[object, object]:
        """Its device, and all that it shares with the kernels for other sizes."""
        request = self.request
        return request.device, (type(self.op), request.device, request.call.dtype, request.wanted)

    def _attempt(self, verb: str, step: Callable[[bool], None], strict: bool) -> None:
        if self.has_failed and not strict:
            return
        if self.request.gpu and compat.is_capturing_cuda_graph():
            raise NotNow
        with _lock:
            try:
                if strict or not self.has_failed:
                    step(strict)
            except NotNow:
                raise
            except Exception as error:
                if not is_out_of_memory(error):
                    self.give_up(verb, error, strict)
                elif strict:
                    raise
                else:
                    # Tuning and probing need memory that the plain path may do without.
                    raise NotNow from error

    def _build(self, strict: bool) -> None:
        if not self.is_built:
            dtypes = {self.request.call.dtype, *(form.dtype for form in self.request.tensor_forms)}
            toolchain.check_support(self.request.device, dtypes)
            built = _build_in_any_cache(self.op, self.request, strict)
            self.run, self.results, self.structure, _ = built
            self.is_built, self.is_trusted, self.has_failed = True, not self.request.gpu, False

    def _try_out(self, arguments: list[Any]) -> None:
        if self.is_trusted:
            return
        with _cache_in(_spare_cache), toolchain.free_to_wait(), torch.no_grad():
            # Inductor tunes a kernel on its first launch, which should have a real size.
            self.run([*arguments])
            probe.compare(self.op, self.request, self.run, self.results, arguments)
        self.is_trusted, self.has_failed = True, False


_kernels: dict[tuple[Any, ...], Kernel] = {}
_told: set[str] = set()
# The devices and kinds of kernel for which a compile has failed.
_hopeless: set[object] = set()
_seconds_waited = 0.0
_lock = threading.Lock()
_spare_cache: tempfile.TemporaryDirectory[str] | None = None


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def kernel(op: Operator, request: Request, strict: bool) -> Kernel | None:
    """The built kernel, or None if it has failed."""
    found = _kernels.setdefault((type(op), request, compiled_options(op)), Kernel(op, request))
    return found if found.build(strict) else None


def is_out_of_memory(error: BaseException) -> bool:
    # Inductor and Triton wrap it in errors of their own.
    text = "".join(traceback.format_exception(error, limit=0))
    return "MemoryError" in text or "out of memory" in text.lower()


def _build_in_any_cache(op: Operator, request: Request, strict: bool) -> Any:
    global _spare_cache
    try:
        if not _spare_cache and (folder := os.environ.get("TORCHINDUCTOR_CACHE_DIR")):
            # Dynamo does this halfway through its import, which can't be tried twice.
            os.makedirs(folder, exist_ok=True)
        return _build_apart(op, request, strict, _spare_cache)
    except NotNow:
        raise
    except Exception as error:
        if _spare_cache or is_out_of_memory(error):
            raise
        # The cache may be damaged or read-only, so try an empty one.
        spare = tempfile.TemporaryDirectory(prefix="safeops-")
        built = _build_apart(op, request, strict, spare)
        _spare_cache = spare
        _warn(
            f"safeops could not use Inductor's cache ({_reason(error)}), so this process compiles "
            "into a temporary one. Delete the cache, or set TORCHINDUCTOR_CACHE_DIR to a writable "
            "folder."
        )
        return built


def _build_apart(
    op: Operator, request: Request, strict: bool, cache: tempfile.TemporaryDirectory[str] | None
) -> Any:
    toolchain.pin_device_guard()
    # A new thread has none of the caller's autocast, inference mode, hooks or torch modes.
    with (
        _cache_in(cache),
        _telling_why_it_takes_long(),
        toolchain.compiling_alone() as alone,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        if not (alone or strict):
            raise NotNow
        return pool.submit(_compile, op, request).result()


def _compile(op: Operator, request: Request) -> Any:
    from . import cache

    def build() -> cache.Built:
        from . import compiler  # which takes seconds to import

        return compiler.build(op, request)

    return cache.load_or_build(op, request, build)


def _cache_in(cache: tempfile.TemporaryDirectory[str] | None) -> Any:
    return toolchain.inductor_cache_in(cache.name) if cache else contextlib.nullcontext()


@contextlib.contextmanager
def _telling_why_it_takes_long() -> Any:
    global _seconds_waited
    start = time.monotonic()
    timer = threading.Timer(max(_NOTICE_AFTER - _seconds_waited, 0.5), _tell_why_it_takes_long)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _seconds_waited += time.monotonic() - start


def _tell_why_it_takes_long() -> None:
    if "waiting" not in _told and sys.stderr:
        _told.add("waiting")
        print(
            "safeops is compiling or loading kernels. A new one takes a few seconds, and is then "
            "kept on disk. SAFEOPS_FUSION=off runs without them.",
            file=sys.stderr,
        )


def _reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _warn(message: str) -> None:
    try:
        warnings.warn(message, stacklevel=2)
    except UserWarning as warning:
        # A program that turns warnings into errors must not stop over its speed.
        warnings.showwarning(warning, UserWarning, __file__, 0)
