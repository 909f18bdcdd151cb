"""Backends for large calls on an accelerator that have no kernel. Importing this adds them.

Unlike the CPU's shortcuts, these can't read their result, so they must be right on every edge.
"""

from .._engine.backends import BACKENDS, blocks
from . import cross_entropy

BACKENDS.insert(BACKENDS.index(blocks), cross_entropy)
