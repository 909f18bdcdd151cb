"""Every private name of torch's that diagnosis needs.

All are looked up on import, so that one that is gone is noticed before a run, and not within it.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch._C._dynamo import eval_frame
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from .._engine import compat

MODULE_CALL = torch.nn.Module._call_impl.__code__
MODULE_ENTRY = torch.nn.Module._wrapped_call_impl.__code__
MODULE_OVERRIDE = "_compiled_call_impl"  # if a module has this, `MODULE_ENTRY` calls it
BACKWARD_CALL = torch.autograd.graph._engine_run_backward.__code__
OPTIMIZER_CALL = torch.optim.Optimizer.profile_hook_step(print).__code__
# The name in `torch.autograd` of the function that every `backward` and `grad` goes through.
ENGINE_ENTRY = "_engine_run_backward"
# What a compiled function calls first and last.
DYNAMO_MODULE, DYNAMO_SWITCH = "torch._dynamo.eval_frame", "_maybe_set_eval_frame"

flatten = _pytree.tree_flatten
flatten_with_paths = _pytree.tree_flatten_with_path
format_path = _pytree.keystr
unflatten = _pytree.tree_unflatten
without_function_modes = torch._C.DisableTorchFunction
running_node: Callable[[], Node | None] = torch._C._current_autograd_node
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
norms = torch._foreach_norm
joined = torch._C._nn.flatten_dense_tensors
with_function_modes = torch.overrides._enable_torch_function
function_modes = _get_current_function_mode_stack
has_function_modes = torch._C._is_torch_function_mode_enabled
is_transforming = torch._C._are_functorch_transforms_active
_pop_mode, _push_mode = torch._C._pop_torch_function_stack, torch._C._push_on_torch_function_stack
is_view = Tensor._is_view
# Every `apply` ends in this class's. From torch 2.16 a Function's own is written in C.
FunctionBase: Any = torch.autograd.Function
if isinstance(vars(FunctionBase).get("apply"), classmethod):
    FunctionBase = torch.autograd.function._SingleLevelFunction
_higher_order: Any = torch._higher_order_ops.utils
_without_dispatch_modes = torch._C._DisableTorchDispatch
_is_key_included = torch._C._dispatch_tls_is_dispatch_key_included
_ModeKey = torch._C._TorchDispatchModeKey
_dispatch_mode = torch._C._get_dispatch_mode
_graph_task = torch._C._current_graph_task_id
_count_modes = torch._C._len_torch_function_stack
_default_device = torch._GLOBAL_DEVICE_CONTEXT
_OpOverload = torch._ops.OpOverload
_dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
_pop_dispatch_mode = _python_dispatch._pop_mode
_push_dispatch_mode = _python_dispatch._push_mode
_set_eval_frame = eval_frame.set_eval_frame
_set_strategy = eval_frame.set_code_exec_strategy
_is_transformed = _functorch.is_functorch_wrapped_tensor
_is_legacy_batch = _functorch.is_legacy_batchedtensor
_SKIP_FRAME = eval_frame._FrameExecStrategy(
    eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
)
# Owners and names of functions whose work no torch function mode can repeat call by call.
REPLAYED_WHOLE = [
    (torch._C.ScriptFunction, "__call__"),
    (torch.nn.utils.stateless, "_functional_call"),
]
# And of functions that make many calls, of which a replay needs none.
NOT_REPLAYED = [
    (torch.utils.data.dataloader._BaseDataLoaderIter, "__next__"),  # a batch counts as an input
    (torch.distributions.Distribution, "__init__"),  # which only validates
    (torch.distributions.Distribution, "_validate_sample"),
    (torch.nn.utils.clip_grad, "_get_total_norm"),
    (torch.nn.utils.clip_grad, "_clip_grads_with_norm_"),
]
# Those that are replaced, or read from objects, later on.
for _owner, _name in [
    *REPLAYED_WHOLE,
    *NOT_REPLAYED,
    (torch.autograd, ENGINE_ENTRY),
    (_higher_order, "_set_compilation_env"),
    *((Tensor, name) for name in ("_version", "_is_zerotensor", "_values")),
]:
    getattr(_owner, _name)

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

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would refuse to compile under it, even for `eagerly`'s exception


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Switches `torch.compile` off, except where a higher-order operator calls it.

    `torch.cond` and its like need it to find the tensors that their functions close over.
    """
    original = _higher_order._set_compilation_env

    @contextlib.contextmanager
    def compiling() -> Iterator[None]:
        with torch.compiler.set_stance("default"), original():
            yield

    _higher_order._set_compilation_env = compiling
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _higher_order._set_compilation_env = original


class unobserved:
    """Hides diagnosis's own arithmetic from every mode, and from autograd."""

    def __enter__(self) -> None:
        self._guards = without_function_modes(), _without_dispatch_modes()
        for guard in self._guards:
            guard.__enter__()
        self._has_grad = torch.is_grad_enabled()
        torch.set_grad_enabled(False)

    def __exit__(self, *exception: object) -> None:
        torch.set_grad_enabled(self._has_grad)
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def revive_dispatch_modes() -> None:
    """A compiled function that returns puts back the dispatch keys that it was called with.

    That switches off a mode that was entered meanwhile, until the stack is next rebuilt.
    """
    if not _is_key_included(torch.DispatchKey.Python):
        with beneath_other_modes():
            pass


def has_no_values() -> bool:
    """Whether operators only work out shapes or a graph, as for a DTensor or `flex_attention`."""
    return _dispatch_mode(_ModeKey.FAKE) is not None or _dispatch_mode(_ModeKey.PROXY) is not None


def runs_plainly() -> bool:
    """Whether operators run on values here and now, and not in a transform or into a graph."""
    is_traced = is_transforming() or torch.jit.is_tracing()
    return not (is_traced or has_no_values() or compat.is_capturing_cuda_graph())


def is_in_backward() -> bool:
    """Unlike `running_node`, this includes the callbacks at the end of the pass."""
    return _graph_task() != -1


def remove_mode(mode: TorchFunctionMode) -> None:
    """Take a mode off this thread's stack, wherever it lies."""
    if _count_modes() and (top := _pop_mode()) is not mode:
        remove_mode(mode)
        _push_mode(top)


def insert_mode(mode: TorchFunctionMode) -> None:
    """Put a mode beneath those whose `with` blocks may end before it is removed."""
    if not _count_modes():
        _push_mode(mode)
    elif (top := _pop_mode()) is getattr(_default_device, "device_context", None):
        _push_mode(top)  # that of `set_default_device`, which must stay at the bottom
        _push_mode(mode)
    else:
        insert_mode(mode)
        _push_mode(top)


def never_compile(*functions: Any) -> None:
    """Dynamo may inline these, and compile what they call, but makes no graph of their own."""
    for function in functions:
        _set_strategy(function.__code__, _SKIP_FRAME)


def outside_dynamo(handler: Callable[..., Any], original: Callable[..., Any]) -> Any:
    """A function that calls `handler(original, ...)`, of which only `original` may be compiled."""

    def outside(*args: Any, **kwargs: Any) -> Any:
        callback = _set_eval_frame(None)

        def inside(*args: Any, **kwargs: Any) -> Any:
            _set_eval_frame(callback)
            try:
                return original(*args, **kwargs)
            finally:
                _set_eval_frame(None)

        try:
            return handler(inside, *args, **kwargs)
        finally:
            _set_eval_frame(callback)

    never_compile(outside)
    outside._torchdynamo_disable = True  # type: ignore[attr-defined]
    return outside


def compiled_call(frame: FrameType) -> tuple[Any, Any, dict[str, Any]] | None:
    """The function and its arguments, if this is the frame of a compiled function that begins."""
    is_wrapper = frame.f_code.co_name in ("compile_wrapper", "_fn")  # the latter in torch 2.7
    if is_wrapper and "cleanups" in (names := frame.f_locals):
        return None if "call_succeeded" in names else (names["fn"], names["args"], names["kwargs"])
    return None


def step_cells(kind: type) -> list[CellType]:
    """For each `step` of an optimizer's class, the cell from which it calls the step proper."""
    steps = (vars(base).get("step") for base in kind.__mro__)
    hooked = (inspect.unwrap(step, stop=_runs_hooks) for step in steps if step)
    cell = OPTIMIZER_CALL.co_freevars.index("func")
    return [step.__closure__[cell] for step in hooked if _runs_hooks(step)]


def _runs_hooks(step: object) -> bool:
    return getattr(step, "__code__", None) is OPTIMIZER_CALL


@contextlib.contextmanager
def beneath_other_modes(own: object = None) -> Iterator[None]:
    """Lifts off the dispatch modes above `own`, which can then be entered or left out of turn.

    Tracing starts and stops in a hook, while the user's `with` blocks are open.
    """
    lifted = []
    for mode in reversed(_dispatch_modes()):
        if mode is own or mode.is_infra_mode():
            break
        lifted.append(_pop_dispatch_mode())
    try:
        yield
    finally:
        for mode in reversed(lifted):
            _push_dispatch_mode(mode)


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
    if not isinstance(operator, _OpOverload):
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


def _is_wrapped(tensor: Tensor) -> bool:
    return _is_transformed(tensor) or _is_legacy_batch(tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether the values of `tensor` lie in its own storage, where its strides say."""
    return not (
        type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        or tensor.layout != torch.strided
        or tensor.is_nested
        or tensor.is_meta
        or tensor._is_zerotensor()
        or _is_wrapped(tensor)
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


def storage_of(tensor: Tensor) -> tuple[int, int]:
    """A key that all views of a tensor share, and the bytes that it keeps alive."""
    if type(tensor) is Tensor and tensor.layout is torch.strided and not _is_wrapped(tensor):
        return (storage := tensor.untyped_storage())._cdata, storage.nbytes()
    storages = [part.untyped_storage() for part in strided_parts(tensor)]
    return storages[0]._cdata if storages else id(tensor), sum([s.nbytes() for s in storages])


def node_number(node: Any) -> int:
    return node._sequence_nr()


# A module has none of these three until it has called `Module.__init__`.
def own_buffers(module: Any) -> dict[str, Tensor | None]:
    return getattr(module, "_buffers", {})


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return getattr(module, "_parameters", {})


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    return getattr(module, "_modules", {})


def is_built(module: object) -> bool:
    """Whether this is a module that can be asked for its parts."""
    # `isinstance` would wake up the lazy modules and proxies among a framework's variables.
    return issubclass(type(module), torch.nn.Module) and "_modules" in vars(module)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return own_modules(module).get("_orig_mod", module)


def is_sharded(model: torch.nn.Module) -> bool:
    """Whether a part of it is under either kind of FSDP."""
    kinds = {kind.__name__ for part in model.modules() for kind in type(part).__mro__}
    return not kinds.isdisjoint({"FSDPModule", "FullyShardedDataParallel"})


def leaves_memory_unfilled(kernel: str) -> bool:
    """In torch 2.7, FSDP's copy also allocates the other ranks' part of the buffer."""
    return "empty" in kernel or "all_gather_copy_in" in kernel


def backward_would_deadlock() -> bool:
    """Older torch holds a parameter's lock while it runs the hooks that follow accumulation."""
    return compat.VERSION < (2, 11) and type(running_node()).__name__ == "AccumulateGrad"


def reshard(model: torch.nn.Module) -> None:
    for part in model.modules():
        if any(kind.__name__ == "FSDPModule" for kind in type(part).__mro__):
            part.reshard()  # type: ignore[operator]


def module_call(module: Any) -> Callable[..., Any]:
    """What calling a module runs, with its hooks."""
    return module._call_impl


def engine_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bool, bool]:
    """Whether a call of the engine, less its roots, writes to `.grad`, and keeps the graph."""
    return kwargs["accumulate_grad"], args[1]


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def collective_device(own: torch.device) -> torch.device:
    """Where the default process group can communicate, for a rank with tensors on `own`."""
    kind = torch.device(torch.distributed.distributed_c10d._get_object_coll_device()).type
    if kind == "cpu" or kind == own.type:
        return own if kind == own.type else torch.device(kind)
    return torch.device(kind, torch.get_device_module(kind).current_device())
