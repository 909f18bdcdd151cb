"""Tell what a torch function means for the record."""

import enum
import functools
import re
from typing import Any

from torch import Tensor

from .nested import tensors_of

_VIEW_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_NO_COMPUTATION = re.compile(
    r"size|dim|numel|stride|is_\w+|\w*storage\w*|data_ptr|element_size|register_\w+|retain_grad"
    r"|requires_grad_|share_memory_|__(len|hash|bool|int|index|deepcopy|reduce_ex|setstate)__"
    r"|_?set_grad_enabled|_record_function\w+"
)
_RANDOM = re.compile(
    r"rand|dropout|normal_?$|bernoulli|binomial|multinomial|poisson$|uniform|exponential_|cauchy"
    r"|geometric|gamma$|dirichlet|gumbel|rrelu|attention|lstm|gru|rnn|fractional|orthogonal"
)
_IN_PLACE = re.compile(r"_?[a-z]\w*[^_]_|__(setitem|i(add|sub|mul|div|truediv|pow|and|or|xor))__")


class Kind(enum.Enum):
    IGNORED = "computes nothing"
    PLAIN = "computes new tensors, or views"
    ALIAS = "returns the same memory, though not as a view"
    RANDOM = "draws random numbers"
    WRITE = "changes its first argument"
    FROM_DATA = "makes a tensor of Python's or NumPy's numbers"
    GET_GRADIENT = "reads .grad"
    SET_GRADIENT = "assigns .grad"
    SET_DATA = "assigns .data"
    READ = "hands the values to Python"
    TEST = "asks whether they are finite"


_BY_NAME = {
    "detach": Kind.ALIAS,
    **dict.fromkeys(("tensor", "as_tensor", "asarray"), Kind.FROM_DATA),
    **dict.fromkeys(("item", "tolist", "numpy", "__array__"), Kind.READ),
    **dict.fromkeys(("__float__", "__format__", "__repr__"), Kind.READ),
    **dict.fromkeys(("isnan", "isfinite"), Kind.TEST),
}


@functools.lru_cache(4096)
def kind_of(func: Any) -> Kind:
    name = getattr(func, "__name__", "").partition(".")[0]
    if name in ("__get__", "__set__"):
        attribute, is_read = getattr(func.__self__, "__name__", ""), name == "__get__"
        if attribute == "grad":
            return Kind.GET_GRADIENT if is_read else Kind.SET_GRADIENT
        if attribute == "data" and not is_read:
            return Kind.SET_DATA
        return Kind.ALIAS if is_read and attribute in _VIEW_ATTRIBUTES else Kind.IGNORED
    if _NO_COMPUTATION.fullmatch(name):
        return Kind.IGNORED
    if _IN_PLACE.fullmatch(name) or is_collective(func):
        return Kind.WRITE
    return _BY_NAME.get(name, Kind.RANDOM if is_random(func) else Kind.PLAIN)


@functools.lru_cache(4096)
def is_random(func: Any) -> bool:
    return bool(_RANDOM.search(getattr(func, "__name__", "")))


def is_collective(func: Any) -> bool:
    return str(getattr(func, "__module__", "")).startswith("torch.distributed.")


def targets_of(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call writes to."""
    if kwargs.get("out") is not None:
        return tensors_of(kwargs["out"])
    writes = kind_of(func) is Kind.WRITE or kwargs.get("inplace")
    return tensors_of(args[0] if args else kwargs.get("tensor")) if writes else []
