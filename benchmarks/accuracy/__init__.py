"""Measures the error of every operator's value and gradients, beside its peers."""
