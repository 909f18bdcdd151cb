"""Runs every record's CUDA kernels in Triton's interpreter, against its edges and its oracle.

It needs a CUDA build of torch: see `scripts/check-triton`. With names, it stores their rows only
if given `--save`.
"""

import argparse
import sys
import traceback
from unittest import mock

import torch
import triton

import safeops as so
from safeops._engine.fusion import tiling
from tests.gpu import long_axes
from tests.rules import test_1_exact, test_2_finite, test_3_edges, test_4_unused, test_5_nan
from tests.specs import BY_ID

from .. import harness
from . import interpreter

_DTYPES = ("float32", "bfloat16", "float16", "float64")
# One for each tile of a large call. The last is cut into chunks, and is not aligned.
_ROW_LENGTHS = (272, 2064, tiling.LONGEST_ROW + 77)
_CHECKS = (
    test_1_exact.test_within_the_bounds_of_mpmath,
    test_2_finite.test_finite_in_finite_out,
    test_3_edges.test_value_and_gradient,
    test_5_nan.test_a_used_nan_gives_nan,
    test_5_nan.test_an_infinite_input_has_a_finite_gradient,
)
_PAGE = """\
# CUDA kernels in Triton's interpreter

`scripts/check-triton` has Inductor generate a record's CUDA kernels, forward and backward, and
runs them on CPU tensors. It holds them to mpmath within the accuracy bounds, to the record's edges,
and to the rules on extreme, infinite and NaN inputs. In float32 and bfloat16, an operator with
rows also gets a large call's kernels, on three lengths, against its own float64 result. Each kernel
passes the probe that it would meet on a GPU, and runs with the tiling that is worst for its sums.

**This can't see** the GPU's own arithmetic, since NumPy does the sums and stands in, correctly
rounded, for libdevice. Nor can it see races, since blocks run one after the other, or speed.
"""


def interpret(job):
    spec, dtype = BY_ID[job[0]], getattr(torch, job[1])
    torch.set_num_threads(1)
    failure = ""
    with interpreter.gpu() as launches, so.set_fusion("on"):
        try:
            for check in _CHECKS:
                check(spec, dtype, "fused", "cpu")
            test_4_unused.test_no_gradient_in_gives_none_out(spec, torch.nan, dtype, "fused", "cpu")
            if dtype in (torch.float32, torch.bfloat16) and not spec.elementwise:
                with mock.patch.object(tiling, "LARGE", 0):
                    for length in _ROW_LENGTHS:
                        long_axes.check_record(spec, "cpu", dtype, length)
        except Exception as error:
            traceback.print_exc()
            failure = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    counts = {"kernels": len(set(launches)), "launches": len(launches)}
    versions = {"torch": torch.__version__, "triton": triton.__version__}
    return {"operator": spec.id, "dtype": job[1], **counts, "failure": failure, **versions}


def draw(rows):
    lines = []
    for dtype in dict.fromkeys(row["dtype"] for row in rows):
        ran = [row for row in rows if row["dtype"] == dtype and int(row["kernels"])]
        totals = (sum(int(row[name]) for row in ran) for name in ("kernels", "launches"))
        lines.append([dtype, len(ran), *totals, sum(bool(row["failure"]) for row in ran)])
    names = [row["operator"] for row in rows]
    notes = {
        f"- `{row['operator']}`, {row['dtype']}: {row['failure']}\n"
        if row["failure"]
        else f"- `{row['operator']}` is not run: it has no kernel.\n": None
        for row in rows
        if row["failure"] or not int(row["kernels"])
    }
    return (
        f"{_PAGE}\nRun with torch {rows[0]['torch']} and Triton {rows[0]['triton']}.\n\n"
        + harness.markdown_table(["dtype", "records", "kernels", "launches", "failures"], lines)
        + f"\nThe records: {', '.join(dict.fromkeys(f'`{x}`' for x in names))}.\n\n{''.join(notes)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operators", nargs="*", metavar="NAME", help="by default all")
    parser.add_argument("--dtypes", nargs="+", choices=_DTYPES, default=_DTYPES[:1])
    parser.add_argument("--save", action="store_true", help="replace these operators' rows")
    arguments = parser.parse_args()
    if unknown := set(arguments.operators) - set(BY_ID):
        parser.error(f"no such operator: {', '.join(sorted(unknown))}")
    jobs = [(name, dtype) for dtype in arguments.dtypes for name in arguments.operators or BY_ID]
    rows = []
    for row in harness.on_all_cores(interpret, jobs):
        print(*list(row.values())[:-2], flush=True)
        rows.append(row)
    if arguments.save or not arguments.operators:
        kept = harness.read_rows("cuda-interpreter") if arguments.operators else []
        kept = [row for row in kept if (row["operator"], row["dtype"]) not in jobs]
        harness.write_rows("cuda-interpreter", kept + rows)
        harness.write_table("cuda-interpreter", draw(harness.read_rows("cuda-interpreter")))
    return any(row["failure"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
