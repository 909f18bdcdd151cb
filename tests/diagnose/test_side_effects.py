"""`explain` leaves everything as it found it."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safeops as so

from .support import assert_blames, leaf


class Averages(nn.Module):
    """Updates a buffer in each of the ways that people do."""

    def __init__(self):
        super().__init__()
        for name in "in_place", "rebound", "through_data":
            self.register_buffer(name, torch.zeros(3))

    def forward(self, x):
        mean = x.detach().mean(0)
        self.in_place[1:].lerp_(mean[1:], 0.1)
        self.in_place.add_(1)
        self.rebound = 0.9 * self.rebound + 0.1 * mean
        self.through_data.data = self.through_data + mean
        return x


def draws(generator):
    return (
        torch.rand(()).item(),
        torch.rand((), generator=generator).item(),
        random.random(),
        np.random.rand(),
    )


@pytest.mark.parametrize("ending", ["healthy", "nan", "raises"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_buffers_and_random_state(ending, reentrant):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), Averages())
    x, generator = torch.randn(4, 3, requires_grad=True), torch.Generator()
    model[0](x).sum().backward()
    tensors = [x, *model.parameters()]
    gradients = [tensor.grad for tensor in tensors]
    values, state = copy.deepcopy((gradients, model.state_dict()))

    def step():
        model.zero_grad()
        draws(generator)
        data = x.log() if ending == "nan" else x
        out = model(data) if reentrant is None else checkpoint(model, data, use_reentrant=reentrant)
        if ending == "raises":
            raise KeyError
        return out.square().sum()

    def seed():
        for set_seed in torch.manual_seed, generator.manual_seed, random.seed, np.random.seed:
            set_seed(1)

    seed()
    expected_draws = draws(generator)
    seed()
    with pytest.raises(KeyError) if ending == "raises" else contextlib.nullcontext():
        assert so.explain(step).ok == (ending == "healthy")

    assert draws(generator) == expected_draws
    assert all(tensor.grad is grad for tensor, grad in zip(tensors, gradients, strict=True))
    torch.testing.assert_close((gradients, model.state_dict()), (values, state), rtol=0, atol=0)


def test_step_runs_once():
    batches = iter([leaf(0.0)])
    assert so.explain(lambda: next(batches).sqrt()).op == "sqrt"


def test_inputs_that_the_step_changes_are_put_back():
    x, weight = torch.tensor([4.0, -1.0]), leaf(1.0)
    assert so.explain(lambda: (x.sqrt_() * weight).sum()).op == "sqrt"
    assert x.tolist() == [4.0, -1.0]


def test_a_storage_that_the_step_frees_is_left_alone():
    scratch, x = torch.zeros(1000), leaf(1.0)

    def step():
        scratch.add_(1).untyped_storage().resize_(0)
        return x.sqrt()

    assert so.explain(step).ok
    assert scratch.untyped_storage().nbytes() == 0


def test_a_graph_built_before_the_step_can_still_be_used():
    x = leaf(0.0, 4.0)
    root = x.sqrt()
    root.retain_grad()
    assert so.explain(root.sum).op == "sqrt"
    assert root.grad is None
    root[1].backward()
    assert x.grad[1] == 0.25


def test_an_optimizer_that_runs_in_a_hook_is_not_set_off():
    x, calls = leaf(1.0), []
    x.register_post_accumulate_grad_hook(calls.append)
    assert so.explain(x.sqrt).ok
    assert not calls


def test_a_lazy_module_keeps_its_new_weights():
    model, x = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()), torch.randn(4, 3)
    assert so.explain(lambda: model(x).sum()).ok
    assert model[0].weight.shape == (2, 3)
    assert model(x).isfinite().all()


def test_it_works_under_no_grad():
    x = leaf(0.0)
    with torch.no_grad():
        assert so.explain(x.sqrt).phase == "backward"
        assert not torch.is_grad_enabled()


@pytest.mark.parametrize("warm", [False, True])
def test_compiled_code_is_neither_dropped_nor_compiled_again(warm):
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(1) or graph(*inputs)

    @torch.compile(backend=backend)
    def loss(x):
        return x.sqrt().sum()  # cause

    x = leaf(0.0)
    if warm:
        loss(x)
    assert_blames(so.explain(lambda: loss(x)), "sqrt", "backward")
    assert not so.audit(loss, x).ok
    loss(x)
    assert (len(graphs), len(runs)) == (1, 1 + warm)
