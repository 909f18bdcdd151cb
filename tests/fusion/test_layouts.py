"""Whatever the shapes and strides, a kernel gives the plain path's result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

import safeops as so
from safeops._engine.fusion import kernels, layout

pytestmark = pytest.mark.xdist_group("layouts")


def both_paths(function, *inputs, grad=lambda value: torch.rand(value.shape).to(value)):
    results = []
    for mode in ("off", "on"):
        torch.manual_seed(0)
        leaves = [x.detach().requires_grad_() for x in inputs]
        with so.set_fusion(mode):
            value = function(*leaves)
        results.append((value, torch.autograd.grad(value, leaves, grad(value))))
    torch.testing.assert_close(*results)
    return results[1][0]


LAYOUTS = {
    "transposed": lambda x: x.permute(3, 1, 0, 2),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x[1:, ::2, :, 1:4],
    "offset": lambda x: x.flatten()[3:],
    "overlapping": lambda x: x.flatten().unfold(0, 4, 1),
    "expanded": lambda x: x[:1, :1, :1, :1].expand(2, 3, 4, 5),
    "ones": lambda x: x[:1, :, :1],
    "one element": lambda x: x[:1, :1, :1, :1],
    "0-d": lambda x: x[0, 0, 0, 0],
    "empty": lambda x: x[:, :0],
    "negated view": lambda x: torch.complex(x, x).conj().imag,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_elementwise(name, device):
    x = LAYOUTS[name](torch.randn(2, 3, 4, 5, device=device))
    value = both_paths(so.safe_sqrt, x)
    if name in ("transposed", "channels last"):
        assert value.stride() == x.stride()


@pytest.mark.parametrize(
    "grad",
    [
        lambda value: value.new_ones(()).expand_as(value),
        lambda value: torch.rand_like(value[0]).expand_as(value),
        lambda value: torch.rand_like(value.T, memory_format=torch.contiguous_format).T,
        lambda value: torch._efficientzerotensor(value.shape, device=value.device),
    ],
    ids=["of a sum", "partly expanded", "transposed", "zero tensor"],
)
def test_incoming_gradients(grad, device):
    both_paths(so.safe_sqrt, torch.randn(4, 6, device=device), grad=grad)


@pytest.mark.parametrize(
    ("mask_shape", "dim", "keepdim"),
    [((3, 4, 1), 1, False), ((3, 4, 5), (0, -1), True), ((1, 1, 5), None, False), ((), 0, False)],
)
def test_reductions(mask_shape, dim, keepdim, device):
    mask = torch.rand(mask_shape, device=device) < 0.7
    x = torch.randn(5, 4, 3, device=device).permute(2, 1, 0)
    both_paths(lambda x: so.masked_mean(x, mask, dim, keepdim), x)


@settings(max_examples=300)
@given(st.data())
def test_blocks_hold_the_same_elements(data):
    """The layout logic alone, over many more cases than could be compiled."""
    shape = data.draw(st.lists(st.integers(1, 3), max_size=4))

    def draw_tensor():
        own = [data.draw(st.sampled_from([n, n, 1])) for n in shape]
        own = own[data.draw(st.integers(0, len(own))) :]
        strides = [data.draw(st.sampled_from([0, 1, 2, 3, 6, 9])) for _ in own]
        return torch.rand(200).as_strided(own, strides, 1)

    a, b = draw_tensor(), draw_tensor()
    expected = a + b
    dims = [d for d in range(-expected.ndim, 0) if data.draw(st.booleans())]
    blocks = layout.Layout([a, b], dims, most=data.draw(st.integers(1, 5)))
    result = blocks.adapter(a)(a) + blocks.adapter(b)(b)
    result = (result.sum(blocks.dims, keepdim=True) if blocks.dims else result).contiguous()
    extents = [layout.Extent.ONE if n == 1 else layout.Extent.FULL for n in result.shape]
    got = result.as_strided(*blocks.dense(extents, range(-expected.ndim, 0)))
    torch.testing.assert_close(got, expected.sum(dims, keepdim=True) if dims else expected)


@pytest.mark.exhaustive
def test_a_slice_is_read_where_it_lies(device, monkeypatch):
    logits, labels = torch.randn(3, 6, 20, device=device), torch.randint(20, (3, 6), device=device)
    take, seen = layout.Adapter.__call__, []
    monkeypatch.setattr(layout.Adapter, "__call__", lambda i, x: seen.append(i) or take(i, x))
    both_paths(lambda x: so.cross_entropy(x.mT, labels[:, 1:]), logits[:, :-1])
    assert any(intake.pitches for intake in seen)
    assert not any(intake.copy_as for intake in seen)


def test_lengths_and_numbers_share_kernels(device):
    before = len(kernels._kernels)
    for length in range(2, 102):
        x, mask = torch.randn(3, length, device=device), torch.rand(3, length, device=device) < 0.5
        both_paths(lambda x, m=mask, n=length: so.masked_mean(so.safe_div(x, n), m, 1, fill=n), x)
    # A GPU has kernels for rows of up to 8, 64 and 256, and others for multiples of 16.
    assert len(kernels._kernels) - before <= (4 if device == "cpu" else 14)


def test_a_long_sum_keeps_its_digits(path, device):
    x = torch.full((2, 2**22), 0.1, device=device)
    mean = so.masked_mean(x, torch.ones_like(x, dtype=torch.bool), 1)
    torch.testing.assert_close(mean, x[:, 0], rtol=16 * 2**-24, atol=0)


def test_subclasses_take_the_plain_path():
    class Tagged(torch.Tensor):
        pass

    with so.set_fusion("on"):
        value = so.masked_mean(torch.tensor([[1.0, 3.0]]).as_subclass(Tagged), None, 1)
        assert (type(value), value.tolist()) == (Tagged, [2])
        assert so.safe_sqrt(torch.empty(3, device="meta")).is_meta
        with FakeTensorMode():
            assert so.safe_sqrt(torch.empty(3)).shape == (3,)


def test_a_saved_tensor_hook_may_change_the_strides(device):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        both_paths(so.safe_sqrt, torch.rand(4, 6, device=device).T)
