"""Run an unchanged program under `safeops.detect`."""

import argparse
import atexit
import contextlib
import importlib.util
import os
import pkgutil
import runpy
import sys
import threading
from pathlib import Path
from types import ModuleType, TracebackType

# Neither of these imports torch, which reads environment variables that the program may yet set.
from .loop.patches import AfterImport
from .loop.run import Log, Settings, file_to_write


def _step(text: str) -> int | None:
    if text.lower() == "none":
        return None
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a step from 0 on, or 'none', got {text!r}")
    return int(text)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m safeops",
        usage="%(prog)s [-h] [--skip] [--save PATH] [--no-verify] [--trace-from N] "
        "(script.py | -m module) [args ...]",
        description="Run a training program, stop it at its first NaN or inf, and print the cause.",
        allow_abbrev=False,
    )
    parser.add_argument("--skip", action="store_true", help="drop a bad update, and train on")
    parser.add_argument("--save", metavar="PATH", help="write the first step that fails to a file")
    parser.add_argument("--no-verify", action="store_true", help="don't try the fix")
    parser.add_argument(
        "--trace-from",
        type=_step,
        metavar="N",
        help="trace every operator from optimizer step N on, which is slow; a report says when",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="and its own arguments")
    options = parser.parse_args()
    if options.program[:1] == ["--"]:
        del options.program[0]
    if not options.program:
        parser.error("name a script, or a module with -m")
    try:
        options.save = None if options.save is None else file_to_write("--save", options.save)
    except ValueError as error:
        parser.error(str(error))
    return options


def _run(program: str, is_module: bool) -> None:
    path = os.path.abspath(program)
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    elif pkgutil.get_importer(path):  # a directory or an archive
        runpy.run_path(program, run_name="__main__")
    else:
        # `run_path` would make `sys.argv[0]` absolute, or `__file__` relative.
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(path))
        module = sys.modules["__main__"] = ModuleType("__main__")
        module.__file__ = path
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))


def _refuse_if_missing(program: str, is_module: bool) -> int:
    """Python's own message and status."""
    if is_module:
        with contextlib.suppress(ModuleNotFoundError):
            if importlib.util.find_spec(program):
                return 0
        _say(f"{sys.executable}: No module named {program}")
        return 1
    try:
        os.stat(program)
    except OSError as error:
        reason = f"[Errno {error.errno}] {error.strerror}"
        _say(f"{sys.orig_argv[0]}: can't open file {os.path.abspath(program)!r}: {reason}")
        return 2
    return 0


def _program_part(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__") in ("runpy", __name__):
        frames = frames.tb_next
    return frames


def _run_to_its_end(program: str, is_module: bool, threads: set[threading.Thread]) -> None:
    try:
        _run(program, is_module)
    finally:
        if any(not thread.daemon for thread in set(threading.enumerate()) - threads):
            threading._shutdown()  # type: ignore[attr-defined]  # waits for them as Python would


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _say_summary(log: Log, process: int) -> None:
    run = log.run
    text = f"safeops: checked {run.updates} update{'s' * (run.updates != 1)}, skipped {run.skipped}"
    if log.stopped_by:
        text += f", and found a fault in step {log.stopped_by.step}"
    elif log.is_unavailable:
        text += "; it can't check a run with this torch"
    elif log.captured_updates:
        text += "; the updates inside CUDA graphs were not checked"
    elif not run.updates and log.backward_passes:
        text += f"; it saw no torch optimizer, and checked {log.backward_passes} backward passes"
    elif not run.updates:
        text += "; it saw no optimizer and no backward pass. A child process needs its own detect()"
    if os.getpid() == process:  # and not a forked child
        _say(text)


def main() -> int:
    options = _parse()
    sys.argv = options.program
    program, log, block = options.program[0], Log(_say), contextlib.ExitStack()

    def start() -> None:
        from .detect import detecting

        settings = Settings(options.trace_from, options.skip, not options.no_verify, options.save)
        block.enter_context(detecting(log, settings))

    try:
        with block, contextlib.closing(AfterImport(("torch", "safeops"), start)):
            if status := _refuse_if_missing(program, options.is_module):
                return status
            atexit.register(_say_summary, log, os.getpid())  # first, so that it runs last
            _run_to_its_end(program, options.is_module, set(threading.enumerate()))
    except SystemExit:
        if not log.stopped_by:
            raise
    except Exception as error:
        if log.stopped_by is None or getattr(error, "report", None) is not log.stopped_by:
            frames = _program_part(error.__traceback__)
            sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 1 if log.stopped_by else 0
