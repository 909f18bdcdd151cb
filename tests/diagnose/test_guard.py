import copy
import pickle
import random
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safeops as so

from .support import assert_blames, leaf, nan


def report_of(step):
    with pytest.raises(so.NonFiniteError) as caught:
        so.guard(step)
    assert str(caught.value) == str(caught.value.report)
    return caught.value.report


def test_healthy_steps_train_exactly_as_backward_does():
    guarded = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    plain, batches = copy.deepcopy(guarded), torch.randn(3, 5, 3)

    def accumulate(model, run):
        torch.manual_seed(1)
        losses = [run(lambda x=x: model(x).square().mean()) for x in batches]
        return losses, [p.grad for p in model.parameters()], model.state_dict(), torch.rand(())

    def backward(step):
        loss = step()
        loss.backward()
        return loss

    expected = accumulate(plain, backward)
    torch.testing.assert_close(accumulate(guarded, so.guard), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("value", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_it_raises_with_the_cause(value, phase):
    x = leaf(1.0, value)
    assert_blames(report_of(lambda: x.sqrt().sum()), "sqrt", phase)  # cause


def test_a_gradient_whose_square_overflows():
    x = leaf(1.0, 1e-15)
    report = report_of(lambda: x.reciprocal().sum())  # cause
    assert x.grad.isfinite().all()
    assert_blames(report, "reciprocal", "backward")
    assert "too large to square" in str(report)


def test_a_safe_operator_that_is_too_steep_gets_a_bound():
    x = leaf(1.0, 1e-15)
    report = report_of(lambda: so.safe_div(1, x).sum())  # cause
    assert_blames(report, "safe_div", "backward")
    assert "min_abs=" in report.suggestion
    x.grad = None
    assert so.guard(lambda: so.safe_div(1, x, min_abs=0.1).sum()).item() == pytest.approx(11)


def test_a_huge_column_is_named_though_only_the_square_overflows():
    model, features = nn.Linear(3, 1), torch.tensor([[1.0, 2e16, 1.0], [1.0, 1e16, 1.0]])
    report = report_of(lambda: model(features).square().mean())  # cause
    assert_blames(report, "linear", "backward")
    assert "tensor 'features' has values up to 2e+16 in size (column 1)" in str(report)
    assert "safeops.masked_standardize" in report.suggestion


@pytest.mark.parametrize(("dtype", "slope"), [(torch.float32, 1.8e19), (torch.float16, 250.0)])
def test_large_gradients_whose_squares_fit_pass(dtype, slope):
    x = torch.zeros(100, dtype=dtype, requires_grad=True)
    assert so.guard(lambda: (x * slope).sum()) == 0
    assert report_of(lambda: (x * slope * 1.1).sum()).op == "mul"


def test_the_replay_draws_the_same_numbers_and_consumes_none():
    seen, x = [], leaf(0.0)

    def step():
        seen.append((torch.rand(()).item(), random.random()))
        return x.sqrt()

    report_of(step)
    following = torch.rand(())
    assert len(seen) == 2
    assert seen[0] == seen[1]
    torch.manual_seed(0)
    torch.rand(())
    assert following == torch.rand(())


def test_statistics_that_the_first_run_spoiled_are_not_blamed():
    norm, x = nn.BatchNorm1d(1), leaf([1.0], [-1.0])
    assert_blames(report_of(lambda: norm(x.log()).sum()), "log", "forward")  # cause
    assert norm.num_batches_tracked == 1


def test_parameters_inside_a_reentrant_checkpoint_are_checked():
    scale, x = leaf(0.0), leaf(1.0)

    def block(x):
        return x * scale.sqrt()  # cause

    report = report_of(lambda: checkpoint(block, x, use_reentrant=True))
    assert_blames(report, "sqrt", "backward")


def test_sparse_and_complex_gradients():
    table, z = nn.Embedding(3, 2, sparse=True), torch.tensor([1j], requires_grad=True)
    assert so.guard(lambda: table(torch.tensor([1])).sum() + z.abs()).isfinite()
    assert report_of(lambda: (table(torch.tensor([1])) * 0).sqrt().sum()).op == "sqrt"


def test_a_fault_that_the_replay_does_not_meet_still_raises():
    x = leaf(1.0)
    x.grad = torch.tensor([nan])
    with pytest.raises(so.NonFiniteError, match="a replay of the step was fine") as caught:
        so.guard(x.sqrt)  # cause
    assert_blames(caught.value.report, None, "backward")


def test_a_grad_scaler_still_skips_the_step_and_backs_off():
    model, x = nn.Linear(2, 1), torch.full((4, 2), 10.0)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    before = model.weight.clone()

    def step():
        with torch.autocast("cpu", torch.float16):
            return scaler.scale(model(x).float().square().mean())

    assert report_of(step).phase == "backward"
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**15
    assert torch.equal(model.weight, before)


def test_under_an_outer_autocast_a_nan_parameter_is_named():
    model = nn.Linear(2, 1)
    model.weight.data[0, 1] = nan
    with torch.autocast("cpu", torch.bfloat16):
        assert "parameter 'weight'" in str(report_of(lambda: model(torch.ones(2))))


def test_code_compiled_by_inductor():
    @torch.compile
    def loss(x):
        return x.acos().sum()  # cause

    good, bad = leaf(0.5, 0.0), leaf(0.5, 1.0)
    so.guard(lambda: loss(good))
    assert_blames(report_of(lambda: loss(bad)), "acos", "backward")


def test_the_error_survives_pickling():
    error = pickle.loads(pickle.dumps(so.NonFiniteError(report_of(leaf(0.0).sqrt))))
    assert error.report.op == "sqrt"
    assert "safeops.safe_sqrt" in str(error)


def test_a_loss_without_a_graph_is_refused():
    with torch.no_grad(), pytest.raises(ValueError, match="doesn't require grad"):
        so.guard(leaf(1.0).sqrt)


def test_it_says_so_when_it_cannot_see_the_gradients():
    x = leaf(0.0)
    x.register_post_accumulate_grad_hook(lambda x: setattr(x, "grad", None))
    with pytest.raises(RuntimeError, match="no gradient to check"):
        so.guard(x.sqrt)


def test_guard_and_audit_do_not_import_dynamo():
    program = (
        "import sys, torch, safeops as so\n"
        "so.guard(torch.ones((), requires_grad=True).sqrt)\n"
        "assert not so.audit(torch.sqrt, torch.ones(2)).ok\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
