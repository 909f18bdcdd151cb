"""Lacking one of torch's private names, operators stay right and diagnosis says what it lacks."""

import ast
import functools
import importlib
import inspect
import math
import subprocess
import sys
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import safeops as so
from safeops import _diagnose
from safeops._diagnose import torch_internals
from safeops._engine import compat, private


def private_names(module):
    """Each longest chain of attributes that starts at `torch` and has a private part."""
    nodes = [n for n in ast.walk(ast.parse(inspect.getsource(module))) if type(n) is ast.Attribute]
    chains = {ast.unparse(node) for node in nodes if all(node is not n.value for n in nodes)}
    names = {chain.partition("(")[0].partition(".__")[0] for chain in chains}
    return sorted(name for name in names if name.startswith("torch.") and "._" in name)


class Without:
    """Stands in for torch in one module, since torch itself goes on using its names."""

    def __init__(self, owner, path):
        self.owner, self.path = owner, path

    def __getattr__(self, name):
        if name != self.path[0]:
            return getattr(self.owner, name)
        if len(self.path) == 1:
            raise AttributeError(name)
        return Without(getattr(self.owner, name), self.path[1:])


class Tagged(torch.Tensor):
    pass


def use_operators():
    x = torch.tensor([4.0, 0.0], requires_grad=True)
    for root in so.safe_sqrt(x), checkpoint(so.safe_sqrt, x, use_reentrant=False):
        assert torch.autograd.grad(root.sum(), x)[0].tolist() == [0.25, 0]
    assert torch.func.vmap(torch.func.grad(so.safe_sqrt))(x).tolist() == [0.25, 0]
    assert torch.func.jacfwd(torch.func.jacfwd(so.safe_sqrt))(x[0]).item() == -1 / 32
    with torch.autograd.forward_ad.dual_level():
        root = so.safe_sqrt(torch.autograd.forward_ad.make_dual(x, torch.ones(2)))
        assert torch.autograd.forward_ad.unpack_dual(root).tangent.tolist() == [0.25, 0]
    (rows,) = torch.autograd.grad(so.safe_norm(x), x, torch.ones(2), is_grads_batched=True)
    assert rows.tolist() == [[1, 0], [1, 0]]
    for like in x, x.as_subclass(Tagged):
        shares = so.safe_softmax(like - like.detach(), 0).mul_(2)
        assert type(shares) is type(like)
        assert torch.autograd.grad(shares[0], x)[0].tolist() == [0.5, -0.5]
    assert so.masked_mean(x[None], x[None] > 1, dim=1).add_(1).tolist() == [5]
    with pytest.raises((ValueError, IndexError, RuntimeError), match="target"):
        torch.func.vmap(so.cross_entropy)(x[None], torch.tensor([2]))
    x.grad = torch.tensor([3.0, 4.0])
    assert so.clip_grad_norm_(x, 2.5) == 5 and x.grad.tolist() == [1.5, 2]
    assert so.safe_logsumexp(x, 0).item() == pytest.approx(math.log(math.e**4 + 1))


@pytest.mark.parametrize("name", private_names(private))
def test_operators_without(name, monkeypatch):
    monkeypatch.setattr(private, "torch", Without(torch, name.split(".")[1:]))
    use_operators()


@pytest.mark.skipif(not compat.CAN_FUSE, reason="this torch is too old to fuse")
def test_a_kernel_without_its_fast_views(monkeypatch):
    monkeypatch.setattr(private, "torch", Without(torch, ["_C", "_dynamo"]))
    x = torch.tensor([[4.0, 0.0], [1.0, -1.0]], requires_grad=True)
    with so.set_fusion("on"):
        roots = so.safe_sqrt(x.T).add_(1)
    assert roots.tolist() == [[3, 2], [1, 1]]
    assert torch.autograd.grad(roots.sum(), x)[0].tolist() == [[0.25, 0], [0.5, 0]]


def test_a_mean_across_processes_without_functional_collectives(monkeypatch):
    monkeypatch.setattr(private, "torch", Without(torch, ["ops", "_c10d_functional"]))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which the next line replaces
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        world = torch.distributed.group.WORLD
        assert so.masked_mean(torch.tensor([1.0, 3.0]), None, group=world) == 2
    finally:
        torch.distributed.destroy_process_group()


def test_the_import_needs_none_of_them():
    names = {*private_names(private), *private_names(torch_internals)}
    names.remove("torch._ops.OpOverload")  # without which torch can't define an operator
    script = f"""
import contextlib, functools, sys, torch
for name in sorted({names}, reverse=True):
    *path, last = name.split(".")[1:]
    with contextlib.suppress(AttributeError, TypeError):
        delattr(functools.reduce(getattr, path, torch), last)
from safeops import *
assert not hasattr(torch, "_assert_async")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["torch._C._current_graph_task_id", "torch._foreach_norm"])
def test_diagnosis_says_what_it_lacks(name, monkeypatch):
    *path, last = name.split(".")
    owner = functools.reduce(getattr, path[1:], torch)
    with monkeypatch.context() as patch:
        patch.delattr(owner, last)
        patch.delitem(sys.modules, torch_internals.__name__)
        reason = _diagnose.what_torch_lacks.__wrapped__()
    assert last in reason
    said = []
    for module in _diagnose, importlib.import_module("safeops._diagnose.detect"):
        monkeypatch.setattr(module, "what_torch_lacks", lambda: reason)
    monkeypatch.setattr("logging.getLogger", lambda _: types.SimpleNamespace(warning=said.append))
    with pytest.raises(RuntimeError, match=f"explain: .*{last}"):
        _diagnose.load("explain", "explain")(lambda: None)
    with so.detect() as run:
        torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    assert run.updates == 0 and said == [f"safeops: this run is not checked: {reason}."]


def test_diagnosis_looks_up_its_names_on_import():
    source = ast.parse(inspect.getsource(torch_internals))
    late = [node for node in source.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    assert "torch._" not in "".join(map(ast.unparse, late)).replace("torch.__", "")
