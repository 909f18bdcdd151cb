"""Find the user's line on the Python stack."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

import torch

_DIAGNOSE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SAFEOPS = os.path.dirname(os.path.dirname(_DIAGNOSE)) + os.sep
_LIBRARIES = (_SAFEOPS, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__)
_GENERATED = "<eval_with_key>"  # the code of a `torch.fx` graph
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


class Callsite(NamedTuple):
    """A line of the user's code, and the public safeops function that it called, if any."""

    file: str
    line: int
    function: str | None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@functools.cache
def is_user_file(file: str) -> bool:
    """Whether `file` is part of neither torch nor safeops."""
    return not file.startswith((*_LIBRARIES, _GENERATED))


@functools.cache
def is_own_file(file: str) -> bool:
    """Whether `file` is the user's, and not part of an installed package either."""
    return is_user_file(file) and not is_installed(file)


def is_diagnosis_file(file: str) -> bool:
    return file.startswith(_DIAGNOSE)


def is_operator_file(file: str) -> bool:
    """Whether `file` is part of safeops, but not of its diagnosis."""
    return file.startswith(_SAFEOPS) and not file.startswith(_DIAGNOSE)


def _is_public_operator(code: CodeType) -> bool:
    return is_operator_file(code.co_filename) and code.co_name in sys.modules["safeops"].__all__


def find_callsite(start: FrameType | None = None) -> Callsite:
    """The innermost line outside torch and safeops, looking outwards from `start` or the caller.

    Where one safeops function calls another, `function` is the one that the user's line called.
    """
    frame = start or sys._getframe(1)
    function = None
    while frame.f_back is not None and not is_user_file(frame.f_code.co_filename):
        if _is_public_operator(frame.f_code):
            function = frame.f_code.co_name
        frame = frame.f_back
    return Callsite(frame.f_code.co_filename, frame.f_lineno, function)


def user_frames(entry: CodeType | None) -> Iterator[FrameType]:
    """The frames outside torch and safeops, from the innermost to the one that runs `entry`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not entry:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def find_caller(callsite: Callsite, entry: CodeType | None = None) -> Callsite | None:
    """If `callsite` is in an installed package, the line of the user's own that led there."""
    if is_installed(callsite.file):
        for frame in user_frames(entry):
            if not is_installed(frame.f_code.co_filename):
                return find_callsite(frame)
    return None


def package_of(file: str) -> str:
    """For a file that is installed."""
    return file.rpartition(f"-packages{os.sep}")[2].partition(os.sep)[0].removesuffix(".py")


def is_installed(file: str) -> bool:
    return _INSTALLED[0] in file or _INSTALLED[1] in file
