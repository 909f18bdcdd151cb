"""Builds the CUDA kernels without a GPU, checks their arithmetic and estimates their cost.

It needs a CUDA build of torch: see `scripts/check-ptx`. With names, it stores nothing.
"""

import argparse
import functools
import random
import statistics
import sys
from unittest import mock

import torch
import triton

import safeops as so
from safeops._engine.fusion import compiler, kernels
from tests.specs import BY_ID, SPECS

from .. import harness
from . import instructions, ptx
from .cases import SUITES, Case, Sizes, title, vocabulary
from .ledger import meta_gpu

_COSTS = ("launches", "bytes", "peak")
# GPT-2's vocabulary, whose rows get no wide loads.
_UNALIGNED = Sizes(logits=(8192, 50257))
_METHOD = """\
# CUDA cost: an estimate

**Nothing here was measured on a GPU.** These are counts from the code that Inductor generates for
an A100, over one forward and one backward pass. A cell with three figures has those of safeops
fused, of safeops unfused, and of the unsafe torch line.

- The time is that of the fused kernels on an H100, as a share of what the unsafe line's bytes take
  at 3 TB/s. Each kernel counts with the longer of its bytes' time and its instructions' time. Those
  are counted along the shortest way through its machine code, at 128 a cycle on a multiprocessor.
  All three are lower bounds, and leave out the host.
- A launch is a generated kernel, or a torch op that is no view and no allocation. Some torch ops
  launch twice, so the last two figures are lower bounds.
- A launch moves each of its tensors once. A kernel that passes over a row again is taken to find
  it in the cache, and no cache is assumed between launches.
- The peak leaves out the inputs and the incoming gradient.
- float64 counts the arithmetic instructions of that type in the fused kernels' PTX, for each
  element of the input. Both sides of a branch count, so it is an upper bound.
"""


def build(ledger, architectures):
    """Compiles the ledger's kernels, and adds up what their code says."""
    codes, forbidden, float64 = {}, set(), 0
    us = ledger.bytes / instructions.BYTES_PER_US
    for (kernel, elements), moved in zip(ledger.kernels, ledger.bytes_of_kernels, strict=True):
        if kernel.source not in codes:
            codes[kernel.source] = [ptx.compile_for(kernel, arch) for arch in architectures]
        newest = codes[kernel.source][-1]
        forbidden |= ptx.forbidden(kernel, "".join(x.asm["ptx"] for x in codes[kernel.source]))
        float64 += elements * ptx.float64_per_element(kernel, newest.asm["ptx"])
        issued = elements * instructions.per_element(kernel, newest)
        us += max(issued / instructions.INSTRUCTIONS_PER_US - moved / instructions.BYTES_PER_US, 0)
    return len(codes), " ".join(sorted(forbidden)), float64, us


def estimate(suite, case, dtype, architectures=ptx.ARCHITECTURES):
    operands = case.operands(dtype, "meta")
    row = {"suite": suite, "operator": case.name}
    codes = {
        "fused": (case.safe, "on"),
        "plain": (case.safe, "off"),
        "unsafe": (case.unsafe, "off"),
    }
    with meta_gpu() as cost:
        for code, (function, fusion) in codes.items():
            step, grad = case.step(function, fusion, operands)
            ledger = cost(step, [*operands, grad])
            row |= {f"{code} {name}": getattr(ledger, name) for name in _COSTS}
            if code == "fused":
                count, forbidden, float64, us = build(ledger, architectures)
    float64 = round(float64 / operands[0].numel(), 2)
    row["time"] = round(us * instructions.BYTES_PER_US / row["unsafe bytes"], 2)
    versions = {"torch": torch.__version__, "triton": triton.__version__}
    return {**row, "float64": float64, "kernels": count, "forbidden": forbidden, **versions}


def variants():
    """The other records, whose kernels are built and checked but left out of the means."""

    def operands(spec, dtype, device):
        inputs, extras = spec.ordinary(dtype, device, (1024, 1024))
        return [*(x.requires_grad_() for x in inputs), *extras]

    return [
        Case(s.id, s.call, s.call, functools.partial(operands, s))
        for s in SPECS
        if s.variant and not s.batched
    ]


def all_cases():
    cases = [("variants", case, torch.float32) for case in variants()]
    for suite, (make, dtype) in SUITES.items():
        cases += [(suite, case, dtype) for case in make(Sizes())]
    return cases + [("unaligned", case, torch.bfloat16) for case in vocabulary(_UNALIGNED)]


def estimate_at(position):
    return estimate(*all_cases()[position])


def check_the_check():
    """With Inductor's default arithmetic, a division must be caught."""
    defaults = {"eager_numerics.disable_ftz": False, "eager_numerics.division_rounding": False}
    with mock.patch.dict(compiler.OPTIONS, defaults):
        found = estimate(*next(c for c in all_cases() if c[1].name == "safe_div"))["forbidden"]
    if not found:
        raise RuntimeError("the check missed an approximate division")
    print(f"Control, safe_div with Inductor's defaults: {found}")


def check_a_huge_call():
    """Past 2**31 elements, a 32-bit index would wrap around."""
    case = vocabulary(Sizes(logits=(2**15, 128256)))[0]
    operands = case.operands(torch.bfloat16, "meta")
    with meta_gpu() as cost:
        ledger = cost(case.step(case.safe, "on", operands)[0], operands)
    build(ledger, ptx.ARCHITECTURES)
    large = [kernel for kernel, elements in ledger.kernels if elements >= 2**31]
    if {kernel.triton_meta["signature"]["xnumel"] for kernel in large} != {"i64"}:
        raise RuntimeError("a huge call got a kernel with 32-bit indices")


def count_compiles(mode):
    """For 120 steps of a loss with four operators, in two dtypes, on 8 sequences of 20 to 400."""
    lengths = random.Random(0)
    with meta_gpu(), so.set_fusion(mode), torch.device("meta"):
        for dtype in [torch.float32] * 60 + [torch.bfloat16] * 60:
            mask = torch.empty(8, lengths.randint(20, 400), dtype=torch.bool)
            logits, hidden, scores = (
                torch.empty(*mask.shape, *last, dtype=dtype, requires_grad=True)
                for last in ([1000], [64], [])
            )
            loss = so.cross_entropy(logits.flatten(0, 1), mask.flatten().long())
            loss = loss + so.masked_mean(so.safe_norm(hidden, dim=-1), mask)
            (loss + so.masked_softmax(scores, mask).square().sum()).backward()
        return len(kernels._kernels)


def _suite_table(rows):
    def cell(row, name):
        unit = 1 if name == "launches" else 1e6
        found = (row[f"{code} {name}"] / unit for code in ("fused", "plain", "unsafe"))
        return " / ".join(f"{x:,.0f}" for x in found)

    def mean(name):
        shares = (
            statistics.geometric_mean(r[f"{code} {name}"] / r[f"unsafe {name}"] for r in rows)
            for code in ("fused", "plain")
        )
        return "**{:.2f} / {:.2f} / 1**".format(*shares)

    time = statistics.geometric_mean(row["time"] for row in rows)
    lines = [["**geometric mean, share of unsafe**", f"**{time:.2f}**", *map(mean, _COSTS), ""]]
    for row in sorted(rows, key=lambda row: row["operator"]):
        cells = (cell(row, name) for name in _COSTS)
        lines.append([f"`{row['operator']}`", f"{row['time']:.2f}", *cells, row["float64"] or 0])
    header = ["operator", "time", "launches", "MB moved", "peak MB", "float64"]
    return harness.markdown_table(header, lines)


def draw(rows, compiles):
    targets = " and ".join(f"sm_{architecture}" for architecture in ptx.ARCHITECTURES)
    flagged = [row for row in rows if row["forbidden"]]
    text = (
        f"{_METHOD}\n`scripts/check-ptx` writes this page, here with torch {rows[0]['torch']} and "
        f"Triton {rows[0]['triton']}. It built {sum(row['kernels'] for row in rows)} kernels, for "
        f"these calls and the operators' other options, for {targets}. Calls with an instruction "
        f"that flushes subnormals, or an approximate division or root: {len(flagged)}.\n"
    )
    text += "".join(f"\n- `{r['operator']}`, {r['suite']}: `{r['forbidden']}`\n" for r in flagged)
    text += (
        "\n## Compiles\n\nA loss of `cross_entropy`, `safe_norm`, `masked_mean` and "
        "`masked_softmax`, for 60 steps in float32 and 60 in bfloat16, on 8 sequences of 20 to 400 "
        f'tokens out of 1,000, compiles {compiles["auto"]} times under `"auto"` and '
        f'{compiles["on"]} times under `"on"`.\n'
    )
    for suite in ("vocabulary", "unaligned", "float32", "bfloat16"):
        own = [row for row in rows if row["suite"] == suite]
        heading = title("vocabulary", _UNALIGNED) if suite == "unaligned" else title(suite, Sizes())
        text += f"\n## {heading}\n\n{_suite_table(own)}"
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operators", nargs="*", metavar="NAME", help="by default all")
    names = parser.parse_args().operators
    if unknown := set(names) - set(BY_ID):
        parser.error(f"no such operator: {', '.join(sorted(unknown))}")
    check_the_check()
    check_a_huge_call()
    chosen = [i for i, (_, case, _) in enumerate(all_cases()) if not names or case.name in names]
    rows = []
    for row in harness.on_all_cores(estimate_at, chosen):
        print(*list(row.values())[:-2], flush=True)
        rows.append(row)
    if not names:
        harness.write_rows("cuda-cost", rows)
        compiles = {mode: count_compiles(mode) for mode in ("auto", "on")}
        harness.write_table("cuda-cost", draw(rows, compiles))
    return any(row["forbidden"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
