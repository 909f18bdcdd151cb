"""`matrix_function` against mpmath, and under torch's transforms."""

from dataclasses import replace

import mpmath as mp
import numpy as np
import pytest
import scipy.linalg
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, vmap
from torch.utils.checkpoint import checkpoint

import safeops as so

from ..floats import assert_identical
from ..shipping import formats
from ..specs import BY_ID
from . import hard_inputs, oracles
from .hard_inputs import Hard, with_eigenvalues

T = torch.tensor
TIED = T(np.stack([np.eye(3), with_eigenvalues(1, 1, 2)]))


def _moderate(dtype):
    gaps = {f"gap of {gap}": with_eigenvalues(1, 1 + gap, 2) for gap in (0, 1e-6, 1e-3, 0.03, 0.1)}
    small = {"small": with_eigenvalues(1e-5, 2e-5, 2.001e-5), "zero": np.zeros((3, 3))}
    signed = {"both signs": with_eigenvalues(-1, 1, 3)}
    return {name: Hard((a,), 2, floor=1) for name, a in (gaps | small | signed).items()}


def _exact(function):
    def exact(a):
        values, vectors = oracles.eigh(a)
        return vectors * [*map(function, values)] @ vectors.T

    return exact


FUNCTIONS = {
    "root": (torch.sqrt, mp.sqrt, hard_inputs.definite),
    "safe logarithm": (so.safe_log, mp.log, hard_inputs.definite),
    "exponential": (torch.exp, mp.exp, _moderate),
    "cosine": (lambda w: (w - 1).cos(), lambda x: mp.cos(x - 1), _moderate),
    "one that cancels": (lambda w: (2 + w).log() - np.log(2), lambda x: mp.log1p(x / 2), _moderate),
    "a jump": (lambda w: w * (w > 1.5), lambda x: x * (x > 1.5), _moderate),
    "a step": (lambda w: (w > 1.5).to(w.dtype), lambda x: mp.mpf(x > 1.5), _moderate),
    "in place": (lambda w: w.mul_(2).tanh_(), lambda x: mp.tanh(2 * x), _moderate),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_gradient(name, dtype):
    fn, exact, hard = FUNCTIONS[name]
    spec = replace(BY_ID["safe_sqrtm"], exact_item=_exact(exact), hard=hard)
    spec.call = lambda a: so.matrix_function(a, fn)
    # Where Simpson's rule hands over to the quotient, both have four fifths of float64's digits.
    spec.tolerance = (lambda _: 2**12) if dtype is torch.float64 else spec.tolerance
    assert spec.misses(dtype, "cpu") == []


@pytest.mark.parametrize("root", [torch.sqrt, so.safe_sqrt])
def test_along_singular_matrices(root):
    x = torch.randn(4, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: so.matrix_function(x @ x.T, root), x)


def power(a, exponent):
    return so.matrix_function(a, lambda w: w**exponent)


@pytest.mark.parametrize("exponent", [0.7, [[0.7], [-2]]])
def test_a_tensor_that_fn_closes_over(exponent):
    inputs = TIED.clone().requires_grad_(), T(exponent, dtype=torch.float64, requires_grad=True)
    how = {"check_forward_ad": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(power, inputs, **how)
    assert torch.autograd.gradcheck(lambda exponent: power(TIED, exponent), inputs[1])


def test_a_module_as_fn():
    slope, a = torch.nn.PReLU(), T(with_eigenvalues(-2, -2, 1)).float().requires_grad_()
    so.matrix_function(a, slope).trace().backward()
    assert slope.weight.grad.item() == pytest.approx(-4)
    np.testing.assert_allclose(a.grad, with_eigenvalues(0.25, 0.25, 1), atol=1e-6)


def test_a_bad_matrix_that_is_not_used_spoils_nothing():
    a, exponent = TIED.clone(), T(2.0, dtype=torch.float64, requires_grad=True)
    a[0, 0, 1] = torch.nan
    value = power(a.requires_grad_(), exponent)
    assert value[0].isnan().all()
    for create_graph in True, False:
        by_a, by_exponent = torch.autograd.grad(
            value[1].trace(), (a, exponent), create_graph=create_graph
        )
        torch.testing.assert_close(by_a, torch.stack([0 * TIED[0], 2 * TIED[1]]))
        assert by_exponent.item() == pytest.approx(4 * np.log(2))


def test_an_overflow_in_fn_is_not_hidden():
    assert so.matrix_function(torch.eye(2) * 100, torch.exp).isnan().all()


def _dual(loss):
    def gradient(a):
        with forward_ad.dual_level():
            steps = torch.eye(9, dtype=a.dtype).view(9, 3, 3)
            found = [forward_ad.unpack_dual(loss(forward_ad.make_dual(a, s)))[1] for s in steps]
        return torch.stack(found).view(3, 3)

    return gradient


def _backward(loss):
    return lambda a: torch.autograd.grad(loss(a.requires_grad_()), a)[0]


def _compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


TRANSFORMS = {
    "grad": grad,
    "jacfwd": jacfwd,
    "dual": _dual,
    "vmap": lambda loss: lambda a: vmap(grad(loss))(torch.stack([a, 2 * a]))[0],
    "checkpoint": lambda loss: _backward(lambda a: checkpoint(loss, a, use_reentrant=False)),
    "compile": lambda loss: _backward(_compiled(loss)),
    "compile around grad": lambda loss: _compiled(grad(loss)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_a_transform(name):
    if name in ("checkpoint", "compile") and torch.__version__ < "2.11":
        pytest.skip("torch.func refuses to run there")
    weights = torch.randn(3, 3, dtype=torch.float64)
    got = TRANSFORMS[name](lambda a: (so.matrix_function(a, so.safe_exp) * weights).sum())
    want = scipy.linalg.expm_frechet(TIED[1].numpy(), (weights + weights.T).numpy() / 2)[1]
    np.testing.assert_allclose(got(TIED[1].clone()), want, atol=1e-12)


@pytest.mark.parametrize("ship", [formats.fx, formats.trace, formats.export])
def test_a_shipped_model_keeps_the_value(ship):
    if ship is formats.export and torch.__version__ < "2.11":
        pytest.skip("a strict export can't hold torch.func")
    shipped = ship(lambda a: so.matrix_function(a, torch.exp), (TIED,))
    np.testing.assert_allclose(shipped(TIED.repeat(2, 1, 1))[3], scipy.linalg.expm(TIED[1].numpy()))


def test_a_second_derivative_raises():
    a, exponent = TIED[1], T(2.5, dtype=torch.float64)
    for outer, inner in (jacrev, jacrev), (jacfwd, jacrev), (jacrev, jacfwd), (jacfwd, jacfwd):
        for first, second in (0, 0), (0, 1), (1, 0):
            with pytest.raises(NotImplementedError, match="no second"):
                outer(inner(lambda *xs: power(*xs).sum(), first), second)(a, exponent)


def test_shapes_and_dtypes(dtype):
    for shape in (0, 3, 3), (2, 0, 0), (1, 1):
        a = torch.ones(shape, dtype=dtype, requires_grad=True)
        value = so.matrix_function(a, torch.square)
        assert_identical((value, *torch.autograd.grad(value.sum(), a)), (a, 2 * a))
    with torch.inference_mode():
        assert_identical(so.matrix_function(torch.eye(2).long(), torch.square), torch.eye(2))


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (2.0, TypeError, "fn must be a function"),
        (lambda w: 1.0, TypeError, "the result of fn must be a tensor"),
        (torch.sum, ValueError, r"fn must be elementwise, got shape \(\)"),
        (lambda w: w.softmax(-1), ValueError, "depends on the other eigenvalues"),
        (lambda w: w / w.sum(), ValueError, "depends on the other eigenvalues"),
    ],
)
def test_a_wrong_fn(fn, error, message):
    with pytest.raises(error, match=f"^matrix_function: .*{message}"):
        so.matrix_function(TIED[1].clone().requires_grad_(), fn)
