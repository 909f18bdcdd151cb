"""Tell the overflows that a `GradScaler` is there for from those that no scale would mend."""

from torch import Tensor

from ..trace.ledger import Origin

# A gradient that overflows float16 even at this scale is above 6e7.
LOWEST_SCALE = 2.0**-10


def are_scaled(roots: list[Tensor], losses: list[Tensor]) -> bool:
    return bool(losses) and not any(loss is root for loss in losses for root in roots)


def is_mendable(origin: Origin) -> bool:
    """Whether a lower scale may remove this fault."""
    if origin.is_remote or origin.holder == "gradient":  # made where it couldn't be seen
        return True
    if origin.site.phase == "backward":
        at_edge = origin.reading is not None and origin.reading.excess >= 0
        return not at_edge and (origin.is_overflow or origin.dtype.itemsize <= 2)
    # Scaling, unscaling and clipping run outside both passes.
    is_clipping = any("clip_grad" in function for function in origin.site.inside)
    return is_clipping or "amp_" in origin.site.kernel
