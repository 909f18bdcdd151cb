import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safeops as so

from .support import assert_blames, nan


def vectors():
    return torch.rand(3, 4) + 0.5


def distance(a, b):
    return (a - b).square().sum(1).sqrt()  # cause


def midpoint_direction(a, b):
    return (a + b) / (a + b).norm(dim=1, keepdim=True).add(a.eq(0).float())  # cause


def relative_to_spread(x):
    spread = x.amax(1, True) - x.amin(1, True)
    return x / spread.where(x.ne(0) & x.ne(1) & (x.abs() > 1e-20), 1)  # cause


def mean_of_kept(x, mask):
    return (x * mask).sum(1) / mask.sum(1)  # cause


def softplus(x):
    return x.exp().log1p()  # cause


def shifted_root(x):
    return (x + 1e-8).clamp(max=4).where(x > -1, 1).sqrt()  # cause


def guarded_inverse_length(x):
    return x.square().sum().where(x.ne(0).any(), 1).rsqrt()  # cause


def overlap(a, b):
    return (a * b).sum() / (a.abs().sum() + b.abs().sum())  # cause


FAULTY = [
    (distance, lambda: (vectors(), vectors()), "sqrt", "backward", "b equal to a"),
    (midpoint_direction, lambda: (vectors(), vectors()), "div", "forward", "b opposite to a"),
    (relative_to_spread, lambda: (vectors(),), "div", "forward", "x constant along each row"),
    (mean_of_kept, lambda: (vectors(), vectors() > 0), "div", "forward", "mask all False"),
    (mean_of_kept, lambda: (vectors(), vectors().ceil().long()), "div", "forward", "mask all 0"),
    (softplus, lambda: (vectors(),), "exp", "forward", "x huge"),
    (shifted_root, lambda: (vectors(),), "sqrt", "forward", "x slightly negative in one element"),
    (guarded_inverse_length, lambda: (vectors(),), "rsqrt", "forward", "x tiny"),
    (overlap, lambda: (vectors(), vectors()), "div", "forward", "a and b all zeros"),
]
WHOLE_FORMULAS = {
    mean_of_kept: "safeops.masked_mean",
    softplus: "safeops.stable_softplus",
    guarded_inverse_length: "torch.float64",  # the squares underflow, so safe_rsqrt would give 0
}


@pytest.mark.parametrize(("fn", "examples", "op", "phase", "case"), FAULTY)
def test_one_finding_that_can_be_reproduced(fn, examples, op, phase, case):
    report = so.audit(fn, *examples())
    assert not report.ok
    (finding,) = report.findings
    assert_blames(finding, op, phase, fn)
    assert finding.case == case
    assert WHOLE_FORMULAS.get(fn, f"safeops.safe_{op}") in finding.suggestion
    assert case in str(report)

    assert all(x.isfinite().all() for x in finding.inputs)
    result = fn(*finding.inputs)
    gradients = torch.autograd.grad(result.sum(), [x for x in finding.inputs if x.requires_grad])
    assert not all(x.isfinite().all() for x in (result, *gradients))


def test_each_cause_has_its_own_finding():
    def loss(a, b):
        first = a.log()
        return first + b.acos()

    report = so.audit(loss, vectors(), vectors() / 2)
    assert [finding.op for finding in report.findings] == ["log", "acos"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("fn", [F.mse_loss, F.l1_loss, F.binary_cross_entropy_with_logits])
def test_sound_losses_pass(fn, dtype):
    report = so.audit(fn, torch.randn(3, 4, dtype=dtype), torch.rand(3, 4, dtype=dtype))
    assert report.ok, report


def test_class_indices_stay_in_range():
    report = so.audit(F.cross_entropy, torch.randn(3, 4), torch.tensor([0, 3, 1]))
    assert report.ok
    assert "refused" not in str(report)


def test_the_suggestion_passes_the_audit():
    def mended(a, b):
        return so.safe_sqrt((a - b).square().sum(1))

    assert so.audit(mended, vectors(), vectors()).ok
    assert so.audit(so.sqrt_diff_loss, vectors(), vectors()).ok


def test_inputs_that_the_function_refuses_are_no_findings():
    def checked_log(x):
        if (x < 1e-3).any():
            raise ValueError("x must be positive")
        return x.log()

    report = so.audit(checked_log, vectors())
    assert report.ok
    assert "refused" in str(report)
    assert "x all zeros" in report.refused
    assert "x all ones" not in report.refused
    with pytest.raises(ValueError, match="x must be positive"):
        so.audit(checked_log, -vectors())


def test_nested_arguments_and_results():
    def loss(batch, power):
        return {"count": torch.tensor(1), "terms": [batch["x"] ** power]}

    (finding,) = so.audit(loss, {"x": vectors(), "name": "train"}, 0.5).findings
    assert finding.case == "batch['x'] all zeros"
    assert finding.inputs[0]["name"] == "train"
    assert finding.inputs[1] == 0.5


def test_a_torch_function_is_located_at_the_audit():
    (finding,) = so.audit(torch.log, torch.tensor(2.0)).findings  # cause
    assert_blames(finding, "log", "forward")


def test_nothing_is_changed():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(3, 4, requires_grad=True)
    before = copy.deepcopy((x, model.state_dict(), torch.get_rng_state()))
    assert so.audit(model, x).ok
    after = (x, model.state_dict(), torch.get_rng_state())
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert all(tensor.grad is None for tensor in (x, *model.parameters()))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(2),), TypeError, "fn must be callable"),
        ((torch.sqrt, 2.0), ValueError, "no tensor to vary"),
        ((softplus, torch.tensor(nan)), ValueError, "the example for x holds NaN"),
        ((torch.sum, torch.ones(2).to_sparse()), TypeError, "audit: .* must be a dense"),
        ((torch.sum, torch.ones(2).to(torch.float8_e5m2)), TypeError, "audit: .* must be a dense"),
        ((torch.sum, torch.ones(2, device="meta")), TypeError, "audit: .* must be a dense"),
        ((lambda x: x.item(), torch.ones(())), TypeError, "must return a tensor"),
    ],
)
def test_a_wrong_call(arguments, error, message):
    with pytest.raises(error, match=message):
        so.audit(*arguments)
