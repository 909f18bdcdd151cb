"""Every private torch API that diagnosis needs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

MODULE_CALL = torch.nn.Module._call_impl.__code__
BACKWARD_CALL = torch.autograd.graph._engine_run_backward.__code__
OPTIMIZER_CALL = torch.optim.Optimizer.profile_hook_step(print).__code__
# The name in `torch.autograd` of the function that every `backward` and `grad` goes through.
ENGINE_ENTRY = "_engine_run_backward"

flatten = _pytree.tree_flatten
flatten_with_paths = _pytree.tree_flatten_with_path
format_path = _pytree.keystr
unflatten = _pytree.tree_unflatten
without_function_modes = torch._C.DisableTorchFunction
running_node: Callable[[], Node | None] = torch._C._current_autograd_node
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
norms = torch._foreach_norm

# These update their running statistics, though their schemas don't say so.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
# For a torch that has no tag for them.
_REDUCTIONS = {"sum", "nansum", "mean", "prod", "amax", "amin", "max", "min", "logsumexp"}
_REDUCTIONS |= {"var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm"}
# These make no value that wasn't in their tensors, other than 0 and 1.
_MOVES = {"clone", "cat", "stack", "index", "index_select", "gather", "embedding", "relu", "neg"}
_MOVES |= {"select_backward", "slice_backward", "threshold_backward", "tril", "triu", "zero"}
_MOVES |= {"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "where"}
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class DispatchMode(TorchDispatchMode):
    """Sees every aten operator of both passes."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The wrapper that this asks for imports Dynamo and slows down every operator.
        return False


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides diagnosis's own arithmetic from every mode, and from autograd."""
    with without_function_modes(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def revive_dispatch_modes() -> None:
    """A compiled function that returns puts back the dispatch keys that it was called with.

    That switches off a mode that was entered meanwhile, until the stack is next rebuilt.
    """
    if not torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.Python):
        with beneath_other_modes():
            pass


def has_no_values() -> bool:
    """Whether operators only work out shapes, as they do while a DTensor plans its sharding."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_in_backward() -> bool:
    """Unlike `running_node`, this includes the callbacks at the end of the pass."""
    return torch._C._current_graph_task_id() != -1


def is_active(mode: TorchFunctionMode) -> bool:
    return mode in _get_current_function_mode_stack()


@contextlib.contextmanager
def beneath_other_modes(*own: object) -> Iterator[None]:
    """Lifts off the modes above `own`, which can then be entered or left out of turn.

    Tracing starts and stops in a hook, while the user's `with` blocks are open.
    """
    from torch.utils._device import DeviceContext  # `import torch` doesn't load it

    functions, dispatches = [], []
    for mode in reversed(_get_current_function_mode_stack()):
        if mode in own or isinstance(mode, DeviceContext):  # which must stay at the bottom
            break
        functions.append(torch.overrides._pop_mode())
    for mode in reversed(_python_dispatch._get_current_dispatch_mode_stack()):
        if mode in own or mode.is_infra_mode():
            break
        dispatches.append(_python_dispatch._pop_mode())
    try:
        yield
    finally:
        for mode in reversed(functions):
            torch.overrides._push_mode(mode)
        for mode in reversed(dispatches):
            _python_dispatch._push_mode(mode)


def _is_reduction(name: str, tags: Any) -> bool:
    tag = getattr(torch.Tag, "reduction", None)
    return "loss" in name or (name in _REDUCTIONS if tag is None else tag in tags)


class Schema(NamedTuple):
    """What an operator's declaration says about it."""

    name: str
    can_rerun: bool
    is_view: bool = False
    is_pointwise: bool = False
    is_reduction: bool = False
    is_random: bool = False
    is_collective: bool = False
    only_moves: bool = False
    writes: tuple[tuple[int, str], ...] = ()  # position and name of each argument that it changes


@functools.cache
def schema_of(operator: Any) -> Schema:
    if not isinstance(operator, torch._ops.OpOverload):
        return Schema(operator.name(), can_rerun=False)
    name, tags = operator.overloadpacket.__name__, operator.tags
    writes = tuple(
        (position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (name in _BATCH_NORMS and argument.name.startswith("running_"))
    )
    return Schema(
        name=name.strip("_"),
        # Other operators may have side effects, as a collective has. An RNN kernel keeps its
        # values in an opaque workspace, where they can't be replaced.
        can_rerun=operator.namespace == "aten" and "rnn" not in name,
        is_view=operator.is_view or torch.Tag.inplace_view in tags or name == "_unsafe_view",
        is_pointwise=torch.Tag.pointwise in tags,
        is_reduction=_is_reduction(name, tags),
        is_random=torch.Tag.nondeterministic_seeded in tags,
        is_collective="c10d" in operator.namespace,
        only_moves=name.strip("_") in _MOVES,
        writes=writes,
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether the values of `tensor` lie in its own storage, where its strides say."""
    return not (
        type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        or tensor.layout != torch.strided
        or tensor.is_nested
        or tensor.is_meta
        or tensor._is_zerotensor()
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def strided_parts(tensor: Tensor) -> list[Tensor]:
    """The ordinary tensors that hold the data of `tensor`, which may be sparse or a wrapper."""
    if is_plain(tensor):
        return [tensor]
    if is_traceable_wrapper_subclass(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for t in inner if isinstance(t, Tensor) for part in strided_parts(t)]
    if tensor.is_meta or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return []
    if tensor.is_sparse:
        return [tensor._values()]
    if tensor.layout in _COMPRESSED or tensor.is_nested:
        with torch.no_grad():
            return [tensor.values()]
    return [tensor.detach().to_dense()] if tensor.is_mkldnn else []


def collects_gradient(tensor: Tensor) -> bool:
    """Whether a backward pass would write to `tensor.grad`."""
    # Asking a view for `is_leaf` can rebuild its graph, which is not safe inside an operator.
    return not tensor._is_view() and (tensor.is_leaf or tensor.retains_grad)


def version_of(tensor: Tensor) -> int:
    """A number that grows whenever `tensor` is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def node_number(node: Node) -> int:
    return node._sequence_nr()


def own_buffers(module: torch.nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def engine_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bool, bool]:
    """Whether a call of the engine, less its roots, writes to `.grad`, and keeps the graph."""
    return kwargs["accumulate_grad"], args[1]


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def collective_device() -> torch.device:
    """A device on which the default process group can communicate."""
    return torch.device(torch.distributed.distributed_c10d._get_object_coll_device())
