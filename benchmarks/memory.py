"""Peak memory of the operators that meet large tensors, beside torch's, on the CPU.

python -m benchmarks.memory            # everything; rewrites the raw rows and the table
python -m benchmarks.memory NAME ...   # replaces those operators' rows
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import safeops as so
from tests.vectors.allocations import allocated

from . import harness

TOKENS, VOCABULARY = 2048, 32000
POINTS, WIDTH = 4096, 256
GROWTH = 10
MIB, GIB = 2**20, 2**30


class Case(NamedTuple):
    #: scale -> the operands. Those that require a gradient get one.
    operands: Callable
    torch: Callable
    safeops: Callable
    paths: tuple = ("torch", "plain", "fused")


def logits(scale):
    block = torch.randn(TOKENS, VOCABULARY, dtype=torch.bfloat16).mul_(3)
    return block.repeat(scale, 1)


def torch_entropy(x):
    log_p = x.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def torch_kl(x, reference):
    log_q, log_p = x.log_softmax(-1), reference.log_softmax(-1)
    return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)


CASES = {
    "cross_entropy": Case(
        lambda scale: (
            logits(scale).requires_grad_(),
            torch.randint(VOCABULARY, (scale * TOKENS,)),
        ),
        F.cross_entropy,
        so.cross_entropy,
    ),
    "softmax_entropy": Case(
        lambda scale: (logits(scale).requires_grad_(),), torch_entropy, so.softmax_entropy
    ),
    "softmax_kl": Case(
        lambda scale: (logits(scale).requires_grad_(), logits(scale)), torch_kl, so.softmax_kl
    ),
    "safe_cdist": Case(
        lambda scale: [torch.randn(n, WIDTH).requires_grad_() for n in (scale * POINTS, POINTS)],
        torch.cdist,
        so.safe_cdist,
        paths=("torch", "plain"),
    ),
}


def measure(function, operands, repeats):
    """Bytes beyond the operands and the incoming gradient, and seconds of forward plus backward."""
    inputs = [x for x in operands if x.requires_grad]
    result, _, held = allocated(lambda: function(*operands))
    grad = torch.rand_like(result)
    del result

    def step():
        return torch.autograd.grad(function(*operands), inputs, grad)

    def seconds():
        start = time.thread_time()
        step()
        return time.thread_time() - start

    # The timed steps come first, so that no kernel is compiled under the profiler.
    fastest = min(seconds() for _ in range(repeats))
    peak = allocated(step)[1]
    return {
        "peak_bytes": peak,
        "kept_bytes": held - grad.nbytes,
        "result_bytes": grad.nbytes,
        "seconds": round(fastest, 3),
    }


def run(name, budget):
    case, rows, peaks = CASES[name], [], {}
    for scale in (1, GROWTH):
        torch.manual_seed(0)
        operands = case.operands(scale)
        given = sum(x.nbytes for x in operands)
        for path in case.paths:
            if given + scale * peaks.get(path, 0) > budget:
                continue
            function = case.torch if path == "torch" else case.safeops
            with so.set_fusion("on" if path == "fused" else "off"):
                if scale == 1:
                    function(*operands)
                found = measure(function, operands, repeats=3 if scale == 1 else 1)
            peaks.setdefault(path, found["peak_bytes"])
            print(name, path, scale, found, flush=True)
            row = {"operator": name, "code": path, "scale": scale, "input_bytes": given, **found}
            rows.append(row | harness.environment())
    return rows


def draw_table(rows):
    found = {(row["operator"], row["code"], int(row["scale"])): row for row in rows}

    def ratio(row, other, column, digits=2):
        return f"{float(row[column]) / float(other[column]):.{digits}f}" if row else "–"

    lines = []
    for name, case in CASES.items():
        for path in case.paths:
            if row := found.get((name, path, 1)):
                peer, grown = found[name, "torch", 1], found.get((name, path, GROWTH))
                lines.append(
                    [
                        f"`{name}`",
                        path,
                        f"{int(row['kept_bytes']) / MIB:.2f}",
                        f"{int(row['peak_bytes']) / MIB:.0f}",
                        *(ratio(row, peer, column) for column in ("peak_bytes", "seconds")),
                        *(ratio(grown, row, column, 1) for column in ("peak_bytes", "seconds")),
                    ]
                )
    header = ["Operator", "Code", "Kept, MiB", "Peak, MiB", "Peak ÷ torch", "Time ÷ torch"]
    header += [f"Peak at {GROWTH}×", f"Time at {GROWTH}×"]
    text = (
        f"# Memory\n\n{harness.LEGEND}\n"
        f"Forward plus backward on one CPU thread. The losses get {TOKENS} × {VOCABULARY} bfloat16 "
        f"logits ({TOKENS * VOCABULARY * 2 / MIB:.0f} MiB), and torch's code stays in bfloat16, "
        f"its leanest form. `safe_cdist` gets two sets of {POINTS} float32 points in {WIDTH} "
        "dimensions, beside `torch.cdist`, and is never fused.\n\n"
        "*Kept* is what the forward pass holds for backward, beyond its inputs and its result. "
        "*Peak* is the most that torch's allocator held at once, with the result and the gradients "
        f"but not the inputs. The last two columns show the growth for {GROWTH} times the rows; "
        "a dash marks a run that would have exceeded the memory budget.\n\n"
        + harness.markdown_table(header, lines)
    )
    if row := found.get(("safe_cdist", "plain", 1)):
        share = int(row["peak_bytes"]) / int(row["result_bytes"])
        text += f"\nThe peak of `safe_cdist` is {share:.1f} times the size of its result.\n"
    command = "`python -m benchmarks.memory` writes this page.\n"
    harness.write_table("memory", f"{text}\n{harness.provenance(rows)}{command}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("operators", nargs="*", metavar="NAME")
    parser.add_argument("--budget", type=float, default=12, help="GiB that one run may need")
    arguments = parser.parse_args()
    if unknown := set(arguments.operators) - set(CASES):
        parser.error(f"no such operator: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)

    names = arguments.operators or list(CASES)
    rows = [row for row in harness.read_rows("memory") if row["operator"] not in names]
    for name in names:
        rows += run(name, arguments.budget * GIB)
    rows.sort(key=lambda row: list(CASES).index(row["operator"]))
    harness.write_rows("memory", rows)
    draw_table(rows)


if __name__ == "__main__":
    main()
