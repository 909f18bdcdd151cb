"""Drives Inductor below Dynamo and AOTAutograd, whose wrappers cost more than a small kernel.

These are private parts of torch, which take seconds to import, so only a compile loads them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._functorch.compile_utils import fx_graph_cse
from torch._guards import TracingContext, tracing
from torch._inductor import config
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.experimental import proxy_tensor, symbolic_shapes

from . import toolchain
from .cache import Run
from .layout import storage_span
from .tiling import ALIGNMENT, Bucket


@contextlib.contextmanager
def session(options: dict[str, Any], device: torch.device, huge: bool) -> Iterator[Session]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(config.patch(options))
        stack.enter_context(toolchain.compiling_for(device))
        if huge:
            # Inductor goes by the hints, and hints that large would give bad tilings.
            never = staticmethod(lambda *_: False)
            stack.enter_context(mock.patch.object(SIMDScheduling, "can_use_32bit_indexing", never))
        yield Session(f"safeops {huge}")


class Session:
    """One compile. Nothing but sizes and strides is checked when its kernel runs."""

    def __init__(self, cache_tag: str) -> None:
        self._cache_tag = cache_tag
        self._shapes = symbolic_shapes.ShapeEnv()
        self._fake_mode = FakeTensorMode(shape_env=self._shapes)
        self.symbols: dict[Any, Bucket] = {}

    def size(self, bucket: Bucket) -> Any:
        """A new symbol for any size in the bucket, unless that holds only one."""
        if bucket.least == bucket.most:
            return bucket.least
        source = ConstantSource(f"size{len(self.symbols)}")
        symbol: Any = self._shapes.create_symbol(
            bucket.hint, source, symbolic_shapes.DimDynamic.DYNAMIC
        )
        self.symbols[symbol] = bucket
        self._shapes.constrain_symbol_range(symbol, bucket.least, bucket.most)
        size = self._shapes.create_symintnode(symbol, hint=bucket.hint, source=source)
        if bucket.aligned:
            torch._check(size % ALIGNMENT == 0)
        return size

    def tensor(
        self,
        sizes: Sequence[Any],
        strides: Sequence[Any],
        dtype: torch.dtype,
        device: torch.device,
        offset: int = 0,
    ) -> Tensor:
        with self._fake_mode:
            if not offset:
                return torch.empty_strided(sizes, strides, dtype=dtype, device=device)
            memory = torch.empty(offset + storage_span(sizes, strides), dtype=dtype, device=device)
            return memory.as_strided(sizes, strides, offset).detach()

    def trace(
        self,
        function: Callable[..., list[Tensor]],
        examples: Sequence[Any],
        decompositions: dict[Any, Callable[..., Tensor]] | None = None,
    ) -> GraphModule:
        """As `make_fx`, which sets a flag that makes other threads' compiled functions raise."""
        tracer: Any = proxy_tensor.PythonKeyTracer()
        tracer.root, tracer.graph, tracer.tensor_attrs = torch.nn.Module(), Graph(), {}
        inputs = [
            tracer.create_proxy("placeholder", f"xs_{i}", (), {}) for i in range(len(examples))
        ]
        proxy_tensor.track_tensor_tree(list(examples), inputs, constant=None, tracer=tracer)
        table = {
            **select_decomp_table(),
            **toolchain.exact_decompositions(),
            **(decompositions or {}),
        }
        with (
            self._fake_mode,
            enable_python_dispatcher(),
            proxy_tensor.ProxyTorchDispatchMode(tracer, "symbolic"),
            proxy_tensor.decompose(table),
        ):
            results = function(*examples)
        tracer.graph.output([proxy_tensor.get_proxy_slot(x, tracer).proxy.node for x in results])
        tracer.graph.eliminate_dead_code()
        return GraphModule(tracer.root, tracer.graph)

    def compile(
        self, module: GraphModule, examples: Sequence[Any]
    ) -> tuple[Run, list[Tensor], str | None, tuple[int, ...]]:
        """The kernel, its fake results, and `Code.source` and `Code.aligned`."""
        output: Any = module.graph.output_node()
        results = [node.meta["val"] for node in output.args[0]]
        # Without these two, Inductor may pad or reorder the results' strides.
        output.meta["user_visible_output_idxs"] = list(range(len(results)))
        output.meta["original_output_strides"] = [result.stride() for result in results]
        # The disk cache's own key knows neither ranges nor offsets.
        offsets = [x.storage_offset() for x in examples if isinstance(x, Tensor)]
        compiler_config: Any = torch.compiler.config
        with (
            compiler_config.patch(cache_key_tag=f"{self._cache_tag} {self.symbols} {offsets}"),
            tracing(TracingContext(self._fake_mode)),
            V.set_fake_mode(self._fake_mode),
        ):
            compiled: Any = compile_fx_inner(module, examples, is_inference=True)
        source = None if compiled.constants else compiled.source_code
        return compiled.current_callable, results, source, tuple(compiled.inputs_to_check)


def without_repeats(module: GraphModule) -> GraphModule:
    return GraphModule(module, fx_graph_cse(module.graph))


def hint(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def is_same(size: Any, other: Any) -> bool:
    return symbolic_shapes.statically_known_true(size == other)
