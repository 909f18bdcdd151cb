"""A rule matches what a line means, however it is spelled, and answers in that line's names."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor

import safeops as so

from .support import assert_blames, leaf, report_text

SINCS = [
    lambda t: t.sin() / t,
    lambda t: torch.div(input=torch.sin(t), other=t),
    lambda t: t.sin() * t.reciprocal(),
    lambda t: t**-1 * t.sin(),
    lambda t: (1 / t) * t.sin(),
    lambda t: t.sin().div_(t),
    lambda t: (t + 3) * t.sin() / t,
    lambda t: (t / 2).sin() / t,
    lambda t: (t * 0.5).sin() / (t * 0.5),
]
UNIT_VECTORS = [
    lambda x: x / x.norm(),
    lambda x: x / torch.linalg.vector_norm(x),
    lambda x: x * (x * x).sum().rsqrt(),
    lambda x: x * x.square().sum() ** -0.5,
    lambda x: x.clone().div_(x.pow(2).sum().sqrt()),
    lambda x: 3 * x / (x**2).sum() ** 0.5,
]
SOFTPLUSES = [
    lambda x: (1 + x.exp()).log(),
    lambda x: torch.log1p(torch.exp(x)),
    lambda x: x.exp().add(1).log_(),
    lambda x: (x.exp() - -1).log(),
]


@pytest.mark.parametrize(
    ("formula", "at", "operator"),
    [
        *((f, 0.0, "stable_sinc") for f in SINCS),
        *((f, 0.0, "safe_normalize") for f in UNIT_VECTORS),
        *((f, 100.0, "stable_softplus") for f in SOFTPLUSES),
    ],
)
def test_every_spelling_gets_the_same_operator(formula, at, operator):
    assert f"safeops.{operator}(" in so.explain(lambda: formula(leaf(at, at)).sum()).suggestion


def test_the_fix_is_code_for_that_line():
    angle, axis = leaf(0.0, 1.0), tensor([2.0, 3.0])
    report = so.explain(lambda: (axis * (angle / 2).sin() / angle).sum())
    formula, _, code = report.suggestion.removeprefix("in place of ").partition(", write ")
    assert formula == "axis * (angle / 2).sin() / angle"
    names = {"safeops": so, "math": math, "angle": angle, "axis": axis}
    assert eval(code, names).tolist() == pytest.approx([1, 3 * math.sin(0.5)])


def test_a_fix_does_not_run_the_model_twice():
    model, x = nn.Identity(), leaf(0.0, 200.0)

    def step():
        p = model(x).softmax(-1)
        return p.log().sum()

    assert so.explain(step).suggestion.endswith(
        "Keep model(x) in a variable, so that it isn't run twice"
    )


def test_of_two_alike_on_a_line_the_one_at_fault_is_named():
    good, bad = leaf(1.0), leaf(0.0)
    assert so.explain(lambda: good.sqrt() + bad.sqrt()).suggestion == "use safeops.safe_sqrt(bad)"
    assert so.explain(lambda: bad.sqrt() + good.sqrt()).suggestion == "use safeops.safe_sqrt(bad)"


def test_source_stays_text_and_may_be_missing():
    batch = {"{fix} {0}": leaf(0.0)}
    report = so.explain(lambda: batch["{fix} {0}"].sqrt())
    assert report.suggestion == "use safeops.safe_sqrt(batch['{fix} {0}'])"
    assert (
        so.explain(eval("lambda: x.sqrt()", {"x": leaf(0.0)})).suggestion == "use safeops.safe_sqrt"
    )


def test_an_operator_in_place_is_blamed_for_its_own_gradient():
    def step():
        degree = torch.zeros(2).index_add_(0, tensor([0, 1]), leaf(2.0, 0.0))
        scale = degree.pow_(-0.5)  # cause
        return scale.masked_fill_(scale.isinf(), 0).sum()

    assert_blames(report := so.explain(step, verify=True), "pow", "backward", step)
    assert "safeops.safe_pow(degree, -0.5)" in report.suggestion


def _unseen(function, tensor):
    result = torch.empty_like(tensor)
    with np.errstate(all="ignore"):
        result.numpy()[:] = function(tensor.detach().numpy())
    return result


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return _unseen(np.sqrt, x)

    @staticmethod
    def backward(ctx, grad):
        return _unseen(lambda g: g / 2 / np.sqrt(ctx.saved_tensors[0].detach().numpy()), grad)


@pytest.mark.parametrize(("value", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_a_kernel_that_torch_cannot_see_is_named_if_it_made_the_nan(value, phase):
    def step():
        roots = Root.apply(leaf(4.0, value) * 1)  # cause
        return torch.cat([roots, roots]).sum()

    assert_blames(so.explain(step), "Root", phase, step)


def test_a_nan_is_followed_through_such_a_kernel():
    def step():
        logs = leaf(4.0, -1.0).log()  # cause
        return Root.apply(logs).clone().sum()

    assert_blames(so.explain(step), "log", "forward", step)


def test_the_terms_of_a_contrastive_loss_underflow():
    def step():
        logits = leaf([0.0, -300, -400], [-300, 0, -500], [-400, -500, 0])
        terms = logits.exp() * (1 - torch.eye(3))
        return terms.sum(1).log().mean()

    report = so.explain(step, verify=True)
    assert (report.cause, report.verified) == ("precision", True)
    assert "safeops.masked_logsumexp(logits" in report.suggestion


def test_a_singular_matrix_is_no_overflow():
    report = so.explain(lambda: (leaf(1.0) * torch.ones(2, 2)).logdet())
    assert str(report).startswith("logdet makes -inf") and "overflow" not in str(report)


def test_the_forces_on_an_isolated_atom():
    def step():
        field = leaf([1.0, 2.0], [0.0, 0.0])
        (forces,) = torch.autograd.grad(field.norm(dim=1).tanh().sum(), field, create_graph=True)
        return (forces - 1).square().sum()

    report = so.explain(step, verify=True)
    assert report.verified and "safeops.safe_norm(field" in report.suggestion


def test_labels_that_resampling_took_below_0():
    labels = tensor([-4e-7, 1.0, -0.02, -0.01])
    text = report_text(lambda: so.explain(lambda: (leaf(1.0) - (labels + 1e-10).sqrt()).sum()))
    assert "cause: edge" in text and "safeops.safe_sqrt(labels + 1e-10)" in text
    assert "sqrt(-0.02)" in text and "e-07" not in text


@pytest.mark.parametrize("rows", [5, 50_000])
def test_verify_weighs_the_rows_at_fault(rows):
    """The root of a square has the slope of the line, which `safe_sqrt` would take away."""
    x = torch.rand(rows).add(1).index_fill(0, tensor(0), 0)
    bias = leaf(0.0)
    assert so.explain(lambda: (x + bias).sqrt().square().mean(), verify=True).verified is False


def test_a_bounded_function_is_no_pole():
    slowly = so.explain(lambda: (leaf(0.0) ** 0.05).sum(), verify=True)
    assert "without bound" not in str(slowly) and "safe_pow" in slowly.suggestion
    assert "without bound" in so.explain(lambda: leaf(0.0).log().sum(), verify=True).suggestion


def test_a_wider_dtype_is_tried_on_the_lines_that_are_named():
    def step():
        x = leaf(300.0, dtype=torch.float16)
        square = x * x  # cause
        return (square * 1e-3).float()

    report = so.explain(step, verify=True)
    assert report.verified and f"too narrow for line {report.line} of" in report.suggestion


def test_an_optimizer_is_run_again_with_its_arguments_and_counters():
    class Corrected(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, scale):
            for p in self.param_groups[0]["params"]:
                count = self.state[p].setdefault("count", -2)
                p -= scale * p.grad / count  # cause
                self.state[p]["count"] += 1

    model = nn.Linear(2, 1)
    optimizer = Corrected(model.parameters(), {})
    with pytest.raises(so.NonFiniteError) as caught, so.detect():
        for _ in range(3):
            optimizer.zero_grad()
            F.mse_loss(model(torch.ones(2)), torch.ones(1)).backward()
            optimizer.step(0.1)
    assert_blames(caught.value.report, "div", "update", Corrected)
    assert optimizer.state[model.bias]["count"] == 1


@pytest.mark.parametrize("features", [3, 2**19])  # the larger is too large to compute again
@pytest.mark.parametrize(
    ("mean", "operator"),
    [
        (lambda x, mask: (x * mask).sum() / mask.sum(), "safe_div"),
        (lambda x, mask: (x * mask).sum((1, 2)) / mask.sum((1, 2)), "safe_div"),
        (lambda x, mask: (x * mask).sum(1) / mask.sum(1), "masked_mean"),
    ],
)
def test_a_fix_keeps_the_scale_of_a_mean_whose_mask_is_broadcast(mean, operator, features):
    x, mask = torch.ones(2, 5, features, requires_grad=True), torch.zeros(2, 5, 1)
    report = so.explain(lambda: mean(x, mask).sum())
    assert f"safeops.{operator}(" in report.suggestion


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: (x - x.mean(0)) / x.std(1, keepdim=True),
        lambda x, y: (x * y).sum(0) / (x.norm(dim=1) * y.norm(dim=1)),
        lambda x, y: (x * y).sum(1) / (x.norm(p=1, dim=1) * y.norm(p=1, dim=1)),
        lambda x, y: (x * y.detach()).sum(1) / y.detach().sum(0),
    ],
)
def test_a_formula_with_other_axes_or_another_norm_is_not_replaced_whole(formula):
    x, y = (torch.zeros(4, 4, requires_grad=True) for _ in range(2))
    assert "safeops.safe_div(" in so.explain(lambda: formula(x, y).sum()).suggestion
