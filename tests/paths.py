"""Which path made a result."""

from safeops._engine.fusion.plans import Plan


def is_fused(value):
    return isinstance(value.grad_fn.work[0], Plan)
