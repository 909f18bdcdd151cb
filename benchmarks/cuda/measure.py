"""Time and peak memory on a GPU, beside the unsafe line. `scripts/check-gpu` runs this.

Each row is stored as it comes, and is not measured again. With `--device cpu` it is a rehearsal on
small tensors.
"""

import argparse
import contextlib
import importlib.util
import statistics
import time
from pathlib import Path

import torch

from tests.vectors.allocations import allocated

from .. import harness, training
from . import cases as calls
from .cases import SMALL, Sizes, title

_NAME = "cuda-measured"
SUITES = calls.SUITES | calls.SMALL_CALLS


def _sizes(device):
    return SMALL if device == "cpu" else Sizes()


def _codes(suite, case, device):
    codes = {
        "unsafe": (case.unsafe, "off"),
        "plain": (case.safe, "off"),
        "fused": (case.safe, "on"),
    }
    if suite == "vocabulary":
        codes["unsafe, compiled"] = torch.compile(case.unsafe), "off"
    if (
        case.name == "cross_entropy"
        and device != "cpu"
        and importlib.util.find_spec("liger_kernel")
    ):
        from liger_kernel.transformers import LigerCrossEntropyLoss

        codes["Liger-Kernel"] = LigerCrossEntropyLoss(), "off"
    return codes


def fill_the_cache(job):
    """The seconds that the first forward and backward pass take, which compile."""
    suite, position, device = job
    make, dtype = SUITES[suite]
    case = make(_sizes(device))[position]
    # Whatever fails here fails again where it is timed, and is reported there.
    with contextlib.suppress(Exception):
        operands, start = case.operands(dtype, device), time.perf_counter()
        case.step(case.safe, "on", operands)[0]()
        return round(time.perf_counter() - start, 1)
    return ""


def peak_bytes(step, device):
    if device == "cpu":
        return allocated(step)[1]
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return torch.cuda.max_memory_allocated(device) - before


def measure(suite, case, dtype, device):
    operands, steps = case.operands(dtype, device), {}
    for code, (function, fusion) in _codes(suite, case, device).items():
        try:
            # Liger-Kernel writes its gradient over the logits.
            own = case.operands(dtype, device) if code == "Liger-Kernel" else operands
            step, _ = case.step(function, fusion, own)
            step()
            steps[code] = step
        except RuntimeError as error:
            # torch lacks some functions in half precision, and a small GPU may lack the memory.
            print(f"{case.name}, {code}: {error}", flush=True)
            if code == "fused":
                yield {"code": code, "us": "", "spread": "", "peak_bytes": ""}
    times = harness.time_interleaved(steps, device, rounds=7)
    for code, step in steps.items():
        yield {"code": code, **times[code], "peak_bytes": peak_bytes(step, device)}


def measure_suite(suite, names, done, device):
    """Each operator's name and rows, but for those that are `done`."""
    if suite == "step":
        times = training.time_steps(device).items()
        rows = [{"code": code, **t, "peak_bytes": "", "first_call_s": ""} for code, t in times]
        yield "transformer", rows
        return
    make, dtype = SUITES[suite]
    cases = dict(enumerate(make(_sizes(device))))
    cases = {i: c for i, c in cases.items() if c.name in (names or [c.name]) and c.name not in done}
    # Several sets of logits would not fit on the GPU at once.
    run = map if suite == "vocabulary" else harness.on_all_cores
    waits = list(run(fill_the_cache, [(suite, i, device) for i in cases]))
    for case, wait in zip(cases.values(), waits, strict=True):
        rows = measure(suite, case, dtype, device)
        yield case.name, [row | {"first_call_s": wait} for row in rows]


def _table(rows):
    found = {(row["operator"], row["code"]): row for row in rows}
    codes = [code for code in dict.fromkeys(row["code"] for row in rows) if code != "unsafe"]
    measured = [name for name in ("us", "peak_bytes") if any(row[name] for row in rows)]
    columns = [(name, code) for name in measured for code in codes]

    def share(operator, name, code):
        ours, theirs = (found.get((operator, c), {}).get(name) for c in (code, "unsafe"))
        return float(ours) / float(theirs) if ours and theirs else None

    operators = sorted({row["operator"] for row in rows})
    shares = {f"`{op}`": [share(op, *column) for column in columns] for op in operators}
    known = [[x for x in column if x] for column in zip(*shares.values(), strict=True)]
    means = {"**geometric mean**": [xs and statistics.geometric_mean(xs) for xs in known]}
    header = [f"{'time' if name == 'us' else 'peak'}, {code}" for name, code in columns]
    lines = [[k, *(f"{x:.2f}" if x else "–" for x in xs)] for k, xs in (means | shares).items()]
    waits = {f"`{row['operator']}`": row["first_call_s"] for row in rows}
    lines = [[*line, waits.get(line[0]) or "–"] for line in lines]
    return harness.markdown_table(["operator", *header, "first call, s"], lines)


def draw(rows, device):
    heading = "A rehearsal on the CPU" if device == "cpu" else "CUDA, measured"
    text = (
        f"# {heading}\n\nForward plus backward, as a share of the unsafe torch line's. "
        "The first call is that of the fused path, and includes its compiles. "
        f"`scripts/check-gpu` writes this page.\n{harness.provenance(rows)}"
    )
    for suite in dict.fromkeys(row["suite"] for row in rows):
        name = "The transformer step" if suite == "step" else title(suite, _sizes(device))
        text += f"\n## {name}\n\n{_table([row for row in rows if row['suite'] == suite])}"
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=[*SUITES, "step"])
    parser.add_argument("operators", nargs="*", metavar="NAME")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    suite, device, out = arguments.suite, arguments.device, arguments.out
    rows, failed = harness.read_rows(_NAME, out), False
    fused = (row for row in rows if (row["suite"], row["code"]) == (suite, "fused"))
    done = {row["operator"] for row in fused if row["us"]}
    for name, found in measure_suite(suite, arguments.operators, done, device):
        print(name, *(f"{row['code']} {row['us']} µs" for row in found), sep=" | ", flush=True)
        failed |= not all(row["us"] for row in found)
        place = {"suite": suite, "operator": name}
        rows = [row for row in rows if not row.items() >= place.items()]
        rows += [{**place, **row, **harness.environment(device)} for row in found]
        harness.write_rows(_NAME, rows, out)
        harness.write_table(_NAME, draw(rows, device), out)
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
