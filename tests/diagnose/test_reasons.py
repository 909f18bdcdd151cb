"""The same operator gets other advice for another cause, and the report points to the source."""

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn, tensor

import safeops as so

from .support import assert_blames, inf, leaf, marked_line, nan, report_text


def place_in(step):
    return "{}:{}".format(*marked_line(step))


@pytest.mark.parametrize(
    ("value", "cause"), [(0.0, "edge"), (-1e-7, "edge"), (-0.5, "domain"), (-999.0, "domain")]
)
def test_the_distance_from_the_domain_decides(value, cause):
    report = so.explain(lambda: leaf(1.0, value).sqrt().sum())
    assert report.cause == cause
    assert ("safeops." in report.suggestion) == (cause == "edge")


def test_the_worst_element_decides_not_the_first():
    assert so.explain(lambda: leaf(-1e-9, 1.0, -3.0).sqrt().sum()).cause == "domain"


def test_a_value_far_outside_is_traced_to_its_line():
    def step():
        width = leaf(5.0, 1.0) - 3  # cause
        scaled = width / 2
        return scaled.log().sum()

    report = so.explain(step)
    assert report.cause == "domain"
    assert place_in(step) in str(report)


def test_a_value_far_outside_that_came_in_is_named():
    prices = tensor([3.0, -999.0])
    assert "tensor 'prices' are -999" in report_text(lambda: so.explain(lambda: prices.log().sum()))


@pytest.mark.parametrize("zero", [0, 0.0, tensor(0.0), tensor(3) // 4])
def test_a_setting_of_zero_gets_no_safe_division(zero):
    report = so.explain(lambda: leaf(1.0).sum() / zero)
    assert report.cause == "domain"
    assert "safeops" not in report.suggestion


@pytest.mark.parametrize(
    "move",
    [
        lambda p: p,
        lambda p: torch.cat([torch.ones(1), p]).flip(0),
        lambda p: p.expand(3, 2).t()[tensor([1])],
        lambda p: (p[:, None] @ torch.ones(1, 2)).mean(1).mul_(2),
    ],
)
def test_an_underflow_is_followed_through_other_calls(move):
    def step():
        p = leaf(0.0, -200.0).exp()  # cause
        return move(p).log().sum()

    report = so.explain(step)
    assert report.cause == "precision"
    assert f"exp underflows to 0 in float32, at {place_in(step)}" in " ".join(str(report).split())
    assert "safe_log" not in report.suggestion


def test_an_underflow_in_another_element_is_not_the_cause():
    def step():
        p = leaf(-200.0, 0.0).exp() * tensor([1.0, 0.0])
        return p[1].log()

    assert so.explain(step).cause == "edge"


def test_a_probability_that_a_mask_made_0_has_not_underflowed():
    scores = leaf(1.0, 2.0)
    step = lambda: scores.masked_fill(tensor([True, False]), -1e9).softmax(0).log().sum()  # noqa: E731
    assert so.explain(step).cause == "edge"


def test_a_bound_that_rounds_onto_the_edge():
    def step():
        p = leaf(2.0).clamp(max=1 - 1e-9)  # cause
        return (1 - p).log()

    assert f"clamp is rounded to 1 in float32, at {place_in(step)}" in report_text(
        lambda: so.explain(step)
    )


def test_an_underflow_in_a_tensor_too_large_to_keep():
    def step():
        p = torch.full((1100, 1000), -200.0, requires_grad=True).exp()  # cause
        return p.sum(1).log().sum()

    assert place_in(step) in str(so.explain(step))


def test_a_formula_is_not_recommended_where_it_computes_something_else():
    report = so.explain(lambda: F.softplus(leaf(1.0, -200.0), beta=3).log().sum())
    assert "log_softplus" not in report.suggestion


def test_weights_that_are_learned_are_no_mask():
    weights = leaf(0.0, 0.0)
    report = so.explain(lambda: (leaf(1.0, 2.0) * weights).sum() / weights.sum())
    assert "masked_mean" not in report.suggestion


def test_an_overflow_that_cancels_is_not_bounded():
    def step():
        terms = leaf([200.0, 120.0], [120.0, 200.0]).exp()
        return -(terms.diag() / terms.sum(1)).log().mean()

    report = so.explain(step, verify=True)
    assert report.verified
    assert "log space" in report.suggestion


def test_an_additive_mask_that_is_made_by_multiplying():
    report = so.explain(
        lambda: (leaf(1.0, 2.0) + tensor([0.0, 1.0]) * -inf).softmax(0)[0], verify=True
    )
    assert report.verified
    assert "safeops.safe_mul" in report.suggestion


def test_inside_a_distribution_the_users_line_and_the_transform_are_named():
    policy = D.TransformedDistribution(D.Normal(leaf(0.0), 1.0), D.TanhTransform())
    report = so.explain(lambda: policy.log_prob(tensor([-1.0])).sum())  # cause
    assert_blames(report, "atanh", "forward")
    assert "inside torch.distributions.TransformedDistribution.log_prob" in str(report)
    assert "safe_atanh" not in report.suggestion


def test_clipping_is_blamed_only_for_a_gradient_that_no_line_of_the_step_made():
    def step(x, backward):
        backward(x)
        nn.utils.clip_grad_norm_([x], 1.0)  # cause
        torch.optim.SGD([x]).step()
        return x.sum()

    report = so.explain(lambda: step(leaf(0.0), lambda x: setattr(x, "grad", tensor([inf]))))
    assert_blames(report, "clip_grad_norm_", "update")
    assert report.cause == "update"
    assert so.explain(lambda: step(leaf(0.0), lambda x: x.sqrt().backward())).op == "sqrt"


REFUSERS = {
    "scale": lambda x: D.Normal(0.0, x).entropy().sum(),
    "sample": lambda x: D.LogNormal(0.0, 1.0).log_prob(x).sum(),
    "multinomial": lambda x: x[torch.multinomial(x, 1)].sum(),
    "cholesky": lambda x: torch.linalg.cholesky(x.diag()).sum(),
}


@pytest.mark.parametrize("refuse", REFUSERS.values(), ids=REFUSERS)
class TestAStepThatRaises:
    def test_over_a_nan(self, refuse):
        def step():
            x = leaf(-1.0, 1.0).log()  # cause
            return refuse(x)

        text = report_text(lambda: so.explain(step))
        assert f"log makes NaN in the forward pass at {place_in(step)}" in text

    def test_over_a_negative_value(self, refuse):
        def step():
            x = leaf(1.0, 3.0) - 2  # cause
            return refuse(x)

        for tool in so.explain, so.guard:
            text = report_text(lambda tool=tool: tool(step))
            assert "cause: domain" in text
            assert place_in(step) in text

    def test_over_a_zero(self, refuse):
        def step():
            x = leaf(-200.0, -300.0).exp()  # cause
            return refuse(x)

        text = report_text(lambda: so.explain(step))
        assert "cause: precision" in text
        assert place_in(step) in text


def test_an_error_about_something_else_gets_no_note():
    with pytest.raises(RuntimeError, match="size") as caught:
        so.explain(lambda: leaf(1.0, 2.0) + torch.ones(3))
    assert not hasattr(caught.value, "__notes__")


def test_the_users_own_check_gets_the_last_nan():
    def step():
        x = leaf(nan) * 2  # cause
        assert x.isfinite().all()

    with pytest.raises(AssertionError) as caught:
        so.explain(step)
    assert place_in(step) in caught.value.__notes__[0]
