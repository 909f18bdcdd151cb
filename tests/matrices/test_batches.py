"""Batches of any shape, bad members, wrong calls and memory."""

import pytest
import torch

import safeops as so

from ..floats import assert_identical
from ..specs import BY_ID
from ..vectors.allocations import allocated

batched = pytest.mark.specs(where=lambda spec: spec.batched)
factorising = pytest.mark.specs(where=lambda spec: spec.batched and not spec.fused)


@batched
def test_any_batch_shape(spec):
    inputs, _ = spec.ordinary(shape=(6,))
    value, gradients = spec.evaluate(inputs)
    for arranged in (lambda x: x[0], lambda x: x.unflatten(0, (2, 1, 3)), lambda x: x[None, :0]):
        expected = arranged(value), tuple(map(arranged, gradients))
        torch.testing.assert_close(spec.evaluate([*map(arranged, inputs)]), expected)


@factorising
def test_matrices_of_no_and_one_element(spec):
    for n in (0, 1):
        value, (gradient,) = spec.evaluate([torch.ones(2, n, n)])
        assert gradient.shape == (2, n, n)
        assert (value == (spec.name not in ("safe_logm", "psd_logdet"))).all()


@batched
@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
def test_a_bad_item_spoils_only_itself(spec, junk):
    inputs, _ = spec.ordinary()
    clean_value, clean_gradients = spec.evaluate(inputs)
    inputs[-1][1].view(-1)[1] = junk
    value, gradients = spec.evaluate(inputs)
    assert_identical(
        [x[::2] for x in (value, *gradients)], [x[::2] for x in (clean_value, *clean_gradients)]
    )
    # An infinite vector still has a direction.
    has_a_limit = spec.name == "rotation_from_vectors" and junk == torch.inf
    assert all((x[1].isnan() != has_a_limit).all() for x in (value, *gradients))


@pytest.mark.specs(where=lambda spec: spec.batched and len(spec.ranges) == 2)
def test_leading_axes_broadcast(spec):
    (x, y), _ = spec.ordinary()
    x, y = x[:2, None], y
    value, (by_x, by_y) = spec.evaluate([t.contiguous() for t in torch.broadcast_tensors(x, y)])
    expected = value, (by_x.sum(1, keepdim=True), by_y.sum(0))
    torch.testing.assert_close(spec.evaluate([x, y]), expected)
    with pytest.raises(ValueError, match=f"{spec.name}: shapes must broadcast, got x1 \\(2, 3"):
        spec.call(y[:2], y)


@batched
def test_a_wrong_shape_or_dtype(spec):
    inputs, _ = spec.ordinary()
    for position, x in enumerate(inputs):
        wrong = [(x[0, 0, ...], ValueError, "have shape"), (x * 1j, TypeError, "be .*complex64")]
        if spec.name != "safe_svd":
            wrong.append((x[..., :2], ValueError, r"have shape .*got \(3, .*2\)"))
        for junk, error, message in wrong:
            with pytest.raises(error, match=rf"^{spec.name}: \w+ must {message}"):
                spec.call(*inputs[:position], junk, *inputs[position + 1 :])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: so.safe_powm(a, 0), ValueError, "exponent must not be 0"),
        (lambda a: so.safe_powm(a, torch.inf), ValueError, "exponent must be finite"),
        (lambda a: so.safe_powm(a, a[0, 0]), TypeError, "exponent must be a real number"),
        (lambda a: so.safe_logm(a, fill=-torch.inf), ValueError, "fill must be finite"),
        (lambda a: so.safe_sqrtm(a, rtol=-1), ValueError, "rtol must be at least 0"),
        (lambda a: so.safe_sqrtm(a, eps=1e-6), TypeError, "there is no eps"),
        (lambda a: so.safe_eigh(a, "U"), TypeError, "positional"),
        (lambda a: so.clamp_eigenvalues(a, torch.nan), ValueError, "min must be finite"),
        (lambda a: so.safe_cholesky(a, upper=1), TypeError, "upper must be True or False"),
        (lambda a: so.nearest_rotation(a, proper=None), TypeError, "proper must be True or"),
        (lambda a: so.rotation_angle(a, a, squared=2), TypeError, "squared must be True or"),
    ],
)
def test_a_wrong_option(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.eye(3))


def _definite(*shape):
    x = torch.randn(*shape, shape[-1])
    return (x @ x.mT / shape[-1] + torch.eye(shape[-1])).requires_grad_()


@pytest.mark.parametrize("name", ["safe_logm", "safe_svd", "safe_cholesky", "nearest_rotation"])
def test_a_gradient_takes_a_few_copies_of_the_input(name):
    x = _definite(2, 64)
    assert allocated(lambda: BY_ID[name].evaluate([x]))[1] < 24 * x.nbytes


def test_a_second_derivative_works_in_blocks():
    x = _definite(200)
    (gradient,) = torch.autograd.grad(so.safe_logm(x).trace(), x, create_graph=True)
    (bend,), peak, _ = allocated(lambda: torch.autograd.grad(gradient.trace(), x))
    inverse = x.detach().inverse()
    torch.testing.assert_close(bend, -inverse @ inverse)
    assert peak < x.nbytes * len(x) / 3
