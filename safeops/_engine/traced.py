"""The way into a user's `torch.compile` graph. Importing this loads Dynamo, so it waits for one.

Dynamo refuses a Function that has a `jvp`, and under `torch.func` ignores the backward of one that
has none. So it records the call whole, and AOTAutograd traces the formulas inside.
"""

from __future__ import annotations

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
    op = DEFINITIONS[definition](*options)
    return function.apply(*promotion.prepare(op, operands, tuple(dims), keepdim, group, segments))
