"""The ways to run a pass. Each is a module with the two functions of `passes.Backend`."""

from ..passes import Backend
from . import blocks, formulas, fused, shortcuts

#: In the order in which they are asked.
BACKENDS: list[Backend] = [fused, blocks, shortcuts, formulas]
