"""Second derivatives are true where a formula switches, in the tails, and where it is singular."""

import mpmath as mp
import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap

from ..floats import neighbours
from ..specs import BY_ID

# Differentiating a formula can cancel digits, up to the square of a switch point's size.
RELATIVE = {torch.float32: 1e-4, torch.float64: 1e-11}
both_widths = pytest.mark.parametrize("dtype", RELATIVE, ids=["float32", "float64"])


def second_derivative(spec, at, i=0, j=0):
    step = (abs(at[j]) if abs(at[j]) > 1e-40 else 1) * mp.mpf("1e-25")
    with mp.workdps(400):
        moved = [[x + sign * step * (k == j) for k, x in enumerate(at)] for sign in (1, -1)]
        return (spec.slopes(*moved[0])[i] - spec.slopes(*moved[1])[i]) / (2 * step)


def by_autograd(function, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum(), x, materialize_grads=True)[0]


def _has_switches(spec):
    # A capped slope has a corner.
    smooth = spec.elementwise and spec.variant != "max_slope"
    return smooth and len(spec.ranges) == 1 and spec.switches


@pytest.mark.specs(where=_has_switches)
@both_widths
def test_on_both_sides_of_each_switch_point(spec, dtype, device):
    marks = torch.tensor([*spec.switches, -30, 30], dtype=dtype)
    x = torch.cat([marks, *neighbours(marks), marks * 0.99, marks * 1.01])
    x = x[spec.is_inside([x])]
    forward_over_reverse = vmap(jacfwd(grad(spec.call)))(x.to(device))
    results = zip(
        x.tolist(), by_autograd(spec.call, x.to(device)), forward_over_reverse, strict=True
    )
    info = torch.finfo(dtype)
    for point, *found in results:
        exact = second_derivative(spec, [mp.mpf(point)])
        if abs(exact) > info.max:
            continue
        # At a root of the second derivative, its size close by sets the scale.
        step = 0.01 if abs(point) < info.tiny else 0.001 * point
        sides = [second_derivative(spec, [mp.mpf(point + s)]) for s in (step, -step)]
        scale = abs(sides[0]) if sides[0] * sides[1] < 0 else abs(exact)
        tolerance = RELATIVE[dtype] * scale + info.tiny
        assert all(abs(got.item() - exact) <= tolerance for got in found), (point, found, exact)


@both_widths
@pytest.mark.parametrize(
    ("name", "second", "third"),
    [("stable_sinc", -(mp.pi**2) / 3, 0), ("exprel", mp.mpf(1) / 3, 0.25), ("log_i0", 0.5, 0)],
)
def test_at_0_in_every_nesting(name, second, third, dtype, device):
    function, x = BY_ID[name].call, torch.zeros((), dtype=dtype, device=device)
    rel = 4 * torch.finfo(dtype).eps
    for outer in (jacfwd, jacrev):
        for inner in (jacfwd, jacrev):
            assert outer(inner(function))(x).item() == pytest.approx(float(second), rel=rel)
    assert jacrev(jacrev(jacrev(function)))(x).item() == pytest.approx(third, rel=rel, abs=0)


@both_widths
@pytest.mark.parametrize(
    ("name", "point"),
    [
        *(("safe_logaddexp", p) for p in [(1.5, 1.5), (0, 0), (-30, 2), (2, -30)]),
        *(("logdiffexp", p) for p in [(0.75, 0.0625), (0.75, 0.046875), (1, -30), (1, 0.999)]),
        *(("safe_hypot", p) for p in [(0, 2), (3, 4), (3e15, 4e15), (-3e-16, 4e-16)]),
        *(("safe_atan2", p) for p in [(0, 2), (2, 0), (3e15, -4e15), (3e-16, 4e-16)]),
        *(("safe_xlogy", p) for p in [(0, 2), (3, 1)]),
        *(("safe_xlog1py", p) for p in [(0, 2), (3, 0)]),
        *((name, p) for name in ("safe_pow", "signed_pow") for p in [(2, 0), (1, 3), (2, 0.5)]),
        ("signed_pow", (-2, 1.5)),
        ("safe_mul", (0, 0)),
        ("safe_div", (0, 2)),
    ],
)
def test_hessians_of_two_arguments(name, point, dtype, device):
    spec, x = BY_ID[name], torch.tensor(point, dtype=dtype, device=device)
    at = [mp.mpf(value) for value in x.tolist()]
    exact = [float(second_derivative(spec, at, i, j)) for i in range(2) for j in range(2)]
    hessian = torch.autograd.functional.hessian(lambda v: spec.call(*v), x)
    tolerance = RELATIVE[dtype] * max(map(abs, exact))
    assert hessian.flatten().tolist() == pytest.approx(exact, rel=0, abs=tolerance)
