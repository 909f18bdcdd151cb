"""Hypothesis strategies for float64 matrices and rotations, rich in repeated values."""

import math

import numpy as np
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from .hard_inputs import Hard

_SIZES = st.sampled_from([1.0, 1 + 1e-12, 2.0]) | st.floats(1e-3, 10)
_SCALES = st.sampled_from([1.0, 1e-100, 1e100])
_ANGLES = st.sampled_from([0, 1e-20, 1e-8, math.pi - 1e-8]) | st.floats(0, 3.14)
_GENERATORS = st.integers(0, 999).map(np.random.default_rng)


def orthogonal(generator, *shape):
    return np.linalg.qr(generator.normal(size=shape))[0]


@st.composite
def symmetric(draw, signs=(1,), floor=0):
    values = np.array(draw(st.lists(_SIZES, min_size=1, max_size=6)))
    generator = draw(_GENERATORS)
    q = orthogonal(generator, len(values), len(values))
    a = q * (values * generator.choice(signs, len(values)) * draw(_SCALES)) @ q.T
    return Hard(((a + a.T) / 2,), values.max() / values.min(), floor)


@st.composite
def separated(draw, is_symmetric):
    """With eigenvalues or singular values from 1 to n."""
    generator, rows = draw(_GENERATORS), draw(st.integers(1, 6))
    columns = rows if is_symmetric else draw(st.integers(1, 6))
    n = min(rows, columns)
    u = orthogonal(generator, rows, n)
    v = u if is_symmetric else orthogonal(generator, columns, n)
    return Hard((u * np.arange(1, n + 1) @ v.T * draw(_SCALES),), n)


@st.composite
def stretched_rotations(draw):
    hard = draw(symmetric())
    q = orthogonal(draw(_GENERATORS), *hard.inputs[0].shape)
    q[0] *= np.linalg.det(q).round()
    return hard._replace(inputs=(q @ hard.inputs[0],))


@st.composite
def _rotation_vectors(draw):
    return orthogonal(draw(_GENERATORS), 3, 1)[:, 0] * draw(_ANGLES)


_matrices = _rotation_vectors().map(lambda v: Rotation.from_rotvec(v).as_matrix())
rotation_vectors = st.builds(lambda v, k: Hard((v * k,), k), _rotation_vectors(), st.integers(1, 9))
rotations = st.builds(lambda r: Hard((r,)), _matrices)
rotation_pairs = st.builds(lambda a, b: Hard((a, a @ b), floor=1), _matrices, _matrices)
vector_pairs = st.builds(
    lambda r, along, s, t: Hard((r[0] * s, (r[1] + along * r[0]) * t), 1 + abs(along)),
    *(_matrices, st.floats(-100, 100), _SCALES, _SCALES),
)
