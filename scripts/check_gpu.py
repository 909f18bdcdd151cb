"""Runs the tests and the benchmarks on a GPU, in parts, with the most telling one first.

The folder gets summary.txt, log.txt and the measured tables, each written as the run goes. A
second run with the same folder leaves out the tests that have passed and the rows that are there.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = {name: name for name in ("torch", "numpy", "scipy", "mpmath", "hypothesis", "pytest")}
PACKAGES["xdist"] = "pytest-xdist"
NO_TEST_LEFT = 5  # pytest's status
RULES = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/rules/test_[1-6]_*.py"))
SHAPES = ["tests/gpu/test_on_device.py", "tests/gpu/test_fallback.py", "tests/test_wrong_values.py"]
SHAPES += ["tests/fusion", "tests/rules/test_7_tensors.py"]
FAMILIES = [f"tests/{name}" for name in ("elementwise", "reductions", "vectors", "losses")]


# One of each kind of kernel.
DOZEN = ["safe_sqrt", "safe_div", "safe_log", "safe_pow", "stable_sigmoid", "masked_mean"]
DOZEN += ["masked_var", "masked_softmax", "safe_normalize", "cross_entropy", "mse_loss"]
DOZEN += ["segment_mean"]


def _tests(*paths, dtype="float32", only=()):
    return "pytest", [*paths, "--dtype", dtype], only


def _measure(suite, only=()):
    return "benchmarks.cuda.measure", [suite], only


#: name: (what it shows, then each tool with its arguments and operators)
PARTS = {
    "first": (
        "a dozen operators' compile times, speed and edges, the vocabulary loss, and detect",
        _measure("small", DOZEN),
        _tests("tests/rules/test_3_edges.py", only=DOZEN),
        _measure("float32", DOZEN),
        _measure("vocabulary", ["cross_entropy"]),
        ("benchmarks.cuda.detect", [], ()),
    ),
    "edges": ("plain and fused against the oracles and edges, in float32", _tests(*RULES)),
    "waits": ("no wait for the device", _tests("tests/gpu/test_no_waits.py")),
    "graphs": ("CUDA graphs", _tests("tests/gpu/test_graphs.py")),
    "speed": ("time and peak memory of every operator in float32", _measure("float32")),
    "vocabulary": ("time and peak memory of losses on large logits", _measure("vocabulary")),
    "step": ("time of a transformer's training step", _measure("step")),
    "speed-bfloat16": ("the same as speed, in bfloat16", _measure("bfloat16")),
    "shapes": ("long axes, strides, assertions and the default mode", _tests(*SHAPES)),
    **{
        dtype: (f"the same as edges, in {dtype}", _tests(*RULES, dtype=dtype))
        for dtype in ("bfloat16", "float16", "float64")
    },
    "families": ("each family's own tests", _tests(*FAMILIES)),
    "transforms": ("torch.func and compile", _tests("tests/rules/test_7_transforms.py")),
}


def missing(device):
    """What this machine lacks, in words."""
    lacks = [f"the package {PACKAGES[m]}" for m in PACKAGES if not importlib.util.find_spec(m)]
    if importlib.util.find_spec("torch"):
        import torch

        if torch.__version__ < "2.11":
            lacks.append(f"torch 2.11 or later, in place of {torch.__version__}")
        if device != "cpu" and not torch.cuda.is_available():
            lacks.append(f"a GPU that torch {torch.__version__} can see; --device cpu rehearses")
    if device == "cpu":
        return lacks + ["a C++ compiler"] * (not shutil.which(os.environ.get("CXX", "g++")))
    if not importlib.util.find_spec("triton"):
        lacks.append("the package triton")
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        lacks.append("a C compiler, for Triton")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        lacks.append("Python.h, for Triton")
    return lacks


def command(tool, arguments, only, options):
    only = options.only or only
    if tool == "pytest":
        rest = ["--verbose", "--exhaustive", "-p", "no:cacheprovider", "-k", " or ".join(only)]
        rest += ["--numprocesses", str(options.workers), "--dist", "loadgroup", "--instant"]
        rest += [f"--resume={options.out / 'passed.txt'}"]
    else:
        rest = [*(only if arguments else ()), "--out", options.out]
    return [sys.executable, "-m", tool, *arguments, *rest, "--device", options.device]


def run(part, options, log):
    """Whether the part passed, in words."""
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    deadline, verdict = time.monotonic() + options.limit, "passed"
    for step in PARTS[part][1:]:
        process = subprocess.Popen(
            command(*step, options),
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return "CUT SHORT (run it again to go on)"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if status not in (0, NO_TEST_LEFT):
            verdict = "FAILED"
    return verdict


def parse():
    parser = argparse.ArgumentParser(
        prog="scripts/check-gpu",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:16}{text}" for name, (text, *_) in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all, in order")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu", help="for the results")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="these operators")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--limit", type=float, default=470, help="seconds for each part")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}. There are {', '.join(PARTS)}.")
    options.out = options.out.resolve()
    return options


def main():
    options = parse()
    if lacks := missing(options.device):
        needs = "".join(f"\n- {item}" for item in lacks)
        return f"With {sys.executable}, these are missing:{needs}\nPYTHON names another Python."
    # So that an outer time limit also ends the part that is running.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    options.out.mkdir(parents=True, exist_ok=True)
    print(f"Writing to {options.out}.", flush=True)
    failed = False
    for part in options.parts or PARTS:
        start = time.monotonic()
        with (options.out / "log.txt").open("a") as log:
            print(f"\n######## {part}", file=log, flush=True)
            verdict = run(part, options, log)
        line = f"{part} on {options.device}: {verdict}, {time.monotonic() - start:.0f} s"
        with (options.out / "summary.txt").open("a") as summary:
            print(line, file=summary)
        print(line, flush=True)
        if verdict != "passed":
            failed = True
            print(*(options.out / "log.txt").read_text().splitlines()[-15:], sep="\n", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
