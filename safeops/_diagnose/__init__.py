"""Tools that find the line that made a NaN."""

from .audit import audit
from .explain import explain
from .guard import NonFiniteError, guard

__all__ = ["NonFiniteError", "audit", "explain", "guard"]
