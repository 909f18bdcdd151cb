"""`watch` shows where an operator stepped in."""

import inspect

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import safeops as so

from .floats import assert_identical


def counts(log):
    return [(event.op, event.count) for event in log.events]


def test_a_sign_error_shows_with_its_line(path, device):
    x = torch.tensor([1.0, 4.0, 0.0], device=device)
    with so.watch() as log:
        so.safe_sqrt(x)
        line = inspect.currentframe().f_lineno + 2
        for _ in range(2):
            so.safe_sqrt(-x)
    so.safe_sqrt(-x)
    (event,) = log.events
    assert (event.op, event.file, event.line, event.count) == ("safe_sqrt", __file__, line, 4)
    header, row = str(log).splitlines()
    assert header.split() == ["operator", "elements", "line"]
    assert row.split()[:2] == ["safe_sqrt", "4"]
    assert row.endswith(f"test_watch.py:{line}")


def test_strict_raises_at_the_call(path):
    with pytest.raises(so.DomainError, match=r"safe_div at .*test_watch.py:\d+: 1 element lay"):  # noqa: SIM117
        with so.watch(strict=True):
            so.safe_div(torch.ones(2), torch.tensor([1.0, 0.0]))
    assert so.safe_div(torch.ones(2), torch.zeros(2)).tolist() == [0, 0]


def test_filled_saturated_and_masked_elements():
    x, mask = torch.tensor([[-1.0, -1.0], [-1.0, 2.0]]), torch.tensor([[0, 0], [1, 1]])
    with so.watch() as log:
        so.masked_mean(x, mask, 1)
        so.safe_div(torch.tensor([3e38, 1.0, torch.inf]), 0.5)
        so.safe_div(torch.ones(2, 3), 0)
        so.nn.SqrtDiffLoss()(x, torch.ones(2), mask=mask)
    assert counts(log) == [
        ("masked_mean", 1),
        ("safe_div", 1),
        ("safe_div", 6),
        ("sqrt_diff_loss", 1),
    ]
    assert {event.file for event in log.events} == {__file__}


def test_ordinary_input_is_no_event_and_no_result_changes(spec, device):
    inputs, extras = spec.ordinary(device=device)
    with so.watch(strict=True) as log:
        watched = spec.evaluate(inputs, extras)
    assert str(log) == "No operator met an edge."
    assert_identical(watched, spec.evaluate(inputs, extras))


def test_it_sees_through_transforms_and_counts_once():
    x = torch.tensor([[-1.0, 1.0]] * 3, requires_grad=True)
    compiled = torch.compile(so.safe_sqrt, backend="aot_eager")
    compiled(x)
    with so.watch() as outer, so.watch() as inner:
        torch.func.vmap(torch.func.grad(lambda row: so.safe_sqrt(row).sum()))(x)
        checkpoint(so.safe_sqrt, x, use_reentrant=False).sum().backward()
        compiled(x)
    assert counts(inner) == counts(outer) == [("safe_sqrt", 3)] * 3


def test_nothing_is_counted_while_off(monkeypatch):
    with so.watch():
        pass
    module = inspect.getmodule(so.watch)
    monkeypatch.setattr(module, "_count_events", lambda *_: pytest.fail("counted while off"))
    assert so.safe_sqrt(torch.tensor(-1.0)) == 0


def test_a_bad_argument():
    with pytest.raises(TypeError, match="watch: strict must be True or False"):
        so.watch("yes")
