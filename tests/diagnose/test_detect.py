"""`detect` around loops of every shape."""

import contextlib
import copy
import gc
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import optimizer as optimizers
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import safeops as so
from safeops._diagnose.loop.history import Step

from .support import assert_blames, inf, leaf, marked_line, nan, report_of

BAD_STEP = 3


class Model(nn.Module):
    """Its gradient is NaN where `weight` is 0, and its loss where that is negative."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.1), nn.Linear(4, 1))

    def forward(self, x, weight):
        error = self.body(x).float().square().mean() + 1
        return (error * weight).sqrt()  # cause


def weights(value, steps=6):
    return [torch.tensor(value if step == BAD_STEP else 1.0) for step in range(steps)]


def plain(model, x, weight, optimizer, scaler):
    model(x, weight).backward()
    optimizer.step()


def accumulated_and_clipped(model, x, weight, optimizer, scaler):
    for factor in torch.ones(()), weight, torch.ones(()):
        (model(x, factor) / 3).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def in_a_closure(model, x, weight, optimizer, scaler):
    optimizer.step(lambda: model(x, weight).backward())


def under_autocast(model, x, weight, optimizer, scaler):
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(x, weight)
    loss.backward()
    optimizer.step()


def checkpointed(model, x, weight, optimizer, scaler):
    checkpoint(model, x, weight, use_reentrant=False).backward()
    optimizer.step()


def reentrant(model, x, weight, optimizer, scaler):
    checkpoint(model, x.clone().requires_grad_(), weight, use_reentrant=True).backward()
    optimizer.step()


def compiled(model, x, weight, optimizer, scaler):
    torch.compile(model, backend="aot_eager")(x, weight).backward()
    optimizer.step()


def all_compiled(model, x, weight, optimizer, scaler):
    torch.compile(plain, backend="eager")(model, x, weight, optimizer, scaler)


def scaled(model, x, weight, optimizer, scaler):
    with torch.autocast("cpu", torch.float16):
        loss = model(x, weight)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()


STYLES = [plain, accumulated_and_clipped, in_a_closure, under_autocast, checkpointed, reentrant]
STYLES += [compiled, all_compiled]


def train(model, style, factors, scale=4.0, **options):
    torch.manual_seed(1)
    optimizer = torch.optim.Adam(model.parameters(), **options)
    scaler = torch.amp.GradScaler("cpu", scale)
    for weight in factors:
        optimizer.zero_grad()
        style(model, torch.randn(5, 3), weight, optimizer, scaler)
    return scaler


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("value", "phase"), [(0.0, "backward"), (-1.0, "forward")])
@pytest.mark.parametrize("trace_from", [BAD_STEP, None])
def test_it_stops_before_the_update(style, value, phase, trace_from):
    model = Model()
    good = copy.deepcopy(model)
    train(good, style, weights(value)[:BAD_STEP])
    report = report_of(lambda: train(model, style, weights(value)), trace_from)
    assert (report.step, report.phase) == (BAD_STEP, phase)
    torch.testing.assert_close(model.state_dict(), good.state_dict())
    assert_blames(report, "sqrt", phase, Model)
    assert (report.cause, report.verified) == (("edge", True) if value == 0 else ("domain", None))


@pytest.mark.parametrize("style", [*STYLES[:-2], scaled])
@pytest.mark.parametrize("trace_from", [0, 2, None])
def test_it_changes_no_result(style, trace_from):
    model = Model()
    watched = copy.deepcopy(model)
    train(model, style, weights(1.0))
    with so.detect(trace_from):
        train(watched, style, weights(1.0))
    assert_same_weights(watched, model)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("trace_from", [0, None])
class TestGradScaler:
    def test_an_overflow_that_it_skips_is_no_fault(self, fused, trace_from):
        with so.detect(trace_from):
            scaler = train(Model(), scaled, weights(1.0, 16), scale=2.0**26, fused=fused)
        assert 2**10 < scaler.get_scale() < 2**22

    def test_a_scale_below_one_may_be_the_right_one(self, fused, trace_from):
        with so.detect(trace_from):
            scaler = train(Model(), scaled, [torch.tensor(1e13)] * 12, fused=fused)
        assert scaler.get_scale() < 1

    def test_a_bad_loss_is_a_fault_at_once(self, fused, trace_from):
        report = report_of(lambda: train(Model(), scaled, weights(-1.0), fused=fused), trace_from)
        assert (report.step, report.phase) == (BAD_STEP, "forward")

    @pytest.mark.parametrize("steps", [5, 30])
    def test_a_gradient_that_no_scale_mends(self, fused, trace_from, steps):
        zeros = [torch.zeros(())] * steps
        report = report_of(lambda: train(Model(), scaled, zeros, fused=fused), trace_from)
        assert_blames(report, "sqrt", "backward", Model)
        assert report.step == (1 if trace_from is None else 0)  # untraced, at the second skip


@pytest.mark.parametrize(("first", "trace_from"), [(0, None), (3, None), (0, 6)])
def test_with_two_optimizers_a_line_from_before_the_other_one_stepped(first, trace_from):
    def loop():
        maker, critic = leaf(3.0), leaf(1.0)
        for_maker, for_critic = torch.optim.SGD([maker], 0.0), torch.optim.SGD([critic], 0.1)
        for shift in range(first, 5):
            fake = (maker - shift).sqrt()  # cause
            (critic * fake.detach()).sum().backward()
            for_critic.step()
            (critic * fake).sum().backward()
            for_maker.step()

    report = report_of(loop, trace_from)
    assert report.step == 7 - 2 * first
    assert_blames(report, "sqrt", "backward")


@pytest.mark.parametrize("trace_from", [2, None])
def test_an_optimizer_that_steps_during_the_backward_pass(trace_from):
    x = leaf(3.0)
    optimizer = torch.optim.SGD([x], lr=1.0)
    x.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())

    def loop():
        for _ in range(5):
            x.square().sqrt().backward()  # cause

    report = report_of(loop, trace_from)
    if trace_from is None and torch.__version__ < "2.11":  # a replay would never return
        assert "trace_from=3" in report.suggestion
    else:
        assert_blames(report, "sqrt", "backward")
    assert (report.step, x.item()) == (3, 0)


def test_lbfgs_counts_one_step_for_all_its_evaluations():
    x = leaf(4.0)
    optimizer = torch.optim.LBFGS([x], max_iter=3)

    def closure(shift):
        optimizer.zero_grad()
        loss = (x - 1).square().sum() + shift.sqrt()  # cause
        loss.backward()
        return loss

    def loop():
        for shift in weights(-1.0):
            optimizer.step(closure=lambda shift=shift: closure(shift))

    report = report_of(loop)
    assert_blames(report, "sqrt", "forward")
    assert report.step == BAD_STEP


def test_an_optimizer_inside_another_is_one_step():
    class Logged(torch.optim.SGD):
        def step(self):
            super().step()

    model = Model()
    torch.optim.SGD(model.parameters())  # makes torch put its hooks on the base class too
    optimizer = Logged(model.parameters())
    report = report_of(
        lambda: [plain(model, torch.ones(3), w, optimizer, None) for w in weights(0.0)]
    )
    assert report.step == BAD_STEP


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("trace_from", [0, None])
def test_an_update_that_spoils_a_parameter(steps, trace_from):
    weight = leaf(1.0, 1.0, dtype=torch.float16)
    optimizer = torch.optim.Adam([("weight", weight)])

    def loop():
        for _ in range(steps):
            weight[0].backward()
            optimizer.step()  # cause

    report = report_of(loop, trace_from)
    assert_blames(report, "Adam.step", "update")
    assert (report.cause, report.step) == ("update", 0)
    assert "parameter 'weight'" in str(report)
    assert "eps=1e-08" in str(report)


@pytest.mark.parametrize("trace_from", [0, None])
def test_a_run_that_diverges_is_called_that(trace_from):
    weight = leaf(1.0)
    optimizer = torch.optim.SGD([weight], lr=2.0)

    def loop():
        for _ in range(100):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()

    report = report_of(loop, trace_from)
    assert report.cause == "divergence"
    assert "about 9 times a step" in " ".join(str(report).split())
    assert "learning rate" in report.suggestion
    assert "safeops.safe" not in report.suggestion


def test_one_spike_is_no_divergence():
    factors = [torch.tensor(value) for value in (1.0, 1.0, 1e12, 0.0)]
    assert report_of(lambda: train(Model(), plain, factors)).cause == "edge"


@pytest.mark.parametrize("trace_from", [0, None])
def test_a_bad_loss_with_finite_gradients(trace_from):
    x = leaf(1.0)
    optimizer = torch.optim.SGD([x])
    report = report_of(lambda: ((x + inf).backward(), optimizer.step()), trace_from)
    assert report.phase == "forward"


@pytest.mark.parametrize("trace_from", [0, None])
def test_large_finite_values_and_a_parameter_with_a_banned_entry_are_no_fault(trace_from):
    big, scores = torch.full((4,), 3e38, requires_grad=True), leaf(0.0, 1.0, -inf)
    optimizer = torch.optim.SGD([big, scores], lr=0.1)
    with so.detect(trace_from):
        for _ in range(3):
            optimizer.zero_grad()
            (scores.softmax(0)[0] + ((big - big.detach()) * 1e30).sum()).backward()
            optimizer.step()
    assert scores[0] < 0


@pytest.mark.parametrize("steps", [3, 6])
def test_an_update_written_by_hand(steps):
    def loop():
        x = leaf(2.0)
        for _ in range(steps):
            x.grad = None
            x.square().sqrt().backward()  # cause
            with torch.no_grad():
                x -= x.grad

    assert_blames(report_of(loop), "sqrt", "backward")
    assert_blames(report_of(loop, 0), "sqrt", "backward")


def test_bad_data_is_named_at_the_step_that_uses_it():
    table, model = torch.ones(5, 3), nn.Linear(3, 1)
    table[3, 1] = nan
    optimizer = torch.optim.SGD(model.parameters())

    def loop():
        for row in range(5):
            model(table[torch.tensor([row])]).sum().backward()  # cause
            optimizer.step()

    report = report_of(loop)
    assert_blames(report, "getitem", "input")
    assert (report.step, report.cause) == (3, "data")
    assert "at [3, 1]" in str(report)


@pytest.mark.parametrize("trace_from", [0, None])
def test_an_error_over_a_value_goes_on_with_a_note(trace_from):
    log_scale = leaf(0.0)
    optimizer = torch.optim.SGD([log_scale], lr=110.0)

    def loop():
        for _ in range(2):
            scale = log_scale.exp()  # cause
            torch.distributions.Normal(0, scale, validate_args=True).entropy().backward()
            optimizer.step()

    with pytest.raises(ValueError, match="scale") as caught, so.detect(trace_from):
        loop()
    (note,) = caught.value.__notes__
    assert "{}:{}".format(*marked_line(loop)) in note


def test_a_loop_may_skip_the_batch_and_go_on():
    model, steps = Model(), []
    optimizer = torch.optim.SGD(model.parameters())
    with so.detect():
        for weight in torch.tensor([1.0, -1.0, 0.0, 1.0, 0.0, 1.0]):
            optimizer.zero_grad()
            try:
                plain(model, torch.ones(3), weight, optimizer, None)
            except so.NonFiniteError as error:
                steps.append((error.report.step, error.report.op))
    assert steps == [(1, "sqrt"), (1, "sqrt"), (2, "sqrt")]


def test_explain_and_another_block_inside_a_block():
    def loop():
        assert so.explain(leaf(0.0).sqrt).op == "sqrt"
        with so.detect(None):
            train(Model(), plain, weights(1.0))
        train(Model(), plain, weights(0.0))

    assert_blames(report_of(loop), "sqrt", "backward", Model)


def test_a_loop_in_another_thread_is_checked():
    reports = []

    def work():
        try:
            train(Model(), plain, weights(0.0))
        except so.NonFiniteError as error:
            reports.append(error.report)

    with so.detect():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert [report.step for report in reports] == [BAD_STEP]


class Reads(TorchFunctionMode):
    """Is entered and left around the start of tracing."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def installed():
    return (
        dict(optimizers._global_optimizer_pre_hooks),
        dict(optimizers._global_optimizer_post_hooks),
        torch.autograd._engine_run_backward,
        dict(vars(torch.amp.GradScaler)),
        torch.optim.lr_scheduler.LRScheduler.step,
        [cell.cell_contents for cell in torch.optim.Adam.step.__closure__],
        dict(vars(nn.Module)),
        dict(vars(torch.autograd.function._SingleLevelFunction)),
        torch._dynamo.eval_frame._maybe_set_eval_frame,
        list(sys.meta_path),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._dynamo.eval_frame._stance.stance,
        torch._C._is_multithreading_enabled(),
    )


@pytest.mark.parametrize("ending", ["healthy", "nan", "interrupt"])
@pytest.mark.parametrize("trace_from", [0, 2, None])
def test_nothing_stays_behind(ending, trace_from):
    train(Model(), plain, weights(1.0))
    before = installed()
    with contextlib.suppress(so.NonFiniteError, KeyboardInterrupt), so.detect(trace_from):
        with torch.device("cpu"), Reads():
            train(Model(), plain, weights(0.0 if ending == "nan" else 1.0))
        if ending == "interrupt":
            raise KeyboardInterrupt
    assert installed() == before


@pytest.mark.parametrize("trace_from", [0, None])
def test_memory_does_not_grow_with_the_steps(trace_from):
    model, counts = nn.Linear(3, 3), []
    optimizer, average = torch.optim.Adam(model.parameters()), torch.zeros(())
    with so.detect(trace_from):
        for step in range(61):
            optimizer.zero_grad()
            scores = model(torch.from_numpy(torch.rand(3, 3).numpy().copy()))
            scores = scores + torch.ones(3, 3).tril().log()  # a harmless fault in every step
            loss = nn.MSELoss()(F.softmax(scores, 1).add(1).sqrt(), torch.ones(3, 3))
            loss.backward()
            optimizer.step()
            average = 0.9 * average + 0.1 * loss.detach()
            if step in (20, 60):
                gc.collect()
                counts.append(sum(type(thing) is not Step for thing in gc.get_objects()))
    assert counts[1] - counts[0] < 20


@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), (True, TypeError), (1.5, TypeError)]
)
def test_a_wrong_call(value, error):
    with pytest.raises(error, match="detect: trace_from"):
        so.detect(value)
