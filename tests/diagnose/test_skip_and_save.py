"""`on_fault="skip"` trains on as if a bad batch had never come, and `save` keeps that batch."""

import contextlib
import errno
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import safeops as so

from .support import assert_blames, leaf, nan, report_of, train_with

BAD = {0: nan, 3: 1e25, 4: nan}


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))


class ByHand(torch.optim.Optimizer):
    """It takes every parameter to have a gradient."""

    def __init__(self, parameters):
        super().__init__(parameters, {"count": 0})

    @torch.no_grad()
    def step(self):
        self.param_groups[0]["count"] += 1
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * parameter.grad / self.param_groups[0]["count"]


def train(style, steps):
    model, scaler = make_model(), torch.amp.GradScaler("cpu", 4.0, backoff_factor=0.5)
    parts = [model[:2], model[2:]] if style == "two optimizers" else [model]
    kind = {"by hand": ByHand, "LBFGS": lambda p: torch.optim.LBFGS(p, max_iter=2)}
    optimizers = [kind.get(style, torch.optim.AdamW)(part.parameters()) for part in parts]
    for step in steps:
        torch.manual_seed(step)
        batches = torch.randn(2, 5, 3)
        batches[1, 0, 0] = BAD.get(step, 0.0)

        def closure(batches=batches):
            model.zero_grad()
            for x in batches:
                loss = model(x).square().mean()
                (scaler.scale(loss) if style == "scaler" else loss).backward()
            return loss

        if style in ("closure", "LBFGS"):
            assert optimizers[0].step(closure).shape == ()
            continue
        closure()
        for optimizer in optimizers:
            scaler.step(optimizer) if style == "scaler" else optimizer.step()
        if style == "scaler":
            scaler.update()
    states = [optimizer.state_dict()["state"] for optimizer in optimizers]
    return model.state_dict(), [] if style == "LBFGS" else states


@pytest.mark.parametrize(
    "style", ["plain", "closure", "LBFGS", "two optimizers", "by hand", "scaler"]
)
def test_a_skipped_run_equals_one_without_those_batches(style):
    without = train(style, [step for step in range(7) if step not in BAD])
    with so.detect(on_fault="skip") as run:
        skipped = train(style, range(7))
    torch.testing.assert_close(skipped, without, rtol=0, atol=0)
    optimizers = 2 if style == "two optimizers" else 1
    assert (run.updates, run.skipped) == (7 * optimizers, 3 * optimizers)


def test_a_sharded_model_in_one_process_trains_on(monkeypatch):
    def weights(steps):
        model = make_model()
        for part in model[0], model:
            fully_shard(part, mesh=init_device_mesh("cpu", (1,)))

        def loss(position):
            torch.manual_seed(step := steps[position])
            return (model(torch.randn(5, 3)).square().sum() * (step != 1)).sqrt()

        train_with(model, loss, len(steps))
        return [parameter.to_local() for parameter in model.parameters()]

    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which the next line replaces
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with so.detect(on_fault="skip") as run:
            skipped = weights([0, 1, 2])
        torch.testing.assert_close(skipped, weights([0, 2]), rtol=0, atol=0)
    finally:
        dist.destroy_process_group()
    assert [(report.op, report.verified) for report in run.reports] == [("sqrt", None)]


def test_a_scheduler_goes_on():
    x = leaf(1.0)
    optimizer = torch.optim.SGD([x], 1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with so.detect(on_fault="skip"):
        for factor in nan, 1.0:
            optimizer.zero_grad()
            (x * factor).backward()
            optimizer.step()
            schedule.step()
    assert x.item() == 0.5


def test_it_raises_after_20_skips_in_a_row():
    x = leaf(0.0)
    raises = pytest.raises(so.NonFiniteError, match="20 updates in a row")
    with raises as caught, so.detect(on_fault="skip") as run:
        train_with([x], lambda step: x.sqrt() if step != 15 else 0 * x, 100)
    assert (caught.value.report.step, run.skipped, len(run.reports)) == (36, 35, 1)


def test_it_raises_where_dropping_the_update_is_no_cure():
    half, model = leaf(1.0, 1.0, dtype=torch.float16), nn.Linear(1, 1)
    model.bias.data.fill_(nan)
    for optimizer, loss in (
        (torch.optim.Adam([half]), lambda _: half[0]),
        (torch.optim.Adam(model.parameters()), lambda _: model(torch.ones(1))),
    ):
        report = report_of(lambda o=optimizer, f=loss: train_with(o, f), on_fault="skip")
        assert report.step == 0
        assert "dropping the update would not undo this" in str(report)


def loss_of(model, x, y):
    return F.mse_loss(model(x), y.sqrt())  # cause


def fail_in_step_2(model, x, y):
    train_with(model, lambda step: loss_of(model, x[step], y[step]), 4)


@pytest.fixture
def data():
    x, y = torch.randn(4, 5, 3), torch.rand(4, 5, 1)
    y[2:, 0] = -1.0
    return x, y


def test_a_saved_step_fails_again_under_explain(data, tmp_path):
    model, good = make_model(), make_model()
    train_with(good, lambda step: loss_of(good, data[0][step], data[1][step]), 2)
    random_state = torch.get_rng_state()
    make_model()
    with so.detect(on_fault="skip", save=tmp_path / "step.pt") as run:
        fail_in_step_2(model, *data)
    assert [path.name for path in tmp_path.iterdir()] == ["step.pt"]
    saved = torch.load(tmp_path / "step.pt", weights_only=True)
    assert (saved.pop("format"), saved.pop("step")) == (1, 2)
    assert saved.pop("report") == str(run.reports[0])
    expected = {
        "random_state": random_state,
        "inputs": [data[0][2], data[1][2]],
        "modules": {"model": good.state_dict()},
    }
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)
    assert saved["inputs"][0].untyped_storage().nbytes() == data[0][2].nbytes

    elsewhere = make_model()
    elsewhere.load_state_dict(saved["modules"]["model"])
    assert_blames(
        so.explain(lambda: loss_of(elsewhere, *saved["inputs"])), "sqrt", "forward", loss_of
    )


def test_a_step_that_a_release_saved_still_fails_under_explain():
    saved = torch.load(Path(__file__).parent / "pickles" / "0.3.0-step.pt", weights_only=True)
    assert saved.keys() == {"format", "report", "step", "random_state", "inputs", "modules"}
    assert (saved["format"], saved["step"]) == (1, 2)
    assert saved["report"].startswith("sqrt makes NaN in the forward pass, in step 2")
    model = make_model()
    model.load_state_dict(saved["modules"]["model"])
    torch.set_rng_state(saved["random_state"])
    assert_blames(so.explain(lambda: loss_of(model, *saved["inputs"])), "sqrt", "forward", loss_of)


def test_a_compiled_model_is_saved_without_its_wrapper_and_loose_weights_as_inputs(tmp_path):
    model, gain = torch.compile(nn.Linear(1, 1), backend="eager"), leaf(0.0)
    path = str(tmp_path / "step.pt")
    report_of(lambda: train_with([gain], lambda _: model(torch.ones(1)) * gain.sqrt()), save=path)
    saved = torch.load(path, weights_only=True)
    assert list(saved["modules"]["model"]) == ["weight", "bias"]
    assert [tensor.tolist() for tensor in saved["inputs"]] == [[1], [0]]


def test_a_full_disk_costs_the_file_but_not_the_report(data, tmp_path, monkeypatch):
    def save(contents, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "step.pt").write_text("an earlier one")
    monkeypatch.setattr(torch, "save", save)
    report = report_of(lambda: fail_in_step_2(make_model(), *data), save=path)
    assert_blames(report, "sqrt", "forward", loss_of)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["an earlier one"]


def test_nothing_is_written_without_a_fault_or_without_save(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with so.detect(save="step.pt"):
        fail_in_step_2(make_model(), data[0], data[1].abs())
    with contextlib.suppress(so.NonFiniteError), so.detect():
        fail_in_step_2(make_model(), *data)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"on_fault": "ignore"}, ValueError),
        ({"verify": "yes"}, TypeError),
        ({"save": True}, TypeError),
        ({"save": "."}, ValueError),
        ({"save": "no/such/folder.pt"}, ValueError),
    ],
)
def test_a_wrong_call(options, error):
    with pytest.raises(error, match=f"detect: {next(iter(options))}"):
        so.detect(**options)
