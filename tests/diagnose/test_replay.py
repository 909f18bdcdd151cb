"""A step that failed under `detect` is replayed as it ran, or the report says that it wasn't."""

import contextlib
import dataclasses
import inspect
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn

import safeops as so
from safeops._diagnose.loop import record
from safeops._diagnose.rerun import trials

from . import advice_examples, field_steps
from .support import assert_blames, leaf, marked_line, nan, report_of, train_with
from .test_fields import EXPECTED

FAILING_STEPS = {
    **{name: getattr(field_steps, name) for name in EXPECTED},
    **advice_examples.WITH_A_FIX,
    **{name: steps[0] for name, steps in advice_examples.IN_WORDS.items()},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_replay_finds_what_tracing_finds(stride):
    def found(step, trace_from):
        torch.manual_seed(0)
        errors = contextlib.suppress(so.NonFiniteError, ValueError, RuntimeError)
        with errors, so.detect(trace_from, verify=False) as run:
            (step() + leaf(0.0)).backward()
        return run.reports[0]

    steps, unexplained = list(FAILING_STEPS.items())[::stride], []
    for name, step in steps:
        replayed, traced = found(step, None), found(step, 0)
        assert traced.line, name
        if replayed.line is None:
            assert "trace_from=0" in replayed.suggestion
            unexplained.append(name)
        else:
            assert (replayed.line, replayed.cause) == (traced.line, traced.cause), name
    assert len(unexplained) <= len(FAILING_STEPS) / 20 / stride, unexplained


def test_a_fault_at_step_5000_is_explained_in_the_same_run():
    model = nn.Linear(1, 1)

    def loss(step):
        return (model(torch.ones(1)).square() * (step != 5000)).sqrt()  # cause

    report = report_of(lambda: train_with(model, loss, 6000))
    assert_blames(report, "sqrt", "backward")
    assert (report.step, report.cause, report.verified) == (5000, "edge", True)


class Draws(nn.Module):
    """Fails for one draw in 20."""

    def __init__(self, draw):
        super().__init__()
        self.draw, self.weight = draw, nn.Parameter(torch.ones(()))

    def forward(self):
        return (self.weight * float(self.draw() > 0.05)).sqrt()  # cause


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), random.random, np.random.rand])
def test_a_module_draws_the_same_numbers_and_none_are_used_up(draw):
    def seed():
        for set_seed in torch.manual_seed, random.seed, np.random.seed:
            set_seed(4)

    seed()
    model = Draws(draw)
    report = report_of(lambda: train_with(model, lambda _: model(), 200))
    assert_blames(report, "sqrt", "backward", Draws)
    following = draw()
    seed()
    assert report.step > 2
    assert [draw() for _ in range(report.step + 2)][-1] == following


def test_the_random_numbers_of_a_long_rollout():
    x, drop = leaf(1.0), nn.Dropout(0.02)

    def loss(_):
        kept = torch.stack([drop(x * 1) for _ in range(200)])
        zeros.append(int((kept == 0).sum()))
        return kept.sqrt().sum()  # cause

    zeros = []
    report = report_of(lambda: train_with([x], loss))
    assert_blames(report, "sqrt", "backward", loss)
    assert f"{zeros[0]} of 200 gradients are bad" in str(report)


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_loose_calls_draw_the_same_numbers(generator):
    weight = leaf(1.0)

    def loss(step):
        torch.randn(5, generator=generator)  # which the loss doesn't need
        kept = torch.empty(1).uniform_(generator=generator) > 0.05
        return (weight * kept).sqrt()  # cause

    assert_blames(report_of(lambda: train_with([weight], loss, 500)), "sqrt", "backward")


class Centred(nn.Module):
    """Uses a running mean, which the failing step then spoils."""

    def __init__(self, in_place):
        super().__init__()
        self.in_place, self.weight = in_place, nn.Parameter(torch.ones(2))
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, x):
        logs = (x * self.weight).log()  # cause
        result = logs - self.mean
        if self.in_place:
            self.mean.lerp_(logs.detach(), 0.1)
        else:
            self.mean = self.mean.lerp(logs.detach(), 0.1)
        return result.square().sum()


@pytest.mark.parametrize("in_place", [False, True])
def test_it_starts_from_the_buffers_before_the_step_and_changes_nothing(in_place):
    def run(context):
        model = Centred(in_place)
        optimizer = torch.optim.SGD(model.parameters())
        with context as caught, so.detect() if caught else contextlib.nullcontext():
            model(torch.tensor([1.0, -1.0])).backward()
            if caught:
                optimizer.step()
        return caught, (model.state_dict(), model.weight.grad)

    caught, state = run(pytest.raises(so.NonFiniteError))
    assert_blames(caught.value.report, "log", "forward", Centred)
    plain = run(contextlib.nullcontext())[1]
    torch.testing.assert_close(state, plain, rtol=0, atol=0, equal_nan=True)


class Encoder(nn.Module):
    """Leaves a term of the loss in an attribute, as the usual VAE does."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Linear(2, 2, bias=False)

    def forward(self, x):
        scale = self.scale(x).abs()
        self.penalty = (scale.square() - scale.log()).sum()  # cause
        return x + scale * torch.randn_like(scale)


def test_a_term_that_a_module_leaves_in_an_attribute():
    model = Encoder()

    def loss(step):
        return model(torch.full((3, 2), 2.0 - step)).square().mean() + model.penalty

    report = report_of(lambda: train_with(model, loss))
    assert_blames(report, "log", "forward", Encoder)
    assert (report.step, report.cause) == (2, "edge")


def test_a_feature_that_a_hook_takes():
    model, features = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 1)), {}
    model[0].register_forward_hook(lambda *call: features.update(first=call[2]))

    def loss(step):
        task = model(torch.full((3, 2), 2.0 - step)).square().mean()
        return task + features["first"].square().sum().sqrt()  # cause

    report = report_of(lambda: train_with(model, loss))
    assert_blames(report, "sqrt", "backward")
    assert report.verified


@dataclasses.dataclass
class Batch:
    fields: dict


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(2, 1)

    def forward(self, batch):
        x = batch.fields.pop("x")
        logs = x.log_()  # cause
        return D.Independent(D.Normal(self.body(logs), 1.0, validate_args=False), 1, False)


def test_a_module_that_takes_and_returns_objects_and_changes_its_input():
    model = Policy()

    def loss(step):
        batch = Batch({"x": torch.tensor([[1.5 - step, 1.0]])})
        return -model(batch).log_prob(torch.zeros(1, 1)).sum()

    assert_blames(report_of(lambda: train_with(model, loss)), "log", "forward", Policy)


def test_an_input_that_is_refilled_for_each_micro_batch():
    model, x = nn.Linear(2, 1, bias=False), torch.ones(2)
    optimizer = torch.optim.SGD(model.parameters())

    def loop():
        for value in 1.0, 0.0, 1.0:
            x[:1].fill_(value)
            x[1] = value
            model(x).square().sqrt().backward()  # cause
        optimizer.step()

    assert_blames(report_of(loop), "sqrt", "backward")
    assert x.tolist() == [1, 1]


def test_the_mode_that_a_module_ran_in():
    model = nn.Sequential(nn.Linear(1, 1), nn.Dropout(1.0))

    def loss(step):
        result = model.train()(torch.ones(1)).sqrt()  # cause
        model.eval()
        return result

    assert_blames(report_of(lambda: train_with(model, loss)), "sqrt", "backward")
    assert not model[1].training


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(ctx, grad):
        return grad / (2 * ctx.saved_tensors[0])  # cause


root = Root.apply  # bound before any `detect`, as libraries do


def test_a_custom_function():
    x = leaf(0.0)
    report = report_of(lambda: train_with([x], lambda _: Root.apply(x) + 1))
    assert_blames(report, "div", "backward", Root)
    report = report_of(lambda: train_with([x], lambda _: root(x) + 1))
    if inspect.isbuiltin(root):  # from torch 2.16, and then nothing can see the call
        assert report.line is None and "trace_from=0" in report.suggestion
    else:
        assert_blames(report, "div", "backward", Root)


def test_a_safe_operator_is_replayed_with_its_own_gradient():
    x = leaf(0.0, 1.0)

    def loss(step):
        safe = so.safe_sqrt(x[0]) + so.safe_norm(x[:1])
        return safe + x[1].acos()  # cause

    assert_blames(report_of(lambda: train_with([x], loss)), "acos", "backward")


def test_a_compiled_function():
    model = nn.Linear(1, 1, bias=False)

    @torch.compile(backend="eager", fullgraph=True)
    def distance(y):
        return y.square().sum().sqrt()  # cause

    def loss(step):
        return distance(model(torch.full((1,), 2.0 - step)))

    report = report_of(lambda: train_with(model, loss))
    assert_blames(report, "sqrt", "backward")
    assert report.verified


def test_a_module_that_is_called_with_other_weights():
    model = nn.Linear(1, 1)

    def loss(step):
        weights = {name: 0 * parameter for name, parameter in model.named_parameters()}
        return torch.func.functional_call(model, weights, torch.ones(1)).sqrt()  # cause

    assert_blames(report_of(lambda: train_with(model, loss)), "sqrt", "backward")


def test_what_is_done_to_the_gradients():
    x = leaf(0.0, 0.0)
    optimizer = torch.optim.SGD([x])

    def loop():
        x.square().sum().backward()
        x.grad /= x.grad.norm()  # cause
        optimizer.step()

    assert_blames(report_of(loop), "div", "forward")


def test_an_optimizer_written_by_hand():
    class Signs(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= parameter.grad / parameter.grad.abs()  # cause

    x = leaf(2.0, 5.0)
    report = report_of(lambda: train_with(Signs([x], {}), lambda _: x.square().sum()))
    assert_blames(report, "div", "update")
    assert report.step == 2


def test_parameters_and_data_have_their_names():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    features = torch.tensor([1.0, nan])
    assert "tensor 'features'" in str(
        report_of(lambda: train_with(model, lambda _: model(features)))
    )
    model[1].bias.data[0] = nan
    report = report_of(lambda: train_with(model, lambda _: model(torch.ones(2))))
    assert ("parameter '1.bias'" in str(report), report.module) == (True, "1")


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.head = 0, nn.Linear(1, 1)

    def forward(self, x):
        self.calls += 1
        return (self.head(x).square() * (self.calls != 3)).sqrt()  # cause


def test_a_fault_that_depends_on_python_state_is_not_guessed():
    def report_from(step):
        model = Counts()
        report = report_of(lambda: train_with(model, lambda _: model(torch.ones(1))), step)
        assert model.calls == 3
        return report

    report = report_from(None)
    assert (report.op, report.line, report.cause, report.step) == (None, None, None, 2)
    assert "the gradient of parameter 'head.weight' is not finite" in str(report)
    assert "a replay of the step was fine" in str(report)
    assert "trace_from=2" in report.suggestion
    traced = report_from(2)
    assert_blames(traced, "sqrt", "backward", Counts)
    assert traced.verified is None


def test_a_value_from_a_transform_is_not_called_bad_data():
    x = leaf(-1.0, 1.0)
    report = report_of(lambda: train_with([x], lambda _: torch.vmap(torch.log)(x).sum()))
    assert (report.line, report.cause) == (None, None)
    assert "could not be recorded" in str(report)


def test_a_step_that_the_record_has_no_room_for(monkeypatch):
    monkeypatch.setattr(record, "_FOR_ENTRIES", 20_000)
    x = leaf(0.0)
    report = report_of(lambda: train_with([x], lambda _: sum([x.sqrt()] * 100)))
    assert report.line is None
    assert "the record has reached its limit" in str(report)


def test_a_batch_beyond_the_limit_is_still_replayed(monkeypatch):
    monkeypatch.setattr(record, "LIMIT", record._FOR_OUTPUTS + 100_000)
    model = nn.Linear(1, 1, bias=False)

    def loss(step):
        return model(torch.from_numpy(np.zeros((50_000, 1), "float32"))).sqrt().sum()  # cause

    assert_blames(report_of(lambda: train_with(model, loss)), "sqrt", "backward")


def test_the_report_stands_if_the_trial_has_no_memory(monkeypatch):
    def run(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(trials.Widened, "run", run)
    x = leaf(0.0)
    report = report_of(lambda: train_with([x], lambda _: x.sqrt()))  # cause
    assert_blames(report, "sqrt", "backward")
    assert (report.verified, report.suggestion) == (None, "use safeops.safe_sqrt(x)")


@pytest.mark.parametrize(
    "refuse",
    [
        lambda p: D.Categorical(p).entropy(),
        lambda p: p[torch.multinomial(p, 1)],
        lambda p: F.binary_cross_entropy(p, torch.ones(2)),
        lambda p: torch.linalg.cholesky(p.diag()).sum(),
    ],
)
@pytest.mark.parametrize("in_a_module", [False, True])
def test_an_error_over_a_value_gets_the_report_as_a_note(refuse, in_a_module):
    class Head(nn.Module):
        def forward(self, x):
            return refuse(x / x.sum())  # cause

    x, head = leaf(0.0, 0.0), Head()
    with pytest.raises((ValueError, RuntimeError)) as caught, so.detect() as run:
        train_with([x], lambda _: head(x) if in_a_module else head.forward(x))
    assert caught.value.__notes__ == [f"safeops: {run.reports[0]}"]
    assert_blames(run.reports[0], "div", "forward")


def test_an_assertion_of_the_programs_own_gets_a_note():
    x = leaf(-1.0)
    with pytest.raises(AssertionError) as caught, so.detect():
        loss = x.log()  # cause
        if not loss.isfinite():
            raise AssertionError
    (note,) = caught.value.__notes__
    assert "{}:{}".format(*marked_line(test_an_assertion_of_the_programs_own_gets_a_note)) in note


def test_it_says_that_the_threads_of_data_parallel_were_not_followed():
    class OnTwoDevices(nn.DataParallel):
        def forward(self, x):
            with ThreadPoolExecutor() as pool:
                return pool.submit(self.module, x.clone()).result()

    model = OnTwoDevices(nn.Sequential(nn.Linear(1, 1), nn.Threshold(1e9, nan)))
    model.device_ids = [0, 1]

    def loss(step=0):
        return 2 * model(torch.ones(1))

    for report in report_of(lambda: train_with(model, loss)), so.explain(loss):
        assert "DataParallel's threads were not followed" in str(report)
