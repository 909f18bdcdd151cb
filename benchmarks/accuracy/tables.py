"""Draws the docs' tables from the raw rows."""

from collections import defaultdict

from .. import harness

ELEMENTWISE, ALL_FLOAT32, REDUCTIONS = "accuracy", "accuracy_all_float32", "accuracy_reductions"
_HEADINGS = {
    "plain": "safeops",
    "fused": "safeops, fused",
    "torch": "torch",
    "epsilon": "torch with an epsilon",
    "scipy": "SciPy",
}
_DTYPES = ("float32", "float64", "bfloat16", "float16")
_HOW_TO_READ = (
    "A cell gives the worst error in ULP, as value / gradient, and then in brackets how many of "
    "the results were not finite, if any. With several inputs, the gradient is the worst of "
    "theirs. [Accuracy](../accuracy.md) says how they are measured.\n"
)
_INTRODUCTIONS = {
    ELEMENTWISE: ("Accuracy of the elementwise operators", "python -m benchmarks.accuracy"),
    ALL_FLOAT32: ("Accuracy on every float32 number", "python -m benchmarks.accuracy --full"),
    REDUCTIONS: (
        "Accuracy of the reductions, vector operators and losses",
        "python -m benchmarks.accuracy",
    ),
}


def page(name):
    rows = harness.read_rows(name)
    title, command = _INTRODUCTIONS[name]
    parts = [f"# {title}\n", _HOW_TO_READ, f"Made by `{command}`. {harness.provenance(rows)}"]
    if checks := [float(row["ulp"]) for row in rows if row["implementation"] == "reference"]:
        parts.append(
            f"The float64 reference for the narrower types is within {max(checks):.1g} float32 ULP "
            "of mpmath.\n"
        )
    for dtype in _DTYPES:
        if chosen := [row for row in rows if row["dtype"] == dtype]:
            parts += [f"## {dtype}\n", table(chosen)]
    return "\n".join(parts)


def table(rows):
    cells = defaultdict(lambda: defaultdict(list))
    for row in rows:
        cells[row["operator"]][row["implementation"]].append(row)
    shown = [name for name in _HEADINGS if any(name in line for line in cells.values())]
    lines = [
        [_label(operator), *(_cell(cells[operator][name]) for name in shown)]
        for operator in sorted(cells)
    ]
    return harness.markdown_table(["Operator", *map(_HEADINGS.get, shown)], lines)


def _label(operator):
    name, _, variant = operator.partition("-")
    return f"`{name}`, {variant}" if variant else f"`{name}`"


def _cell(rows):
    value = [row for row in rows if row["result"] == "value"]
    groups = [group for group in (value, [row for row in rows if row not in value]) if group]
    text = " / ".join(_ulp(max(float(row["ulp"]) for row in group)) for group in groups)
    counts = [max(int(row["not_finite"]) for row in group) for group in groups]
    return f"{text} ({' / '.join(f'{n:,}' for n in counts)})" if any(counts) else text


def _ulp(error):
    if error < 1000:
        return f"{error:.1f}" if error < 10 else f"{error:.0f}"
    digit, exponent = f"{min(error, 1e300):.0e}".split("e")
    return f"{digit}e{int(exponent)}"
