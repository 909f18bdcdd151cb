"""Draws the plots of docs/epsilon.md: `python -m docs.plots`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import matplotlib
import torch
from matplotlib.figure import Figure

import safeops as so

STYLES = {
    "safeops": {"color": "#56b4e9", "linewidth": 5},
    "naive": {"color": "black", "linewidth": 1.2},
    "epsilon": {"color": "#d55e00", "linewidth": 2, "linestyle": "--"},
}


class Plot(NamedTuple):
    title: str
    x: torch.Tensor
    scales: tuple[str, str]
    naive: Callable
    epsilon: Callable
    safeops: Callable


def sigmoid(x):
    return 1 / (1 + torch.exp(-x))


PLOTS = {
    "sqrt": Plot(
        "sqrt(x)",
        torch.arange(-200, 601) * 5e-9,
        ("linear", "linear"),
        torch.sqrt,
        lambda x: torch.sqrt(x.clamp(min=0) + 1e-7),
        so.safe_sqrt,
    ),
    "log": Plot(
        "log(1 - exp(-x))",
        torch.logspace(-12, 0, 400),
        ("log", "linear"),
        lambda x: torch.log(1 - torch.exp(-x)),
        lambda x: torch.log(1 - torch.exp(-x) + 1e-6),
        lambda x: so.log1mexp(-x),
    ),
    "sigmoid": Plot(
        "1 / (1 + exp(-x))",
        torch.linspace(-100, 40, 400),
        ("linear", "log"),
        sigmoid,
        lambda x: sigmoid(x).clamp(1e-7, 1 - 1e-7),
        so.stable_sigmoid,
    ),
}


def evaluate(function, x):
    x = x.clone().requires_grad_()
    value = function(x)
    return {"value": value.detach(), "gradient": torch.autograd.grad(value.sum(), x)[0]}


def draw(plot, what):
    """One panel. Strips above the curves mark the results that its axis can't show."""
    figure = Figure(figsize=(4.2, 3.3), layout="constrained")
    strips, axes = figure.subplots(2, sharex=True, height_ratios=[1, 6])
    xscale, yscale = plot.scales
    if what == "gradient" and xscale == "log":
        yscale = "log"
    for name, style in STYLES.items():
        y = evaluate(getattr(plot, name), plot.x)[what]
        lost = ~y.isfinite(), (y == 0) & (yscale == "log")
        axes.plot(plot.x, y.masked_fill(lost[0] | lost[1], torch.nan), label=name, **style)
        for row, where in enumerate(lost):
            height = torch.where(where, -row + (0.2 if name == "naive" else -0.2), torch.nan)
            strips.plot(plot.x, height, color=style["color"], linewidth=2.5)
    rows = ["NaN or inf", "0"][: 1 + (yscale == "log")]
    strips.set(title=f"{what.capitalize()} of {plot.title}", ylim=(0.4 - len(rows), 0.6))
    strips.set_yticks([0, -1][: len(rows)], rows)
    strips.tick_params(length=0, which="both")
    axes.set(xlabel="x", xscale=xscale, yscale=yscale)
    axes.legend(frameon=False)
    return figure


def draw_all(folder):
    # A fixed salt and no date, so that the same plot is the same file.
    with matplotlib.rc_context({"svg.hashsalt": "safeops", "svg.fonttype": "none"}):
        for name, plot in PLOTS.items():
            for what in "value", "gradient":
                draw(plot, what).savefig(folder / f"{name}-{what}.svg", metadata={"Date": None})


if __name__ == "__main__":
    draw_all(Path(__file__).parent / "images")
