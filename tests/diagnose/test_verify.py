"""`verify=True` gives only advice that the step bears out."""

import copy

import pytest
import torch
from torch import nn, tensor
from torch.utils.checkpoint import checkpoint

import safeops as so

from .support import leaf


def test_advice_that_was_not_tried_says_so():
    report = so.explain(leaf(0.0).sqrt)
    assert report.verified is None
    assert "fix (not tried): use safeops.safe_sqrt" in str(report)
    assert so.explain(leaf(0.0).sqrt, verify=True).verified is True
    assert so.explain(leaf(-5.0).sqrt, verify=True).verified is None


def test_a_fix_that_is_finite_but_loses_the_gradient_is_not_given():
    def step():
        x = leaf(0.0)
        return (x.sqrt().square() - 1).square()  # the gradient tends to -2; safe_sqrt gives 0

    assert "safe_sqrt" in so.explain(step).suggestion
    report = so.explain(step, verify=True)
    assert report.verified is False
    assert "safe_sqrt" not in report.suggestion


def test_a_fix_that_is_finite_but_changes_the_loss_is_not_given():
    def step():
        x = leaf(0.0, 0.0)
        return (x / x.norm()).square().sum()  # 1 from every direction; safe_normalize gives 0

    assert so.explain(step, verify=True).verified is False


def test_float64_finds_precision_that_the_trace_could_not():
    def step():
        x = leaf(1e5)
        gap = (x + 1e-3) - x
        for _ in range(60):  # further back than a report looks
            gap = gap * 1.0
        return gap.log()

    assert so.explain(step).cause == "edge"
    report = so.explain(step, verify=True)
    assert (report.cause, report.verified) == ("precision", None)
    assert "no wider dtype to compare with" in " ".join(str(report).split())
    assert "torch.float64" in report.suggestion


def test_a_second_fault_is_mended_along_with_the_first():
    def step():
        x = leaf(0.0, 1.0)
        roots = x[0].sqrt()
        return roots + x[1].acos()

    report = so.explain(step, verify=True)
    assert report.verified
    assert "safeops.safe_sqrt" in str(report)
    assert "safeops.safe_acos" in str(report)


def test_a_second_fault_that_has_no_fix_is_named():
    def step():
        first = leaf(200.0, 0.0).softmax(0).log().sum()
        return first + leaf(-5.0).log()

    report = so.explain(step, verify=True)
    assert report.verified is None
    assert "goes on to a fault in log" in " ".join(str(report).split())


def test_a_step_that_cannot_be_repeated_is_not_vouched_for():
    steps = iter([lambda: leaf(0.0).sqrt()] + [lambda: leaf(1.0).exp()] * 20)
    assert so.explain(lambda: next(steps)(), verify=True).verified is None


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))

    def forward(self, x):
        logits = self.body(x + 0.1 * torch.randn_like(x)) + tensor([0.0, 150.0])
        return -logits.softmax(1).clone().log_()[:, 0].mean()


@pytest.mark.parametrize("style", ["plain", "autocast", "checkpoint", "whole update"])
def test_a_real_step_is_verified_and_left_as_it_was(style):
    model, x = Network(), torch.randn(6, 3)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=style == "autocast"):
            loss = checkpoint(model, x, use_reentrant=False) if style == "checkpoint" else model(x)
        if style == "whole update":
            loss.backward()
            optimizer.step()
        return loss

    def state():
        return model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state(), x

    before = copy.deepcopy(state())
    report = so.explain(step, verify=True)
    assert report.verified, report
    assert "safeops.safe_log_softmax" in report.suggestion
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_guard_verifies_and_hands_back_what_the_step_returned():
    x = leaf(4.0)
    loss, aux = so.guard(lambda: (x.sqrt(), {"x": x}), has_aux=True)
    assert (loss.item(), aux, x.grad.item()) == (2, {"x": x}, 0.25)
    with pytest.raises(so.NonFiniteError) as caught:
        so.guard(lambda: ((x - 4).sqrt(), None), has_aux=True, verify=True)
    assert caught.value.report.verified


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: so.guard(x.sqrt, has_aux=True), r"must return \(loss, aux\)"),
        (lambda x: so.guard(lambda: (x, x)), "Pass has_aux=True"),
        (lambda x: so.explain(x.sqrt, verify="yes"), "verify must be True or False"),
    ],
)
def test_a_wrong_call(call, message):
    with pytest.raises(TypeError, match=message):
        call(leaf(1.0))
