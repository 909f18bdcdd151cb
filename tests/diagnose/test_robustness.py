"""No crash and no false all-clear, on unusual steps and tensors."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn, tensor

import safeops as so

from .support import assert_blames, leaf, nan

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* is in beta")

DEEP = """
import threading, torch, safeops as so
x = torch.ones(2, requires_grad=True)
kept = []
def step():
    y = x
    for i in range(4000):
        y = y * 1.0
        if i == 3000:
            kept.append(y)  # outlives the loss, as a hidden state does
    return y.sum()
class Cell(torch.nn.Module):
    def forward(self, state):
        self.state = state * 1.0
def tools():
    so.guard(step)
    assert so.explain(step).ok
    with so.detect(0):
        torch.autograd.grad(step(), x)
    with so.detect(None):
        step().backward()
    with so.detect():
        torch.optim.SGD([x]).step()
        cell = Cell()
        for _ in range(4000):
            cell(getattr(cell, "state", x))
        cell.state.sum().backward()
        del cell
    kept.clear()
    print("done")
import torch._dynamo
threading.stack_size(2**19)  # so that this depth is enough to overflow it
thread = threading.Thread(target=tools)
thread.start()
thread.join()
"""


def test_a_deep_graph_is_freed_without_a_crash():
    done = subprocess.run([sys.executable, "-c", DEEP], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr


@pytest.mark.parametrize("clears", [False, True])
def test_a_backward_pass_inside_the_step(clears):
    critic, maker = leaf(0.0), leaf(1.0)

    def step():
        critic.sqrt().backward()  # cause
        if clears:
            critic.grad = None
        return maker.square()

    assert_blames(so.explain(step), "sqrt", "backward")
    assert critic.grad is None


def test_guard_sees_a_backward_pass_inside_the_step():
    critic, maker = leaf(0.0), leaf(1.0)

    def step():
        critic.sqrt().backward()  # cause
        return maker.square()

    with pytest.raises(so.NonFiniteError) as caught:
        so.guard(step)
    assert_blames(caught.value.report, "sqrt", "backward")


def test_a_gradient_from_autograd_grad_that_spoils_a_parameter():
    x = leaf(0.0)

    def step():
        loss = x.sqrt()  # cause
        x.data -= torch.autograd.grad(loss, x)[0]
        return loss.detach()

    assert_blames(so.explain(step), "sqrt", "backward")
    assert x.item() == 0


def test_a_loss_inside_the_step_that_is_not_returned():
    def step():
        (leaf(1.0) + tensor(0.0).log()).backward()  # cause
        return leaf(1.0)

    assert_blames(so.explain(step), "log", "forward")


def test_an_update_by_hand_that_spoils_a_parameter():
    x = leaf(1.0, 1.0)

    def step():
        x[0].backward()
        with torch.no_grad():
            x.sub_(x.grad / x.grad.abs())  # cause
        return x[0].detach()

    assert_blames(so.explain(step), "div", "forward")
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("value", [1.0, 0.0])
@pytest.mark.parametrize("is_fresh", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        torch.optim.Adam,
        lambda x: torch.optim.AdamW(x, fused=True),
        lambda x: torch.optim.RMSprop(x, foreach=True),
        lambda x: torch.optim.LBFGS(x, lr=0.01, max_iter=2),
    ],
)
def test_an_optimizer_and_its_scheduler_are_left_as_they_were(make, is_fresh, value):
    x = leaf(4.0, 9.0)
    optimizer = make([x])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step(factor):
        def closure():
            optimizer.zero_grad()
            loss = (x * factor).sqrt().sum()
            loss.backward()
            return loss

        loss = optimizer.step(closure)
        scheduler.step()
        return loss

    def state():
        return x, x.grad, optimizer.state_dict(), scheduler.state_dict()

    if not is_fresh:
        step(1.0)
    before = repr(copy.deepcopy(state()))
    assert so.explain(lambda: step(value)).ok == (value == 1)
    assert repr(state()) == before


def test_an_overflow_that_a_scaler_skips_inside_the_step_is_no_fault():
    x, scaler = leaf(3.0), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([x])

    def step():
        loss = x.half().square().float()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    assert so.explain(step).ok
    assert scaler.get_scale() == 2**16


def test_the_all_clear_says_what_was_not_checked():
    assert "no gradient was checked" in str(so.explain(lambda: leaf(0.0).sqrt().detach()))
    assert "Nothing was checked" in str(so.explain(lambda: torch.ones((), device="meta")))


LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fault_is_followed_through_a_sparse_matrix(layout):
    def step():
        scale = tensor([1.0, 0.0]).rsqrt()  # cause
        return (scale.diag().to_sparse(layout=layout) @ leaf([1.0], [1.0])).sum()

    assert_blames(so.explain(step), "rsqrt", "forward")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bad_data_in_a_sparse_matrix(layout):
    matrix = tensor([[nan, 0.0], [0.0, 1.0]]).to_sparse(layout=layout)
    report = so.explain(lambda: (matrix @ leaf([1.0], [1.0])).sum())
    assert report.cause == "data"
    assert "tensor 'matrix'" in str(report)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_sparse_parameter(layout):
    matrix = torch.eye(2).to_sparse(layout=layout).requires_grad_()
    with pytest.raises(so.NonFiniteError) as caught:
        so.guard(lambda: (matrix @ tensor([[0.0], [2.0]])).sqrt().sum())  # cause
    assert_blames(caught.value.report, "sqrt", "backward")


def test_the_entries_of_a_sparse_gradient_are_checked_as_their_sum():
    table, rows = nn.Embedding(2, 1, sparse=True), torch.zeros(100, dtype=torch.long)
    table.weight.data.zero_()
    with pytest.raises(so.NonFiniteError, match="too large to square"):
        so.guard(lambda: table(rows).sum() * 1e18)
    assert not so.explain(lambda: table(rows).sum() * 1e37).ok
    with pytest.raises(so.NonFiniteError), so.detect(None):
        (table(rows).sum() * 1e37).backward()
        torch.optim.SGD(table.parameters()).step()


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_float8(dtype):
    def step(value):
        narrow = leaf(1.0, value).to(dtype)  # cause
        return narrow.clone().float().sum()

    assert so.explain(lambda: step(2.0)).ok
    report = so.explain(lambda: step(1e6))
    assert_blames(report, "to", "forward")
    assert report.cause == "precision"
    data = tensor([1.0, nan]).to(dtype)
    assert so.explain(lambda: (data.float() * leaf(1.0)).sum()).cause == "data"


def test_a_nested_tensor():
    def step():
        rows = torch.nested.as_nested_tensor([leaf(1.0), leaf(-1.0, 1.0)], layout=torch.jagged)
        return rows.log().values().sum()  # cause

    assert_blames(so.explain(step), "log", "forward")


def test_pickles_of_the_first_release_load_and_print():
    saved = pickle.loads((Path(__file__).parent / "pickles" / "0.1.0.pickle").read_bytes())
    things = saved["things"]
    assert {name: str(thing) for name, thing in things.items()} == saved["printed"]
    assert saved["functions"] == [so.explain, so.guard, so.audit, so.watch]
    for report in things["report"], things["error"].report, things["audit"].findings[0]:
        assert not report.ok
        assert (report.cause, report.step, report.verified) == (None, None, None)
    assert things["audit"].refused == []


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_pickles_of_later_releases_load_and_print(release):
    saved = pickle.loads((Path(__file__).parent / "pickles" / f"{release}.pickle").read_bytes())
    things = saved["things"]
    assert {name: str(thing) for name, thing in things.items()} == saved["printed"]
    assert saved["functions"] == [so.explain, so.guard, so.audit, so.watch, so.detect]
    assert (things["report"].verified, things["error"].report.step) == (True, 0)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.skipif(torch.__version__ < "2.11", reason="no dispatch mode can run it")
def test_flex_attention(monkeypatch):
    from torch.nn.attention import flex_attention as flex

    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # CUDA passes this check
    q = torch.randn(1, 1, 16, 16, requires_grad=True)

    def step(change_score):
        return flex.flex_attention(q, q, q, lambda score, *_: change_score(score)).sum()  # cause

    assert so.explain(lambda: step(torch.tanh)).ok
    assert_blames(so.explain(lambda: step(torch.log)), "flex_attention", "forward")


@pytest.mark.exhaustive
def test_a_branch_of_cond_that_closes_over_a_tensor():
    x, weight = leaf(1.0), leaf(0.0)

    def step(sign):
        return torch.cond(sign * x > 0, lambda x: x * weight.sqrt(), lambda x: x * 2, (x,))  # cause

    assert so.explain(lambda: step(-1)).ok
    assert_blames(so.explain(lambda: step(1)), "cond", "backward")


def test_a_module_that_computes_before_it_is_built():
    class Bounded(nn.Module):
        def __init__(self):
            self.bound = torch.tensor([-1.0, 1.0]).log()[1].item()
            super().__init__()

    assert so.explain(lambda: Bounded().bound + nn.Linear(1, 1)(torch.ones(1))).ok
