"""Recognise a formula among the calls of a step, by its meaning.

Calls and formulas are both rewritten as terms with few heads, so that `x ** -0.5`, `x.rsqrt()` and
`1 / x.sqrt()` are one thing. The parts of a sum or a product match in any order and grouping.
"""

import ast
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..trace.lineage import Call, Ref

OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
OPERATORS |= {ast.MatMult: "matmul", ast.USub: "neg"}  # type: ignore[dict-item]
_GROUPINGS_TRIED, _LONGEST_GROUP = 64, 6


@dataclass(frozen=True)
class Term:
    """Operands are `Ref`s, numbers, other terms and, in a formula, the names of variables."""

    head: str
    operands: tuple[Any, ...]


# An operand of a sum or a product, with -1 if it is subtracted or divided by.
Part = tuple[Any, int]


@dataclass(frozen=True)
class Match:
    calls: tuple[Call, ...]  # those that the formula covers, the outermost first
    variables: dict[str, Any] = field(default_factory=dict)
    head: str = ""
    rest: tuple[Part, ...] = ()  # what else the outermost sum or product holds

    def with_rest(self, result: Any, value_of: Callable[[Ref], Any]) -> Any:
        """The outermost call's result, given that of the formula."""
        for part, sign in self.rest:
            forms = {"add": (operator.add, operator.sub), "mul": (operator.mul, operator.truediv)}
            result = forms[self.head][sign < 0](result, evaluate(part, value_of))
        return result


def term(name: str, *operands: Any) -> Term:
    match name, *operands:
        case "sub", a, b:
            return term("add", a, term("neg", b))
        case "neg", a:
            return Term("mul", (-1, a))
        case "div", a, b:
            return Term("mul", (a, term("reciprocal", b)))
        case "mul", Ref() as a, Ref() as b if is_same(a, b, depth=0):
            return term("pow", a, 2)
        case "square" | "sqrt" | "rsqrt", a:
            return term("pow", a, {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}[name])
        case "pow", a, int() | float() as power if power < 0:
            return term("reciprocal", a if power == -1 else term("pow", a, -power))
        case "log1p", a:
            return term("log", term("add", 1, a))
        case "expm1", a:
            return term("add", term("exp", a), -1)
    return Term(name, operands)


def term_of(call: Call) -> Term:
    name, operands, kwargs = call.name, call.operands, call.kwargs
    if name in ("addcmul", "addcdiv") and len(operands) == 3:
        name, operands = "add", (operands[0], term(name[-3:], *operands[1:]))
    if name in ("add", "sub") and (scale := kwargs.get("alpha", kwargs.get("value", 1))) != 1:
        operands = operands[0], term("mul", scale, operands[1])
    return Term("", ()) if kwargs.get("rounding_mode") else term(name, *operands)


def evaluate(value: Any, value_of: Callable[[Ref], Any]) -> Any:
    """Of what a variable stands for. That may be a term that no call has computed."""
    if not isinstance(value, Term):
        return value_of(value) if isinstance(value, Ref) else value
    first, *others = (evaluate(operand, value_of) for operand in value.operands)
    if value.head == "reciprocal":
        return 1 / first
    return getattr(operator, value.head)(first, *others) if others else getattr(first, value.head)()


def match(formula: str, call: Call) -> Match | None:
    """How `call` computes `formula`, if it does.

    In a formula `_` is anything, `c` may be a factor of 1 that isn't there, and `mask` is a tensor
    with no gradient. The outermost sum or product may hold more than the formula does.
    """
    return next(_match_term(_parse(formula), term_of(call), Match((call,)), is_root=True), None)


@functools.cache
def _parse(formula: str) -> Term:
    def convert(node: ast.expr) -> Any:
        match node:
            case ast.BinOp(left, op, right):
                return term(OPERATORS[type(op)], convert(left), convert(right))
            case ast.UnaryOp(ast.USub(), operand):
                return term("neg", convert(operand))
            case ast.Call(ast.Name(function), arguments):
                return term(function, *map(convert, arguments))
        return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)

    parsed: Term = convert(ast.parse(formula, mode="eval").body)
    return parsed


def _match(pattern: Any, value: Any, found: Match) -> Iterator[Match]:
    if isinstance(pattern, Term):
        if pattern.head == "mul":  # `c * x` also matches what is no product
            yield from _match_parts(pattern, _groupings(value, "mul", 1), found, is_root=False)
        elif opened := _open(value):
            yield from _match_term(
                pattern, opened[0], replace(found, calls=found.calls + opened[1])
            )
    elif pattern == "_":
        yield found
    elif not isinstance(pattern, str) or pattern in found.variables:
        if is_same(found.variables.get(pattern, pattern), value):
            yield found
    elif pattern == "mask" and getattr(value, "requires_grad", True):
        return
    elif isinstance(value, Ref | Term | int | float):
        yield replace(found, variables={**found.variables, pattern: value})


def _match_term(pattern: Term, got: Term, found: Match, is_root: bool = False) -> Iterator[Match]:
    if pattern.head in ("add", "mul"):
        if _parts_of(got, pattern.head):
            yield from _match_parts(pattern, _groupings(got, pattern.head, 1), found, is_root)
    elif pattern.head == got.head and len(got.operands) >= len(pattern.operands):
        yield from _match_all(pattern.operands, got.operands, found)


def _match_parts(pattern: Term, groupings: Any, found: Match, is_root: bool) -> Iterator[Match]:
    head = pattern.head
    wanted = _folded(next(_groupings(pattern, head, 1))[0], head)
    neutral = [(1, 1)] if head == "mul" else []
    for parts, calls in itertools.islice(groupings, _GROUPINGS_TRIED):
        parts = _folded(parts, head)
        if ("c", 1) in wanted and not any(_is_number(part) for part, _ in parts):
            parts += neutral
        if len(parts) > _LONGEST_GROUP:
            continue
        for chosen in itertools.permutations(range(len(parts)), len(wanted)):
            rest = tuple(p for i, p in enumerate(parts) if i not in chosen and p not in neutral)
            if (is_root or not rest) and [parts[i][1] for i in chosen] == [s for _, s in wanted]:
                start = replace(found, calls=found.calls + calls)
                start = replace(start, head=head, rest=rest) if is_root else start
                yield from _match_all([p for p, _ in wanted], [parts[i][0] for i in chosen], start)


def _match_all(patterns: Any, values: Any, found: Match) -> Iterator[Match]:
    if not patterns:
        yield found
        return
    for partial in _match(patterns[0], values[0], found):
        yield from _match_all(patterns[1:], values[1:], partial)


def _parts_of(value: Term, head: str) -> list[Part]:
    match head, value.head, *value.operands:
        case ("add", "add", a, b) | ("mul", "mul", a, b):
            return [(a, 1), (b, 1)]
        case ("add", "mul", -1, a) | ("mul", "reciprocal", a):
            return [(a, -1)]
    return []


def _groupings(
    value: Any, head: str, sign: int, depth: int = _LONGEST_GROUP
) -> Iterator[tuple[list[Part], tuple[Call, ...]]]:
    """Each way to read `value` as a sum or a product, the coarsest first, and the calls opened."""
    opened = _open(value)
    parts = _parts_of(opened[0], head) if opened and depth else []
    if not (parts and isinstance(value, Term)):
        yield [(value, sign)], ()
    if opened and parts:
        options = (_groupings(part, head, sign * own, depth - 1) for part, own in parts)
        for chosen in itertools.product(*(itertools.islice(o, 8) for o in options)):
            calls = tuple(call for _, own in chosen for call in own)
            yield [part for own, _ in chosen for part in own], opened[1] + calls


def _folded(parts: list[Part], head: str) -> list[Part]:
    """With all numbers as one, which is left out if it changes nothing."""
    numbers = [(x, sign) for x, sign in parts if _is_number(x)]
    if head == "add":
        number, neutral = sum(x * sign for x, sign in numbers), 0
    else:
        number, neutral = (
            math.prod(x**sign if x or sign > 0 else math.inf for x, sign in numbers),
            1,
        )
    return [part for part in parts if not _is_number(part[0])] + [(number, 1)] * (number != neutral)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _open(value: Any) -> tuple[Term, tuple[Call, ...]] | None:
    """The term that gives `value`, and the calls behind that, casts and copies too."""
    if isinstance(value, Term):
        return value, ()
    if not (maker := _maker_of_all(value)):
        return None
    if maker.name not in ("cast", "clone"):
        return term_of(maker), (maker,)
    opened = _open(maker.args[0]) if maker.args else None
    return opened and (opened[0], (maker, *opened[1]))


def _maker_of_all(value: Any) -> Call | None:
    """The call that made `value`, unless that is only a slice of its result."""
    if isinstance(value, Ref) and value.maker:
        for output in value.maker.outputs:
            if output.storage is value.storage and _count(output) == _count(value):
                return value.maker
    return None


def is_same(a: Any, b: Any, depth: int = 5) -> bool:
    """Whether two operands are the same tensor or number, or were computed in the same way."""
    if _is_number(a) and _is_number(b):
        return math.isclose(a, b)
    if isinstance(a, Ref) and isinstance(b, Ref) and a.storage is b.storage and a.maker is b.maker:
        return _axes(a) == _axes(b) and a.place.offset == b.place.offset
    if not (isinstance(a, Ref | Term) and isinstance(b, Ref | Term)):
        return type(a) is type(b) and a == b
    if not depth:
        return False
    makers = [maker for maker in map(_maker_of_all, (a, b)) if maker]
    for value, other in (a, b), (b, a):
        if (maker := _maker_of_all(value)) and maker.name in ("cast", "clone") and maker.args:
            return is_same(maker.args[0], other, depth - 1)
    first, second = _open(a), _open(b)
    if not (first and second and all(m.can_rerun and m.inputs() for m in makers)):
        return False
    x, y = first[0], second[0]
    return (
        (x.head, len(x.operands)) == (y.head, len(y.operands))
        and (len(makers) < 2 or makers[0].options() == makers[1].options())
        and all(is_same(*pair, depth - 1) for pair in zip(x.operands, y.operands, strict=True))
    )


def _axes(ref: Ref) -> list[tuple[int, int]]:
    """The size and stride of each axis, without those that `expand` repeats."""
    sizes = zip(ref.place.shape, ref.place.stride, strict=True)
    return [(size, stride) for size, stride in sizes if size > 1 and stride]


def _count(ref: Ref) -> int:
    return math.prod(size for size, _ in _axes(ref))
