"""One name for each torch function, however it is called."""

import functools

_ALIASES = {
    "div": ("truediv", "rtruediv", "itruediv", "rdiv", "idiv", "true_divide", "divide"),
    "pow": ("rpow", "ipow", "float_power"),
    "add": ("radd", "iadd"),
    "sub": ("rsub", "isub", "subtract"),
    "mul": ("rmul", "imul", "multiply"),
    "matmul": ("rmatmul", "mm", "bmm", "mv"),
    "floor_divide": ("floordiv", "rfloordiv"),
    "remainder": ("rmod",),
    "clamp": ("clip", "clamp_min", "clamp_max"),
    "norm": ("vector_norm", "frobenius_norm"),
    "cast": ("to", "type", "type_as", "half", "bfloat16", "float", "double"),
    "clone": ("contiguous",),
    "neg": ("negative",),
    "abs": ("absolute",),
    "sigmoid": ("expit",),
    "amax": ("max",),
    "amin": ("min",),
    **{name: (f"arc{name[1:]}",) for name in ("acos", "asin", "atan", "acosh", "asinh", "atanh")},
    "atan2": ("arctan2",),
}
_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases}
#: These take their operands in the other order: `1 - x` is `x.__rsub__(1)`.
REVERSED = {"__rdiv__", "__rtruediv__", "__rpow__", "__rsub__", "__rmatmul__", "__rmod__", "rsub"}
IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__ipow__"}


@functools.cache
def name_of(spelling: str) -> str:
    """What rules know a function as: `arccos_` is "acos", and `__rtruediv__` is "div"."""
    plain = _plain(spelling).removeprefix("foreach_")
    return _NAMES.get(plain, plain)


def as_written(spelling: str) -> str:
    """What a report calls it: `arccos_` is "arccos", and an operator has its function's name."""
    return name_of(spelling) if spelling.endswith("__") else _plain(spelling)


def _plain(spelling: str) -> str:
    return spelling.partition(".")[0].strip("_").removeprefix("special_").removeprefix("linalg_")
