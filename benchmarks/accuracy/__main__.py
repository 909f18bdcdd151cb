"""Measures the error of every operator's value and gradients, beside its peers.

python -m benchmarks.accuracy                  # everything; rewrites the raw rows and the tables
python -m benchmarks.accuracy safe_log ...     # a quick look, which stores nothing
python -m benchmarks.accuracy --save NAME ...  # replaces those operators' rows
python -m benchmarks.accuracy --full [NAME...] # all 2^32 float32 inputs of one-argument operators

The exit status is 1 if safeops misses one of its bounds.
"""

import argparse
import sys

import numpy as np
import torch

from tests.accuracy import elementwise, points
from tests.floats import DTYPES
from tests.specs import BY_ID, SPECS

from .. import harness
from . import reductions, tables

FULL_BY_DEFAULT = ("safe_sqrt", "safe_log", "stable_sigmoid", "log1mexp")
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}


def measure(spec, dtype, full):
    if not spec.elementwise:
        return reductions.measure(spec, dtype)
    runs = elementwise.implementations(spec, dtype)
    if full:
        runs = {name: runs[name] for name in ("plain", "fused")}
    batches = points.sweep() if full else points.batches(spec, dtype)
    tallies = elementwise.measure(spec, dtype, runs, batches)
    if dtype == torch.float32 and spec.reference:
        tallies |= elementwise.measure_reference(spec)
    return tallies


def _result_name(k):
    return f"gradient {k - 1}" if k else "value"


def rows_of(spec, dtype, tallies):
    for (implementation, k), tally in tallies.items():
        yield {
            "operator": spec.id,
            "dtype": dtype,
            "implementation": implementation,
            "result": _result_name(k),
            "ulp": f"{tally.ulp:.3g}",
            "bound": tally.bound,
            "at": " ".join(map(repr, tally.at)),
            "raw_ulp": f"{tally.raw_ulp:.3g}",
            "not_finite": tally.not_finite,
            "broken_rules": tally.broken_rules,
            "samples": tally.finite_inputs,
            **harness.environment(),
        }


def store(name, rows):
    """Replaces the rows of these operators and dtypes, and drops those of operators that went."""
    new = {(row["operator"], row["dtype"]) for row in rows}
    kept = [row for row in harness.read_rows(name) if (row["operator"], row["dtype"]) not in new]
    kept = [row for row in kept if row["operator"] in BY_ID]
    harness.write_rows(name, sorted(kept + rows, key=lambda row: (row["operator"], row["dtype"])))
    harness.write_table(name, tables.page(name))


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.accuracy",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="operators; by default all")
    parser.add_argument("--save", action="store_true", help="store the named operators' rows")
    parser.add_argument("--full", action="store_true", help="sweep all of float32")
    parser.add_argument("--dtype", action="append", choices=_DTYPES, help="only this dtype")
    arguments = parser.parse_args()
    names = arguments.names or (FULL_BY_DEFAULT if arguments.full else ())
    if unknown := set(names) - {spec.name for spec in SPECS}:
        parser.error(f"no such operator: {', '.join(sorted(unknown))}")
    arguments.specs = [s for s in SPECS if not s.batched and (not names or s.name in names)]
    if arguments.full:
        arguments.specs, arguments.dtype = [BY_ID[name] for name in names], ["float32"]
        if not all(spec.elementwise and len(spec.ranges) == 1 for spec in arguments.specs):
            parser.error("--full takes elementwise operators of one argument")
    return arguments


def main():
    arguments = parse_arguments()
    harness.restart_without_page_faults()
    torch.set_num_threads(1)
    np.seterr(all="ignore")
    missed = False
    for spec in arguments.specs:
        rows = []
        for dtype in arguments.dtype or _DTYPES:
            tallies = measure(spec, _DTYPES[dtype], arguments.full)
            found = list(rows_of(spec, dtype, tallies))
            print(dtype.ljust(8), tables.table(found).splitlines()[-1], flush=True)
            rows += found
            for (implementation, k), tally in tallies.items():
                if implementation in elementwise.OURS and not tally.is_met():
                    missed = True
                    print("MISSED:", implementation, _result_name(k), tally, flush=True)
        if arguments.save or not arguments.names:
            name = tables.ELEMENTWISE if spec.elementwise else tables.REDUCTIONS
            store(tables.ALL_FLOAT32 if arguments.full else name, rows)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
