"""Decide why a factorisation failed, and what it was for."""

import torch
from torch import Tensor

from ..rerun.replay import Replay, if_possible
from ..trace.evidence import dtype_name, number
from ..trace.lineage import Call, Ref
from .kinds import Kind, Verdict
from .sources import lines_before

_DECOMPOSITIONS = {"svd", "eigh", "eig", "svd_lowrank", "pca_lowrank"}
_NEED_DEFINITE = {"cholesky", "cholesky_ex"}
FACTORISATIONS = {*_DECOMPOSITIONS, *_NEED_DEFINITE, "logdet", "slogdet", "inv", "inverse", "solve"}
_SINGULAR = "the matrix is singular, as far as its dtype can tell"


def judge_matrix(call: Call, phase: str, replay: Replay) -> list[Verdict]:
    if call.name in _DECOMPOSITIONS and phase == "backward":
        reason = "where two eigenvalues or singular values are equal, vectors have no gradient"
        facts = {"use": _use_of(call), "shorthand": _shorthand(call)}
        return [Verdict(Kind.TIE, reason, (), facts, next(iter(call.inputs()), None))]
    refs = call.inputs()
    return judge_definiteness(refs[0] if refs else None, call.name in _NEED_DEFINITE, replay)


def _shorthand(decomposition: Call) -> str:
    """A sentence on the operator for the function that the values seem to go through."""
    names = {call.name for call in decomposition.descendants()[:8]}
    if "rsqrt" in names or {"sqrt", "div"} <= names:
        return ". For whitening, that is safeops.safe_powm(m, -0.5)"
    return ". For a root, that is safeops.safe_sqrtm(m)" if "sqrt" in names else ""


def _use_of(decomposition: Call) -> str | None:
    """Whether the vectors meet the values, or each other as U and Vh, or neither."""
    if decomposition.name not in ("eigh", "svd") or not decomposition.outputs:
        return None
    values = int(decomposition.name == "svd")
    # For each later call, which of the decomposition's results it depends on.
    sources: dict[Call | None, set[int]] = {}

    def sources_of(ref: Ref) -> set[int]:
        if ref.maker is not decomposition:
            return sources.get(ref.maker, set())
        return {i for i, x in enumerate(decomposition.outputs) if x.storage is ref.storage}

    later = decomposition.descendants()[1:]
    for call in later * 2:  # Twice, since a call may come before one that it reads.
        refs = [ref for ref in call.inputs() if ref.requires_grad]
        sources[call] = set().union(*map(sources_of, refs))
    meetings = [found for found in sources.values() if len(found) > 1]
    if any(values in found for found in meetings):
        return "recomposition"
    if meetings:
        return (
            "rotation" if any(call.name in ("det", "slogdet") for call in later) else "projection"
        )
    # The values may yet meet the vectors in a call that is too far off to be seen.
    reads_values = any(values in found for found in sources.values())
    return None if reads_values else "vectors"


def judge_definiteness(matrix: Ref | None, is_symmetric: bool, replay: Replay) -> list[Verdict]:
    """Tell a matrix that rounding made singular from one that is plainly wrong."""
    made = lines_before(matrix)
    singular = Verdict(Kind.SINGULAR, _SINGULAR + "; it is made at" * bool(made), made, {}, matrix)
    if matrix is None:
        return [singular]
    with if_possible():
        dtype = matrix.place.dtype
        values = replay.value(matrix).double()
        lowest = _lowest(values, is_symmetric)
        tolerance = 64 * torch.finfo(dtype).eps
        where = "is made at" if made else "is an input of the step"
        if lowest < -tolerance:
            what = f"an eigenvalue of {number(lowest)} times the largest"
            what = what if is_symmetric else "a negative determinant"
            return [Verdict(Kind.OUTSIDE, f"the matrix has {what}, and {where}", made)]
        if (values - values.mT).abs().max() <= tolerance * values.abs().max():
            if _lowest(values, is_symmetric=True) >= -tolerance:
                singular = singular._replace(facts={"is_semidefinite": True})
        elif is_symmetric:
            return [Verdict(Kind.OUTSIDE, f"the matrix is not symmetric, and {where}", made)]
        if _lowest(replay.exact(matrix), is_symmetric) > 1e-13 and dtype != torch.float64:
            reason = f"the matrix is singular in {dtype_name(dtype)}, but not in float64"
            return [Verdict(Kind.CANCELLATION, f"{reason}; it {where}", made), singular]
    return [singular]


def _lowest(matrices: Tensor, is_symmetric: bool) -> float:
    """The lowest eigenvalue, or singular value with the determinant's sign, over the largest."""
    if is_symmetric:
        values = torch.linalg.eigvalsh(matrices)
    else:
        values = torch.linalg.svdvals(matrices) * torch.linalg.slogdet(matrices).sign[..., None]
        values = values.gather(-1, values.abs().argsort(-1))
    return (values[..., 0] / values.abs().amax(-1)).nan_to_num().min().item()
