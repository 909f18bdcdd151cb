"""The matrix and rotation functions in mpmath. Each takes one item, as an array of its numbers."""

import functools

import mpmath as mp
import numpy as np


def _array(matrix):
    return np.array(matrix.tolist(), object)


def _remembered(decompose):
    """The records meet the same matrices, and decomposing them takes most of the time."""

    @functools.cache
    def of_rows(rows, precision):
        return decompose(mp.matrix(rows))

    return lambda a: of_rows(tuple(map(tuple, a)), mp.mp.prec)


@_remembered
def _eigh(a):
    values, vectors = mp.eigsy(a)
    return _array(values)[:, 0], _array(vectors)


@_remembered
def svd(a):
    u, values, vh = mp.svd_r(a)
    return _array(u), _array(values)[:, 0], _array(vh)


def eigh(a):
    return _eigh((a + a.T) / 2)


def with_fixed_signs(vectors):
    """Each column, turned so that a generic vector has a positive part along it."""
    along = np.pi ** np.arange(vectors.shape[-2]) @ vectors
    return vectors * np.where(along < 0, -1, 1)[..., None, :]


def spectral(function, at_zero=0):
    def exact(a):
        values, vectors = eigh(a)
        noise = max(abs(values)) * mp.eps * 2**20
        return vectors * [function(x) if x > noise else at_zero for x in values] @ vectors.T

    return exact


def at_least(lowest):
    def exact(a):
        values, vectors = eigh(a)
        return vectors * [max(x, lowest) for x in values] @ vectors.T

    return exact


def cholesky(a):
    return _array(mp.cholesky(mp.matrix(((a + a.T) / 2).tolist()), tol=0))


def logdet(a):
    return np.array(mp.fsum(map(mp.log, eigh(a)[0])))


def nearest_rotation(a, proper=True):
    u, _, vh = svd(a)
    mirrors = proper and np.linalg.det((u @ vh).astype(float)) < 0
    return u * [*[1] * (len(a) - 1), -1 if mirrors else 1] @ vh


def length(v):
    return mp.sqrt(mp.fsum(x * x for x in v))


def rotvec_to_matrix(v):
    angle, skew = length(v), np.cross(np.eye(3, dtype=int).astype(object), v)
    return np.eye(3, dtype=int) + skew * mp.sinc(angle) + skew @ skew * mp.sinc(angle / 2) ** 2 / 2


def _logarithm(r):
    sines = np.array([r[2, 1] - r[1, 2], r[0, 2] - r[2, 0], r[1, 0] - r[0, 1]]) / 2
    return sines / mp.sinc(mp.atan2(length(sines), (r.trace() - 1) / 2))


def matrix_to_rotvec(a):
    """Short of a half turn."""
    return _logarithm(nearest_rotation(a))


def rotation_angle(a, b):
    return np.array(length(_logarithm(nearest_rotation(a).T @ nearest_rotation(b))))


def rotation_from_vectors(a, b):
    first = a / length(a)
    second = b - first * (first @ b)
    second = second / length(second)
    return np.stack([first, second, np.cross(first, second)], -1)
