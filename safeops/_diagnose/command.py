"""Run an unchanged program under `safeops.detect`."""

import argparse
import importlib.util
import os
import pkgutil
import runpy
import sys
from pathlib import Path
from types import ModuleType, TracebackType

from .detect import detecting
from .guard import NonFiniteError

_NOTHING_CHECKED = (
    "safeops: nothing was checked, since this process ran no backward pass and no optimizer step. "
    "A process that it starts needs its own safeops.detect()."
)


def _step(text: str) -> int | None:
    if text.lower() == "none":
        return None
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a step from 0 on, or 'none', got {text!r}")
    return int(text)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m safeops",
        usage="%(prog)s [-h] [--trace-from N] (script.py | -m module) [args ...]",
        description="Run a training program, stop it at its first NaN or inf, and print the cause.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--trace-from",
        type=_step,
        default=0,
        metavar="N",
        help="only check the optimizer steps before N, which is nearly free, and trace from N on; "
        "'none' never traces (default: 0)",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="and its own arguments")
    options = parser.parse_args()
    if options.program[:1] == ["--"]:
        del options.program[0]
    if not options.program:
        parser.error("name a script, or a module with -m")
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


def _can_import(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _program_part(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__") in ("runpy", __name__):
        frames = frames.tb_next
    return frames


def main() -> int:
    options = _parse()
    program = options.program[0]
    if not options.is_module:
        try:
            os.stat(program)
        except OSError as error:
            reason = f"[Errno {error.errno}] {error.strerror}"
            path = os.path.abspath(program)
            print(f"{sys.orig_argv[0]}: can't open file {path!r}: {reason}", file=sys.stderr)
            return 2
    elif not _can_import(program):
        print(f"{sys.executable}: No module named {program}", file=sys.stderr)
        return 1
    sys.argv = options.program
    try:
        with detecting(options.trace_from) as detector:
            _run(program, options.is_module)
    except NonFiniteError as error:
        print(f"safeops: {error.report}", file=sys.stderr)
        return 1
    except Exception as error:
        frames = _program_part(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    if not detector.has_checked:
        print(_NOTHING_CHECKED, file=sys.stderr)
    return 0
