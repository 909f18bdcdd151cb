"""Numerically safe PyTorch operators."""

__version__ = "0.1.0"
