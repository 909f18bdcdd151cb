"""Common faults: `explain` names the operator and the line, and its suggestion mends the step.

Each case takes `mended`, which switches to the code that the suggestion asks for.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safeops as so

from .support import assert_blames, inf, leaf, nan

CASES = []


def case(op, phase, suggests, shows=""):
    def register(step):
        CASES.append(pytest.param(step, op, phase, suggests, shows, id=step.__name__))
        return step

    return register


@case("sqrt", "forward", "safeops.safe_sqrt", "1 of 3 results is NaN, at [1], from sqrt(-0.0001)")
def negative_label(mended):
    sqrt = so.safe_sqrt if mended else torch.sqrt
    prediction, label = leaf(0.5, 1.0, 2.0), torch.tensor([1.0, -1e-4, 4.0])
    return (
        0.1 * (prediction - label).abs().mean()
        + (
            prediction.sqrt()  # the same operator, on good values
            - sqrt(label)  # cause
        )
        .pow(2)
        .mean()
    )


def table_with(value):
    table = torch.linspace(-1, 1, 24).reshape(6, 4).clone()
    table[[1, 4], 2] = value
    return table


NAN_TABLE, HUGE_TABLE = table_with(nan), table_with(2e16)


@case("linear", "input", "torch.nan_to_num", "the first is NaN, at [1, 2] (column 2)")
def nan_cells(mended):
    features = torch.nan_to_num(NAN_TABLE) if mended else NAN_TABLE
    return nn.Linear(4, 1)(features).square().mean()  # cause


@case("pow", "forward", "safeops.masked_standardize", "values up to 2e+16 in size (column 2)")
def huge_column(mended):
    features = so.masked_standardize(HUGE_TABLE, None, dim=0) if mended else HUGE_TABLE
    error = nn.Linear(4, 1)(features) - 1
    return (error**2).mean() + 10 * (error**4).mean()  # cause


@case("div", "forward", "safeops.safe_normalize", "from div(0, 0)")
def zero_norm(mended):
    x = leaf([3.0, 4.0], [0.0, 0.0])
    return (so.safe_normalize(x) if mended else x / x.norm(dim=1, keepdim=True)).sum()  # cause


@case("div", "forward", "safeops.safe_div", "from div(2, 0)")
def zero_denominator(mended):
    x, y = leaf(1.0, 2.0), leaf(1.0, 0.0)
    return (so.safe_div(x, y) if mended else x / y).sum()  # cause


@case("mean", "forward", "safeops.masked_mean", "float32 [0], empty")
def empty_mean(mended):
    x = leaf(1.0, 2.0)
    return so.masked_mean(x, x > 5) if mended else x[x > 5].mean()  # cause


@case("div", "forward", "safeops.masked_mean")
def empty_weighted_mean(mended):
    x, mask = leaf(1.0, 2.0), torch.zeros(2)
    return so.masked_mean(x, mask) if mended else (x * mask).sum() / mask.sum()  # cause


@case("softmax", "forward", "safeops.masked_softmax", "the first is NaN, at [1, 0]")
def fully_masked_row(mended):
    scores, keep = leaf([1.0, 2.0], [3.0, 4.0]), torch.tensor([[True, False], [False, False]])
    masked = scores.masked_fill(~keep, -inf)
    weights = so.masked_softmax(scores, keep) if mended else masked.softmax(-1)  # cause
    return (weights * scores).sum()


@case("exp", "forward", "safeops.stable_sigmoid", "a gradient, though the loss is finite")
def sigmoid_by_hand(mended):
    x = leaf(0.0, 100.0)
    return (so.stable_sigmoid(-x) if mended else 1 / (1 + torch.exp(x))).sum()  # cause


@case("exp", "forward", "safeops.stable_softplus", "exp overflows float32")
def softplus_by_hand(mended):
    x = leaf(0.0, 100.0)
    return (so.stable_softplus(x) if mended else torch.log(1 + x.exp())).sum()  # cause


@case("exp", "forward", "safeops.safe_softmax")
def softmax_by_hand(mended):
    x = leaf(0.0, 100.0)
    if mended:
        return so.safe_softmax(x, 0)[1]
    powers = x.exp()  # cause
    return (powers / powers.sum())[1]


@case("acos", "backward", "safeops.safe_acos", "1 of 2 gradients is inf, at [1], from acos(1)")
def acos_of_one(mended):
    x = leaf(0.5, 1.0)
    angle = so.safe_acos(x) if mended else torch.acos(x)  # cause
    return angle.sum()


@case("sqrt", "backward", "safeops.safe_sqrt", "from sqrt(0)")
def sqrt_of_zero(mended):
    x = leaf(4.0, 0.0)
    root = so.safe_sqrt(x) if mended else x.sqrt()  # cause
    return root.sum()


@case("pow", "backward", "safeops.safe_pow", "from pow(0, 0.5)")
def zero_to_the_half(mended):
    x = leaf(4.0, 0.0)
    root = so.safe_pow(x, 0.5) if mended else x**0.5  # cause
    return root.sum()


@case("sqrt", "forward", "safeops.safe_sqrt(x)", "discarded")
def unused_branch(mended):
    x = leaf(4.0, -1.0)
    root = so.safe_sqrt(x) if mended else x.sqrt()  # cause
    return torch.where(x > 0, root, -x).sum()


@case("log", "backward", "safeops.safe_log", "from log(0)")
def unused_branch_at_a_pole(mended):
    x = leaf(4.0, 0.0)
    logarithm = so.safe_log(x) if mended else x.log()  # cause
    return torch.where(x > 0, logarithm, x).sum()


@case("linear", "forward", "torch.bfloat16", "linear overflows float16")
def float16_overflow(mended):
    x, weight = torch.full((2, 4), 300.0), torch.full((3, 4), 100.0, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16 if mended else torch.float16):
        hidden = F.linear(x, weight)  # cause
    return hidden.float().mean()


@case("cross_entropy", "forward", "safeops.cross_entropy")
def every_label_ignored(mended):
    loss = so.cross_entropy if mended else F.cross_entropy
    return loss(leaf([1.0, 2.0]), torch.tensor([-100]))  # cause


@case("mul", "forward", "safeops.safe_mul", "from mul(0, -inf)")
def entropy_with_a_banned_class(mended):
    logits, keep = leaf(1.0, 2.0, 3.0), torch.tensor([True, True, False])
    masked = logits.masked_fill(~keep, -inf)
    log_p = masked.log_softmax(0)
    if mended:
        return -so.safe_mul(log_p.exp(), log_p).sum()
    return -(log_p.exp() * log_p).sum()  # cause


@case("amax", "forward", "safeops.masked_amax")
def maximum_of_nothing(mended):
    x, keep = leaf([1.0, 2.0], [3.0, 4.0]), torch.tensor([[True, False], [False, False]])
    masked = x.masked_fill(~keep, -inf)
    top = so.masked_amax(x, keep, 1) if mended else masked.amax(1)  # cause
    return top.sum()


@pytest.mark.parametrize(("step", "op", "phase", "suggests", "shows"), CASES)
class TestCase:
    def test_is_explained(self, step, op, phase, suggests, shows):
        report = so.explain(lambda: step(mended=False))
        assert_blames(report, op, phase, step)
        assert suggests in report.suggestion
        assert shows in str(report)
        assert len(str(report).splitlines()) <= 10

    def test_is_mended_by_the_suggestion(self, step, op, phase, suggests, shows):
        report = so.explain(lambda: step(mended=True))
        assert report.ok, report


def test_parameters_that_were_nan_before_the_step():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), torch.ones(3, 2)
    good_weights = {name: value.clone() for name, value in model.state_dict().items()}
    model[1].bias.data.fill_(nan)

    def step():
        return model(x).sum()  # cause

    report = so.explain(step)
    assert_blames(report, "linear", "input")
    assert report.module == "1"
    assert "parameter '1.bias'" in str(report)
    assert "safeops.guard" in report.suggestion
    model.load_state_dict(good_weights)
    assert so.guard(step).isfinite()


def test_attention_over_nothing_but_padding():
    attention, x = nn.MultiheadAttention(4, 2, batch_first=True), torch.randn(2, 3, 4)
    padding = torch.tensor([[False, False, True], [True, True, True]])

    def step(**options):
        return attention(x, x, x, key_padding_mask=padding, **options)[0].sum()  # cause

    report = so.explain(step)
    assert_blames(report, "multi_head_attention_forward", "forward")
    assert "need_weights=False" in report.suggestion
    assert so.explain(lambda: step(need_weights=False)).ok
