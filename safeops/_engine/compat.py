"""Every private torch API that the engine uses, and every version workaround."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C: Any = torch._C

#: The oldest torch whose Inductor `compile_with_inductor` has been tested with.
OLDEST_FOR_FUSION = "2.13"
CAN_FUSE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) >= (2, 13)

autocast_is_on: Callable[[], bool] = _C._is_any_autocast_enabled
autocast_off = _C._DisableAutocast
transform_is_active: Callable[[], bool] = _C._are_functorch_transforms_active
# A new tensor on the same memory that autograd doesn't know as a view, so it may change in place.
reinterpret: Callable[[Tensor, Sequence[int], Sequence[int]], Tensor]
reinterpret = _C._dynamo.guards._reinterpret_tensor
untracked_view: Callable[[Tensor, Sequence[int]], Tensor] = torch.ops.aten._unsafe_view.default
# (values, gate, t): values, with 0 where gate <= t. Vectorised on the CPU, unlike `where`.
zero_at_or_below: Callable[[Tensor, Tensor, float], Tensor]
zero_at_or_below = torch.ops.aten.threshold_backward.default._op

# torch 2.7 can't say which saved-tensor hooks are set.
_CAN_SEE_HOOKS = hasattr(_C._autograd, "_top_saved_tensors_default_hooks")
_ORDINARY_KEY = re.compile(r"(Autograd|Autocast)?(CPU|CUDA)|ADInplaceOrView")
_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_ordinary_key_sets: set[int] = set()


def is_differentiated() -> bool:
    """Whether the ops now running may be differentiated, in reverse or in forward mode."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0


def are_ordinary(tensors: Sequence[Tensor | None]) -> bool:
    """Whether these are CPU or CUDA memory that holds their values, with nobody intercepting.

    An allow-list, since a kernel crashes or is silently wrong on anything else: fake, meta,
    batched, sharded, sparse, zero and lazily negated tensors.
    """
    if (
        forward_ad._current_level >= 0
        or transform_is_active()
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
    ):
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _ORDINARY_TYPES:
            return False
        keys = _C._dispatch_keys(tensor)
        if keys.raw_repr() not in _ordinary_key_sets:
            if not all(map(_ORDINARY_KEY.fullmatch, re.findall(r"\w+", str(keys))[1:])):
                return False
            _ordinary_key_sets.add(keys.raw_repr())
    return True


def detach(x: Tensor) -> Tensor:
    """`x.detach()`, which the gradients under `is_grads_batched` lack."""
    if not _C._functorch.is_legacy_batchedtensor(x):
        return x.detach()
    with torch.no_grad():
        return x.clone()


def is_recording_graph() -> bool:
    """Whether the ops now running go into a graph, which Inductor may compile."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None or (
        torch.compiler.is_compiling()
    )


def wraps_tensors(x: Tensor | None) -> bool:
    """Whether x is a subclass, such as DTensor, that a compiler takes apart."""
    return hasattr(x, "__tensor_flatten__")


def saves_tensors_as_they_are() -> bool:
    """Whether it is certain that no checkpoint or offloading wants saved tensors out of memory."""
    return _CAN_SEE_HOOKS and not _C._autograd._top_saved_tensors_default_hooks(True)


def version(x: Tensor) -> int:
    """A count of the changes in place to x and its views."""
    return x._version


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def is_capturing_cuda_graph() -> bool:
    # The public call raises unless CUDA has been initialised.
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` less its Python preamble, which only `torch.func` needs."""
    apply: Callable[..., Tensor] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def autocast_widens(overload: str, device: torch.device) -> bool:
    """Whether autocast has a rule for this aten overload on this kind of device."""
    key = "Autocast" + _C._dispatch_key_for_device(device.type)
    return bool(_C._dispatch_has_kernel_for_dispatch_key(f"aten::{overload}", key))


@contextlib.contextmanager
def inside_jvp() -> Iterator[None]:
    """Lets a `jvp` be differentiated in turn, and use `torch.func`.

    torch turns forward mode off in there, so `jacfwd(jacfwd(f))` would be 0, and `torch.func`
    refuses to run under the saved-tensor hooks of a checkpoint.
    """
    hooks = []
    while _CAN_SEE_HOOKS and (top := _C._autograd._top_saved_tensors_default_hooks(True)):
        hooks.append(top)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        with forward_ad._set_fwd_grad_enabled(True):
            yield
    finally:
        for pair in reversed(hooks):
            _C._autograd._push_saved_tensors_default_hooks(*pair)


def all_reduce(tensor: Tensor, reduction: str, group_name: str) -> Tensor:
    """A traceable collective that leaves its input alone."""
    collectives = torch.ops._c10d_functional
    result: Tensor = collectives.all_reduce(tensor.contiguous(), reduction, group_name)
    return collectives.wait_tensor(result)


@contextlib.contextmanager
def inductor_cache_in(folder: str) -> Iterator[None]:
    """Points Inductor at another cache, and has it forget what it failed to load."""
    variable = "TORCHINDUCTOR_CACHE_DIR"
    previous = os.environ.get(variable)
    os.environ[variable] = folder
    try:
        if utils := sys.modules.get("torch._inductor.utils"):
            utils.clear_caches()
        yield
    finally:
        if previous is None:
            del os.environ[variable]
        else:
            os.environ[variable] = previous


def store_op() -> Callable[[Tensor], Tensor]:
    """The identity, at which Inductor writes a value to memory rather than inline its formula."""
    importlib.import_module("torch._inductor.test_operators")
    op: Callable[[Tensor], Tensor] = torch.ops._inductor_test.realize.default
    return op


def compile_with_inductor(
    function: Callable[..., list[Tensor]],
    rewrite: Callable[[torch.fx.GraphModule], None],
    make_examples: Callable[[list[Any]], list[Tensor]],
    size_hints: Sequence[int],
    options: dict[str, Any],
    cache_tag: str,
) -> tuple[Callable[[list[Tensor]], Sequence[Tensor]], list[Tensor]]:
    """Compiles `function` for any sizes above 1; also returns its fake results.

    This enters Inductor below Dynamo and AOTAutograd, whose wrappers cost more per call than a
    small kernel does. Nothing but sizes and strides is checked when the kernel runs.
    """
    from torch._dynamo.source import ConstantSource
    from torch._functorch.compile_utils import fx_graph_cse
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.virtualized import V
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shapes = ShapeEnv()
    fake_mode = FakeTensorMode(shape_env=shapes)
    sizes = []
    for position, hint in enumerate(size_hints):
        source = ConstantSource(f"size{position}")
        symbol = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
        shapes.constrain_symbol_range(symbol, 2, 2**62)
        sizes.append(shapes.create_symintnode(symbol, hint=hint, source=source))

    with fake_mode:
        examples = make_examples(sizes)
    compiler_config: Any = torch.compiler.config
    with config.patch(options), compiler_config.patch(cache_key_tag=cache_tag):
        trace = make_fx(lambda *xs: function(*xs), select_decomp_table(), tracing_mode="symbolic")
        traced = trace(*examples)
        traced.graph.eliminate_dead_code()
        # An operator's methods each start from the inputs, so they repeat each other's work.
        # The new module also leaves behind the shape environment, which the cache can't hash.
        graph = torch.fx.GraphModule(traced, fx_graph_cse(traced.graph))
        rewrite(graph)
        output: Any = graph.graph.output_node()
        results = [node.meta["val"] for node in output.args[0]]
        # Without these two, Inductor may pad or reorder the results' strides.
        output.meta["user_visible_output_idxs"] = list(range(len(results)))
        output.meta["original_output_strides"] = [result.stride() for result in results]
        with tracing(TracingContext(fake_mode)), V.set_fake_mode(fake_mode):
            compiled: Any = compile_fx_inner(graph, examples, is_inference=True)
    return compiled.current_callable, results
