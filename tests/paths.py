"""Which backend made a result, and what it keeps for backward."""

from safeops._engine.backends import fused
from safeops._engine.trees import tree_leaves


def is_fused(value):
    return value.grad_fn.backend is fused


def intermediates(value):
    saved, _ = value.grad_fn.saved
    return tree_leaves((saved.tensors, saved.statistics))
