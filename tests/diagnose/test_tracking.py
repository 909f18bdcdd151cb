"""Only what reaches the loss or a gradient is blamed, element by element, in real model code."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import safeops as so

from .support import assert_blames, inf, leaf, marked_line, nan

CAUSAL = nn.Transformer.generate_square_subsequent_mask(3)


def test_a_healthy_step_has_an_empty_report():
    report = so.explain(lambda: leaf(1.0, 4.0).sqrt().sum())
    assert report.ok
    fields = report.phase, report.op, report.file, report.line, report.module, report.suggestion
    assert fields == (None,) * 6


@pytest.mark.parametrize(
    "mask",
    [
        lambda scores: scores + CAUSAL,
        lambda scores: scores.masked_fill(CAUSAL < 0, -inf),
        lambda scores: scores.clone().masked_fill_(CAUSAL < 0, -inf),
        lambda scores: torch.where(CAUSAL < 0, -inf, scores),
        lambda scores: scores + torch.full((3, 3), -inf).triu(1),
        lambda scores: scores + torch.ones(3, 3).tril().log(),
    ],
)
class TestCausalMask:
    def test_is_no_fault(self, mask):
        scores = torch.randn(2, 3, 3, requires_grad=True)
        assert so.explain(lambda: mask(scores).softmax(-1).square().sum()).ok

    def test_does_not_hide_a_fault_in_the_same_tensor(self, mask):
        x = torch.rand(2, 3, 3) + 1
        x[1, 2, 0] = -1

        def step():
            scores = x.requires_grad_().log()  # cause
            return mask(scores).softmax(-1).square().sum()

        assert_blames(so.explain(step), "log", "forward")


def test_a_transformer_with_a_causal_mask_is_no_fault():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16), torch.randn(3, 2, 8)
    assert so.explain(lambda: layer(x, src_mask=CAUSAL).square().mean()).ok


def test_an_additive_mask_made_before_the_step_is_not_the_cause():
    mask = torch.tensor([[0, -inf], [-inf, -inf]])
    scores = leaf([1.0, 2.0], [3.0, 4.0])
    report = so.explain(lambda: (scores + mask).softmax(-1).sum())  # cause
    assert_blames(report, "softmax", "forward")


def test_an_infinite_cell_of_data_is_the_cause():
    data, weight = torch.tensor([[1.0, inf], [2.0, 3.0]]), leaf(1.0, 1.0)
    assert_blames(so.explain(lambda: (data @ weight).sum()), "matmul", "input")  # cause


def test_an_infinite_constant_is_named_when_nothing_else_is_at_fault():
    x = leaf(1.0)
    assert_blames(so.explain(lambda: x + inf), "add", "forward")  # cause


@pytest.mark.parametrize(
    "drop",
    [
        lambda x: x[1:],
        lambda x: x[torch.tensor([1, 2])],
        lambda x: x[~x.isnan()],
        lambda x: x.nan_to_num(posinf=inf),
        lambda x: x.nansum(),
        lambda x: torch.where(x.isnan(), 0, x),
        lambda x: x.index_fill_(0, torch.tensor([0]), 0),
        lambda x: torch.cat([x, x]).gather(0, torch.tensor([1, 5])),
        lambda x: (x[:, None] @ torch.ones(1, 2))[1:],
    ],
)
class TestHarmlessNan:
    def test_is_no_fault(self, drop):
        labels, weight = torch.tensor([-1.0, 1.0, 4.0]), leaf(2.0)
        assert so.explain(lambda: (drop(labels.sqrt()) * weight).sum()).ok

    def test_is_not_blamed_for_a_later_fault(self, drop):
        labels, weight = torch.tensor([-1.0, 0.0, 4.0]), leaf(2.0)

        def step():
            roots = labels.sqrt()
            both = roots.reciprocal()  # cause
            return drop(both).sum() * weight

        assert_blames(so.explain(step), "reciprocal", "forward")


@pytest.mark.parametrize(("row", "op"), [(0, "sqrt"), (1, "log"), (2, "linear")])
def test_three_faults_in_one_tensor_stay_apart(row, op):
    weight = torch.full((2, 2), 1e20, requires_grad=True)

    def step():
        x = torch.tensor([[-1.0, 1.0], [1.0, 1.0], [1.0, 1.0]]).sqrt()
        x[1] = torch.tensor([-1.0, 1.0]).log()
        x[2] *= 1e20
        return F.linear(x, weight).t().contiguous()[:, row].sum()

    assert so.explain(step).op == op


def test_only_the_column_that_is_used_is_reported():
    table = torch.tensor([[nan, 1.0, 1.0], [1.0, 1.0, nan]])
    report = so.explain(lambda: table[:, 0].nansum() + (table[:, 2] * leaf(1.0)).sum())
    assert "at [1, 2] (column 2)" in str(report)


def test_data_from_numpy():
    array = np.array([[1.0, nan]], dtype=np.float32)
    report = so.explain(lambda: (torch.from_numpy(array) * leaf(1.0)).sum())  # cause
    assert_blames(report, "mul", "input")


def test_a_nan_written_behind_the_back_of_torch_is_not_blamed_on_its_reader():
    def step():
        x = torch.ones(2)
        x.numpy()[0] = nan
        return (x * leaf(1.0)).sum()  # cause

    assert_blames(so.explain(step), "mul", "input")


def test_in_place_operator_on_a_view():
    def step(value):
        x = leaf([1.0, 1.0], [1.0, value]) * 1
        x[:, 1].acos_()  # cause
        return x.add_(1)[1].sum()

    for value, phase in (2.0, "forward"), (1.0, "backward"):
        report = so.explain(lambda value=value: step(value))
        assert_blames(report, "acos", phase)
    assert "from acos(2)" in str(so.explain(lambda: step(2.0)))


def test_a_value_just_outside_the_domain_is_shown_in_full():
    assert "acos(1.00000012)" in str(so.explain(lambda: leaf(1.0000001).acos()))


def test_a_long_loop_of_harmless_faults():
    def step():
        rows = [torch.tensor([-1.0, 1.0]).sqrt() for _ in range(50)]
        return (torch.stack(rows) / torch.tensor([1.0, 0.0]))[:, 1].sum()  # cause

    assert_blames(so.explain(step), "div", "forward")


class Model(nn.Module):
    def __init__(self, layer, run=lambda block, x: block(x)):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True))
        self.block = nn.Sequential(nn.Linear(3, 3), layer)
        self.block[0].bias.data[0] = -10
        self.run = run

    def forward(self, x):
        return self.run(self.block, self.first(x)).sum()


class Scaled(nn.Module):
    """Has a fault in the gradient of `scale` alone."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x * self.scale.sqrt()  # cause


class Gate(nn.Module):
    def forward(self, x):
        return torch.where(x > 0, x.sqrt(), 0)  # cause


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("layer", "phase"), [(Scaled, "backward"), (Gate, "forward")])
def test_checkpointing(reentrant, layer, phase):
    model = Model(layer(), lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    report = so.explain(lambda: model(torch.ones(2, 3)))
    assert_blames(report, "sqrt", phase, layer)
    assert report.module == "block.1"
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_module_path_starts_at_a_model_that_is_never_called():
    model = Model(Scaled())
    assert so.explain(lambda: model.block(torch.ones(3)).sum()).module == "block.1"


def test_a_compiled_model():
    model = Model(Scaled())
    compiled = torch.compile(model, backend="aot_eager")
    compiled(torch.ones(2, 3))
    report = so.explain(lambda: compiled(torch.ones(2, 3)))
    assert_blames(report, "sqrt", "backward", Scaled)
    assert report.module == "block.1"


def test_a_gradient_penalty():
    def step():
        x = leaf(0.0, 0.0)
        (slope,) = torch.autograd.grad(x.square().sum(), x, create_graph=True)
        return (slope.square().sum().sqrt() - 1).square()  # cause

    assert_blames(so.explain(step), "sqrt", "backward")


def test_a_fault_in_the_backward_of_a_custom_function():
    class Odd(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (gradient - 1)  # cause

    assert_blames(so.explain(lambda: Odd.apply(leaf(1.0))), "div", "backward")


def test_a_float16_gradient_that_overflows():
    def step():
        with torch.autocast("cpu", torch.float16):
            hidden = F.linear(torch.full((2, 2), 100.0), leaf([0.01, 0.01]))  # cause
        return hidden.float().sum() * 1024

    report = so.explain(step)
    assert_blames(report, "linear", "backward")
    assert "bfloat16" in report.suggestion


def test_sparse_gradients():
    table = nn.Embedding(4, 2, sparse=True)
    table.weight.data.zero_()
    report = so.explain(lambda: table(torch.tensor([1, 1])).sqrt().sum())  # cause
    assert_blames(report, "sqrt", "backward")


def test_complex_values():
    z = torch.tensor([1j, 0], requires_grad=True)

    def step():
        inverse = 1 / z  # cause
        return torch.fft.fft(inverse).conj().abs().sum()

    assert_blames(so.explain(step), "div", "forward")


def test_a_function_transform():
    x = leaf([1.0], [0.0])
    report = so.explain(lambda: torch.vmap(torch.sqrt)(x).sum())  # cause
    assert_blames(report, "sqrt", "backward")


def test_an_input_is_named_inside_a_function_transform():
    x = leaf([1.0], [nan])
    assert "tensor 'x'" in str(so.explain(lambda: torch.vmap(lambda row: row * 2)(x).sum()))


def test_nan_data_in_an_lstm_is_found_though_its_sequence_is_unused():
    lstm, x = nn.LSTM(3, 4, num_layers=2), torch.randn(5, 2, 3)
    x[3, 1, 2] = nan
    assert_blames(so.explain(lambda: lstm(x)[0][:, 0].sum()), "lstm", "input")  # cause


def test_a_nan_that_is_written_as_a_number():
    report = so.explain(lambda: leaf(1.0).masked_fill(torch.tensor(True), nan))  # cause
    assert_blames(report, "masked_fill", "forward")
    assert "Python number" in report.suggestion


def test_a_tensor_subclass():
    x = TwoTensor(torch.ones(2), -torch.ones(2)).requires_grad_()
    assert_blames(so.explain(lambda: x.sqrt().sum()), "sqrt", "forward")  # cause


def test_a_loss_without_a_graph_is_still_checked():
    assert_blames(so.explain(lambda: torch.zeros(()).log()), "log", "forward")  # cause


def test_an_error_in_the_step_says_where_its_nan_came_from():
    def step():
        scale = leaf(-1.0).sqrt()  # cause
        return torch.distributions.Normal(0, scale, validate_args=True).log_prob(torch.ones(1))

    with pytest.raises(ValueError, match="scale") as caught:
        so.explain(step)
    (note,) = caught.value.__notes__
    assert "{}:{}".format(*marked_line(step)) in note


class TestSafeOperators:
    def test_their_intermediates_are_not_blamed(self):
        def step():
            x = leaf(-1.0, 0.0, 4.0)
            safe = so.safe_div(so.safe_sqrt(x), x) + so.stable_sigmoid(x * 1e3)
            return (safe + x.abs().sqrt()).sum()  # cause

        assert_blames(so.explain(step), "sqrt", "backward")

    @pytest.mark.parametrize(
        "operator",
        [
            lambda x: so.safe_sqrt(x),
            lambda x: so.safe_div(x, torch.tensor([0.0, 1.0, 0.0])),
            lambda x: so.safe_pow(x, 0),
            lambda x: so.safe_log(x),
            lambda x: so.masked_mean(x, torch.tensor([False, True, True])),
            lambda x: so.masked_softmax(x, torch.tensor([False, True, True])),
            lambda x: so.safe_norm(x),
            lambda x: so.sqrt_diff_loss(x, torch.ones(3)),
        ],
    )
    def test_a_nan_that_passes_through_keeps_its_origin(self, operator):
        def step():
            x = leaf(1.0, -1.0, 4.0).log()  # cause
            return operator(x).sum()

        assert_blames(so.explain(step), "log", "forward")

    def test_two_nans_that_pass_through_stay_apart(self):
        def step():
            harmless = leaf(-1.0, 1.0).sqrt()
            real = leaf(1.0, -1.0).log()  # cause
            return so.safe_pow(harmless + real, 0)[1]

        assert_blames(so.explain(step), "log", "forward")

    def test_masked_padding_is_no_fault(self):
        x = leaf(1.0, nan)
        assert so.explain(lambda: so.masked_mean(x, torch.tensor([True, False]))).ok

    def test_one_that_is_the_cause_is_named(self):
        def step():
            logits = leaf([1.0, 2.0]).masked_fill(torch.tensor([True, False]), -inf)
            return so.cross_entropy(logits, torch.tensor([0]))  # cause

        assert_blames(so.explain(step), "cross_entropy", "forward")


@pytest.mark.parametrize("tool", ["explain", "guard"])
@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (torch.ones(()), TypeError, "step must be a function"),
        (lambda: 1.0, TypeError, "floating-point tensor, got float"),
        (lambda: torch.tensor(1), TypeError, "got a torch.int64 tensor"),
        (lambda: leaf(1.0, 2.0), ValueError, r"one element, got shape \(2,\)"),
    ],
)
def test_a_wrong_call(tool, step, error, message):
    with pytest.raises(error, match=f"{tool}: .*{message}"):
        getattr(so, tool)(step)
