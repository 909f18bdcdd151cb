"""Has Inductor write row kernels as one would by hand: wide loads, and many elements a thread.

Left alone, it gives a thread four elements, over which the work for their row is not repaid. Like
`inductor`, this reaches into private parts of torch, so only a compile loads it.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.codegen.triton import FixedTritonConfig
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V
from torch.fx import GraphModule

from .tiling import ALIGNMENT, ROW_CHUNK, Bucket, Tile

# By the number of steps in a formula. With more, ptxas runs out of registers.
_ELEMENTS_PER_THREAD = {80: 32, 250: 16, math.inf: 4}


@contextlib.contextmanager
def tuned_for(module: GraphModule, symbols: dict[Any, Bucket]) -> Iterator[None]:
    """While `module` compiles, whose sizes are these symbols."""
    _drop_exact_roundings(module)
    multiples = {symbol: ALIGNMENT * symbol for symbol, bucket in symbols.items() if bucket.aligned}
    tiles = {symbol: bucket.tile for symbol, bucket in symbols.items() if bucket.tile}
    tiles = {symbol: _within_registers(tile, module) for symbol, tile in tiles.items()}
    prove = SizeVarAllocator.statically_known_multiple_of

    def is_multiple(sizes: Any, size: Any, divisor: Any) -> bool:
        # torch 2.11 makes no use of the assertion that a size is aligned.
        if divisor == ALIGNMENT and not isinstance(size, int):
            size = size.subs(multiples)
        return prove(sizes, size, divisor)

    # Only once loops are fused: terms that are tiled by rows wouldn't join their sum's loop.
    by_rows = config.patch(
        {"triton.max_tiles": 2, "triton.prefer_nd_tiling": True} if tiles else {}
    )
    with (
        mock.patch.object(SizeVarAllocator, "statically_known_multiple_of", is_multiple),
        V.set_choices_handler(_RowTiles(tiles)),
        mock.patch.object(SIMDScheduling, "codegen_node", by_rows(SIMDScheduling.codegen_node)),
    ):
        yield


def _within_registers(tile: Tile, module: GraphModule) -> Tile:
    """A long formula holds more values for each element, so a thread takes fewer elements."""
    values = [x for node in module.graph.nodes if isinstance(x := node.meta.get("val"), Tensor)]
    ranks = [sum(type(size) is not int for size in x.shape) for x in values]
    full = [x for x, rank in zip(values, ranks, strict=True) if rank == max(ranks)]
    steps = sum(4 if x.dtype is torch.float64 else 1 for x in full)
    most = next(elements for limit, elements in _ELEMENTS_PER_THREAD.items() if steps <= limit)
    warps = max(tile.warps, 4 * (most < 32))
    return Tile(tile.rows, min(tile.length, most * 32 * warps // tile.rows), warps)


class _RowTiles(InductorChoices):
    def __init__(self, tiles: dict[Any, Tile]) -> None:
        self._tiles = tiles | ({ROW_CHUNK: [*tiles.values()][-1]} if tiles else {})

    def triton_kernel_kwargs(
        self, kernel_cls: Any, features: Any, groups: Any, kernel_kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        sizes = {axis: size for axis, size in groups[0].items() if size != 1}
        rows, along = ("X", "R0_") if "r0_" in sizes else ("Y", "X")
        tile = self._tiles.get(sizes.get(along.lower()))
        if tile is None or rows.lower() not in groups[0]:
            return kernel_kwargs
        blocks = {f"{rows}BLOCK": tile.rows, f"{along}BLOCK": tile.length, "num_warps": tile.warps}
        return kernel_kwargs | {
            "fixed_config": FixedTritonConfig(blocks),
            "override_persistent_reduction": False,
            "override_cooperative_reduction": False,
            # Above 65,535 rows the grid is rounded up, which Inductor forgets for tiles of one row.
            "optimize_mask": rows == "X",
        }


def _drop_exact_roundings(module: GraphModule) -> None:
    """Inductor would round a half type's input again when it is loaded, and a result twice."""
    for node in module.graph.nodes:
        if node.target is torch.ops.prims.convert_element_type.default:
            is_loaded = node.meta["val"].element_size() > 2 and not _is_computed(node.args[0])
            if is_loaded or all(user.op == "output" for user in node.users):
                node.meta.pop("low_precision_pointwise_barrier", None)


def _is_computed(node: Any) -> bool:
    """Whether it is more than a view of an input, or an input with zeros for padding."""
    if node.op == "placeholder":
        return False
    is_view = getattr(node.target, "is_view", False)
    moves = is_view or node.target is torch.ops.aten.constant_pad_nd.default
    return not moves or _is_computed(node.args[0])
