"""Names, and what importing the package costs."""

import os
import subprocess
import sys

import pytest

import safeops as so


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("sqrt", "safe_sqrt"),
        ("stable_sqrt", "safe_sqrt"),
        ("safe_sigmoid", "stable_sigmoid"),
        ("sigmoid", "stable_sigmoid"),
        ("safe_masked_mean", "masked_mean"),
    ],
)
def test_a_wrong_prefix_names_the_right_function(wrong, right):
    with pytest.raises(AttributeError, match=rf"'{wrong}'\. Use safeops\.{right}\.$"):
        getattr(so, wrong)


def test_any_other_name_is_simply_missing():
    with pytest.raises(AttributeError, match=r"has no attribute 'conv2d'$"):
        so.conv2d  # noqa: B018


def test_the_default_mode_loads_nothing_heavy_on_the_cpu():
    script = """
import sys, torch
torch.ones(1, requires_grad=True).backward()  # which imports parts of torch by itself
before = set(sys.modules)
import safeops as so
x = torch.ones(3, 2, requires_grad=True)
so.masked_mean(so.safe_div(x, x[0]), x > 0).backward()
so.safe_pow(x - 1, x[0] - 2).sum().backward()
new = {name for name in set(sys.modules) - before if not name.startswith("safeops")}
assert "safeops._diagnose" not in sys.modules and "explain" in dir(so)
assert so._engine.fusion.setting == "auto"
print(sorted(name for name in new if name.partition(".")[0] not in sys.stdlib_module_names)[:5])
"""
    unset = {**os.environ, "SAFEOPS_FUSION": ""}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=unset)
    assert done.stdout.strip() == "[]", done.stderr
