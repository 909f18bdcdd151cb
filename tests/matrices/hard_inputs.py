"""The matrices and rotations on which textbook formulas fail."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation

AXIS = np.array([2, -3, 6]) / 7
TURN, OTHER_TURN = Rotation.from_rotvec([[0.3, -1.1, 0.7], [2.0, 0.4, -0.9]]).as_matrix()


class Hard(NamedTuple):
    """One item for each input, and how much the problem magnifies their rounding errors."""

    inputs: tuple
    condition: float = 1
    #: The size below which the value's error counts as absolute.
    floor: float = 0


def _eps(dtype):
    return torch.finfo(dtype).eps


def _at_both_ends(dtype, *inputs, **fields):
    """For inputs of about size 1."""
    info = torch.finfo(dtype)
    scales = {"next to underflow": info.tiny * 16, "next to overflow": info.max / 4}
    return {name: Hard(tuple(x * s for x in inputs), **fields) for name, s in scales.items()}


def with_eigenvalues(*values):
    return TURN * values @ TURN.T


def distinct(dtype):
    """Symmetric, with eigenvalues that are positive and far apart."""
    ordinary = with_eigenvalues(1, 2, 3.5)
    return {"ordinary": Hard((ordinary,), 3.5), **_at_both_ends(dtype, ordinary, condition=3.5)}


def definite(dtype):
    eps = _eps(dtype)
    wide, widest = eps**-0.5, 1 / max(32 * min(eps, 2**-23), torch.finfo(dtype).tiny * 4)
    return {
        "identity": Hard((np.eye(3),), floor=1),
        "repeated": Hard((np.eye(3) + 1,), 4),
        "repeated but for rounding": Hard((with_eigenvalues(1, 1, 2),), 2),
        "gap of 64 eps": Hard((with_eigenvalues(1, 1 + 64 * eps, 2),), 2),
        "gap of sqrt(eps)": Hard((with_eigenvalues(2, 2 + eps**0.5, 2 - eps**0.5),)),
        "condition of 1 / sqrt(eps)": Hard((with_eigenvalues(1, 0.5, 1 / wide),), wide),
        # A diagonal matrix is decomposed exactly, so its condition is no excuse.
        "condition at the limit": Hard((np.diag([1 / widest, 1, 1.5 / widest]),)),
        **distinct(dtype),
    }


def ill_conditioned(dtype):
    """The elements determine the small eigenvalues, so given a wider float they are no excuse."""
    units, ridge = np.array([1e4, 10, 1e-2]), 16 * _eps(dtype)
    return {
        "graded": Hard((with_eigenvalues(1, 2, 3.5) * np.outer(units, units),), 3.5),
        "ridged": Hard((np.ones((3, 3)) + ridge * np.eye(3),)),
    }


def indefinite(dtype):
    return {
        "one negative": Hard((with_eigenvalues(-1, 2, 2),), 2),
        "two negative and repeated": Hard((np.ones((3, 3)) - np.eye(3),), 2),
        **_at_both_ends(dtype, with_eigenvalues(-1, 1, 2), condition=2),
    }


def tall(dtype):
    ordinary = (TURN * [3, 1.5, 0])[:, :2] @ [[0.6, 0.8], [-0.8, 0.6]]
    return {"ordinary": Hard((ordinary,), 2), **_at_both_ends(dtype, ordinary, condition=2)}


def near_rotations(dtype):
    def stretched(*values):
        return TURN * values @ OTHER_TURN

    return {
        "identity": Hard((np.eye(3),)),
        "a rotation": Hard((TURN,)),
        "gap of 64 eps": Hard((stretched(1, 1 + 64 * _eps(dtype), 2),)),
        "points in a plane": Hard((np.array([[1.0, 2, 0], [-2, 1, 0], [1, 1, 0]]),)),
        "nearly on a line": Hard((stretched(1, 1 / 16, 1 / 32),), 11),
        "a mirror": Hard((stretched(3, 2, -1),), 3),
        **_at_both_ends(dtype, stretched(1, 1, 2)),
    }


def _angles(dtype):
    nearly = math.pi - max(16 * _eps(dtype), 1e-9)
    switch = {"0.97": 0.97, "1.01": 1.01}
    return {"0": 0, "1e-20": 1e-20, "1e-4": 1e-4, **switch, "2.5": 2.5, "nearly π": nearly}


def rotation_vectors(dtype):
    angles = {**_angles(dtype), "π": math.pi, "2π": math.tau, "100": 100}
    return {f"angle {name}": Hard((AXIS * t,), max(t, 1)) for name, t in angles.items()}


def _turned(angle, axis=AXIS):
    return Rotation.from_rotvec(np.multiply(axis, angle)).as_matrix()


def rotations(dtype):
    """Each of the four components of the quaternion is the largest in one of them."""
    found = {f"angle {name}": Hard((_turned(t),)) for name, t in _angles(dtype).items()}
    others = {"near x": np.roll(AXIS, 1), "near -y": -np.roll(AXIS, 2)}
    return found | {f"axis {name}": Hard((_turned(3, axis),)) for name, axis in others.items()}


def rotation_pairs(dtype):
    """Their angles are all above 0, where the gradient of the angle is a convention."""
    found = {
        f"angle {name}": Hard((np.eye(3), _turned(t)))
        for name, t in _angles(dtype).items()
        if t > torch.finfo(dtype).tiny
    }
    return found | {
        "both turned": Hard((TURN, OTHER_TURN)),
        "both turned, and close": Hard((TURN, TURN @ _turned(0.05)), 20),
    }


def vector_pairs(dtype):
    info, x1, x2 = torch.finfo(dtype), np.array([0.3, -1.1, 0.7]), np.array([2.0, 0.4, -0.9])
    apart = x1 * info.tiny * 16, x2 * (info.max / 4)
    return {
        "identity": Hard((np.eye(3)[0], np.eye(3)[1])),
        "ordinary": Hard((x1, x2)),
        "4 eps from parallel": Hard((x1, x1 * [-2, -2 - 8 * info.eps, -2])),
        "one short and one long": Hard(apart),
        **_at_both_ends(dtype, x1, x2),
    }
