"""What every public operator does before its own checks."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.fx import Proxy

Function = TypeVar("Function", bound=Callable[..., Any])


def public(function: Function) -> Function:
    """Refuses an epsilon with the reason, and makes the function one node of a `torch.fx` graph."""

    def operator(*args: Any, **kwargs: Any) -> Any:
        if kwargs and ("eps" in kwargs or "epsilon" in kwargs):
            raise TypeError(
                f"{function.__name__}: there is no eps. The result is exact inside the domain and "
                "finite at its edges without one, so an epsilon would only bend it. Drop it."
            )
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        for argument in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(argument, Proxy):
                return argument.tracer.create_proxy("call_function", operator, args, kwargs)
        if not torch.jit.is_tracing():
            return function(*args, **kwargs)
        with warnings.catch_warnings():
            # Shapes are compared only to check a call, so the trace holds at other sizes.
            warnings.simplefilter("ignore", torch.jit.TracerWarning)
            return function(*args, **kwargs)

    # Dynamo counts its compilations by code object, and gives up after eight.
    operator.__code__ = operator.__code__.replace(co_name=function.__name__)
    operator.__kwdefaults__ = function.__kwdefaults__
    return cast(Function, functools.wraps(function)(operator))
