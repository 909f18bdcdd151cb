"""Calls can be captured in a CUDA graph. On the CPU this is a rehearsal, which runs them again."""

import pytest
import torch

import safeops as so

pytestmark = pytest.mark.gpu


def captured(step, device, warm_up=True):
    """A function that replays `step` and returns its results."""
    if device == "cpu":
        return step
    if warm_up:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    return lambda: (graph.replay(), results)[1]


@pytest.mark.specs(where=lambda spec: spec.can_be_captured or not spec.waits)
def test_a_captured_graph_follows_new_inputs(spec, path, device):
    inputs, extras = spec.ordinary(device=device)
    grad = torch.ones_like(spec.call(*inputs, *extras))
    replay = captured(lambda: spec.evaluate(inputs, extras, grad), device)
    for x, new in zip(inputs, spec.ordinary(device=device, seed=1)[0], strict=True):
        x.copy_(new)
    torch.testing.assert_close(replay(), spec.evaluate(inputs, extras, grad))


def test_numbers_are_captured_and_so_is_a_call_that_has_no_kernel_yet(device):
    x, three = torch.zeros(7, 3, 2, device=device), torch.tensor(3.0)
    with so.set_fusion("auto"):
        replay = captured(lambda: so.safe_div(three, x, fill=5.0), device, warm_up=False)
        x[0] = 2
        assert replay().unique().tolist() == [1.5, 5]
