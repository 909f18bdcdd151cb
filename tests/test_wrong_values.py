"""Where no value may be read, a wrong one trips an assertion."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import safeops as so
from safeops._engine.compat import CAN_FUSE

from .gpu.disguise import as_gpu, uncompiled

LOGITS = torch.tensor([[0.5, 0.0, 1.0], [1.0, 2.0, 3.0]])
LABELS = torch.tensor([2, 0])
CLASS_LOSSES = {
    "plain": so.cross_entropy,
    "smoothed": lambda x, y: so.cross_entropy(x, y, label_smoothing=0.1),
    "focal": so.softmax_focal_loss,
}


def _compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


def _batched(function):
    return lambda *xs: torch.func.vmap(function)(*(x[None] for x in xs))[0]


def _in_a_gpu_kernel(function):
    def call(*xs):
        with as_gpu(), uncompiled(), so.set_fusion("on"):
            return function(*xs)

    return call


@pytest.mark.parametrize("unread", [_compiled, _batched])
@pytest.mark.parametrize("name", CLASS_LOSSES)
def test_a_class_out_of_range(name, unread):
    loss, x = unread(CLASS_LOSSES[name]), LOGITS.clone().requires_grad_()
    for labels in (LABELS, torch.tensor([-100, 2])):
        torch.testing.assert_close(loss(x, labels), CLASS_LOSSES[name](x, labels))
    for stray in (3, -1, 2**32):
        with pytest.raises(RuntimeError, match="target must be a class from 0"):
            loss(x, torch.tensor([0, stray]))


def test_a_masked_out_class_may_be_anything():
    def loss(labels):
        return so.cross_entropy(LOGITS, labels, mask=torch.tensor([True, False]))

    torch.testing.assert_close(_compiled(loss)(torch.tensor([2, 99])), loss(LABELS))


WEIGHTED = {
    "masked_mean": lambda w: so.masked_mean(LOGITS, w[:, None]),
    "masked_var": lambda w: so.masked_var(LOGITS, w[:, None]),
    "mse_loss": lambda w: so.mse_loss(LOGITS, LOGITS.flip(0), mask=w[:, None]),
    "rmse_loss": lambda w: so.rmse_loss(LOGITS, LOGITS.flip(0), mask=w[:, None]),
    "dice_loss": lambda w: so.dice_loss(LOGITS / 3, LOGITS / 4, mask=w[:, None]),
    "cross_entropy": lambda w: so.cross_entropy(LOGITS, LABELS, mask=w),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_an_additive_mask_as_weights(name):
    call = _batched(WEIGHTED[name])
    for banned in (-1.0, -1e4, -torch.inf):
        with pytest.raises(RuntimeError, match=f"{name}: a float mask holds weights"):
            call(torch.tensor([0.0, banned]))
    expected = WEIGHTED[name](torch.tensor([2.0, 0.0]))
    torch.testing.assert_close(call(torch.tensor([2.0, -1e-7])), expected)


@pytest.mark.parametrize("unread", [lambda f: _compiled(f, "inductor"), _in_a_gpu_kernel])
def test_compiled_code_keeps_the_assertion(unread):
    if not CAN_FUSE:
        pytest.skip("this torch is too old to fuse")
    call = unread(lambda x, w: so.masked_sum(x, w))
    assert call(torch.ones(2, requires_grad=True), torch.tensor([2.0, 0.0])) == 2
    with pytest.raises(RuntimeError, match="a float mask holds weights"):
        call(torch.ones(2, requires_grad=True), torch.tensor([0.0, -1e9]))


def test_an_accelerator_gets_the_assertion():
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._assert_async.msg:
                messages.append(args[1])
            return func(*args, **(kwargs or {}))

    messages = []
    with Record():
        so.cross_entropy(LOGITS.to("meta"), LABELS.to("meta"), mask=torch.ones(2, device="meta"))
    assert ["weights" in text for text in messages] == [True, False]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("mode", ["auto", "off"])
@pytest.mark.parametrize(
    "call", ["cross_entropy(x, -x[:, 0].long(), label_smoothing=0.1)", "masked_mean(x, -x)"]
)
def test_on_a_gpu(call, mode):
    """The assertion ends the CUDA context, so it gets a process of its own."""
    program = (
        f"import torch, safeops as so\nso.set_fusion({mode!r})\n"
        f"x = torch.ones(2, 3, device='cuda')\nprint(so.{call})"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode
    assert "device-side assert" in done.stderr
    assert "ordinary torch ops" not in done.stderr
