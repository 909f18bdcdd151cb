"""The way into the engine: `public` marks an operator's function, which ends by calling `run`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.fx import Proxy

from . import check, function, jagged, promotion
from .definition import Elementwise, Operator

Function = TypeVar("Function", bound=Callable[..., Any])


def run(
    op: Operator,
    *operands: Any,
    dims: tuple[int, ...] = (),
    keepdim: bool = False,
    group: str | None = None,
    segments: int | None = None,
) -> Tensor:
    """Runs an operator on its inputs, followed by any other tensors and last a mask or an index.

    `dims` and `group` are what `check.dims` and `check.group` return.
    """
    if isinstance(op, Elementwise) and any(map(jagged.is_jagged, operands)):
        return jagged.on_values(run, op, operands)
    if torch.compiler.is_dynamo_compiling():
        from . import traced

        options = tuple([getattr(op, name) for name in op.option_names])
        return traced.run(type(op).__name__, options, operands, dims, keepdim, group, segments)
    return function.apply(*promotion.prepare(op, operands, dims, keepdim, group, segments))


def run_masked(
    op: Operator,
    input: Tensor,
    mask: Tensor | None,
    dim: Any,
    keepdim: bool = False,
    *,
    weights: bool = False,
    group: Any = None,
) -> Tensor:
    """Checks the arguments that every masked operator takes, and runs one."""
    check.tensor(op.name, "input", input)
    return run(
        op,
        input,
        check.mask(op.name, mask, input.shape, weights=weights),
        dims=check.dims(op.name, dim, input.ndim),
        keepdim=check.flag(op.name, "keepdim", keepdim),
        group=check.group(op.name, group),
    )


def public(wrapped: Function) -> Function:
    """Refuses an epsilon with the reason, and makes the function one node of a `torch.fx` graph."""

    def operator(*args: Any, **kwargs: Any) -> Any:
        if kwargs and ("eps" in kwargs or "epsilon" in kwargs):
            raise TypeError(
                f"{wrapped.__name__}: there is no eps. The result is exact inside the domain and "
                "finite at its edges without one. If your epsilon only patches a singular point, "
                "drop it. If it is a floor on what counts as signal, keep it in your own line; "
                "some operators have min_std, min_abs or max_slope for that. If the weights were "
                "trained with it, as with RMSNorm, keep torch's call."
            )
        if torch.compiler.is_dynamo_compiling():
            return wrapped(*args, **kwargs)
        for argument in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(argument, Proxy):
                return argument.tracer.create_proxy("call_function", operator, args, kwargs)
        if not torch.jit.is_tracing():
            return wrapped(*args, **kwargs)
        with warnings.catch_warnings():
            # Shapes are compared only to check a call, so the trace holds at other sizes.
            warnings.simplefilter("ignore", torch.jit.TracerWarning)
            return wrapped(*args, **kwargs)

    # Dynamo counts its compilations by code object, and gives up after eight.
    operator.__code__ = operator.__code__.replace(co_name=wrapped.__name__)
    operator.__kwdefaults__ = wrapped.__kwdefaults__
    return cast(Function, functools.wraps(wrapped)(operator))
