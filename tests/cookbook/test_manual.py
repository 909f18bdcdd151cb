"""The parts of the manual that are no doctests: the table of replacements and the plots."""

import inspect
import re
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import safeops as so
from docs import plots

DOCS = Path(plots.__file__).parent
TABLES = (DOCS / "from-torch.md").read_text("utf-8").partition("## Losses that take a line")[0]
REPLACEMENTS = re.findall(r"`(so\.(\w+)\(.*?\))`", TABLES)


def test_every_operator_is_in_the_table_of_replacements():
    functions = inspect.getmembers(so, inspect.isfunction)
    operators = {name for name, f in functions if re.search(r"\._(ops|losses)\.", f.__module__)}
    assert {name for _, name in REPLACEMENTS} == operators


def test_every_replacement_runs_and_is_finite_at_zero():
    x = torch.zeros(3, 3)
    names = {"so": so, "x": x, "y": x, "z": x.cfloat(), "mask": x > 0, "n": 2}
    names |= {"f": torch.log, "g": torch.neg, "index": x[0].long(), "labels": x[0].long()}
    names |= {"log_var": x, "log_shape": x, "parameters": [x]}
    names |= dict.fromkeys(("boxes", "targets"), torch.zeros(3, 4))
    for call, _ in REPLACEMENTS:
        assert all(y.isfinite().all() for y in tree_leaves(eval(call, names))), call


def test_the_plots_show_a_fault_that_safeops_lacks():
    for plot in plots.PLOTS.values():
        assert not plots.evaluate(plot.naive, plot.x)["gradient"].isfinite().all()
        assert all(y.isfinite().all() for y in plots.evaluate(plot.safeops, plot.x).values())


def test_the_code_draws_every_plot_on_the_page(tmp_path):
    plots.draw_all(tmp_path)
    shown = re.findall(r"\(images/(.*?)\)", (DOCS / "epsilon.md").read_text("utf-8"))
    assert sorted(shown) == sorted(file.name for file in tmp_path.iterdir())
