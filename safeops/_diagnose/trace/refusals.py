"""Find the value over which torch raised."""

import re
import traceback
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..rules.domains import NON_NEGATIVE, POSITIVE, Domain
from ..torch_internals import is_plain
from ..values import any_bad, tensors_in
from .callsite import Callsite, is_installed, is_user_file
from .lineage import Call
from .sites import Site

_VALIDATIONS = (Distribution.__init__.__code__, Distribution._validate_sample.__code__)
# On an accelerator these trip an assertion, after which no tensor can be read.
CHECKED_ON_DEVICE = {"multinomial", "binary_cross_entropy"}
_MESSAGES = ("multinomial", "probability tensor", "between 0 and 1")
_DEFINITE = re.compile(r"(?i)definite|psd|singular|cholesky")
ABOUT_A_VALUE = re.compile(r"(?i)\b(nans?|infs?|infinit\w+|(non)?finite|definite|singular)\b")


class Refusal(NamedTuple):
    site: Site
    what: str  # such as "its scale"
    value: Tensor
    domain: Domain | None = None
    failed: Tensor | None = None  # the elements, if the domain is known
    needs_definite: bool = False


class Refused(Exception):
    """Ends a replay with the refusal that ended the step, since it repeats no Python check."""


def is_refusal(error: BaseException) -> bool:
    """Whether torch raised this over a value, rather than over a shape or a type."""
    if isinstance(error, torch.linalg.LinAlgError) or _validation_in(error):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _MESSAGES)


def refused_by_function(call: Call, site: Site, args: Any) -> Refusal | None:
    """What one of `CHECKED_ON_DEVICE` is about to refuse."""
    value = args[0]
    if call.name == "multinomial":
        if (failed := ~(value >= 0) | value.isinf()).any():
            return Refusal(site, "its probabilities", value, NON_NEGATIVE, failed)
        if (failed := (value.sum(-1, keepdim=True) == 0).expand(value.shape)).any():
            return Refusal(site, "a row of probabilities that are all 0", value, POSITIVE, failed)
        return None
    for what, tensor in zip(("its input", "its target"), args[:2], strict=False):
        if (failed := ~((tensor >= 0) & (tensor <= 1))).any():
            return Refusal(site, what, tensor, Domain(0, 1), failed)
    return None


def refusal_behind(error: BaseException) -> Refusal | None:
    """The value over which Python code has raised."""
    if isinstance(error, Refused):
        return error.args[0]
    return _refused_by_distribution(error) or _refused_by_package(error)


def _refused_by_distribution(error: BaseException) -> Refusal | None:
    if not (variables := _validation_in(error)):
        return None
    value, valid, name = variables["value"], variables["valid"], type(variables["self"]).__name__
    constraint = variables["constraint" if "constraint" in variables else "support"]
    what = f"its {variables['param']}" if "param" in variables else "a value outside its support"
    if (site := _site_of(error, name, (f"torch.distributions.{name}",))) is None:
        return None
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if constraint is constraints.positive_definite:
        return Refusal(site, what, value, needs_definite=True)
    bounds = [getattr(constraint, side, None) for side in ("lower_bound", "upper_bound")]
    if constraint.is_discrete or any(isinstance(b, Tensor) for b in bounds) or bounds == [None] * 2:
        return Refusal(site, f"{what}, which must satisfy {constraint}", value)
    low, high = (d if b is None else b for b, d in zip(bounds, Domain()[:2], strict=True))
    failed = ~valid.reshape(valid.shape + (1,) * (value.dim() - valid.dim())).expand(value.shape)
    domain = Domain(low, high)
    failed = failed & (domain.excess(value) >= 0)
    is_open = not constraint.check(torch.tensor([low, high]).nan_to_num()).all()
    return Refusal(site, what, value, domain._replace(has_poles=is_open), failed)


def _refused_by_package(error: BaseException) -> Refusal | None:
    """The tensor over which an installed package has raised: a bad one, or else its matrix."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    file = frames[-1].f_code.co_filename if frames else ""
    if not (is_installed(file) and is_user_file(file) and ABOUT_A_VALUE.search(str(error))):
        return None
    site = _site_of(error, frames[-1].f_code.co_name.strip("_"), ())
    tensors = [x for x in tensors_in(frames[-1].f_locals.values()) if is_plain(x)]
    for tensor in tensors:
        if site and any_bad([tensor]):
            return Refusal(site, "a value", tensor)
    for tensor in tensors if _DEFINITE.search(str(error)) else []:
        if site and tensor.is_floating_point() and tensor.shape[-2:-1] == tensor.shape[-1:] != ():
            return Refusal(site, "its matrix", tensor, needs_definite=True)
    return None


def _site_of(error: BaseException, name: str, inside: tuple[str, ...]) -> Site | None:
    lines = [
        Callsite(frame.f_code.co_filename, line, None)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_user_file(frame.f_code.co_filename)
    ]
    own = [line for line in lines if not is_installed(line.file)]
    caller = own[-1] if own and own[-1] is not lines[-1] else None
    return Site("forward", name, name, lines[-1], caller, None, inside=inside) if lines else None


def _validation_in(error: BaseException) -> dict[str, Any] | None:
    """The variables of the check of a distribution's that raised `error`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if frames and frames[-1].f_code in _VALIDATIONS and "valid" in frames[-1].f_locals:
        return frames[-1].f_locals
    return None
