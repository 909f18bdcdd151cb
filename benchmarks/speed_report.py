"""Draws the speed tables and plot from the raw rows: `python -m benchmarks.speed_report`."""

import statistics
import sys
from typing import NamedTuple

from matplotlib.figure import Figure

from . import harness

SMALL, MEDIUM, LARGE = 100, 2**16, 2**20
CORE = ("safe_sqrt", "safe_div", "safe_pow", "stable_sigmoid", "masked_mean", "sqrt_diff_loss")
SIZES = {SMALL: "100", MEDIUM: "2^16", LARGE: "2^20"}
CODES = ("idiom", "compiled idiom", "plain", "fused")


class Setting(NamedTuple):
    elements: int
    dtype: str = "float32"
    threads: str = "one"
    data: str = "ordinary"


class Timings:
    def __init__(self, rows):
        self.operators = sorted({row["operator"] for row in rows})
        self._us = {}
        for row in rows:
            setting = Setting(int(row["elements"]), row["dtype"], row["threads"], row["data"])
            self._us[row["operator"], setting, row["code"]] = float(row["us"])

    def us(self, operator, setting, code):
        return self._us.get((operator, setting, code))

    def ratio(self, operator, setting, code, peer="unsafe"):
        ours, theirs = (self.us(operator, setting, name) for name in (code, peer))
        return ours / theirs if ours and theirs else None

    def mean(self, *column):
        ratios = [r for operator in self.operators if (r := self.ratio(operator, *column))]
        # A mean of a few operators would pass for the catalogue's.
        return statistics.geometric_mean(ratios) if len(ratios) > len(self.operators) / 2 else None

    def table(self, columns, operators, with_mean):
        rows = [
            [f"`{op}`", *(_cell(self.ratio(op, *c)) for c in columns.values())] for op in operators
        ]
        mean = ["**geometric mean**", *(_cell(self.mean(*c)) for c in columns.values())]
        return harness.markdown_table(["operator", *columns], [mean] * with_mean + rows)


def _cell(ratio):
    return "–" if ratio is None else f"{ratio:.2f}"


def page(name, rows):
    timings = Timings(rows)
    large, edges = Setting(LARGE), Setting(LARGE, data="edges")
    summed_up = [*((code,) for code in CODES), ("plain", "idiom")]
    summary = [
        [label, *(_cell(timings.mean(Setting(size), *column)) for column in summed_up)]
        for size, label in SIZES.items()
    ]
    core = {code: (large, code) for code in CODES}
    core["plain ÷ idiom"] = large, "plain", "idiom"
    core["plain ÷ idiom, a tenth on edges"] = edges, "plain", "idiom"
    fused = {
        "bfloat16": (Setting(LARGE, dtype="bfloat16"), "fused"),
        "all threads": (Setting(LARGE, threads="all"), "fused"),
        "share of copy bandwidth": (large, "copy", "fused"),
    }
    sections = {
        "The whole catalogue": "Geometric means over the operators.\n\n"
        + harness.markdown_table(["elements", *CODES, "plain ÷ idiom"], summary)
        + f"\n![Time of each operator as a share of the unsafe line's]({name}.png)\n",
        "The core operators at 2^20 elements": timings.table(core, CORE, with_mean=False),
        "Every operator at 2^20 elements": timings.table(core, timings.operators, True),
        "Fused at 2^20 elements": timings.table(fused, timings.operators, True),
    }
    for size in (MEDIUM, SMALL):
        columns = {code: (Setting(size), code) for code in CODES}
        sections[f"Every operator at {SIZES[size]} elements"] = timings.table(
            columns, timings.operators, True
        )
    return (
        f"# Speed tables, {name.removeprefix('speed-').upper()}\n\n"
        "Time of forward plus backward as a share of the unsafe torch line's, in float32 on one "
        "thread, unless a column says otherwise. [Speed](../speed.md) gives the method.\n"
        f"{harness.LEGEND}\n"
        + harness.provenance(rows)
        + "".join(f"\n## {title}\n\n{text}" for title, text in sections.items())
    )


def plot(name, rows):
    timings, large = Timings(rows), Setting(LARGE)
    operators = sorted(timings.operators, key=lambda op: -timings.ratio(op, large, "fused"))
    figure = Figure(figsize=(8, 1.2 + 0.17 * len(operators)), layout="constrained")
    axes = figure.subplots()
    for code, style in zip(CODES, ("xC7", "+C1", "oC9", "oC0"), strict=True):
        ratios = [timings.ratio(op, large, code) for op in operators]
        label = f"safeops, {code}" if code in ("plain", "fused") else code
        axes.semilogx(ratios, operators, style, label=label, markersize=5)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="time as a share of the unsafe line's, 2^20 elements", ymargin=0.01)
    axes.tick_params(axis="y", labelsize=8)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(CODES))
    figure.savefig(harness.TABLES / f"{name}.png", dpi=90)


def draw(name):
    rows = harness.read_rows(name)
    harness.write_table(name, page(name, rows))
    plot(name, rows)


if __name__ == "__main__":
    draw(f"speed-{sys.argv[1] if len(sys.argv) > 1 else 'cpu'}")
