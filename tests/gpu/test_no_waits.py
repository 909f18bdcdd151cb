"""No call waits for the GPU. On the CPU this is a rehearsal, in which nothing could."""

import contextlib

import pytest
import torch

import safeops as so

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def waiting_is_an_error(device):
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else print
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


@pytest.mark.specs(where=lambda spec: not spec.waits)
def test_never_waits_for_the_device(spec, path, device):
    inputs, extras = spec.ordinary(device=device)
    with so.set_fusion("off"):
        expected = spec.evaluate(inputs, extras)
    grad = torch.ones_like(expected[0])
    # The first call may build and probe its kernels, which must not trip the guard either.
    with waiting_is_an_error(device):
        results = [spec.evaluate(inputs, extras, grad) for _ in range(2)]
    torch.testing.assert_close(results, [expected] * 2)
