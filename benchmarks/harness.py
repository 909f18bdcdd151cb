"""What the benchmarks share: fair timing, raw rows and Markdown tables."""

import csv
import math
import multiprocessing
import os
import platform
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

RESULTS = Path(__file__).parent / "results"
TABLES = Path(__file__).parent.parent / "docs" / "tables"
#: For a table with these two columns or rows.
LEGEND = "*Plain* is safeops as ordinary torch ops, and *fused* as compiled kernels."
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def restart_without_page_faults():
    """Page faults move a timing by a fifth, and glibc reads these settings only at start-up."""
    if sys.platform == "linux" and not os.environ.items() >= _KEEP_MEMORY.items():
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **_KEEP_MEMORY})


def hardware(device="cpu"):
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = models[0] if models else platform.processor()
    return f"{name}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"


def environment(device="cpu"):
    versions = {"torch": torch.__version__, "python": platform.python_version()}
    return {"hardware": hardware(device), **versions}


def time_interleaved(steps, device="cpu", rounds=15, round_seconds=0.004):
    """Each step's median time per call in µs, and its interquartile range as a share of that.

    The steps take turns, so that a change in the machine's speed meets all alike.
    """
    on_gpu = torch.device(device).type == "cuda"
    # One thread's own clock doesn't count the time that other programs take.
    clock = time.perf_counter if torch.get_num_threads() > 1 else time.thread_time

    def measure(step, calls):
        step()
        if not on_gpu:
            start = clock()
            for _ in range(calls):
                step()
            return (clock() - start) / calls
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        for _ in range(calls):
            step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / calls

    calls = {name: math.ceil(round_seconds / measure(step, 2)) for name, step in steps.items()}
    samples = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            samples[name].append(measure(step, calls[name]))
    summary = {}
    for name, times in samples.items():
        low, median, high = statistics.quantiles(times)
        summary[name] = {"us": round(median * 1e6, 2), "spread": round((high - low) / median, 3)}
    return summary


def on_all_cores(function, jobs):
    """The results in order. Each process is new, since CUDA doesn't survive a fork."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), context) as pool:
        yield from pool.map(function, jobs)


def read_rows(name, folder=RESULTS):
    path = folder / f"{name}.csv"
    if not path.exists():
        return []
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write_rows(name, rows, folder=RESULTS):
    folder.mkdir(exist_ok=True)
    with (folder / f"{name}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def markdown_table(header, rows):
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def provenance(rows):
    """Where rows were measured, as a sentence."""
    places = {f"{r['hardware']}, torch {r['torch']}, Python {r['python']}" for r in rows}
    return f"Measured on {'; '.join(sorted(places))}.\n"


def write_table(name, text, folder=TABLES):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.md").write_text(text)
