"""A large plain call goes block by block, which changes no result and bounds its memory."""

import pytest
import torch
import torch.nn.functional as F

import safeops as so
from safeops._engine.backends import blocks, shortcuts

from .vectors.allocations import allocated


@pytest.fixture(params=["shortcut", "definition"])
def in_blocks(request, monkeypatch):
    """`in_blocks(call)` makes the call with every tensor counting as large."""
    if request.param == "definition":
        monkeypatch.setattr(shortcuts, "accepts", lambda *_: False)

    def run(call):
        with monkeypatch.context() as patch:
            patch.setattr(blocks, "MAX_UNSPLIT_ON_CPU", 0)
            patch.setattr(blocks, "_CPU_BLOCK", 13)
            return call()

    return run


def assert_same(in_blocks, call):
    torch.testing.assert_close(in_blocks(call), call(), equal_nan=True)


def test_every_operator(spec, in_blocks):
    for dtype in (torch.float32, torch.bfloat16):
        inputs, extras = spec.ordinary(dtype, shape=(7, 5))
        assert_same(in_blocks, lambda: spec.evaluate(inputs, extras, 0.5))  # noqa: B023
    for edge in spec.edges(torch.float32):
        operands = spec.materialise(edge, torch.float32, "cpu")
        assert_same(in_blocks, lambda: spec.evaluate(*operands))  # noqa: B023


LABELS = torch.tensor([-100, -100, -100, 2, 0, 1, 4])
WEIGHTS = torch.tensor([0.0, 0.0, 0.0, 2.0, 0.5, 0.0, 1.0])
CALLS = {
    "ignored blocks": lambda x: so.cross_entropy(x, LABELS, weight=WEIGHTS[2:]),
    "all ignored": lambda x: so.cross_entropy(x, torch.full((7,), -100)),
    "smoothed sum": lambda x: so.cross_entropy(x, LABELS, label_smoothing=0.1, reduction="sum"),
    "unreduced": lambda x: so.cross_entropy(x, LABELS, mask=WEIGHTS, reduction="none"),
    "batchmean": lambda x: so.kl_div(x, x.detach().abs(), reduction="batchmean"),
    "weighted columns": lambda x: so.masked_mean(x, WEIGHTS[:, None], 0),
    "filled": lambda x: so.masked_mean(x, x > 99, fill=7),
    "overflowing sum": lambda x: so.masked_sum(x.abs().clamp_max(1) * 3e38, None),
    "overflowing blocks": lambda x: so.safe_mean(x.abs().clamp_max(1) * 3e38),
    "broadcast target": lambda x: so.softmax_kl(x, x[0] * 2),
    "transposed": lambda x: so.safe_softmax(x.T, 0),
}


@pytest.mark.parametrize("name", CALLS)
def test_options(name, in_blocks):
    x = torch.randn(7, 5, requires_grad=True)

    def call():
        value = CALLS[name](x)
        (slope,) = torch.autograd.grad(value, x, value.detach().cos(), retain_graph=True)
        return value, slope, torch.autograd.grad(value.sum(), x, create_graph=True)

    assert_same(in_blocks, call)


def test_a_float16_gradient_still_overflows_for_grad_scaler(in_blocks):
    x = torch.full((7, 5), 6e4, dtype=torch.float16, requires_grad=True)

    def call():
        return torch.autograd.grad(so.mse_loss(x, -x.detach()), x, x.new_tensor(30))[0]

    assert in_blocks(call).isinf().all()


@pytest.mark.parametrize(
    ("safe", "unsafe"),
    [
        (
            lambda x, y: so.cross_entropy(x, y.argmax(1)),
            lambda x, y: F.cross_entropy(x, y.argmax(1)),
        ),
        (so.softmax_kl, lambda x, y: (y.softmax(1) * (y.log_softmax(1) - x.log_softmax(1))).sum(1)),
    ],
    ids=["cross_entropy", "softmax_kl"],
)
def test_large_logits_need_no_more_memory_than_in_torch(safe, unsafe):
    x, y = torch.randn(2, 256, 32000, dtype=torch.bfloat16)
    x.requires_grad_()

    def peak(loss):
        return allocated(lambda: torch.autograd.grad(loss(x, y).sum(), x))[1]

    assert peak(safe) <= peak(unsafe)
