"""Rule 7: arguments promote and broadcast as in torch, and a wrong one gets a clear error."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import safeops as so

from ..floats import DTYPES
from ..specs import SPECS

X = torch.ones(2, 3)


@pytest.mark.parametrize("shapes", [((2,), (2,)), ((2,), ()), ((), (2,)), ((), ())])
def test_type_promotion(shapes):
    for dtypes in itertools.product([*DTYPES, torch.int64, torch.bool], repeat=2):
        a, b = (torch.ones(shape, dtype=d) for shape, d in zip(shapes, dtypes, strict=True))
        torch.testing.assert_close(so.safe_div(a, b), a / b)


@pytest.mark.parametrize("number", [4, 4.0, np.float32(4), np.int64(4), torch.tensor(4)])
def test_numbers(number, dtype, device):
    x = torch.tensor([1, 2], dtype=dtype, device=device)
    torch.testing.assert_close(so.safe_div(x, number), x / 4)
    torch.testing.assert_close(so.safe_div(number, x), 4 / x)


def test_broadcast_gradients_have_their_inputs_shapes_and_dtypes(path, device):
    a = torch.rand(3, 1, 4, device=device, dtype=torch.bfloat16, requires_grad=True)
    b = torch.rand(5, 1, device=device).add(1).requires_grad_()
    grad = torch.rand(3, 5, 4, device=device)
    got = torch.autograd.grad(so.safe_div(a, b), (a, b), grad)
    torch.testing.assert_close(got, torch.autograd.grad(a / b, (a, b), grad))


NOT_DENSE = {
    "sparse": lambda x: x.to_sparse(),
    "nested": lambda x: torch.nested.nested_tensor([x]),
    "quantized": lambda x: torch.quantize_per_tensor(x.float(), 0.1, 0, torch.quint8),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", NOT_DENSE)
def test_a_kind_of_tensor_that_is_not_supported(spec, kind):
    inputs, extras = spec.ordinary()
    operands = [*inputs, *extras]
    for position, x in enumerate(operands):
        with pytest.raises(TypeError, match=rf"^{spec.name}: \w+ must be dense, got .*\. Pass"):
            spec.call(*operands[:position], NOT_DENSE[kind](x), *operands[position + 1 :])


@pytest.mark.parametrize("junk", [[1.0], None, "1", True, np.ones(3)], ids=type)
def test_an_input_that_is_no_tensor(spec, junk):
    inputs, extras = spec.ordinary()
    for position in range(len(inputs)):
        with pytest.raises(TypeError, match=rf"^{spec.name}: \w+ must be .* got .*\. Pass"):
            spec.call(*inputs[:position], junk, *inputs[position + 1 :], *extras)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: so.safe_sqrt(4.0), TypeError, r"input must be a tensor, got 4.0.*as_tensor"),
        (lambda: so.safe_sqrt(X * 1j), TypeError, r"got torch.complex64.*safe_abs"),
        (lambda: so.safe_sqrt(X, 1.0), TypeError, r"positional"),
        (lambda: so.safe_sqrt(X, max_slope=0), ValueError, r"max_slope must be above 0.*got 0"),
        (lambda: so.safe_sqrt(X, max_slope=torch.nan), ValueError, r"max_slope must be above"),
        (lambda: so.safe_sqrt(X, max_slope=True), TypeError, r"max_slope must be a real number"),
        (lambda: so.safe_div(X, X, fill=X), TypeError, r"fill must be .* got a tensor"),
        (lambda: so.safe_div(X, X, min_abs=-1), ValueError, r"min_abs must be above 0"),
        (lambda: so.safe_div(X, X.T), ValueError, r"input \(2, 3\) and other \(3, 2\)"),
        (lambda: so.safe_div(X, X.to("meta")), ValueError, r"one device, got cpu and meta"),
        (lambda: so.masked_mean(X, X[:, 0]), ValueError, r"Pass mask.unsqueeze\(-1\)\.$"),
        (lambda: so.masked_mean(X, X[0]), ValueError, r"Pass mask.unsqueeze\(0\)\.$"),
        (lambda: so.masked_mean(X, X.T), ValueError, r"got shape \(3, 2\)"),
        (lambda: so.masked_mean(X, -X), ValueError, r"can't be negative.*mask == 0"),
        (lambda: so.masked_mean(X, None, True), TypeError, r"dim must be an int, got True"),
        (lambda: so.masked_mean(X, None, 2), IndexError, r"dim must be from -2 to 1.*got 2"),
        (lambda: so.masked_mean(X, None, (1, -1)), ValueError, r"one axis twice"),
        (lambda: so.masked_mean(X, None, 0, 1), TypeError, r"keepdim must be True or False"),
        (lambda: so.masked_mean(X, None, group="all"), TypeError, r"must be a process group"),
        (lambda: so.sqrt_diff_loss(X[:, :1], X[:, 0]), ValueError, r"input.squeeze\(-1\)"),
        (lambda: so.sqrt_diff_loss(X, X, reduction="avg"), ValueError, r"one of .*got 'avg'"),
        (lambda: so.sqrt_diff_loss(X, X, quartic=-1), ValueError, r"quartic must be at least 0"),
        (lambda: so.nn.SqrtDiffLoss(max_slope=-1), ValueError, r"max_slope must be above 0"),
        (lambda: so.safe_norm(X, 0.5), ValueError, r"p must be at least 1"),
        (lambda: so.safe_var(X, correction=0, unbiased=True), ValueError, r"Drop unbiased"),
        (lambda: so.safe_cdist(X, X, 2, "fast"), ValueError, r"compute_mode must be one of"),
        (lambda: so.set_fusion(True), TypeError, r"mode must be one of \('auto', 'on', 'off'\)"),
    ],
)
def test_a_wrong_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_epsilon_is_refused_with_the_reason():
    for name in {spec.name for spec in SPECS}:
        with pytest.raises(TypeError, match=rf"^{name}: there is no eps\. The result is exact"):
            getattr(so, name)(X, eps=1e-8)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (partial(so.safe_var, unbiased=False), partial(torch.var, unbiased=False)),
        (partial(so.safe_std, dim=1, unbiased=True), partial(torch.std, dim=1, unbiased=True)),
        (partial(so.safe_norm, p="fro"), partial(torch.norm, p="fro")),
        (lambda x: so.safe_cdist(x, -x, 2, "use_mm_for_euclid_dist"), lambda x: torch.cdist(x, -x)),
        (lambda x: so.stable_softplus(x, 2, 20), lambda x: F.softplus(x, 2, 20)),
    ],
)
def test_torchs_other_spellings(ours, theirs):
    x = torch.randn(3, 4)
    torch.testing.assert_close(ours(x), theirs(x))
