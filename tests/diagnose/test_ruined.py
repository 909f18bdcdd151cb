"""`detect` misses no ruined run, and tells of the NaNs that ruin nothing."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safeops as so
from safeops._diagnose.loop import record

from .support import assert_blames, inf, leaf, marked_line, nan, report_of, train_with


@pytest.mark.parametrize("trace_from", [0, None])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad])
def test_a_gradient_that_would_overflow_the_optimizers_state(kind, trace_from):
    x = leaf(1.0)
    optimizer = kind([x])

    def loss(step):
        return x * (1e25 if step == 2 else 1)  # cause

    report = report_of(lambda: train_with(optimizer, loss), trace_from)
    assert_blames(report, "mul", "backward")
    assert report.step == 2
    assert all(value.isfinite() for value in optimizer.state[x].values())


def test_a_float16_state_that_overflows():
    weight = leaf(1.0, dtype=torch.float16)
    optimizer = torch.optim.Adam([("weight", weight)], eps=1e-3)
    report = report_of(lambda: train_with(optimizer, lambda _: weight * 2e4))
    assert (report.op, report.cause, report.step) == ("Adam.step", "update", 0)
    assert "'exp_avg_sq' of parameter 'weight'" in str(report)


@pytest.mark.parametrize("steps", [3, 6])
@pytest.mark.parametrize("trace_from", [0, None])
def test_spoiled_running_statistics(steps, trace_from):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))

    def loss(step):
        x = torch.randn(8, 4)
        x[0, 0] = 1e25 if step == 2 else 1
        return model(x).square().mean()  # cause

    report = report_of(lambda: train_with(model, loss, steps), trace_from)
    assert_blames(report, "batch_norm", "forward")
    assert (report.step, report.module) == (2, "1")
    assert "buffer '1.running_var'" in str(report)


def test_statistics_that_are_spoiled_after_the_last_update():
    norm = nn.BatchNorm1d(1)
    with torch.no_grad():
        assert "running_" in str(report_of(lambda: norm(torch.tensor([[1.0], [nan]]))))


def test_a_bound_that_starts_at_infinity_and_is_spoiled_later():
    class Observer(nn.Linear):
        def forward(self, x):
            self.lowest.copy_(self.lowest.minimum(x.log().min()))  # cause
            return super().forward(x)

    model = Observer(1, 1)
    model.register_buffer("lowest", torch.tensor(inf))
    report = report_of(lambda: train_with(model, lambda step: model(torch.ones(1) * (2.5 - step))))
    assert_blames(report, "log", "forward")
    assert report.step == 3


def test_a_weight_that_is_spoiled_between_updates_and_not_used():
    table = nn.Embedding(2, 1)

    def loss(step):
        table.weight.data[1] /= table.weight.data[1] if step != 2 else 0
        table.weight.data[1] *= 0 if step == 2 else 1
        return table(torch.tensor(0))

    report = report_of(lambda: train_with(table, loss))
    assert "parameter 'weight' holds NaN, in step 2" in str(report)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.head = 0, nn.Linear(1, 1)

    def forward(self, x):
        self.calls += 1
        return self.head(x.sqrt()).square()


def read_by_item(loss):
    return loss.item()


READS = [read_by_item, float, "{:.3f}".format, str, lambda loss: bool(loss.isnan())]


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("has_grad", [False, True])
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_validation_loss_made_nan_outside_the_model(read, has_grad):
    model = Model()

    def loss(step):
        with torch.set_grad_enabled(has_grad):
            read((model(torch.ones(1)) - 100 * (step > 1)).log().mean())  # cause
        return model(torch.ones(1))

    with so.detect() as run:
        train_with(model, loss)
    (report,) = run.reports
    assert_blames(report, "log", "forward")
    assert (report.step, run.updates, model.calls) == (2, 5, 10)


def test_a_validation_loss_made_nan_inside_the_model():
    model = nn.ModuleDict({"body": Model()})
    with so.detect() as run, torch.no_grad():
        total = sum(model.body(torch.tensor([x])).sum() for x in (1.0, -1.0, 1.0))  # cause
        (total / 3).item()
    (report,) = run.reports
    assert_blames(report, None, "forward")
    assert (report.module, model.body.calls) == ("body", 3)
    assert "it comes from module body (Model)" in str(report)


def test_a_nan_that_only_passes_through_the_model():
    model = Model()
    with so.detect() as run, torch.no_grad():
        x = torch.zeros(1) / 0  # cause
        F.mse_loss(model(x), torch.ones(1)).item()
    assert_blames(run.reports[0], "div", "forward")


def test_a_validation_loss_that_is_gathered_and_not_read_alone():
    criterion = nn.MSELoss()
    with so.detect() as run, torch.no_grad():
        criterion(torch.ones(2), torch.tensor([1.0, nan])).repeat(2).numpy()
    assert "from MSELoss" in str(run.reports[0])
    assert "given data that holds NaN" in str(run.reports[0])


def test_a_validation_too_long_for_the_record(monkeypatch):
    monkeypatch.setattr(record, "_FOR_ENTRIES", 50_000)
    with so.detect() as run, torch.no_grad():
        total = sum(torch.full((), float(batch)).sub(1).log() for batch in range(100))
        total.item()
    (report,) = run.reports
    assert (report.line, report.cause) == (None, None)
    assert "the record has reached its limit" in str(report)


def test_a_placeholder_is_not_reported():
    with so.detect() as run:
        torch.tensor(nan).item(), torch.full((), nan).item(), torch.ones(()).log().log().item()
    assert not run.reports


def clear_by_hand(model):
    for parameter in model.parameters():
        parameter.grad = None


CLEARINGS = [nn.Module.zero_grad, clear_by_hand, lambda m: [p.grad.zero_() for p in m.parameters()]]


@pytest.mark.parametrize("clear", CLEARINGS)
@pytest.mark.parametrize(("weight", "phase"), [(0.0, "backward"), (-1.0, "forward")])
@pytest.mark.parametrize("bad_step", [0, 2, 4])
def test_a_step_that_the_program_discards(clear, weight, phase, bad_step):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters())
    with so.detect() as run:
        for step in range(5):
            loss = (model(torch.ones(1)) * (weight if step == bad_step else 1)).sqrt()  # cause
            loss.backward()
            loss.item()
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
            clear(model)
    (report,) = run.reports
    assert_blames(report, "sqrt", phase)
    assert (run.updates, run.skipped, model.calls) == (4, 0, 5)


def test_a_loss_that_is_read_and_then_trained_on_gets_one_full_report():
    model = Model()

    def loss(step):
        result = model(torch.tensor([1.0 - step]))
        result.item()
        return result

    with so.detect(on_fault="skip") as run:
        train_with(model, loss)
    assert [(report.op, report.step) for report in run.reports] == [("sqrt", 2)]


def test_each_line_is_logged_once():
    x, lines = leaf(0.0, 1.0), []
    handler = logging.Handler()
    handler.emit = lambda entry: lines.append(entry.getMessage())
    logging.getLogger("safeops").addHandler(handler)

    def loss(step):
        if step % 3 == 0:
            return x[0].sqrt()  # cause
        return x[1].acos() if step % 3 == 1 else 0 * x.sum()

    try:
        with so.detect(on_fault="skip") as run:
            train_with([x], loss, 9)
    finally:
        logging.getLogger("safeops").removeHandler(handler)
    assert [report.op for report in run.reports] == ["sqrt", "acos"]
    assert run.reports[0].line == marked_line(loss)[1]
    assert lines == [f"safeops: {report}" for report in run.reports]
    assert (run.updates, run.skipped) == (9, 6)
