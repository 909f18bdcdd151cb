"""`piecewise` keeps the unchosen branch out of every derivative."""

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap

import safeops as so


def log_or_root(x):
    return so.piecewise(x > 0, torch.log, lambda x: (1 - x).sqrt(), x)


X = [-3.0, 0.0, 1.0, 2.0]
SLOPES, CURVATURES = [-0.25, -0.5, 1, 0.5], [-1 / 32, -0.25, -1, -0.25]


def test_value_and_gradient(dtype, device):
    x = torch.tensor(X, dtype=dtype, device=device, requires_grad=True)
    value = log_or_root(x)
    torch.testing.assert_close(value, torch.where(x > 0, x.log(), (1 - x).sqrt()))
    value += 1
    assert torch.autograd.grad(value.sum(), x)[0].tolist() == SLOPES


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_derivatives_in_every_nesting(outer, inner):
    assert vmap(inner(log_or_root))(torch.tensor(X)).tolist() == SLOPES
    assert vmap(outer(inner(log_or_root)))(torch.tensor(X)).tolist() == CURVATURES


def test_compile():
    traced = torch.compile(
        grad(lambda x: log_or_root(x).sum()), fullgraph=True, backend="aot_eager"
    )
    assert traced(torch.tensor(X)).tolist() == SLOPES


def test_a_broadcast_operand_gets_only_its_chosen_terms():
    a = torch.tensor(6.0, dtype=torch.float64, requires_grad=True)
    b = torch.tensor([[2.0, 0.0, 3.0]], requires_grad=True)
    value = so.piecewise(b != 0, lambda a, b, c: a / b, lambda a, b, c: c * a, a, b, 10)
    assert (value.tolist(), value.dtype) == ([[3, 60, 2]], torch.float32)
    by_a, by_b = torch.autograd.grad(value.sum(), (a, b))
    assert by_a.item() == pytest.approx(1 / 2 + 10 + 1 / 3)
    assert by_b[0].tolist() == pytest.approx([-1.5, 0, -2 / 3])


def test_a_constant_branch_and_an_integer_operand():
    x, n = torch.tensor([4.0, -1.0], requires_grad=True), torch.tensor([3, 5])
    value = so.piecewise(x > 0, lambda x, n: n * x.sqrt(), lambda x, n: 7.0, x, n)
    assert value.tolist() == [6, 7]
    assert torch.autograd.grad(value.sum(), x)[0].tolist() == [0.75, 0]


def test_a_chosen_nan_is_not_hidden():
    x = torch.tensor([-1.0], requires_grad=True)
    value = so.piecewise(x < 0, torch.sqrt, torch.neg, x)
    assert value.isnan() and torch.autograd.grad(value, x)[0].isnan()


def test_a_branch_that_works_in_place_changes_no_input():
    x = torch.tensor(X)
    with torch.no_grad():
        assert so.piecewise(x > 0, torch.neg_, torch.abs_, x).tolist() == [3, 0, -1, -2]
    assert x.tolist() == X


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda x: (x > 0, x.log(), torch.neg, x), TypeError, "if_true must be a function.*tensor"),
        (lambda x: (x > 0, torch.log, 0, x), TypeError, "if_false must be a function.*got 0"),
        (lambda x: (x, torch.log, torch.neg, x), TypeError, "condition must be a bool.*float32"),
        (lambda x: (True, torch.log, torch.neg, x), TypeError, "condition must be a bool.*True"),
        (lambda x: (x[:3] > 0, torch.log, torch.neg, x), ValueError, r"shapes .*condition \(3,\)"),
    ],
)
def test_a_wrong_call(arguments, error, message):
    with pytest.raises(error, match=f"^piecewise: {message}"):
        so.piecewise(*arguments(torch.tensor(X)))
