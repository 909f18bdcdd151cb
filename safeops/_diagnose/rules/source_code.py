"""Write a fix in the names on the user's line. Their source is only ever parsed, never run."""

import ast
import contextlib
import functools
import linecache
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, fx

from ..torch_internals import with_function_modes
from ..trace.lineage import Call, Ref
from ..trace.spelling import name_of
from .terms import OPERATORS

_LONGEST = 80  # characters, of an expression that a report repeats
_SYMBOLS: dict[str, Any] = {name: symbol for symbol, name in OPERATORS.items()}
_COMPARISONS = {"eq": ast.Eq, "ne": ast.NotEq}
_END = operator.attrgetter("end_lineno", "end_col_offset")
_CONSTANTS = {math.pi: "math.pi", math.tau: "math.tau", math.sqrt(2): "math.sqrt(2)"}


def expression_of(call: Call) -> str | None:
    """The source of a call, if one expression on its line fits best."""
    return _text(_node_of(call))


def operand_name(ref: Ref, calls: Iterable[Call]) -> str | None:
    """The source of the operand that one of `calls` was given as `ref`."""
    for call in calls:
        if (node := _node_of(call)) is not None:
            for operand, source in zip(call.operands, _operands_of(node, call), strict=False):
                if operand is ref:
                    return _text(source)
    return None


def written(compute: Callable[[Callable[[str], Any]], Any]) -> str | None:
    """The code that `compute` runs, if it is short. It is given a maker of stand-ins."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def stand_in(source: str) -> fx.Proxy:
        node = graph.placeholder("operand")
        node.meta["source"] = source
        return fx.Proxy(node, tracer)

    # A stand-in passes through torch's functions only while they can be overridden.
    with with_function_modes(), contextlib.suppress(TypeError, AttributeError, SyntaxError):
        code = ast.unparse(_syntax_of(compute(stand_in).node))
        return code if len(code) <= 3 * _LONGEST else None
    return None


def _syntax_of(value: Any) -> ast.expr:
    if isinstance(value, list | tuple):
        return (ast.List if isinstance(value, list) else ast.Tuple)([*map(_syntax_of, value)])
    if isinstance(value, slice):
        ends = value.start, value.stop, value.step
        return ast.Slice(*(None if end is None else _syntax_of(end) for end in ends))
    if not isinstance(value, fx.Node):
        text = _CONSTANTS.get(value, f"{value:.9g}") if type(value) is float else repr(value)
        text = "..." if value is ... else text
        return ast.parse(text, mode="eval").body
    if value.op == "placeholder":
        return ast.parse(value.meta["source"], mode="eval").body
    target: Any = value.target
    args, name = [*map(_syntax_of, value.args)], getattr(target, "__name__", target)
    if value.op == "call_method":
        function: ast.expr = ast.Attribute(args.pop(0), name)
    elif target.__module__ != "_operator":
        function = ast.Name(f"{target.__module__.partition('.')[0]}.{name}")
    elif name == "getitem":
        return ast.Subscript(args[0], args[1])
    elif name in _COMPARISONS:
        return ast.Compare(args[0], [_COMPARISONS[name]()], args[1:])
    elif name == "neg" or (name == "mul" and -1 in value.args):
        negated = args[value.args[0] == -1]
        is_negative = isinstance(negated, ast.UnaryOp) and isinstance(negated.op, ast.USub)
        return negated.operand if is_negative else ast.UnaryOp(ast.USub(), negated)  # type: ignore[attr-defined]
    elif name in ("mul", "truediv") and 1 in value.args[name != "mul" :]:
        return args[value.args[0] == 1]
    else:
        return ast.BinOp(args[0], _SYMBOLS[name_of(name)](), args[1])
    given = {k: v for k, v in value.kwargs.items() if (k, v) != ("keepdim", False)}
    return ast.Call(function, args, [ast.keyword(k, _syntax_of(v)) for k, v in given.items()])


def _text(node: ast.AST | None) -> str | None:
    if node is None or isinstance(node, ast.Starred):
        return None
    return text if len(text := ast.unparse(node)) <= _LONGEST else None


def _node_of(call: Call) -> ast.AST | None:
    if not call.site or call.site.inside or call.site.callsite.function:
        return None
    file, line, _ = call.site.callsite
    nodes = _operations_on(line, "".join(linecache.getlines(file)))
    # In the order in which Python evaluates them.
    alike = sorted((n for n in nodes if _name_in(n) == call.name), key=_END)
    scores = [_agreement(node, call) for node in alike]
    best = [node for node, score in zip(alike, scores, strict=True) if score == max(scores)]
    if len({*map(ast.dump, best)}) > 1:
        return node if (node := alike[call.ordinal % len(alike)]) in best else None
    return best[0] if best else None


@functools.lru_cache(16)
def _operations_on(line: int, source: str) -> list[ast.AST]:
    try:
        nodes: Any = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # the file has been edited since
        return []
    return [n for n in nodes if _name_in(n) and n.lineno <= line <= n.end_lineno]


def _name_in(node: ast.AST) -> str | None:
    match node:
        case ast.BinOp(op=op) | ast.AugAssign(op=op) | ast.UnaryOp(op=op):
            return OPERATORS.get(type(op))  # type: ignore[arg-type]
        case ast.Call(ast.Attribute(attr=name) | ast.Name(name)):
            return name_of(name)
    return None


def _operands_of(node: ast.AST, call: Call) -> list[ast.expr]:
    match node:
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            # torch takes `2 * x` for `x * 2`.
            is_swapped = call.name in ("add", "mul") and isinstance(left, ast.Constant)
            return [right, left] if is_swapped else [left, right]
        case ast.UnaryOp(_, operand):
            return [operand]
        case ast.Call(ast.Attribute(owner), args) if call.func is getattr(Tensor, call.spelling, 0):
            return [owner, *args]
    return node.args if isinstance(node, ast.Call) else []


def _agreement(node: ast.AST, call: Call, depth: int = 3) -> int:
    """How well an expression's operands fit the call's, which tells apart two alike on a line."""
    score = 0
    for operand, source in zip(call.operands, _operands_of(node, call), strict=False):
        maker = operand.maker if isinstance(operand, Ref) else None
        if isinstance(source, ast.Constant):
            score += 1 if source.value == operand else -1
        elif maker and maker.name == _name_in(source) and depth:
            score += 2 + _agreement(source, maker, depth - 1)
        elif isinstance(source, ast.BinOp) and maker:
            score -= 2
        elif maker and maker.site and call.site and isinstance(source, ast.Name):
            score += -1 if maker.site.callsite == call.site.callsite else 1
    return score
