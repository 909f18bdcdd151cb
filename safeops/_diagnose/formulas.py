"""Recognise a formula, written as Python, among the calls that a step made."""

import ast
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .lineage import Call, Ref
from .widening import CASTS

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
}
_ALIASES = {
    **{f"arc{name[1:]}": name for name in ("acos", "asin", "acosh", "atanh", "atan2")},
    **dict.fromkeys(("mm", "bmm"), "matmul"),
    **dict.fromkeys(("clip", "clamp_min", "clamp_max"), "clamp"),
    **dict.fromkeys(("vector_norm", "frobenius_norm"), "norm"),
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "expit": "sigmoid",
    "absolute": "abs",
    "iadd": "add",
    "isub": "sub",
    "imul": "mul",
}
_TRANSPARENT = {*CASTS, "clone", "contiguous"}
# Where each reduction takes its `dim`.
_DIM_POSITIONS = dict.fromkeys(("sum", "mean", "std", "var", "softmax", "log_softmax"), 1)
_DIM_POSITIONS |= {"norm": 2, "cosine_similarity": 2, "normalize": 2, "cumsum": 1}


class Match(NamedTuple):
    """What a formula's names stand for, and the calls that it covers, outermost first."""

    names: dict[str, Any]
    calls: tuple[Call, ...]

    def options(self) -> dict[str, Any]:
        """`dim`, `p` and `correction`, as the formula's reductions were given them."""
        options: dict[str, Any] = {}
        for call in self.calls:
            name, args, kwargs = name_of(call), dict(enumerate(call.args)), call.kwargs
            if name in _DIM_POSITIONS:
                dim = args.get(_DIM_POSITIONS[name], kwargs.get("dim", kwargs.get("axis")))
                default = 1 if name in ("cosine_similarity", "normalize") else None
                options.setdefault("dim", default if dim is None or type(dim) is bool else dim)
            if name == "norm":
                p = args.get(1, kwargs.get("p", kwargs.get("ord")))
                options.setdefault("p", 2 if p in ("fro", None) else p)
            if name in ("std", "var"):
                correction = kwargs.get("correction", kwargs.get("unbiased", args.get(2)))
                options.setdefault("correction", 1 if correction is None else int(correction))
        return options


def name_of(call: Call) -> str:
    return _ALIASES.get(call.name, call.name)


def match(formula: str, call: Call) -> Match | None:
    """How `call` computes `formula`, if it does. `_` stands for anything."""
    return next(_match_call(_parse(formula), call, Match({}, ())), None)


@functools.cache
def _parse(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


def _forms(call: Call) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """The ways to read a call: `x * x` is also `x ** 2`, and `a + b` is `b + a`."""
    name, operands = name_of(call), call.operands
    if not operands or "alpha" in call.kwargs or call.kwargs.get("rounding_mode"):
        return
    yield name, operands
    x, other = operands[0], operands[1] if len(operands) > 1 else None
    if name in ("add", "mul"):
        yield name, (other, x)
    if name == "square" or (name == "mul" and _same(x, other)):
        yield "pow", (x, 2)
    elif name == "reciprocal":
        yield "div", (1, x)
    elif name == "pow" and not isinstance(other, Ref):
        yield from {0.5: [("sqrt", (x,))], -0.5: [("rsqrt", (x,))]}.get(other, [])  # type: ignore[arg-type]
    elif name == "mul" and -1 in (x, other):
        yield "neg", (x if other == -1 else other,)


def _match_call(pattern: ast.expr, call: Call, found: Match) -> Iterator[Match]:
    match pattern:
        case ast.BinOp(left, operator, right):
            wanted, parts = _OPERATORS[type(operator)], [left, right]
        case ast.UnaryOp(ast.USub(), operand):
            wanted, parts = "neg", [operand]
        case ast.Call(ast.Name(function), arguments):
            wanted, parts = function, arguments
    for name, operands in _forms(call):
        if name == wanted and len(operands) >= len(parts):
            yield from _match_all(parts, operands, found._replace(calls=(*found.calls, call)))


def _match_all(parts: list[ast.expr], values: tuple[Any, ...], found: Match) -> Iterator[Match]:
    if not parts:
        yield found
        return
    for partial in _match_value(parts[0], values[0], found):
        yield from _match_all(parts[1:], values[1:], partial)


def _match_value(pattern: ast.expr, value: Any, found: Match) -> Iterator[Match]:
    is_number = isinstance(value, int | float)
    if isinstance(pattern, ast.Constant):
        if is_number and value == pattern.value:
            yield found
    elif isinstance(pattern, ast.Name):
        name = pattern.id
        if name == "mask" and isinstance(value, Ref) and value.requires_grad:
            return  # a mask gets no gradient
        if name == "_" or (name in found.names and _same(found.names[name], value)):
            yield found
        elif name not in found.names and (is_number or isinstance(value, Ref)):
            yield found._replace(names={**found.names, name: value})
    elif maker := _maker_of_all(value):
        if maker.name in _TRANSPARENT and maker.args:
            covered = found._replace(calls=(*found.calls, maker))
            yield from _match_value(pattern, maker.args[0], covered)
        else:
            yield from _match_call(pattern, maker, found)


def _maker_of_all(value: Any) -> Call | None:
    """The call that made `value`, unless that is only a slice of its result."""
    if isinstance(value, Ref) and value.maker:
        for output in value.maker.outputs:
            if output.storage is value.storage and _count(output) == _count(value):
                return value.maker
    return None


def _count(ref: Ref) -> int:
    """The number of elements, without those that `expand` repeats."""
    sizes = zip(ref.place.shape, ref.place.stride, strict=True)
    return math.prod(size for size, stride in sizes if stride)


def _same(a: Any, b: Any, depth: int = 3) -> bool:
    """Whether two arguments are the same tensor, or were computed in the same way."""
    if not (isinstance(a, Ref) and isinstance(b, Ref)):
        return not isinstance(a, Ref) and not isinstance(b, Ref) and a == b
    if a.storage is b.storage and a.maker is b.maker:
        return _axes(a) == _axes(b) and a.place.offset == b.place.offset
    first, second = _maker_of_all(a), _maker_of_all(b)
    for maker, other in (first, b), (second, a):
        if maker and maker.name in _TRANSPARENT and maker.args and depth:
            return _same(maker.args[0], other, depth - 1)
    if not (first and second and depth and first.can_rerun and first.inputs()):
        return False
    return (
        (first.spelling, len(first.args)) == (second.spelling, len(second.args))
        and first.kwargs.keys() == second.kwargs.keys()
        and all(_same(x, y, depth - 1) for x, y in zip(first.args, second.args, strict=True))
        and all(_same(x, second.kwargs[name], depth - 1) for name, x in first.kwargs.items())
    )


def _axes(ref: Ref) -> list[tuple[int, int]]:
    sizes = zip(ref.place.shape, ref.place.stride, strict=True)
    return [(size, stride) for size, stride in sizes if size > 1 and stride]
