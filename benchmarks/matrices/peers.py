"""The same functions in other libraries. `python -m benchmarks.matrices` says how to get them."""

from importlib.metadata import version

import roma
import torch
from geoopt import linalg as geoopt
from kornia.geometry import conversions as kornia
from linear_operator.utils.cholesky import psd_safe_cholesky

VERSIONS = ", ".join(f"{x} {version(x)}" for x in ("roma", "geoopt", "kornia", "linear_operator"))
PEERS = {
    "safe_sqrtm": {"geoopt": geoopt.sym_sqrtm},
    "safe_powm": {"geoopt": geoopt.sym_inv_sqrtm1},
    "safe_logm": {"geoopt": geoopt.sym_logm},
    "safe_cholesky": {"linear_operator": psd_safe_cholesky},
    "nearest_rotation": {"RoMa": roma.special_procrustes},
    "rotvec_to_matrix": {
        "RoMa": roma.rotvec_to_rotmat,
        "kornia": lambda v: kornia.axis_angle_to_rotation_matrix(v.view(-1, 3)).view(*v.shape, 3),
    },
    "matrix_to_rotvec": {
        "RoMa": roma.rotmat_to_rotvec,
        "kornia": kornia.rotation_matrix_to_axis_angle,
    },
    "rotation_angle": {"RoMa": roma.rotmat_geodesic_distance},
    "rotation_from_vectors": {"RoMa": lambda *xs: roma.special_gramschmidt(torch.stack(xs, -1))},
}
