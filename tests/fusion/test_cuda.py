"""What only a GPU can show."""

import contextlib

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_step(spec):
    inputs, extras = spec.ordinary(device="cuda")
    grad = torch.ones_like(spec.call(*inputs, *extras))
    return inputs, lambda: spec.evaluate(inputs, extras, grad)


@contextlib.contextmanager
def waiting_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_never_waits_for_the_device(spec, path):
    _, step = make_step(spec)
    # The first call of a kernel tunes it, which does wait.
    expected = step()
    with waiting_is_an_error():
        got = step()
    torch.testing.assert_close(got, expected)


def test_a_captured_graph_follows_new_inputs(spec, path):
    inputs, step = make_step(spec)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for x, new in zip(inputs, spec.ordinary(device="cuda", seed=1)[0], strict=True):
        x.copy_(new)
    graph.replay()
    torch.testing.assert_close(captured, step())
