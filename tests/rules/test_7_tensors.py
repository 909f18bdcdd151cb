"""Rule 7: dtypes, devices, shapes and strides work as in torch."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..floats import assert_identical, is_half
from ..paths import intermediates, is_fused


def _result_dtype(spec, dtype):
    return torch.float32 if spec.returns_float32 and is_half(dtype) else dtype


def test_the_result_is_a_named_node_of_the_inputs_dtype(spec, dtype, path, device):
    inputs, extras = spec.ordinary(dtype, device)
    value = spec.call(*(x.requires_grad_() for x in inputs), *extras)
    assert (value.dtype, value.device) == (_result_dtype(spec, dtype), inputs[0].device)
    node = spec.node or "".join(map(str.capitalize, spec.name.split("_")))
    assert value.grad_fn.name() == node + "Backward"


def test_half_types_round_once(spec, device):
    for dtype in (torch.float16, torch.bfloat16):
        inputs, extras = spec.ordinary(dtype, device)
        value, gradients = spec.evaluate(inputs, extras, 0.5)
        exact_value, exact_gradients = spec.evaluate([x.float() for x in inputs], extras, 0.5)
        assert_identical(value, exact_value.to(_result_dtype(spec, dtype)))
        assert_identical(gradients, [x.to(dtype) for x in exact_gradients])


def test_integers_give_the_default_dtype(spec, device):
    inputs, extras = spec.ordinary(device=device)
    integers = [x.round().long() for x in inputs]
    assert_identical(
        spec.call(*integers, *extras), spec.call(*(x.float() for x in integers), *extras)
    )


def test_autocast(spec, dtype, device):
    inputs, extras = spec.ordinary(dtype, device)
    with torch.autocast(device, dtype if is_half(dtype) else torch.bfloat16):
        value, gradients = spec.evaluate(inputs, extras)
        expected = spec.counterpart(*inputs).dtype if spec.counterpart else dtype
    assert value.dtype == (torch.promote_types(dtype, torch.float32) if spec.wrong else expected)
    outside_value, outside_gradients = spec.evaluate(inputs, extras)
    value = value.to(_result_dtype(spec, dtype))
    assert_identical((value, gradients), (outside_value, outside_gradients))


def test_no_input_changes_and_the_result_may(spec, dtype, path, device):
    inputs, extras = spec.ordinary(dtype, device)
    before = [x.clone() for x in (*inputs, *extras)]
    expected = spec.evaluate(inputs, extras)[1]
    value = spec.call(*(x.requires_grad_() for x in inputs), *extras)
    value += 1
    grad = torch.ones_like(value)
    assert_identical(torch.autograd.grad(value, inputs, grad), expected)
    assert_identical([*inputs, *extras, grad], [*before, torch.ones_like(grad)])


def test_the_result_of_a_subclass_may_change_too(spec):
    class Image(torch.Tensor):
        pass

    inputs, extras = spec.ordinary()
    expected = spec.evaluate(inputs, extras)[1]
    value = spec.call(*(x.requires_grad_().as_subclass(Image) for x in inputs), *extras)
    value += 1
    assert type(value) is Image
    torch.testing.assert_close(torch.autograd.grad(value.sum(), inputs), expected)


def test_backward_uses_what_a_saved_tensor_hook_returns(spec, path, device):
    inputs, extras = spec.ordinary(device=device)
    expected = spec.evaluate(inputs, extras)[1]
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        value = spec.call(*(x.requires_grad_() for x in inputs), *extras)
    for x in (*inputs, *extras):
        x.detach().zero_()
    assert_identical(torch.autograd.grad(value, inputs, torch.ones_like(value)), expected)


def test_strides(spec, path, device):
    inputs, extras = spec.ordinary(device=device, shape=(4, 6))
    gapped = [torch.stack([x, x], -1)[..., 0] for x in inputs]
    layouts = [gapped, [x.mT.contiguous().mT for x in inputs], [x[:1].expand_as(x) for x in inputs]]
    # Other layouts need kernels of their own, which the tests of fusion cover.
    for strided in layouts if path == "plain" else layouts[:1]:
        dense = [x.contiguous() for x in strided]
        torch.testing.assert_close(spec.evaluate(strided, extras), spec.evaluate(dense, extras))


@pytest.mark.specs(where=lambda spec: spec.elementwise and len(spec.ranges) == 2)
@pytest.mark.parametrize("shapes", [((4, 3), (3,)), ((4, 3), ()), ((4, 1), (1, 3)), ((), (4, 3))])
def test_broadcasting(spec, shapes, device):
    inputs = [spec.ordinary(device=device, shape=s)[0][i] for i, s in enumerate(shapes)]
    if spec.wrong and shapes[0] != (4, 3):
        with pytest.raises(ValueError, match="target must broadcast to the input's shape"):
            spec.evaluate(inputs)
        return
    for first in (1, 0, -1):
        inputs[0].view(-1)[0] = first
        value, gradients = spec.evaluate([x.contiguous() for x in torch.broadcast_tensors(*inputs)])
        expected = tuple(g.sum_to_size(s) for g, s in zip(gradients, shapes, strict=True))
        torch.testing.assert_close(spec.evaluate(inputs), (value, expected))


def test_empty_and_0d(spec, path, device):
    for shape in [(0, 3), ()] if spec.elementwise and path == "plain" else [(0, 3)]:
        inputs, extras = spec.ordinary(device=device, shape=shape)
        value, gradients = spec.evaluate(inputs, extras)
        assert value.isfinite().all()
        assert [g.shape for g in gradients] == [x.shape for x in inputs]


class RefuseOtherDevices(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta for x in tensors), func
        return result


def test_never_waits_for_an_accelerator(spec):
    """Meta tensors have no values, so reading one raises."""
    expected = spec.evaluate(*spec.ordinary())
    inputs, extras = spec.ordinary(device="meta")
    grad = torch.empty_like(expected[0], device="meta")
    with RefuseOtherDevices():
        value, gradients = spec.evaluate(inputs, extras, grad)
    assert [x.shape for x in (value, *gradients)] == [x.shape for x in (expected[0], *expected[1])]


def test_backward_keeps_only_the_inputs_and_row_values(spec, path, device):
    inputs, extras = spec.ordinary(device=device, shape=(4, 50))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        value = spec.call(*(x.requires_grad_() for x in inputs), *extras)
    given = {x.data_ptr() for x in (*inputs, *extras)}
    assert {x.data_ptr() for x in inputs} <= {x.data_ptr() for x in saved}
    assert all(x.numel() <= 50 for x in saved if x.data_ptr() not in given)
    has_kernels = spec.fused or (spec.fused_on_gpu and device == "cuda")
    assert is_fused(value) == (path == "fused" and has_kernels)
    assert not intermediates(value), "something went around the hooks"
    if is_fused(value):
        value = spec.call(*inputs, *extras)
        statistics = [x for x in intermediates(value) if x.data_ptr() != value.data_ptr()]
        # A segment operator has a row for each group.
        assert all(x.numel() <= (4 if spec.fused else 4 * (50 // 8 + 2)) for x in statistics)
        assert not spec.core or len(statistics) <= 1


@pytest.mark.specs(where=lambda spec: spec.elementwise and not spec.wrong)
def test_jagged_tensors(spec):
    inputs, _ = spec.ordinary(shape=(7, 3))
    inputs[0][0] = 0
    expected, offsets = spec.evaluate(inputs), torch.tensor([0, 2, 2, 7])
    nested = [torch.nested.nested_tensor_from_jagged(x.requires_grad_(), offsets) for x in inputs]
    value = spec.call(*nested)
    assert value.shape == nested[0].shape
    assert_identical((value.values(), torch.autograd.grad(value.values().sum(), inputs)), expected)
