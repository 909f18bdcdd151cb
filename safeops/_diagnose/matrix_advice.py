"""The advice for factorisations and rotations. It names the operator for the whole formula."""

from .entry import Entry

_AT_A_VALUE = ("edge", "pole", "absorbed pole", "underflow", "rounding", "cancellation")
_AT_ZERO = ("undefined", "removable", "sloped", "axis", *_AT_A_VALUE)
# Views are looked through, so `eigh(m)` is the values, the vectors or their transpose.
_RECOMPOSED = (
    "{v} * {f} @ {v}",
    "{v} @ ({f} * {v})",
    *(f"{{v}} @ {diagonal}({{f}}) @ {{v}}" for diagonal in ("diag", "diag_embed")),
    *(f"{{v}} @ ({diagonal}({{f}}) @ {{v}})" for diagonal in ("diag", "diag_embed")),
)
_COSINES = tuple(
    f"acos({bounded.format(cosine)})"
    for bounded in ("{}", "clamp({})")
    for cosine in ("({trace} - 1) / 2", "({trace} - 1) * 0.5")
)
_WHOLE_FUNCTION = (
    "for a function V f(w) V.mT of a symmetric matrix, no gradient of the vectors is right at "
    "equal eigenvalues. Compute the whole of it with safeops.safe_sqrtm, safeops.safe_powm (-0.5 "
    "whitens), safeops.safe_logm or safeops.clamp_eigenvalues"
)


def _spectral(name: str, fix: str, *functions: str, divisor: str | None = None) -> Entry:
    forms = [form.format(v="eigh(m)", f=f"({f})") for form in _RECOMPOSED for f in functions]
    forms += [f"eigh(m) / {divisor} @ eigh(m)"] if divisor else []
    values = "eigh(m)", "clamp(eigh(m))", "relu(eigh(m))"
    return Entry(
        name,
        ("tie", *_AT_A_VALUE),
        f"for this {name} V f(w) V.mT of a matrix m, use {{fix}}, which has a gradient at equal "
        "and at zero eigenvalues",
        fix=f"safeops.{fix}",
        formulas=tuple(form.format(w=w) for w in values for form in forms),
    )


MATRICES = (
    _spectral("square root", "safe_sqrtm(m)", "sqrt({w})"),
    _spectral(
        "inverse root", "safe_powm(m, -0.5)", "rsqrt({w})", "1 / sqrt({w})", divisor="sqrt({w})"
    ),
    _spectral("inverse", "safe_powm(m, -1)", "1 / {w}", divisor="{w}"),
    _spectral("power", "safe_powm(m, c)", "{w} ** c"),
    _spectral("logarithm", "safe_logm(m)", "log({w})"),
    _spectral("floor", "clamp_eigenvalues(m, c)", "clamp({w}, c)"),
    Entry("matrix function", ("tie",), _WHOLE_FUNCTION, first=("recomposition",)),
    Entry(
        "function of eigenvalues",
        _AT_A_VALUE,
        _WHOLE_FUNCTION,
        formulas=tuple(
            form.format(v=vectors, f="_")
            for form in (*_RECOMPOSED, "{v} / {f} @ {v}")
            for vectors in ("eigh(m)", "svd(m)")
        ),
        reaches_back=True,
    ),
    Entry(
        "SVD projection",
        ("tie",),
        "the product U @ Vh of the SVD of m has a gradient even where U and Vh have none: use "
        "{fix}, or leave out proper=False if the result must be a rotation",
        fix="safeops.nearest_rotation(m, proper=False)",
        formulas=("svd(m) @ svd(m)",),
        first=("projection",),
    ),
    Entry(
        "Kabsch",
        ("tie",),
        "for the product U @ Vh of the SVD of m, with the sign that makes it a rotation, use "
        "safeops.nearest_rotation(m); for V @ U.mT, pass m.mT. It has a gradient even where U "
        "and Vh have none",
        first=("projection", "rotation"),
    ),
    Entry(
        "vectors alone",
        ("tie",),
        "use safeops.safe_{op}. Its gradient is true if the loss uses the vectors of equal values "
        "only through the subspace that they span",
        ops=("eigh", "svd"),
        first=("vectors",),
    ),
    Entry(
        "refused covariance",
        ("singular",),
        "for a covariance, pass scale_tril=safeops.safe_cholesky(covariance) in its place. That "
        "adds a little to the diagonal only where rounding calls for it",
        inside="MultivariateNormal",
    ),
    Entry(
        "Cholesky",
        ("singular",),
        "use safeops.safe_cholesky, which adds a little to the diagonal only where rounding calls "
        "for it. If your data has noise, add its variance to the diagonal too",
        ops=("cholesky", "cholesky_ex"),
    ),
    Entry(
        "log-determinant",
        ("singular",),
        "for a covariance or a Gram matrix, use safeops.psd_logdet",
        ops=("logdet", "slogdet"),
        first=("symmetric",),
    ),
    Entry(
        "Rodrigues",
        _AT_ZERO,
        "for the whole of Rodrigues' formula, use safeops.rotvec_to_matrix(v) of the rotation "
        "vector v",
        fix="safeops.rotvec_to_matrix(k[..., [2, 0, 1], [1, 2, 0]])",
        formulas=tuple(
            f"_ + sin(t) / t * k + {last.format('(1 - cos(t)) / t ** 2')}"
            for last in ("{} * (k @ k)", "{} * k @ k")
        ),
    ),
    Entry(
        "angle of rotations",
        _AT_A_VALUE,
        "for the angle between two rotations, use safeops.rotation_angle(x1, x2), or with "
        "squared=True for a loss that is smooth at a perfect fit",
        fix="safeops.rotation_angle(a.mT, b)",
        formulas=tuple(cosine.format(trace="trace(a @ b)") for cosine in _COSINES),
    ),
    Entry(
        "angle by a trace",
        _AT_A_VALUE,
        "if this is the angle between two rotations, use safeops.rotation_angle(x1, x2); for one "
        "rotation's axis and angle, safeops.matrix_to_rotvec. Otherwise use safeops.safe_acos",
        formulas=tuple(cosine.format(trace="_") for cosine in _COSINES),
    ),
)
