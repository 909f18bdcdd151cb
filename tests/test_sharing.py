"""What a forward pass leaves for its backward pass changes no result, and is let go."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import safeops as so
from safeops._engine.definition import Operator

from .floats import assert_identical
from .paths import intermediates

HOLDERS = {
    "softmax": lambda x: so.masked_softmax(x, x > -1),
    "cdist": lambda x: so.safe_cdist(x, x.flip(0) + 1),
}


def _copying_hooks():
    return torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)


def _gradients_twice(function, inputs, change=lambda value: None):
    inputs = [x.detach().requires_grad_() for x in inputs]
    value = function(*inputs)
    change(value)
    grad = torch.rand(value.shape, generator=torch.Generator().manual_seed(0)).to(value)
    return [torch.autograd.grad(value, inputs, grad, retain_graph=True) for _ in range(2)]


def test_a_second_backward_pass_repeats_the_first(spec):
    inputs, extras = spec.ordinary()
    first, second = _gradients_twice(lambda *xs: spec.call(*xs, *extras), inputs)
    assert_identical(second, first)


@pytest.mark.specs(where=lambda spec: len(spec.ranges) == 2)
def test_a_gradient_is_the_same_alone(spec):
    (x, y), extras = spec.ordinary()
    both = _gradients_twice(lambda *xs: spec.call(*xs, *extras), (x, y))[0]
    alone = _gradients_twice(lambda y: spec.call(x, y, *extras), (y,))[0]
    assert torch.equal(alone[0], both[1])


@pytest.mark.parametrize("name", HOLDERS)
def test_a_gradient_survives_the_loss_of_the_result(name, path):
    x = torch.randn(40, 40)
    expected, again = _gradients_twice(HOLDERS[name], [x])
    assert_identical(again, expected)
    changed = _gradients_twice(HOLDERS[name], [x], lambda value: value.detach().fill_(7))
    assert_identical(changed[0], expected)
    with _copying_hooks():
        assert_identical(_gradients_twice(HOLDERS[name], [x])[0], expected)


@pytest.mark.parametrize("name", HOLDERS)
@pytest.mark.parametrize("until", ["backward", "checkpoint"])
def test_a_result_is_let_go(name, until, path):
    memory = []

    def step(x):
        value = HOLDERS[name](x)
        memory.append(StorageWeakRef(value.untyped_storage()))
        return (value * 2).sum()

    x = torch.randn(40, 40, requires_grad=True)
    loss = checkpoint(step, x, use_reentrant=False) if until == "checkpoint" else step(x)
    if until == "backward":
        loss.backward()
    assert loss.grad_fn is not None
    assert memory[0].expired()


def test_a_large_call_remembers_only_row_values(spec):
    inputs, extras = spec.ordinary(shape=(70, 70))
    value = spec.call(*(x.requires_grad_() for x in inputs), *extras)
    left = intermediates(value)
    while left:
        item = left.pop()
        if isinstance(item, torch.Tensor):
            assert item.numel() < 70 * 70 / 4 or item.data_ptr() == value.data_ptr()
        elif isinstance(item, tuple):
            left += item
        elif not isinstance(item, Operator):
            left += getattr(item, "__dict__", {}).values()


def test_nothing_waits_for_the_garbage_collector(spec):
    inputs, extras = spec.ordinary()
    inputs = [x.requires_grad_() for x in inputs]
    gc.disable()
    try:
        young = len(_young_operators())
        spec.call(*inputs, *extras)
        assert len(_young_operators()) == young
    finally:
        gc.enable()


def _young_operators():
    return [x for x in gc.get_objects(generation=0) if issubclass(type(x), Operator)]


@pytest.mark.parametrize("name", HOLDERS)
def test_inference_mode_holds_nothing(name, path):
    x = torch.randn(40, 40)
    with torch.inference_mode(), torch.enable_grad():
        value = HOLDERS[name](x)
    assert_identical(value, HOLDERS[name](x))
