"""Times forward plus backward of every operator beside its peers.

python -m benchmarks.speed                 # everything; rewrites the raw rows and the tables
python -m benchmarks.speed safe_sqrt ...   # a quick look, which stores nothing
python -m benchmarks.speed --save NAME ... # replaces those operators' rows
"""

import argparse
import math

import torch

import safeops as so
from tests.specs import BY_ID, SPECS

from . import harness, speed_report
from .speed_report import LARGE, MEDIUM, SMALL, Setting

# The largest comes first, so that torch.compile tunes the idiom for it.
SETTINGS = {
    Setting(LARGE): ("unsafe", "idiom", "compiled idiom", "plain", "fused", "copy"),
    Setting(MEDIUM): ("unsafe", "idiom", "compiled idiom", "plain", "fused"),
    Setting(SMALL): ("unsafe", "idiom", "compiled idiom", "plain", "fused"),
    Setting(LARGE, data="edges"): ("idiom", "plain"),
    Setting(LARGE, dtype="bfloat16"): ("unsafe", "fused"),
    Setting(LARGE, threads="all"): ("unsafe", "fused"),
}
QUICK = {Setting(size): ("unsafe", "idiom", "plain", "fused") for size in (SMALL, LARGE)}
QUICK[Setting(LARGE, data="edges")] = ("idiom", "plain")


def put_a_tenth_on_edges(spec, inputs, extras):
    """Elements take turns at the record's edges. Rows get zeros, and a mask gets empty rows."""
    chosen = torch.rand(inputs[0].shape, generator=torch.Generator().manual_seed(0)) < 0.1
    if not spec.elementwise:
        inputs[0][chosen] = 0
        if extras and extras[0].dtype == torch.bool:
            extras[0][::10] = False
        return
    points = torch.tensor(
        [edge.inputs for edge in spec.edges(inputs[0].dtype)], dtype=torch.float64
    )
    if len(points):
        moderate = points[(points.abs() < 1e4).all(1)]
        points = moderate if len(moderate) else points
        turns = torch.arange(int(chosen.sum())) % len(points)
        for x, column in zip(inputs, points.T, strict=True):
            x[chosen] = column[turns].to(x)


def make_step(function, fusion, inputs, extras, grad):
    def step():
        so.set_fusion(fusion)
        torch.autograd.grad(function(*inputs, *extras), inputs, grad)

    return step


def measure(spec, setting, names, compiled, device):
    side = math.isqrt(setting.elements)
    shape = (setting.elements,) if spec.elementwise else (side, side)
    inputs, extras = spec.ordinary(getattr(torch, setting.dtype), device, shape)
    if setting.data == "edges":
        put_a_tenth_on_edges(spec, inputs, extras)
    so.set_fusion("off")
    grad = torch.rand_like(spec.call(*inputs, *extras))
    inputs = [x.requires_grad_() for x in inputs]

    functions = {"unsafe": spec.naive, "idiom": spec.idiom, "compiled idiom": compiled}
    steps = {}
    for name in names:
        if name == "copy":
            # As many bytes as two perfect kernels move: each reads the operands and one result.
            moved = sum(3 * x.nbytes for x in inputs) + sum(2 * x.nbytes for x in (*extras, grad))
            source, copy = torch.zeros(2, moved // 8, device=device)
            steps[name] = lambda source=source, copy=copy: copy.copy_(source)
            continue
        fusion = "on" if name == "fused" else "off"
        step = make_step(functions.get(name, spec.call), fusion, inputs, extras, grad)
        try:
            step()
        except NotImplementedError:
            if name not in functions:
                raise
            continue  # torch lacks some functions in half precision.
        steps[name] = step
    return harness.time_interleaved(steps, device)


def run(specs, settings, device):
    all_threads = torch.get_num_threads()
    rows = []
    for spec in specs:
        torch.compiler.reset()
        compiled = torch.compile(spec.idiom, dynamic=True)
        for setting, names in settings.items():
            if setting.threads == "all" and device != "cpu":
                continue
            torch.set_num_threads(all_threads if setting.threads == "all" else 1)
            times = measure(spec, setting, names, compiled, device)
            first = next(iter(times.values()))["us"]
            shares = (
                f"{name} {t['us']:.0f} µs ({t['us'] / first:.2f})" for name, t in times.items()
            )
            print(spec.id, *setting, "|", ", ".join(shares), flush=True)
            base = {"operator": spec.id, **setting._asdict()}
            where = harness.environment(device)
            rows += [{**base, "code": name, **t, **where} for name, t in times.items()]
    torch.set_num_threads(all_threads)
    return rows


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("operators", nargs="*", metavar="NAME")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--save", action="store_true", help="measure in full and keep the rows")
    parser.add_argument("--threads", nargs="+", choices=["one", "all"], default=["one", "all"])
    arguments = parser.parse_args()
    if unknown := set(arguments.operators) - set(BY_ID):
        parser.error(f"no such operator: {', '.join(sorted(unknown))}")
    harness.restart_without_page_faults()

    specs = [BY_ID[name] for name in arguments.operators] or [
        s for s in SPECS if not (s.variant or s.batched)
    ]
    if arguments.operators and not arguments.save:
        run(specs, QUICK, arguments.device)
        return
    name = f"speed-{torch.device(arguments.device).type}"
    settings = {s: codes for s, codes in SETTINGS.items() if s.threads in arguments.threads}
    for spec in specs:
        kept = [
            row
            for row in harness.read_rows(name)
            if row["operator"] != spec.id or row["threads"] not in arguments.threads
        ]
        rows = kept + run([spec], settings, arguments.device)
        harness.write_rows(name, sorted(rows, key=lambda row: row["operator"]))
    speed_report.draw(name)


if __name__ == "__main__":
    main()
