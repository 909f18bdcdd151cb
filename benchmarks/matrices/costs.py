"""Time and peak memory of forward plus backward, in float32 on one thread."""

from functools import partial

import torch

import safeops as so
from tests.specs import BY_ID
from tests.specs.matrices import through_eigh
from tests.vectors.allocations import allocated

from .. import harness
from .peers import PEERS

_ON_TORCH = {
    **{
        name: (BY_ID[name].call, BY_ID[name].naive)
        for name in ("safe_sqrtm", "safe_powm", "safe_logm", "safe_cholesky", "nearest_rotation")
    },
    "clamp_eigenvalues": (
        partial(so.clamp_eigenvalues, min=1.5),
        through_eigh(lambda w: w.clamp_min(1.5)),
    ),
    "matrix_function": (partial(so.matrix_function, fn=torch.exp), through_eigh(torch.exp)),
    "safe_eigh": (so.safe_eigh, torch.linalg.eigh),
    "safe_svd": (so.safe_svd, partial(torch.linalg.svd, full_matrices=False)),
    "psd_logdet": (
        so.psd_logdet,
        lambda a: 2 * torch.linalg.cholesky(a).diagonal(0, -2, -1).log().sum(-1),
    ),
}


def _definite(count, n):
    x = torch.randn(count, n, n)
    return (x @ x.mT / n + torch.eye(n)).requires_grad_()


def _step(function, inputs, fusion="off"):
    with so.set_fusion("off"):
        results = function(*inputs)
    grads = [torch.randn(x.shape) for x in (results if isinstance(results, tuple) else [results])]

    def step():
        with so.set_fusion(fusion):
            torch.autograd.grad(function(*inputs), inputs, grads)

    return step


def _timed(name, size, peer, steps):
    times = harness.time_interleaved(steps, rounds=21)
    ratios = {code: f"{t['us'] / times['peer']['us']:.2f}" for code, t in times.items()}
    return {
        "operator": name,
        "input": size,
        "peer": peer,
        "peer's ms": f"{times['peer']['us'] / 1000:.1f}",
        "plain": ratios["plain"],
        "fused": ratios.get("fused", "–"),
    }


def speed_rows():
    for name, (ours, theirs) in _ON_TORCH.items():
        for count, n in (4096, 3), (8, 256):
            inputs = [_definite(count, n)]
            steps = {"peer": _step(theirs, inputs), "plain": _step(ours, inputs)}
            yield _timed(name, f"{count} of {n} × {n}", "torch", steps)
    for name in (name for name, peers in PEERS.items() if "RoMa" in peers):
        spec = BY_ID[name]
        inputs = [x.requires_grad_() for x in spec.ordinary(shape=(65536,))[0]]
        steps = {"peer": _step(PEERS[name]["RoMa"], inputs), "plain": _step(spec.call, inputs)}
        if spec.fused:
            steps["fused"] = _step(spec.call, inputs, "on")
        yield _timed(name, "65536", "RoMa", steps)


def _second_derivative(function, x):
    (gradient,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    torch.autograd.grad(gradient.square().sum(), x)


def memory_rows():
    inputs = {f"{c} of {n} × {n}": _definite(c, n) for c, n in [(4096, 3), (40960, 3), (1, 512)]}
    steps = {name: lambda x, f=f: _step(f, [x]) for name, (f, _) in _ON_TORCH.items()}
    for f in so.safe_logm, so.nearest_rotation:
        steps[f"{f.__name__}, second derivative"] = partial(partial, _second_derivative, f)
    for name, step in steps.items():
        peaks = {size: f"{allocated(step(x))[1] / x.nbytes:.1f}" for size, x in inputs.items()}
        yield {"operator": name, **peaks}
