"""Measures the matrix and rotation operators beside their peers, and rewrites their table.

pip install roma geoopt kornia linear_operator
python -m benchmarks.matrices [accuracy] [singular] [speed] [memory]
"""

import sys
import warnings

import torch

from .. import harness
from . import accuracy, costs
from .peers import VERSIONS


def _as_it_is(rows):
    columns = [name for name in rows[0] if name not in harness.environment()]
    lines = [[row[name] for name in columns] for row in rows]
    return harness.markdown_table([name[0].upper() + name[1:] for name in columns], lines)


# name: (its rows, their table, the text above it)
PARTS = {
    "accuracy": (
        accuracy.rows,
        accuracy.table,
        "## Accuracy\n\nThe worst float32 error against mpmath on the tests' hard inputs, in ULP "
        "of the largest element times the input's condition. An input fails with an exception, a "
        f"result that is not finite or an error above {accuracy.FAILS_ABOVE}, and then stays out "
        "of the figure. The inputs are chosen edges, so the counts are no failure rates. `torch` "
        "is the textbook formula. `safe_eigh` and `safe_svd` show their values. A peer's "
        "derivatives by a rotation are compared only along rotations. `matrix_function` takes the "
        "root. The graded matrix is a covariance in units from 1e4 to 1e-2, and the ridged one has "
        "rank 1 plus 16 eps on its diagonal; their errors are not divided by their conditions, "
        "1e12 and 1e6.",
    ),
    "singular": (
        accuracy.singular_rows,
        _as_it_is,
        "## Cholesky factors of singular matrices\n\nThe largest error of `L @ L.mT`, as a share "
        "of the largest element, in float32. `nan` stands for an exception.",
    ),
    "speed": (
        costs.speed_rows,
        _as_it_is,
        "## Speed\n\nForward plus backward in float32 on one thread, as a multiple of the peer's "
        "time. `torch` is the same function written on torch's factorisation. " + harness.LEGEND,
    ),
    "memory": (
        costs.memory_rows,
        _as_it_is,
        "## Memory\n\nThe peak of forward plus backward in float32, as a multiple of the input.",
    ),
}


def page():
    text = "# Matrices and rotations beside their peers\n\n"
    text += f"Made by `python -m benchmarks.matrices`, with {VERSIONS}.\n"
    for name, (_, table, introduction) in PARTS.items():
        if rows := harness.read_rows(f"matrices-{name}"):
            text += f"\n{introduction}\n\n{table(rows)}\n{harness.provenance(rows)}"
    return text


def main():
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"no such part: {', '.join(sorted(unknown))}\n\n{__doc__}")
    harness.restart_without_page_faults()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "A not p.d.")
    for name in sys.argv[1:] or PARTS:
        torch.manual_seed(0)
        rows = [{**row, **harness.environment()} for row in PARTS[name][0]()]
        harness.write_rows(f"matrices-{name}", rows)
        print(PARTS[name][1](rows), flush=True)
    harness.write_table("matrices", page())


if __name__ == "__main__":
    main()
