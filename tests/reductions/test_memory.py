"""Fused, the softmax losses allocate nothing of the logits' size but the gradient."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import safeops as so

LOSSES = {
    "cross_entropy": lambda x, other, labels: so.cross_entropy(x, labels),
    "softmax_entropy": lambda x, other, labels: so.softmax_entropy(x),
    "softmax_kl": lambda x, other, labels: so.softmax_kl(x, other),
}
VARIANTS = {
    "smoothing": lambda x, other, labels: so.cross_entropy(x, labels, label_smoothing=0.1),
    "probabilities": lambda x, other, labels: so.cross_entropy(x, other),
    "focal": lambda x, other, labels: so.softmax_focal_loss(x, labels),
}


def peak_bytes(step):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        step()
    events = [e for e in record.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize(
    "name", [*LOSSES, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in VARIANTS)]
)
def test_the_peak_is_the_gradient(name):
    x, other = torch.rand(2, 32, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    x.requires_grad_()

    def step():
        value = (LOSSES | VARIANTS)[name](x, other, torch.arange(32))
        torch.autograd.grad(value, x, torch.ones_like(value))

    with so.set_fusion("on"):
        step()
        assert x.nbytes <= peak_bytes(step) < 1.2 * x.nbytes
