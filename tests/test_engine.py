"""The engine's own promises: its layers, definitions, backends, and several results."""

import ast
import dataclasses
import graphlib
import re
from pathlib import Path

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import safeops as so
from safeops._engine import Operator, function, private, run
from safeops._engine.backends import BACKENDS, formulas
from safeops._engine.passes import Saved
from safeops._ops.roots import SafeSqrt

PACKAGE = Path(so.__file__).parent
MAY_IMPORT = {
    "_engine": set(),
    "_numerics": {"_engine"},
    "_ops": {"_engine", "_numerics"},
    "_losses": {"_engine", "_numerics"},
    "_cpu": {"_engine", "_numerics", "_ops", "_losses"},
}


def _imports():
    """For each module of those parts, the package's modules that it imports, anywhere in it."""
    found = {}
    for path in (path for part in MAY_IMPORT for path in (PACKAGE / part).rglob("*.py")):
        found[path] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for alias in node.names:
                    places = (
                        base / alias.name,
                        base / alias.name / "__init__",
                        base,
                        base / "__init__",
                    )
                    files = (place.with_suffix(".py") for place in places)
                    found[path].add(next(file for file in files if file.exists()))
    return found


def test_imports_point_one_way():
    for path, targets in _imports().items():
        part = path.relative_to(PACKAGE).parts[0]
        others = {target.relative_to(PACKAGE).parts[0] for target in targets} - {part}
        assert others <= MAY_IMPORT[part], path


def test_no_import_goes_in_a_circle():
    imports = _imports()
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(imports)


def test_no_test_imports_a_benchmark():
    for path in Path(__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "benchmarks" not in ast.unparse(node), path


def test_options_are_frozen():
    for name in ("max_slope", "anything_else"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(SafeSqrt(max_slope=None), name, 1.0)


def test_options_are_passed_by_keyword():
    with pytest.raises(TypeError):
        SafeSqrt(1.0)


def test_no_formula_picks_an_operand_or_a_statistic_by_position():
    for path in (
        x for part in ("_ops", "_losses", "_numerics") for x in (PACKAGE / part).glob("*.py")
    ):
        picks = re.findall(r"\b(?:args|operands|statistics|stats|summary)\[.*", path.read_text())
        assert not picks or path.name == "gaussian.py", path  # It reads a caller's arguments.


class Spy:
    """A backend that notes what it is given. It may run forward, and always declines backward."""

    def __init__(self, runs_forward):
        self.runs_forward, self.given = runs_forward, []

    def forward(self, job):
        if not self.runs_forward:
            return None
        result, saved = formulas.forward(job)
        return result, Saved("own plan", statistics=saved.statistics)

    def backward(self, job, saved):
        self.given.append((saved and saved.plan, job.statistics is not None))


def test_a_backend_may_decline_either_pass_and_alone_gets_what_it_saved(monkeypatch):
    x = torch.randn(3, 4, requires_grad=True)
    expected = torch.autograd.grad(so.safe_var(x), x)
    first, second, third = Spy(False), Spy(True), Spy(True)
    monkeypatch.setattr(function, "BACKENDS", (first, second, third, *BACKENDS))
    torch.testing.assert_close(torch.autograd.grad(so.safe_var(x), x), expected)
    has_statistics = private.saved_tensor_hooks() == ()  # torch 2.7 can't tell, and keeps none
    assert first.given == third.given == [(None, has_statistics)]
    assert second.given == [("own plan", has_statistics)]


class SineAndSum(Operator):
    """Its results differ in shape."""

    results = 2
    broadcasts = False

    def value(self, call, x):
        return x.sin(), x.square().sum(-1, keepdim=True)

    def gradient(self, call, wrt, grad, x):
        return grad[0] * x.cos() + grad[1] * 2 * x

    def max_incoming(self, call, wrt, size, x):
        return size


def sine_and_sum(x):
    return run(SineAndSum(), x)


def in_torch(x):
    return x.sin(), x.square().sum(-1, keepdim=True)


def test_several_results_have_every_derivative():
    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(sine_and_sum(x), in_torch(x))
    assert gradcheck(sine_and_sum, x, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(sine_and_sum, x, check_fwd_over_rev=True)


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.vmap,
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda f: torch.func.grad(lambda x: f(x)[1].sum()),
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    ],
)
def test_several_results_under_transforms(transform):
    x = torch.randn(2, 3)
    torch.testing.assert_close(transform(sine_and_sum)(x), transform(in_torch)(x))


def test_each_of_several_results_saturates_and_is_counted():
    x = torch.tensor([[300.0, 0.0]], dtype=torch.float16)
    with so.watch() as log:
        sine, total = sine_and_sum(x)
    assert (sine.dtype, total.item()) == (torch.float16, 65504)
    assert "sine_and_sum" in str(log)
