"""Advice for factorisations and rotations. It names the operator for the whole formula."""

from collections.abc import Callable
from typing import Any

import safeops as so

from ..kinds import EDGE, LOST_DIGITS, Kind
from .rule import REPLACE, Rule

_AT_A_VALUE = Kind.ON_EDGE | Kind.POLE | Kind.ABSORBED_POLE | LOST_DIGITS
# Views are looked through, so `eigh(m)` is the values, the vectors or their transpose.
_RECOMPOSED = (
    "{v} * {f} @ {v}",
    "{v} @ ({f} * {v})",
    *(f"{{v}} @ {diagonal}({{f}}) @ {{v}}" for diagonal in ("diag", "diag_embed")),
    *(f"{{v}} @ ({diagonal}({{f}}) @ {{v}})" for diagonal in ("diag", "diag_embed")),
)
_ANGLES = ("acos(({trace} - 1) / 2)", "acos(clamp(({trace} - 1) / 2))")
_WHOLE_FUNCTION = (
    "for a function V f(w) V.mT of a symmetric matrix, no gradient of the vectors is right at "
    "equal eigenvalues. Compute the whole of it with safeops.matrix_function(m, f)"
)


def _spectral(name: str, fix: Callable[..., Any], function: str) -> Rule:
    values = "eigh(m)", "clamp(eigh(m))", "relu(eigh(m))"
    functions = [f"({function.format(w=w)})" for w in values]
    return Rule(
        name,
        Kind.TIE | _AT_A_VALUE,
        f"{REPLACE}, which has a gradient at equal and at zero eigenvalues",
        fix=fix,
        formulas=tuple(form.format(v="eigh(m)", f=f) for f in functions for form in _RECOMPOSED),
    )


RULES = (
    _spectral("square root", lambda m: so.safe_sqrtm(m), "sqrt({w})"),
    _spectral("inverse root", lambda m: so.safe_powm(m, -0.5), "rsqrt({w})"),
    _spectral("inverse", lambda m: so.safe_powm(m, -1), "1 / {w}"),
    _spectral("power", lambda m, k: so.safe_powm(m, k), "{w} ** k"),
    _spectral("logarithm", lambda m: so.safe_logm(m), "log({w})"),
    _spectral("floor", lambda m, k: so.clamp_eigenvalues(m, k), "clamp({w}, k)"),
    Rule(
        "matrix function",
        Kind.TIE,
        _WHOLE_FUNCTION + "{shorthand}",
        when={"use": ("recomposition",)},
    ),
    Rule(
        "function of eigenvalues",
        _AT_A_VALUE,
        f"{_WHOLE_FUNCTION}, with safeops's operators in f",
        formulas=tuple(
            form.format(v=vectors, f="_")
            for form in (*_RECOMPOSED, "{v} / {f} @ {v}")
            for vectors in ("eigh(m)", "svd(m)")
        ),
        reaches_back=True,
    ),
    Rule(
        "SVD projection",
        Kind.TIE,
        f"{REPLACE}, which has a gradient even where U and Vh have none. Leave out proper=False if "
        "the result must be a rotation",
        fix=lambda m: so.nearest_rotation(m, proper=False),
        formulas=("svd(m) @ svd(m)",),
        when={"use": ("projection",)},
    ),
    Rule(
        "Kabsch",
        Kind.TIE,
        "for the product U @ Vh of the SVD, with the sign that makes it a rotation, use "
        "safeops.nearest_rotation({x}); for V @ U.mT, transpose that. It has a gradient even where "
        "U and Vh have none",
        when={"use": ("projection", "rotation")},
    ),
    Rule(
        "vectors alone",
        Kind.TIE,
        "use safeops.safe_{op}({x}). Its gradient is true if the loss uses the vectors of equal "
        "values only through the subspace that they span",
        when={"op": ("eigh", "svd"), "use": ("vectors",)},
    ),
    Rule(
        "refused covariance",
        Kind.SINGULAR,
        "for a covariance, pass scale_tril=safeops.safe_cholesky(covariance) in its place. That "
        "adds a little to the diagonal only where rounding calls for it",
        inside="MultivariateNormal",
    ),
    Rule(
        "Cholesky",
        Kind.SINGULAR,
        "use safeops.safe_cholesky, which adds a little to the diagonal only where rounding calls "
        "for it. If your data has noise, add its variance to the diagonal too",
        when={"op": ("cholesky", "cholesky_ex")},
    ),
    Rule(
        "log-determinant",
        Kind.SINGULAR,
        "for a covariance or a Gram matrix, use safeops.psd_logdet({x})",
        when={"op": ("logdet", "slogdet"), "is_semidefinite": (True,)},
    ),
    Rule(
        "Rodrigues",
        EDGE | LOST_DIGITS | Kind.AXIS,
        "for the whole of Rodrigues' formula, use safeops.rotvec_to_matrix(v) of the rotation "
        "vector v",
        fix=lambda k: so.rotvec_to_matrix(k[..., [2, 0, 1], [1, 2, 0]]),
        formulas=(
            "_ + sin(t) / t * k + (1 - cos(t)) / t ** 2 * (k @ k)",
            "_ + sin(t) / t * k + ((1 - cos(t)) / t ** 2 * k) @ k",
        ),
    ),
    Rule(
        "angle of rotations",
        _AT_A_VALUE,
        f"{REPLACE}; its squared=True gives a loss that is smooth at a perfect fit",
        fix=lambda a, b: so.rotation_angle(a.transpose(-1, -2), b),
        formulas=tuple(angle.format(trace="trace(a @ b)") for angle in _ANGLES),
    ),
    Rule(
        "angle by a trace",
        _AT_A_VALUE,
        "for the angle between two rotations, use safeops.rotation_angle(x1, x2), which needs no "
        "acos of their trace",
        formulas=tuple(angle.format(trace="_") for angle in _ANGLES),
    ),
)
