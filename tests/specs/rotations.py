from math import inf, pi

import numpy as np
import scipy.linalg
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation

import safeops as so

from ..matrices import hard_inputs, oracles, strategies
from .matrices import general
from .matrix_record import MatrixSpec, each_item
from .record import Edge

IDENTITY, HALF_TURN = np.eye(3), np.diag([1, -1, -1])
X, Y, Z = IDENTITY


def _vectors(count, generator):
    return generator.uniform(-1.5, 1.5, (count, 3))


def _rotations(count, generator):
    return Rotation.from_rotvec(_vectors(count, generator)).as_matrix()


def _without_reflections(x):
    """A matrix that is nearly a reflection is negated."""
    wide = x.double()
    is_orthogonal = (wide @ wide.mT - torch.eye(3).to(wide)).abs().amax((1, 2)) < 0.1
    return torch.where((is_orthogonal & (wide.det() < 0))[:, None, None], -x, x)


def _edge(inputs, value, gradients):
    """In an ordinary batch, so that it needs no kernel or graph of its own."""
    return Edge(tuple(np.stack([x] * 3) for x in inputs), value, gradients)


def through_svd(a):
    u, _, vh = torch.linalg.svd(a)
    sign = torch.linalg.det(u @ vh).detach().sign()[..., None, None]
    return torch.cat([u[..., :-1], u[..., -1:] * sign], -1) @ vh


def _scipy_nearest(a):
    if len(a) == 3:
        return Rotation.align_vectors(a.T / abs(a).max(), IDENTITY)[0].as_matrix()
    return scipy.linalg.polar(a)[0]


def rodrigues(v, eps=0.0):
    angle = (v.square().sum(-1, keepdim=True) + eps).sqrt().unsqueeze(-1)
    identity = torch.eye(3).to(v)
    skew = torch.linalg.cross(*torch.broadcast_tensors(identity, v.unsqueeze(-2) / angle))
    return identity + angle.sin() * skew + (1 - angle.cos()) * skew @ skew


def by_trace(r, eps=None):
    cosine = (r.diagonal(0, -2, -1).sum(-1) - 1) / 2
    return (cosine if eps is None else cosine.clamp(eps - 1, 1 - eps)).acos()


def logarithm(r, eps=None):
    angle, skew = by_trace(r, eps).unsqueeze(-1), r - r.mT
    sines = torch.stack([skew[..., 2, 1], skew[..., 0, 2], skew[..., 1, 0]], -1)
    return sines * angle / (2 * angle.sin())


def gram_schmidt(x1, x2, eps=0.0):
    first = F.normalize(x1, dim=-1, eps=eps)
    second = F.normalize(x2 - first * (first * x2).sum(-1, keepdim=True), dim=-1, eps=eps)
    return torch.stack([first, second, torch.linalg.cross(first, second)], -1)


def _scipy_frame(x1, x2):
    pair = [x / abs(x).max() for x in (x1, x2)]
    return Rotation.align_vectors(pair, [X, Y], weights=[inf, 1])[0].as_matrix()


def _scipy_angle(x1, x2):
    return (Rotation.from_matrix(x1).inv() * Rotation.from_matrix(x2)).magnitude()


_SPIN = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / 2
_HALF_TURN_SLOPE = [[0, pi / 4, pi / 4], [pi / 4, 0, 0.5], [pi / 4, -0.5, 0]]

SPECS = [
    MatrixSpec(
        name="nearest_rotation",
        call=so.nearest_rotation,
        ranges=(general,),
        scipy=each_item(_scipy_nearest),
        exact_item=oracles.nearest_rotation,
        hard=hard_inputs.near_rotations,
        drawn=strategies.stretched_rotations(),
        edges=lambda dtype: [
            Edge((IDENTITY,), IDENTITY, (0,)),
            Edge(([[0, -2], [2, 0]],), [[0, -1], [1, 0]], (np.eye(2) / 2,)),
            Edge((IDENTITY * 0,), IDENTITY, (0,)),
        ],
        naive=through_svd,
        idiom=lambda x: through_svd(x + 1e-9 * torch.rand_like(x)),
        fused=False,
        waits=True,
    ),
    MatrixSpec(
        name="rotvec_to_matrix",
        call=so.rotvec_to_matrix,
        ranges=(_vectors,),
        scipy=lambda v: Rotation.from_rotvec(v).as_matrix(),
        exact_item=oracles.rotvec_to_matrix,
        hard=hard_inputs.rotation_vectors,
        drawn=strategies.rotation_vectors,
        condition=lambda v: max(1, v.abs().max().item()),
        edges=lambda dtype: [_edge([0 * X], IDENTITY, (0,))],
        naive=rodrigues,
        idiom=lambda v: rodrigues(v, 1e-12),
    ),
    MatrixSpec(
        name="matrix_to_rotvec",
        admitted=_without_reflections,
        call=so.matrix_to_rotvec,
        ranges=(_rotations,),
        scipy=lambda r: Rotation.from_matrix(r).as_rotvec(),
        exact_item=oracles.matrix_to_rotvec,
        hard=hard_inputs.rotations,
        drawn=strategies.rotations,
        edges=lambda dtype: [
            _edge([IDENTITY], 0, (_SPIN,)),
            _edge([HALF_TURN], pi * X, (_HALF_TURN_SLOPE,)),
        ],
        naive=logarithm,
        idiom=lambda r: logarithm(r, 1e-6),
    ),
    MatrixSpec(
        name="rotation_angle",
        admitted=_without_reflections,
        call=so.rotation_angle,
        ranges=(_rotations, _rotations),
        scipy=_scipy_angle,
        exact_item=oracles.rotation_angle,
        hard=hard_inputs.rotation_pairs,
        drawn=strategies.rotation_pairs,
        floor=1,
        edges=lambda dtype: [
            _edge([hard_inputs.TURN] * 2, 0, (0, 0)),
            _edge([IDENTITY, HALF_TURN], pi, (0, 0)),
            _edge([hard_inputs.TURN, hard_inputs.TURN @ HALF_TURN], pi, (0, 0)),
        ],
        naive=lambda x1, x2: by_trace(x1.mT @ x2),
        idiom=lambda x1, x2: by_trace(x1.mT @ x2, 1e-6),
    ),
    MatrixSpec(
        name="rotation_from_vectors",
        call=so.rotation_from_vectors,
        ranges=(_vectors, _vectors),
        scipy=each_item(_scipy_frame),
        exact_item=oracles.rotation_from_vectors,
        hard=hard_inputs.vector_pairs,
        drawn=strategies.vector_pairs,
        edges=lambda dtype: [
            _edge([0 * X, 0 * X], IDENTITY, (0, 0)),
            _edge([0 * X, 2 * Z], [X, -Z, Y], (0, Y)),
            _edge([2 * Z, -3 * Z], [-Z, Y, X], (X, 0)),
            _edge([2 * Y, 0 * X], [Z, X, Y], (0, 0)),
            _edge([[inf, 1, 0], 2 * Z], [X, -Z, Y], (0, Y)),
        ],
        naive=gram_schmidt,
        idiom=lambda x1, x2: gram_schmidt(x1, x2, 1e-12),
    ),
]
