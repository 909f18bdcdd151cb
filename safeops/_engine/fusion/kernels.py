"""Builds and tries each kernel once per process, and decides what follows if that fails."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..definition import Operator
from . import probe
from .layout import Form
from .request import Request

# So many seconds of compiling pass before someone at a terminal is told why they wait.
_PATIENCE = 3.0
_TO_TURN_OFF = 'call safeops.set_fusion("off") or set SAFEOPS_FUSION=off'


class NotNow(Exception):
    """This call takes the plain path, and the next one tries again."""


class Kernel:
    """With `strict`, a failure is an error. Without, it is a warning and sets `has_failed`."""

    run: Callable[[list[Any]], Sequence[Tensor]]
    results: tuple[Form, ...]

    def __init__(self, op: Operator, request: Request) -> None:
        self.op, self.request = op, request
        self.is_built = self.is_trusted = self.has_failed = False

    def build(self, strict: bool) -> bool:
        """Whether the kernel is there."""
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
        failure = f"{self.op.name}: could not {verb} its fused kernel ({reason})."
        if verb == "compile" and not isinstance(error, compat.UnsupportedError):
            cpu = "a C++ compiler (g++, or the one that CXX names)"
            needs = "Triton, a C compiler and Python.h" if self.request.gpu else cpu
            failure += f" Fusion needs {needs}."
        if strict:
            raise RuntimeError(f"{failure} To run without it, {_TO_TURN_OFF}.") from error
        if reason not in _told:
            _told.add(reason)
            _warn(
                f"safeops.{failure} Calls that meet this run unfused, which is as right but "
                f"slower. To stop safeops from trying, {_TO_TURN_OFF}."
            )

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
            compat.check_support(self.request.device, self._dtypes())
            self.run, self.results = _build_in_any_cache(self.op, self.request, strict)
            self.is_built, self.is_trusted, self.has_failed = True, not self.request.gpu, False

    def _dtypes(self) -> set[torch.dtype]:
        return {self.request.call.dtype, *(form.dtype for form in self.request.tensor_forms)}

    def _try_out(self, arguments: list[Any]) -> None:
        if self.is_trusted:
            return
        with _cache_in(_spare_cache), compat.free_to_wait(), torch.no_grad():
            # Inductor tunes a kernel on its first launch, which should have a real size.
            self.run([*arguments])
            probe.compare(self.op, self.request, self.run, self.results, arguments)
        self.is_trusted, self.has_failed = True, False


_kernels: dict[tuple[Any, ...], Kernel] = {}
_told: set[str] = set()
_lock = threading.Lock()
_spare_cache: tempfile.TemporaryDirectory[str] | None = None


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def kernel(op: Operator, request: Request, strict: bool) -> Kernel | None:
    """The built kernel, or None if it has failed."""
    key = (type(op), request, *(float if type(x) is float else x for x in vars(op).values()))
    found = _kernels.setdefault(key, Kernel(op, request))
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
    compat.pin_device_guard()
    # A new thread has none of the caller's autocast, inference mode, hooks or torch modes.
    with (
        _cache_in(cache),
        _telling_why_it_takes_long(),
        compat.compiling_alone() as alone,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        if not (alone or strict):
            raise NotNow
        return pool.submit(_compile, op, request).result()


def _compile(op: Operator, request: Request) -> Any:
    from . import compiler

    return compiler.build(op, request)


def _cache_in(cache: tempfile.TemporaryDirectory[str] | None) -> Any:
    return compat.inductor_cache_in(cache.name) if cache else contextlib.nullcontext()


@contextlib.contextmanager
def _telling_why_it_takes_long() -> Any:
    timer = threading.Timer(_PATIENCE, _tell_why_it_takes_long)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _tell_why_it_takes_long() -> None:
    if "waiting" not in _told and sys.stderr and sys.stderr.isatty():
        _told.add("waiting")
        print(
            "safeops is compiling a kernel, as it does at each operator's first call. Later runs "
            "load them from disk. SAFEOPS_FUSION=off runs without them.",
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
