"""Tools that find the line that made a NaN."""

from .audit import audit
from .detect import detect
from .explain import explain
from .guard import NonFiniteError, guard

__all__ = ["NonFiniteError", "audit", "detect", "explain", "guard"]
