"""Follow values through a custom `autograd.Function`, whose kernel the tracer may not see."""

import sys
from types import CodeType, FrameType

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from ..torch_internals import running_node
from ..values import tensors_in
from .callsite import Callsite, find_callsite, is_user_file


def _is_forward_of(kind: type, code: CodeType) -> bool:
    """Whether this is the `forward` of a Function that derives from `kind`."""
    is_own = getattr(getattr(kind, "forward", None), "__code__", None) is code
    subclasses: list[type] = kind.__subclasses__()
    return is_own or any(_is_forward_of(other, code) for other in subclasses)


def enclosing_function() -> tuple[str, Callsite, list[Tensor]] | None:
    """The name of the Function that is running, the line that applied it, and its tensors."""
    node = running_node()
    if not (isinstance(node, FunctionCtx) if node is not None else not torch.is_grad_enabled()):
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_back:
        code = frame.f_code
        if code.co_name in ("forward", "backward") and code.co_varnames[:1] != ("self",):
            values = list(frame.f_locals.values())
            has_context = any(issubclass(type(value), FunctionCtx) for value in values[:1])
            if is_user_file(code.co_filename) and (has_context or _is_forward_of(Function, code)):
                name = code.co_qualname.rpartition(".")[0].rpartition(".")[2]
                return name, find_callsite(frame.f_back), tensors_in(values)
        frame = frame.f_back
    return None
