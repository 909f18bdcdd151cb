"""The way into a user's `torch.compile` graph. Importing this loads Dynamo, so it happens late.

Dynamo refuses a Function that has a `jvp`, and under `torch.func` ignores the backward of one that
has none. So it records the call as one node, and AOTAutograd traces the formulas inside.
"""

from typing import Any

import torch
from torch import Tensor

from . import function, promotion
from .definition import DEFINITIONS


@torch.compiler.allow_in_graph
def run(
    definition: str,
    options: tuple[Any, ...],
    operands: tuple[Any, ...],
    dims: tuple[int, ...],
    keepdim: bool,
    group: str | None,
    segments: int | None,
) -> Tensor:
    op = DEFINITIONS[definition].from_options(options)
    return function.apply(*promotion.prepare(op, operands, tuple(dims), keepdim, group, segments))
