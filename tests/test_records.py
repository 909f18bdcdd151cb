"""The records cover every export, and their two oracles agree."""

import numpy as np
import torch

import safeops as so

from .floats import to_mp
from .specs import BY_ID, SPECS

NOT_OPERATORS = {"nn", "set_fusion", "explain", "guard", "detect", "audit", "watch"}
NOT_OPERATORS |= {"NonFiniteError", "DomainError"}
# These run the caller's own code, so each has its own test file.
NOT_OPERATORS |= {"piecewise", "matrix_function"}
# It changes gradients in place and has none of its own.
NOT_OPERATORS |= {"clip_grad_norm_"}


def test_every_export_has_a_record():
    assert set(so.__all__) - NOT_OPERATORS == {spec.name for spec in SPECS if not spec.variant}
    assert len(BY_ID) == len(SPECS)


def test_nothing_else_is_public():
    assert {name for name in vars(so) if not name.startswith("_")} == set(so.__all__)


def test_the_oracles_agree(spec):
    inputs, extras = spec.ordinary(torch.float64)
    exact = np.vectorize(spec.exact, [object]) if spec.elementwise else spec.exact
    want = exact(*(to_mp(x) if x.is_floating_point() else x.numpy() for x in (*inputs, *extras)))
    got = spec.scipy(*(x.numpy() for x in (*inputs, *extras)))
    np.testing.assert_allclose(got, np.asarray(want, float), rtol=1e-9)


def test_the_peers_compute_the_same(spec):
    """Otherwise the benchmarks would compare different functions."""
    inputs, extras = spec.ordinary(torch.float64)
    want = np.asarray(spec.scipy(*(x.numpy() for x in (*inputs, *extras))))
    assert spec.variant or (spec.naive and spec.idiom)
    for peer in filter(None, (spec.naive, spec.idiom)):
        np.testing.assert_allclose(peer(*inputs, *extras).numpy(), want, rtol=1e-5, atol=1e-7)
