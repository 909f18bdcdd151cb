from math import log

import mpmath as mp
import numpy as np
import scipy.linalg
import torch

import safeops as so

from ..floats import smallest
from ..matrices import hard_inputs, oracles, strategies
from ..matrices.oracles import with_fixed_signs
from ..matrices.strategies import orthogonal
from .matrix_record import MatrixSpec, each_item
from .record import Edge

IDENTITY, ZERO = np.eye(2), np.zeros((2, 2))
SINGULAR, INDEFINITE = np.diag([0, 4]), np.diag([-4, 4])


def _sizes(count, generator):
    return np.array([1, 2, 3]) + generator.uniform(0, 0.5, (count, 1, 3))


def definite(count, generator):
    q = orthogonal(generator, count, 3, 3)
    return q * _sizes(count, generator) @ q.swapaxes(1, 2)


def general(count, generator, columns=3):
    u, v = (orthogonal(generator, count, rows, columns) for rows in (3, columns))
    return u * _sizes(count, generator)[..., :columns] @ v


def through_eigh(function):
    def call(a):
        values, vectors = torch.linalg.eigh(a)
        return vectors * function(values).unsqueeze(-2) @ vectors.mT

    return call


def _jittered(a):
    return (a + a.mT) / 2 + 1e-8 * torch.eye(a.shape[-1], device=a.device)


def _scipy_at_least(a):
    """The mean of a matrix and its absolute value."""
    return (a + scipy.linalg.polar(a)[1]) / 2


def _mirrored(batch):
    return torch.where(torch.ones(batch.shape[-2:]).tril() > 0, batch, batch.mT)


def _semidefinite(batch):
    """A matrix that is plainly indefinite is made diagonally dominant."""
    batch = _mirrored(batch)
    peaks = batch.abs().amax(-1)
    scaled = batch.double() / peaks.double().amax(-1).clamp_min(5e-324)[:, None, None]
    is_indefinite = torch.tensor(np.linalg.eigvalsh(scaled.nan_to_num(0).numpy())[:, 0] < -0.05)
    dominant = (batch / 4).diagonal_scatter(peaks, 0, -2, -1)
    return torch.where(is_indefinite[:, None, None], dominant, batch)


def _symmetric(**fields):
    defaults = {"hard": hard_inputs.definite, "drawn": strategies.symmetric()}
    defaults |= {"admitted": _mirrored, "waits": True}
    return MatrixSpec(ranges=(definite,), fused=False, **defaults | fields)


def _spectral(function, **fields):
    idiom = through_eigh(lambda values: function(values.clamp_min(1e-8)))
    return _symmetric(naive=through_eigh(function), idiom=idiom, **fields)


def _logm_edges(dtype):
    lowest = log(smallest(dtype))
    slope = (log(4) - lowest) / 4
    return [
        Edge((IDENTITY,), 0, (1,)),
        Edge((SINGULAR,), np.diag([lowest, log(4)]), ([[0, slope], [slope, 0.25]],)),
        Edge((ZERO,), IDENTITY * lowest, (0,)),
    ]


_EIGH = {
    "name": "safe_eigh",
    "hard": hard_inputs.distinct,
    "counterpart": lambda x: torch.linalg.eigh(x).eigenvalues,
    "drawn": strategies.separated(is_symmetric=True),
}
_SVD = {
    "name": "safe_svd",
    "ranges": (lambda *draw: general(*draw, columns=2),),
    "hard": hard_inputs.tall,
    "counterpart": lambda x: torch.linalg.svd(x).S,
    "drawn": strategies.separated(is_symmetric=False),
    "fused": False,
    "waits": True,
}

SPECS = [
    _spectral(
        torch.sqrt,
        name="safe_sqrtm",
        call=so.safe_sqrtm,
        scipy=each_item(scipy.linalg.sqrtm),
        exact_item=oracles.spectral(mp.sqrt),
        edges=lambda dtype: [
            Edge((IDENTITY,), IDENTITY, (0.5,)),
            Edge((SINGULAR,), SINGULAR / 2, ([[0, 0.5], [0.5, 0.25]],)),
            Edge((INDEFINITE,), SINGULAR / 2, ([[0, 0.25], [0.25, 0.25]],)),
            Edge((ZERO,), 0, (0,)),
        ],
    ),
    _spectral(
        torch.rsqrt,
        name="safe_powm",
        call=lambda x: so.safe_powm(x, -0.5),
        scipy=each_item(lambda a: scipy.linalg.inv(scipy.linalg.sqrtm(a))),
        exact_item=oracles.spectral(lambda x: 1 / mp.sqrt(x)),
        edges=lambda dtype: [
            Edge((IDENTITY,), IDENTITY, (-0.5,)),
            Edge((SINGULAR,), SINGULAR / 8, ([[0, 1 / 8], [1 / 8, -1 / 16]],)),
            Edge((ZERO,), 0, (0,)),
        ],
    ),
    _spectral(
        torch.log,
        name="safe_logm",
        call=so.safe_logm,
        scipy=each_item(lambda a: scipy.linalg.logm(a / a[0, 0]) + log(a[0, 0]) * np.eye(len(a))),
        exact_item=oracles.spectral(mp.log),
        drawn=strategies.symmetric(floor=1),
        edges=_logm_edges,
    ),
    _spectral(
        torch.relu,
        name="clamp_eigenvalues",
        call=so.clamp_eigenvalues,
        scipy=each_item(_scipy_at_least),
        exact_item=oracles.at_least(0),
        hard=hard_inputs.indefinite,
        admitted=lambda x: x,
        drawn=strategies.symmetric(signs=(1, -1)).map(
            lambda hard: hard._replace(floor=abs(hard.inputs[0]).max())
        ),
        edges=lambda dtype: [
            Edge((IDENTITY,), IDENTITY, (1,)),
            Edge((INDEFINITE,), SINGULAR, ([[0, 0.5], [0.5, 1]],)),
            Edge((ZERO,), 0, (1,)),
            Edge((-IDENTITY,), 0, (0,)),
        ],
    ),
    _symmetric(
        **_EIGH,
        call=lambda x: so.safe_eigh(x).eigenvalues,
        scipy=each_item(scipy.linalg.eigvalsh),
        exact_item=lambda a: oracles.eigh(a)[0],
        edges=lambda dtype: [Edge((IDENTITY,), 1, (IDENTITY,)), Edge((ZERO,), 0, (IDENTITY,))],
        naive=lambda x: torch.linalg.eigh(x).eigenvalues,
        idiom=lambda x: torch.linalg.eigh(_jittered(x)).eigenvalues,
    ),
    _symmetric(
        **_EIGH,
        variant="vectors",
        call=lambda x: so.safe_eigh(x).eigenvectors,
        scipy=each_item(lambda a: with_fixed_signs(scipy.linalg.eigh(a)[1])),
        exact_item=lambda a: with_fixed_signs(oracles.eigh(a)[1]),
        has_free_signs=True,
        edges=lambda dtype: [Edge((IDENTITY,), IDENTITY, (0,))],
    ),
    MatrixSpec(
        **_SVD,
        call=lambda x: so.safe_svd(x).S,
        scipy=each_item(scipy.linalg.svdvals),
        exact_item=lambda a: oracles.svd(a)[1],
        edges=lambda dtype: [
            Edge((IDENTITY,), 1, (IDENTITY,)),
            Edge((SINGULAR,), [4, 0], (SINGULAR / 4,)),
            Edge((ZERO,), 0, (0,)),
        ],
        naive=lambda x: torch.linalg.svd(x, full_matrices=False).S,
        idiom=torch.linalg.svdvals,
    ),
    MatrixSpec(
        **_SVD,
        variant="vectors",
        call=lambda x: so.safe_svd(x).U,
        scipy=each_item(lambda a: with_fixed_signs(scipy.linalg.svd(a, full_matrices=False)[0])),
        exact_item=lambda a: with_fixed_signs(oracles.svd(a)[0]),
        has_free_signs=True,
        edges=lambda dtype: [Edge((ZERO,), IDENTITY, (0,))],
    ),
    _symmetric(
        name="safe_cholesky",
        call=so.safe_cholesky,
        scipy=each_item(lambda a: scipy.linalg.cholesky(a, lower=True)),
        exact_item=oracles.cholesky,
        admitted=lambda x: x,
        reads_one_triangle=True,
        can_be_captured=True,
        edges=lambda dtype: [Edge((ZERO,), 0, (0,)), Edge((IDENTITY,), IDENTITY, (0.5,))],
        counterpart=torch.linalg.cholesky,
        naive=torch.linalg.cholesky,
        idiom=lambda x: torch.linalg.cholesky_ex(_jittered(x)).L,
    ),
    _symmetric(
        name="psd_logdet",
        call=so.psd_logdet,
        scipy=each_item(lambda a: np.log(scipy.linalg.eigvalsh(a)).sum()),
        exact_item=oracles.logdet,
        drawn=strategies.symmetric(floor=1),
        admitted=_semidefinite,
        can_be_captured=True,
        edges=lambda dtype: [
            Edge((ZERO,), 4 * log(smallest(dtype)), (0,)),
            Edge((IDENTITY,), 0, (IDENTITY,)),
        ],
        naive=lambda x: torch.logdet(x / 2 + x.mT / 2),
        idiom=lambda x: torch.linalg.slogdet(_jittered(x)).logabsdet,
    ),
]
