"""Counts a kernel's machine instructions, to bound its time on an H100 from below."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path

import triton

from . import ptx

#: 132 multiprocessors that each start 128 threads' instructions in a cycle, at 1.98 GHz.
INSTRUCTIONS_PER_US = 132 * 128 * 1980
BYTES_PER_US = 3e6
# A subroutine, such as the slow case of a division.
_CALL_COST = 40
# A backward jump over more instructions than this is a loop over the elements.
_MAIN_LOOP = 100
_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"


def _machine_code(cubin):
    """The instructions up to the end of the kernel proper. Each takes 16 bytes."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [_TOOLS / "cuobjdump", "-sass", file.name]
        listing = subprocess.check_output(command, text=True, env={"PATH": str(_TOOLS)})
    code = re.findall(r"/\*[0-9a-f]{4,5}\*/\s+([^;]*?)\s*;", listing)
    return code[: code.index("EXIT") + 1]


def _fewest_steps(code):
    """From the first instruction to the last, through each loop over the elements once."""
    targets = [re.search(r"BRA.*0x([0-9a-f]+)", line) for line in code]
    targets = [found and int(found[1], 16) // 16 for found in targets]
    loops = [range(to, at) for at, to in enumerate(targets) if to and at - to > _MAIN_LOOP]
    remaining = [0] * (len(code) + 1)
    for at in reversed(range(len(code))):
        to, choices = targets[at], [at + 1]
        if to and at < to < len(code):
            skips_a_loop = any(at < loop.start and loop.stop < to for loop in loops)
            is_always_taken = code[at].startswith("BRA") and "P" not in code[at]
            choices = [to] if is_always_taken else choices + [to] * (not skips_a_loop)
        cost = _CALL_COST if "CALL" in code[at] else 1
        remaining[at] = cost + min(remaining[choice] for choice in choices)
    return remaining[0]


@functools.cache
def _steps(cubin):
    return _fewest_steps(_machine_code(cubin))


def per_element(kernel, built):
    """A row's own work counts as if each pass through a loop repeated it."""
    return _steps(built.asm["cubin"]) / ptx.elements_per_thread(kernel)
