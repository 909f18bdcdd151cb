"""`set_fusion`, and compiling without disturbing the caller."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import safeops as so
from safeops._engine import compat, fusion
from safeops._engine.fusion import kernels, plans

from .. import paths

pytestmark = pytest.mark.xdist_group("layouts")


def is_fused():
    return paths.is_fused(so.safe_sqrt(torch.ones(2, requires_grad=True)))


@pytest.fixture
def no_kernels_yet(monkeypatch):
    monkeypatch.setattr(kernels, "_kernels", {})
    monkeypatch.setattr(plans, "_plans", {})


def test_a_call_sets_it_and_a_block_restores_it():
    assert not is_fused()
    so.set_fusion("on")
    assert is_fused()
    with pytest.raises(KeyError), so.set_fusion("off"):
        assert not is_fused()
        raise KeyError
    assert is_fused()


def test_auto_leaves_the_cpu_unfused():
    with so.set_fusion("auto"):
        assert not is_fused()


def test_an_old_torch_is_named(monkeypatch):
    monkeypatch.setattr(compat, "CAN_FUSE", False)
    with pytest.raises(RuntimeError, match=r"fusion needs torch 2\.11 or later"):
        fusion.set_fusion("on")
    assert not is_fused()


def test_backward_follows_its_forward(no_kernels_yet):
    x = torch.full((2,), 4.0, requires_grad=True)
    with so.set_fusion("on"):
        value = so.safe_sqrt(x)
    assert torch.autograd.grad(value, x, torch.ones(2))[0].tolist() == [0.25, 0.25]
    assert len(kernels._kernels) == 2


def test_compiling_ignores_and_keeps_the_callers_state(no_kernels_yet):
    x = torch.tensor([1.0, 4.0])
    state = torch.get_rng_state()
    with so.set_fusion("on"):
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            assert so.safe_div(x, x.flip(0)).tolist() == [0.25, 4]
        so.safe_div(x.requires_grad_(), x.detach().flip(0)).backward(torch.ones(2))
    assert x.grad.tolist() == [0.25, 1]
    assert torch.equal(torch.get_rng_state(), state)


def test_threads_that_all_need_a_new_kernel(no_kernels_yet, device):
    start = threading.Barrier(4)

    def work(seed):
        start.wait()
        for length in range(2, 40):
            x = torch.full((length,), float(seed**2), device=device, requires_grad=True)
            value = so.safe_sqrt(x)
            (gradient,) = torch.autograd.grad(value, x, value.detach())
            assert (value.tolist(), gradient.tolist()) == ([seed] * length, [0.5] * length)

    with so.set_fusion("on"), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))
    # A GPU has another pair for multiples of 16.
    assert len(kernels._kernels) == (2 if device == "cpu" else 4)


def test_a_threaded_kernel_serves_any_number_of_threads():
    x = torch.rand(300, 400)
    mask = x > 0.5
    try:
        for threads in (2, 5, 1):
            torch.set_num_threads(threads)
            with so.set_fusion("on"):
                torch.testing.assert_close(so.masked_mean(x, mask), x[mask].mean())
                # Its threads each take whole rows.
                softmax = so.masked_softmax(x, mask)
            torch.testing.assert_close(softmax, x.where(mask, -torch.inf).softmax(-1))
    finally:
        torch.set_num_threads(1)
